/* Copies a buffer with an RDMA WRITE, over a QP that is connected to itself, and checks the copy. */
#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PORT = 1, BYTES = 1 << 20, RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static void connect_to_itself(struct ibv_qp *qp)
{
	const int steps[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_port_attr port;

	if ((errno = ibv_query_port(qp->context, PORT, &port)))
		err(1, "cannot query the port");
	struct ibv_qp_attr attr = { .port_num = PORT, .qp_access_flags = RIGHTS,
				    .ah_attr = { .dlid = port.lid, .port_num = PORT },
				    .path_mtu = port.active_mtu, .dest_qp_num = qp->qp_num,
				    .timeout = 12, .retry_cnt = 7 };
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if ((errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | steps[attr.qp_state])))
			err(1, "cannot connect the QP");
}

int main(void)
{
	static char memory[2][BYTES];
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
	struct ibv_cq *cq = pd ? ibv_create_cq(context, 1, NULL, NULL, 0) : NULL;
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
					 .cap = { 1, 1, 1, 1, 0 }, .sq_sig_all = 1 };
	struct ibv_qp *qp = cq ? ibv_create_qp(pd, &init) : NULL;

	if (!qp)
		errx(1, "there is no usable RDMA device");
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof(memory), RIGHTS);
	if (!mr)
		err(1, "cannot register the memory");
	connect_to_itself(qp);
	for (int i = 0; i < BYTES; i++)
		memory[0][i] = rand();

	struct ibv_sge source = { (uintptr_t)memory[0], BYTES, mr->lkey };
	struct ibv_send_wr *refused, write = { .opcode = IBV_WR_RDMA_WRITE, .sg_list = &source, .num_sge = 1,
					       .wr.rdma = { (uintptr_t)memory[1], mr->rkey } };
	struct ibv_wc wc;
	int count;

	if ((errno = ibv_post_send(qp, &write, &refused)))
		err(1, "cannot post the WRITE");
	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		;
	if (count < 0 || wc.status)
		errx(1, "the WRITE failed: %s", count < 0 ? "cannot poll" : ibv_wc_status_str(wc.status));
	if (memcmp(memory[0], memory[1], BYTES))
		errx(1, "the copy differs");
	puts("the copy is intact");

	if (ibv_destroy_qp(qp) || ibv_dereg_mr(mr) || ibv_destroy_cq(cq) || ibv_dealloc_pd(pd) ||
	    ibv_close_device(context))
		errx(1, "cannot close the device");
	ibv_free_device_list(devices);
	return 0;
}
