/* READs a message and passes it on with a WRITE, which need not wait for the READ. */
#include "loopback.h"

int main(void)
{
	struct ibv_send_wr *bad;

	set_up();
	struct ibv_send_wr read = REQUEST(7, IBV_WR_RDMA_READ, mr, memory.spare, memory.source);
	struct ibv_send_wr write = REQUEST(8, IBV_WR_RDMA_WRITE, mr, memory.spare, memory.target);

	strcpy(memory.source, "the message");
	strcpy(memory.spare, "stale bytes");
#ifdef MENDED
	write.send_flags |= IBV_SEND_FENCE;
#endif
	CALL(ibv_post_send(qps[0], &read, &bad));
	CALL(ibv_post_send(qps[0], &write, &bad));
	await_completions(2);
	printf("the target has %s\n", memory.target);
	tear_down();
	return 0;
}
