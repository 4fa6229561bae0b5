/* For Documentation/tutorial.md: completes 8 requests into a CQ of 4 that asks to ignore overruns. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MUST(call) ((call) ? (void)0 : (perror(#call), exit(1)))

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_cq_ex *cq;
	struct ibv_qp *qp;
	struct ibv_pd *pd;

	MUST(devices && devices[0] && (context = ibv_open_device(devices[0])));
	MUST(pd = ibv_alloc_pd(context));
	struct ibv_cq_init_attr_ex wanted = { .cqe = 4, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
					      .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN };
	MUST(cq = ibv_create_cq_ex(context, &wanted));
	struct ibv_qp_init_attr init = { .send_cq = ibv_cq_ex_to_cq(cq), .recv_cq = ibv_cq_ex_to_cq(cq),
					 .cap = { 8, 1, 1, 1, 0 }, .qp_type = IBV_QPT_UD, .sq_sig_all = 1 };
	MUST(qp = ibv_create_qp(pd, &init));

	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));

	/* Empty datagrams, for a QP that is not there. */
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .wr.ud.remote_qpn = 999 }, *bad;
	MUST(wr.wr.ud.ah = ibv_create_ah(pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = 1 }));
	for (int i = 0; i < 8; i++)
		MUST(!ibv_post_send(qp, &wr, &bad));
	sleep(1);
	MUST(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	puts(attr.qp_state == IBV_QPS_RTS ? "the QP is fine" : "the QP has failed");
	return 0;
}
