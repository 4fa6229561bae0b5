/* Checks of the provider and the driver that one process can make. The argument names the check. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "pair.h"

static atomic_long allocations;

/* These take the place of glibc's functions in the provider too. */
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t size) { allocations++; return __libc_malloc(size); }
void *calloc(size_t count, size_t size) { allocations++; return __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { allocations++; return __libc_realloc(old, size); }

static void errors(void)
{
	open_pair();
	struct ibv_sge good = entry(&a, 0, 8), bad_key = { good.addr, 8, good.lkey + 1 };
	struct ibv_send_wr wr = request(&a, IBV_WR_RDMA_WRITE, MR_BYTES - 7, &good, 1);
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK(!post(&a, wr));
	expect(&a, 1, IBV_WC_REM_ACCESS_ERR);
	expect_event(&b, IBV_EVENT_QP_ACCESS_ERR, b.qp);
	CHECK(!ibv_query_qp(b.qp, &attr, IBV_QP_STATE, &init) && attr.qp_state == IBV_QPS_ERR);
	CHECK(!post_recv(&b, 5, NULL, 0) && !post(&a, wr));
	expect(&b, 5, IBV_WC_WR_FLUSH_ERR);
	expect(&a, 1, IBV_WC_WR_FLUSH_ERR);

	reconnect();
	CHECK(!post(&a, request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 4, &good, 1)));
	expect(&a, 1, IBV_WC_REM_INV_REQ_ERR);
	expect_event(&b, IBV_EVENT_QP_REQ_ERR, b.qp);

	reconnect();
	CHECK(!post_recv(&b, 6, NULL, 0) && !post(&a, request(&a, IBV_WR_SEND, 0, &good, 1)));
	expect(&a, 1, IBV_WC_REM_INV_REQ_ERR);
	expect(&b, 6, IBV_WC_LOC_LEN_ERR);

	reconnect();
	CHECK(!post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, &bad_key, 1)));
	expect(&a, 1, IBV_WC_LOC_PROT_ERR);

	reconnect();
	attr = (struct ibv_qp_attr){ .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
	CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	expect_event(&a, IBV_EVENT_SQ_DRAINED, a.qp);
	CHECK(!ibv_query_qp(a.qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init) && attr.qp_state == IBV_QPS_SQD);
	CHECK(attr.dest_qp_num == b.qp->qp_num && attr.path_mtu == IBV_MTU_1024 && attr.timeout == 18);
	CHECK(attr.ah_attr.dlid == b.own.lid && attr.ah_attr.sl == 3 && init.cap.max_send_wr == DEPTH);
	CHECK(attr.qp_access_flags == ALL_RIGHTS && attr.sq_psn == 0xfffff0);

	/* A CQ of one entry overruns on the second flushed receive. */
	CHECK((a.cq = ibv_create_cq(a.context, 1, NULL, NULL, 0)));
	init = usual_qp(a.cq);
	CHECK((a.qp = ibv_create_qp(a.pd, &init)));
	connect_end(&a, IBV_MTU_1024);
	CHECK(!post_recv(&a, 1, NULL, 0) && !post_recv(&a, 2, NULL, 0) && !enter(a.qp, IBV_QPS_ERR));
	expect_event(&a, IBV_EVENT_CQ_ERR, a.cq);
	expect(&a, 1, IBV_WC_WR_FLUSH_ERR);
}

