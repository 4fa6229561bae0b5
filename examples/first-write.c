/*
 * Copies a greeting with an RDMA WRITE, between two RC QPs of one process.
 * The program has a bug on purpose. Documentation/getting-started.md finds and fixes it.
 */
#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { PORT = 1 };

static char source[32] = "hello, RDMA";
static char target[32];

/* Creates an RC QP with a CQ of its own. */
static struct ibv_qp *create_qp(struct ibv_pd *pd)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr init = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 1, .max_send_sge = 1 },
		.qp_type = IBV_QPT_RC,
	};
	struct ibv_qp *qp = cq ? ibv_create_qp(pd, &init) : NULL;

	if (!qp)
		err(1, "cannot create a QP");
	return qp;
}

/* Takes `qp` through INIT and RTR to RTS. Its peer is on the same port. */
static void connect_qp(struct ibv_qp *qp, struct ibv_qp *peer)
{
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_port_attr port;

	if ((errno = ibv_query_port(qp->context, PORT, &port)))
		err(1, "ibv_query_port");

	struct ibv_qp_attr attr = {
		.port_num = PORT,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.ah_attr = { .dlid = port.lid, .port_num = PORT },
		.path_mtu = port.active_mtu,
		.dest_qp_num = peer->qp_num,
		.timeout = 14,
		.retry_cnt = 7,
	};
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if ((errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state])))
			err(1, "ibv_modify_qp");
}

/* Posts one WRITE from `from` to `to`, and returns the status of its completion. */
static enum ibv_wc_status copy(struct ibv_qp *qp, struct ibv_mr *from, struct ibv_mr *to)
{
	struct ibv_sge sge = { .addr = (uintptr_t)from->addr, .length = from->length, .lkey = from->lkey };
	struct ibv_send_wr *bad_wr, wr = {
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.sg_list = &sge,
		.num_sge = 1,
		.wr.rdma = { .remote_addr = (uintptr_t)to->addr, .rkey = to->rkey },
	};
	struct ibv_wc wc;
	int count;

	if ((errno = ibv_post_send(qp, &wr, &bad_wr)))
		err(1, "ibv_post_send");
	while (!(count = ibv_poll_cq(qp->send_cq, 1, &wc)))
		;
	if (count < 0)
		errx(1, "ibv_poll_cq failed");
	return wc.status;
}

int main(int argc, char **argv)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;

	if (!pd)
		errx(1, "there is no usable RDMA device");

	struct ibv_qp *requester = create_qp(pd);
	struct ibv_qp *responder = create_qp(pd);

	connect_qp(requester, responder);
	connect_qp(responder, requester);

	struct ibv_mr *from = ibv_reg_mr(pd, source, sizeof(source), 0);
	struct ibv_mr *to = ibv_reg_mr(pd, target, sizeof(target), IBV_ACCESS_LOCAL_WRITE);

	if (!from || !to)
		err(1, "ibv_reg_mr");

	enum ibv_wc_status status = copy(requester, from, to);

	if (status == IBV_WC_SUCCESS)
		printf("the target holds \"%s\"\n", target);
	else
		printf("the WRITE failed: %s\n", ibv_wc_status_str(status));

	/* The QPs and the MRs last only as long as the process, so --stay keeps them for `vhca inspect`. */
	if (argc > 1 && !strcmp(argv[1], "--stay")) {
		fflush(stdout);
		if (daemon(1, 0))
			err(1, "daemon");
		pause();
	}
	return status != IBV_WC_SUCCESS;
}
