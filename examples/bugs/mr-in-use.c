/* Registers a buffer for one WRITE, and deregisters it as soon as the WRITE is posted. */
#include "loopback.h"

int main(void)
{
	char message[64] = "the message";
	struct ibv_send_wr *bad;
	struct ibv_mr *temporary;

	set_up();
	NEED(temporary = ibv_reg_mr(device.pd, message, sizeof(message), 0));
	struct ibv_send_wr write = REQUEST(7, IBV_WR_RDMA_WRITE, temporary, message, memory.target);

	CALL(ibv_post_send(qps[0], &write, &bad));
#ifdef MENDED
	await_completions(1);
	CALL(ibv_dereg_mr(temporary));
#else
	CALL(ibv_dereg_mr(temporary));
	await_completions(1);
#endif
	printf("the target has %s\n", memory.target);
	tear_down();
	return 0;
}
