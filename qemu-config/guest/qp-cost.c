/*
 * For `vhca bench`. Creates COUNT RC QPs, connects them in pairs, does a WRITE on each and destroys
 * them all. Prints the microseconds that this took for each QP.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static double microseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer, uint16_t lid)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_4096, .dest_qp_num = peer->qp_num,
		.ah_attr = { .dlid = lid, .port_num = 1 }, .timeout = 18, .retry_cnt = 7,
	};
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			IBV_QP_MAX_QP_RD_ATOMIC,
	};
	for (int step = 0; step < 3; step++, attr.qp_state++)
		CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[step]));
}

int main(int argc, char **argv)
{
	static uint64_t words[2];
	int count = argc == 2 ? atoi(argv[1]) / 2 * 2 : 0;
	struct ibv_device **device = ibv_get_device_list(NULL);
	while (device && *device && strcmp(ibv_get_device_name(*device), "vhca_0"))
		device++;
	CHECK(count > 0 && device && *device);

	struct ibv_context *context = ibv_open_device(*device);
	struct ibv_port_attr port;
	CHECK(context && !ibv_query_port(context, 1, &port));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, count, NULL, NULL, 0);
	struct ibv_qp **qps = calloc(count, sizeof(*qps));
	CHECK(pd && cq && qps);
	struct ibv_mr *mr = ibv_reg_mr(pd, words, sizeof(words), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	CHECK(mr);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 16, 16, 1, 1, 0 },
					 .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
	struct ibv_sge source = { (uintptr_t)&words[0], 8, mr->lkey };
	struct ibv_send_wr write = { .sg_list = &source, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
				     .wr.rdma = { (uintptr_t)&words[1], mr->rkey } }, *bad;
	struct ibv_wc wc;

	double start = microseconds();
	for (int i = 0; i < count; i++)
		CHECK((qps[i] = ibv_create_qp(pd, &init)));
	for (int i = 0; i < count; i++)
		connect_to(qps[i], qps[i ^ 1], port.lid);
	for (int i = 0; i < count; i++)
		CHECK(!ibv_post_send(qps[i], &write, &bad));
	for (int left = count, taken; left > 0; left -= taken)
		CHECK((taken = ibv_poll_cq(cq, 1, &wc)) == 0 || (taken == 1 && wc.status == IBV_WC_SUCCESS));
	for (int i = 0; i < count; i++)
		CHECK(!ibv_destroy_qp(qps[i]));
	printf("%.1f\n", (microseconds() - start) / count);
	return 0;
}
