/* Overwrites a value through a second QP. Requests are ordered only within one QP. */
#include "loopback.h"

int main(void)
{
	struct ibv_send_wr *bad;

	set_up();
	struct ibv_send_wr first = REQUEST(7, IBV_WR_RDMA_WRITE, mr, memory.source, memory.target);
	struct ibv_send_wr second = REQUEST(8, IBV_WR_RDMA_WRITE, mr, memory.spare, memory.target);

	strcpy(memory.source, "the old value");
	strcpy(memory.spare, "the new value");
	CALL(ibv_post_send(qps[0], &first, &bad));
#ifdef MENDED
	CALL(ibv_post_send(qps[0], &second, &bad));
#else
	CALL(ibv_post_send(qps[1], &second, &bad));
#endif
	await_completions(2);
	printf("the target has %s\n", memory.target);
	tear_down();
	return 0;
}
