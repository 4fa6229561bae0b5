/* Fills a buffer for the next message while the device may still be reading it. */
#include "loopback.h"

int main(void)
{
	struct ibv_send_wr *bad;

	set_up();
	struct ibv_send_wr write = REQUEST(7, IBV_WR_RDMA_WRITE, mr, memory.source, memory.target);

	strcpy(memory.source, "the first message");
	CALL(ibv_post_send(qps[0], &write, &bad));
#ifdef MENDED
	await_completions(1);
	strcpy(memory.source, "the second message");
#else
	strcpy(memory.source, "the second message");
	await_completions(1);
#endif
	printf("the target has %s\n", memory.target);
	tear_down();
	return 0;
}
