/* Keeps an MR for an address, as a registration cache does, though the address gets new pages. */
#include <sys/mman.h>

#include "loopback.h"

static char *map_page(void *address)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);

	NEED((address = mmap(address, 4096, PROT_READ | PROT_WRITE, flags, -1, 0)) != MAP_FAILED);
	return address;
}

int main(void)
{
	char *page = strcpy(map_page(NULL), "the old message");
	struct ibv_send_wr *bad;
	struct ibv_mr *cached;

	set_up();
	NEED(cached = ibv_reg_mr(device.pd, page, 4096, 0));
	NEED(!munmap(page, 4096));
	strcpy(map_page(page), "the new message");
#ifdef MENDED
	CALL(ibv_dereg_mr(cached));
	NEED(cached = ibv_reg_mr(device.pd, page, 4096, 0));
#endif
	struct ibv_send_wr write = REQUEST(7, IBV_WR_RDMA_WRITE, cached, page, memory.target);

	CALL(ibv_post_send(qps[0], &write, &bad));
	await_completions(1);
	printf("the target has %s\n", memory.target);
	CALL(ibv_dereg_mr(cached));
	tear_down();
	return 0;
}