static void refusals(void)
{
	open_pair();
	struct ibv_sge list[MAX_SGE + 1] = { entry(&a, 0, MAX_INLINE + 1) };
	struct ibv_send_wr send = request(&a, IBV_WR_SEND, 0, list, 1), wr = send;
	struct ibv_wc wc;

	wr.send_flags |= IBV_SEND_INLINE;
	CHECK(post(&a, wr) == EINVAL);
	CHECK(post(&a, request(&a, IBV_WR_SEND, 0, list, MAX_SGE + 1)) == EINVAL);
	CHECK(post(&a, request(&a, IBV_WR_SEND, 0, list, -1)) == EINVAL);
	CHECK(post(&a, request(&a, IBV_WR_TSO, 0, list, 1)) == EINVAL);
	CHECK(post_recv(&a, 1, list, MAX_SGE + 1) == EINVAL);
	for (int i = 0; i < DEPTH; i++)
		CHECK(!post(&a, send) && !post_recv(&a, 1, NULL, 0));
	CHECK(post(&a, send) == ENOMEM && post_recv(&a, 1, NULL, 0) == ENOMEM);

	/* A reset takes the QP's completions out of its CQ. */
	CHECK(!enter(a.qp, IBV_QPS_ERR) && !enter(a.qp, IBV_QPS_RESET) && !ibv_poll_cq(a.cq, 1, &wc));
	CHECK(post(&a, send) == EINVAL && post_recv(&a, 1, NULL, 0) == EINVAL);
	CHECK(enter(a.qp, IBV_QPS_RTS) == EINVAL && enter(a.qp, IBV_QPS_INIT) == EINVAL);
	CHECK(ibv_destroy_cq(a.cq) == EBUSY && ibv_dealloc_pd(a.pd) == EBUSY);

	struct ibv_qp_init_attr init = usual_qp(a.cq);
	init.qp_type = IBV_QPT_RAW_PACKET;
	CHECK(!ibv_create_qp(a.pd, &init) && errno == EOPNOTSUPP);
	CHECK(!ibv_reg_mr(a.pd, a.memory, 8, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
	CHECK(!ibv_reg_mr(a.pd, (void *)4096, 8, 0) && errno == EFAULT);
	CHECK(!ibv_create_cq(a.context, 1, NULL, NULL, a.context->num_comp_vectors) && errno == EINVAL);

	/* Only the device may write to a status page, and only its own context may map a UAR. */
	uint64_t *status = mmap(NULL, 4096, PROT_READ, MAP_SHARED, a.context->cmd_fd, 0);
	CHECK(status != MAP_FAILED && mprotect(status, 4096, PROT_WRITE));
	off_t doorbells = (2 + status[1]) * 4096;
	CHECK(mmap(NULL, 8192, PROT_WRITE, MAP_SHARED, a.context->cmd_fd, doorbells) == MAP_FAILED);
	CHECK(mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, b.context->cmd_fd, doorbells) == MAP_FAILED);
	void *page = mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, a.context->cmd_fd, doorbells);
	CHECK(page != MAP_FAILED && !munmap(status, 4096) && !munmap(page, 4096));
	CHECK(mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, a.context->cmd_fd, doorbells) == MAP_FAILED);
}

static void limits(void)
{
	static struct ibv_context *contexts[PROCESS_UARS];
	struct ibv_device_attr device;

	for (int round = 0; round < 2; round++) {
		for (size_t i = 0; i < COUNT(contexts); i++)
			CHECK((contexts[i] = open_device()));
		CHECK(!open_device() && errno == ENOMEM);
		for (size_t i = 0; i < COUNT(contexts); i++)
			CHECK(!ibv_close_device(contexts[i]));
	}
	open_pair();
	CHECK(!ibv_query_device(a.context, &device));
	CHECK(!ibv_create_cq(a.context, device.max_cqe + 1, NULL, NULL, 0) && errno == EINVAL);
	CHECK((a.cq = ibv_create_cq(a.context, device.max_cqe, NULL, NULL, 0)));
	struct ibv_qp_init_attr init = usual_qp(a.cq);
	init.cap = (struct ibv_qp_cap){ device.max_qp_wr + 1, device.max_qp_wr, device.max_sge, device.max_sge, MAX_INLINE };
	CHECK(!ibv_create_qp(a.pd, &init) && errno == EINVAL);
	init.cap.max_send_wr--;
	init.sq_sig_all = 1;
	CHECK((a.qp = ibv_create_qp(a.pd, &init)));
	b.peer.qp = a.qp->qp_num;
	reconnect();
	struct ibv_sge word = entry(&a, 0, 8);
	struct ibv_send_wr wr = request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &word, 1);
	wr.send_flags = 0;
	for (wr.wr_id = 0; wr.wr_id < (uint64_t)device.max_qp_wr; wr.wr_id++)
		CHECK(!post(&a, wr));
	for (int id = 0; id < device.max_qp_wr; id++)
		expect(&a, id, IBV_WC_SUCCESS);
	CHECK(*(uint64_t *)b.memory == (uint64_t)device.max_qp_wr);
}

