/*
 * Measures costs for `vhca bench`, and prints them in microseconds.
 *
 * cost qps COUNT  creates COUNT RC QPs, connects them in pairs, does a WRITE on each and destroys
 *                 them all. The time is for one QP.
 * cost mib SIZE   registers SIZE MiB of small pages that have been written. The time is the least
 *                 of a few.
 * cost read PAUSE does 8-byte READs, and sleeps for PAUSE microseconds before each. Prints the median
 *                 time of a READ, and the 99th percentile.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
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
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = RIGHTS,
		.max_rd_atomic = 1, .max_dest_rd_atomic = 1,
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

static double life_of_a_qp(struct ibv_pd *pd, int count)
{
	static uint64_t words[2];
	struct ibv_context *context = pd->context;
	struct ibv_port_attr port;
	CHECK(count % 2 == 0 && !ibv_query_port(context, 1, &port));
	struct ibv_cq *cq = ibv_create_cq(context, count, NULL, NULL, 0);
	struct ibv_qp **qps = calloc(count, sizeof(*qps));
	CHECK(cq && qps);
	struct ibv_mr *mr = ibv_reg_mr(pd, words, sizeof(words), RIGHTS);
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
	return (microseconds() - start) / count;
}

static int by_value(const void *first, const void *second)
{
	double difference = *(const double *)first - *(const double *)second;
	return (difference > 0) - (difference < 0);
}

static void print_read_times(struct ibv_pd *pd, int pause)
{
	enum { MOST = 20000 };
	static uint64_t words[16];
	static double times[MOST];
	int count = pause ? 200 + 300000 / (pause + 100) : MOST;
	struct ibv_port_attr port;
	struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
	struct ibv_mr *mr = ibv_reg_mr(pd, words, sizeof(words), RIGHTS);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 },
					 .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
	struct ibv_qp *qp = cq ? ibv_create_qp(pd, &init) : NULL;
	CHECK(mr && qp && !ibv_query_port(pd->context, 1, &port));
	connect_to(qp, qp, port.lid);
	struct ibv_sge target = { (uintptr_t)&words[0], 8, mr->lkey };
	struct ibv_send_wr read = { .sg_list = &target, .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
				    .wr.rdma = { (uintptr_t)&words[8], mr->rkey } }, *bad;
	struct ibv_wc wc;

	for (int i = 0, taken; i < count; i++) {
		if (pause)
			usleep(pause);
		/* The first reading after a sleep is slow, and that is the clock's cost. */
		microseconds();
		double start = microseconds();
		CHECK(!ibv_post_send(qp, &read, &bad));
		while (!(taken = ibv_poll_cq(cq, 1, &wc)))
			;
		times[i] = microseconds() - start;
		CHECK(taken == 1 && wc.status == IBV_WC_SUCCESS);
	}
	qsort(times, count, sizeof(*times), by_value);
	printf("%.2f %.2f\n", times[count / 2], times[count * 99 / 100]);
}

static double registration(struct ibv_pd *pd, size_t bytes)
{
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(memory != MAP_FAILED && !madvise(memory, bytes, MADV_NOHUGEPAGE) &&
	      !madvise(memory, bytes, MADV_POPULATE_WRITE));
	double least = 0;
	for (int run = 0; run < 3; run++) {
		double start = microseconds();
		struct ibv_mr *mr = ibv_reg_mr(pd, memory, bytes, IBV_ACCESS_LOCAL_WRITE);
		double time = microseconds() - start;
		CHECK(mr && !ibv_dereg_mr(mr));
		least = run == 0 || time < least ? time : least;
	}
	return least;
}

int main(int argc, char **argv)
{
	int amount = argc == 3 ? atoi(argv[2]) : -1;
	struct ibv_device **device = ibv_get_device_list(NULL);
	while (device && *device && strcmp(ibv_get_device_name(*device), "vhca_0"))
		device++;
	CHECK(amount >= 0 && device && *device);
	struct ibv_context *context = ibv_open_device(*device);
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
	CHECK(pd);
	if (!strcmp(argv[1], "read"))
		print_read_times(pd, amount);
	else
		printf("%.1f\n", strcmp(argv[1], "qps") ? registration(pd, (size_t)amount << 20) : life_of_a_qp(pd, amount));
	return 0;
}