static void channel(void)
{
	open_pair();
	struct ibv_send_wr wr = request(&a, IBV_WR_SEND, 0, NULL, 0);
	struct ibv_cq *cq;
	void *cookie;

	for (int round = 0; round < 600; round++) {
		bool solicited_only = round % 100 == 0;
		CHECK(!ibv_req_notify_cq(b.cq, solicited_only));
		for (int solicited = 0; solicited <= solicited_only; solicited++) {
			CHECK(!is_readable(b.channel->fd, solicited ? 20 : 0));
			wr.send_flags = IBV_SEND_SIGNALED | (solicited ? IBV_SEND_SOLICITED : 0);
			CHECK(!post_recv(&b, round, NULL, 0) && !post(&a, wr));
			expect(&a, 1, IBV_WC_SUCCESS);
		}
		CHECK(!ibv_get_cq_event(b.channel, &cq, &cookie) && cq == b.cq);
		ibv_ack_cq_events(cq, 1);
		for (int received = 0; received <= solicited_only; received++)
			expect(&b, round, IBV_WC_SUCCESS);
	}
	CHECK(!ibv_destroy_qp(b.qp) && !ibv_destroy_cq(b.cq) && !ibv_destroy_comp_channel(b.channel));
}

enum { THREADS = 4, PER_THREAD = 20000, TOTAL = THREADS * PER_THREAD };
static atomic_int next_id, completed;
static atomic_char seen[TOTAL];

/* Every thread posts to one QP, and polls and arms one CQ. */
static void *hammer(void *unused)
{
	for (int id = next_id++; completed < TOTAL;) {
		struct ibv_sge result = entry(&a, 8 * (size_t)id, 8);
		struct ibv_send_wr wr = request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &result, 1);
		struct ibv_wc wc[4];
		wr.wr_id = id;
		if (id < TOTAL && !post(&a, wr))
			id = next_id++;
		if (id % 4096 == 0)
			CHECK(!ibv_req_notify_cq(a.cq, 1));
		for (int taken = ibv_poll_cq(a.cq, COUNT(wc), wc); taken > 0; completed++) {
			uint64_t before = ((uint64_t *)a.memory)[wc[--taken].wr_id];
			CHECK(wc[taken].status == IBV_WC_SUCCESS && before < TOTAL && !seen[before]++);
		}
	}
	return unused;
}

static void threads(void)
{
	pthread_t workers[THREADS];
	open_pair();
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&workers[i], NULL, hammer, NULL));
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(workers[i], NULL));
	CHECK(*(uint64_t *)b.memory == TOTAL);
}

static void no_allocation(void)
{
	open_pair();
	struct ibv_sge from = entry(&a, 0, 100), to = entry(&b, 0, 100);
	struct ibv_send_wr wr = request(&a, IBV_WR_SEND, 0, &from, 1);
	long before = allocations;

	for (int i = 0; i < 5000; i++, wr.send_flags ^= IBV_SEND_INLINE) {
		CHECK(!ibv_req_notify_cq(b.cq, 1) && !post_recv(&b, 2, &to, 1) && !post(&a, wr));
		expect(&a, 1, IBV_WC_SUCCESS);
		expect(&b, 2, IBV_WC_SUCCESS);
	}
	CHECK(before > 0 && allocations == before);
}

static void locked_memory(void)
{
	CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 4 << 20, 4 << 20 }) && !setuid(1000));
	a = open_end();
	for (int round = 0; round < 3; round++) {
		CHECK(!ibv_reg_mr(a.pd, a.memory, MR_BYTES, 0) && errno == ENOMEM);
		CHECK(!ibv_create_cq(a.context, 1 << 16, NULL, NULL, 0) && errno == ENOMEM);
		CHECK(!ibv_dereg_mr(a.mr) && (a.mr = ibv_reg_mr(a.pd, a.memory, MR_BYTES, 0)));
	}
}

/* Runs traffic until the device goes away, and then must get errors and be able to close. */
static void outlive_device(void)
{
	open_pair();
	struct ibv_sge data = entry(&a, 0, MR_BYTES);
	struct ibv_send_wr wr = request(&a, IBV_WR_RDMA_WRITE, 0, &data, 1);
	struct ibv_wc wc;

	CHECK(!post(&a, wr));
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(write(STDOUT_FILENO, "busy\n", 5) == 5);
	while (ibv_poll_cq(a.cq, 1, &wc) >= 0)
		post(&a, wr);
	CHECK(post(&a, wr) == EIO && post_recv(&a, 1, NULL, 0) == EIO);
	expect_event(&a, IBV_EVENT_DEVICE_FATAL, NULL);
	CHECK(!ibv_close_device(a.context) && !ibv_close_device(b.context));
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "errors", errors }, { "refusals", refusals }, { "limits", limits },
		{ "channel", channel }, { "threads", threads }, { "no-allocation", no_allocation },
		{ "locked-memory", locked_memory }, { "outlive-device", outlive_device },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
