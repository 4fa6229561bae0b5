/* What a child of fork() can do with the context that it inherits, and that it never harms its parent. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

/* This is more doorbells than a UAR's ring holds. */
enum { POSTS = 600, PATIENCE_SECONDS = 120 };

static struct ibv_pd *parent_domain(struct ibv_td *td)
{
	struct ibv_parent_domain_init_attr init = { .pd = a.pd, .td = td };
	struct ibv_pd *pd = td ? ibv_alloc_parent_domain(a.context, &init) : NULL;
	CHECK(pd);
	return pd;
}

static struct ibv_td *thread_domain(void)
{
	return ibv_alloc_td(a.context, &(struct ibv_td_init_attr){ 0 });
}

/* A new CQ, SRQ, QP and MR in `pd`. The QP is connected to itself. */
static struct end new_loop(struct ibv_pd *pd)
{
	struct end end = a;
	CHECK((end.channel = ibv_create_comp_channel(a.context)));
	CHECK((end.cq = ibv_create_cq(a.context, 4, NULL, end.channel, 0)));
	struct ibv_qp_init_attr init = usual_qp(end.cq);
	CHECK((init.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } })));
	CHECK((end.qp = ibv_create_qp(pd, &init)));
	CHECK((end.memory = calloc(1, 64)) && (end.mr = ibv_reg_mr(pd, end.memory, 64, ALL_RIGHTS)));
	end.own.qp = end.qp->qp_num;
	end.peer = end.own;
	connect_end(&end, IBV_MTU_1024);
	return end;
}

static void exercise(struct end *end)
{
	struct ibv_sge from = entry(end, 0, 8), to = entry(end, 8, 8);
	struct ibv_recv_wr receive = { .wr_id = 1, .sg_list = &to, .num_sge = 1 }, *bad;
	uint64_t *words = (uint64_t *)end->memory;
	struct ibv_cq *cq;
	void *cookie;
	CHECK(!ibv_req_notify_cq(end->cq, 0));
	for (words[0] = 1; words[0] <= POSTS; words[0]++) {
		CHECK(!ibv_post_srq_recv(end->qp->srq, &receive, &bad));
		CHECK(!post(end, request(end, IBV_WR_SEND, 0, &from, 1)));
		expect(end, 1, IBV_WC_SUCCESS);
		expect(end, 1, IBV_WC_SUCCESS);
		CHECK(words[1] == words[0]);
	}
	CHECK(!ibv_get_cq_event(end->channel, &cq, &cookie) && cq == end->cq);
	ibv_ack_cq_events(cq, 1);
}

static void work_in(struct ibv_pd *pd)
{
	struct end end = new_loop(pd);
	exercise(&end);
}

static void start(void)
{
	alarm(PATIENCE_SECONDS);
	open_pair();
}

static bool is_child(pid_t pid)
{
	CHECK(pid >= 0);
	if (!pid)
		alarm(PATIENCE_SECONDS);
	return !pid;
}

static void reap(void)
{
	int status;
	CHECK(wait(&status) > 0 && status == 0);
}

/* The child works beside the parent, and then alternates with it. _Fork() runs no handler of pthread_atfork(). */
static void new_queues(void)
{
	CHECK(!ibv_fork_init());
	start();
	struct ibv_pd *inherited = parent_domain(thread_domain());
	for (int is_in_turn = 0; is_in_turn < 2; is_in_turn++) {
		bool in_child = is_child(is_in_turn ? _Fork() : fork());
		if (!in_child && is_in_turn)
			reap();
		work_in(a.pd);
		work_in(inherited);
		work_in(parent_domain(thread_domain()));
		if (in_child)
			_exit(0);
		if (!is_in_turn)
			reap();
	}
}

static void check_refusals(struct end *end)
{
	struct ibv_recv_wr receive = { 0 }, *bad;
	struct ibv_qp_init_attr init = usual_qp(end->cq);
	struct ibv_wc wc;
	CHECK(post(end, request(end, IBV_WR_SEND, 0, NULL, 0)) == EPERM && post_recv(&b, 1, NULL, 0) == EPERM);
	CHECK(ibv_post_srq_recv(end->qp->srq, &receive, &bad) == EPERM);
	CHECK(ibv_poll_cq(end->cq, 1, &wc) == -EPERM && ibv_req_notify_cq(end->cq, 0) == EPERM);
	CHECK(ibv_resize_cq(end->cq, 64) == EPERM && enter(end->qp, IBV_QPS_RESET) == EPERM);
	CHECK(ibv_modify_srq(end->qp->srq, &(struct ibv_srq_attr){ .max_wr = 64 }, IBV_SRQ_MAX_WR) == EPERM);
	CHECK(ibv_rereg_mr(end->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0) && errno == EPERM);
	CHECK(!ibv_create_qp(a.pd, &init) && errno == EPERM);
	init = usual_qp(ibv_create_cq(a.context, 1, NULL, NULL, 0));
	init.srq = end->qp->srq;
	CHECK(init.send_cq && !ibv_create_qp(a.pd, &init) && errno == EPERM);
}

/* The child does what an exit handler would. */
static void inherited_objects(void)
{
	start();
	struct ibv_td *td = thread_domain();
	struct ibv_pd *pd = parent_domain(td), *unused = ibv_alloc_pd(a.context);
	struct ibv_mw *mw = ibv_alloc_mw(a.pd, IBV_MW_TYPE_1);
	struct ibv_dm *dm = ibv_alloc_dm(a.context, &(struct ibv_alloc_dm_attr){ .length = 64 });
	struct ibv_ah *ah = ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .dlid = a.own.lid, .port_num = 1 });
	struct end end = new_loop(pd);
	struct ibv_srq *srq = end.qp->srq;
	CHECK(unused && mw && dm && ah);
	for (int round = 0; round < 2; round++) {
		bool in_child = round == 0 && is_child(fork());
		if (in_child) {
			check_refusals(&end);
		} else if (round == 0) {
			reap();
			exercise(&end);
			continue;
		}
		CHECK(!ibv_destroy_qp(end.qp) && !ibv_destroy_srq(srq) && !ibv_destroy_cq(end.cq));
		CHECK(!ibv_dereg_mr(end.mr) && !ibv_dealloc_mw(mw) && !ibv_free_dm(dm) && !ibv_destroy_ah(ah));
		CHECK(!ibv_dealloc_pd(pd) && !ibv_dealloc_td(td) && !ibv_dealloc_pd(unused));
		CHECK(!ibv_close_device(a.context));
		if (in_child)
			_exit(0);
	}
}

static struct ibv_qp_ex *batching;
static struct ibv_cq_ex *polling;

static void *take_locks(void *unused)
{
	while (ibv_start_poll(polling, &(struct ibv_poll_cq_attr){ 0 }))
		;
	ibv_wr_start(batching);
	return unused;
}

/* Another thread of the parent holds the locks of a CQ and of a send queue at the fork. */
static void held_locks(void)
{
	pthread_t thread;
	struct ibv_wc wc;
	start();
	CHECK((polling = ibv_create_cq_ex(a.context, &(struct ibv_cq_init_attr_ex){ .cqe = 4 })));
	a.cq = ibv_cq_ex_to_cq(polling);
	struct ibv_qp_init_attr_ex init = {
		.send_cq = a.cq, .recv_cq = a.cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_RC, .pd = a.pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	use_qp(&a, &b, ibv_create_qp_ex(a.context, &init));
	reconnect();
	batching = ibv_qp_to_qp_ex(a.qp);
	CHECK(!post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, NULL, 0)));
	CHECK(!pthread_create(&thread, NULL, take_locks, NULL) && !pthread_join(thread, NULL));
	if (is_child(fork())) {
		CHECK(post(&a, request(&a, IBV_WR_SEND, 0, NULL, 0)) == EPERM && ibv_poll_cq(a.cq, 1, &wc) == -EPERM);
		CHECK(ibv_start_poll(polling, &(struct ibv_poll_cq_attr){ 0 }) == EPERM);
		ibv_wr_start(batching);
		ibv_wr_send(batching);
		CHECK(ibv_wr_complete(batching) == EPERM);
		work_in(a.pd);
		_exit(ibv_destroy_qp(a.qp) || ibv_destroy_cq(a.cq) || ibv_close_device(a.context));
	}
	reap();
}

/* A daemon works on an imported context after the process that imported it has exited. */
static void daemonized(void)
{
	int alive[2], result[2];
	char byte;
	start();
	CHECK(!pipe(result));
	if (is_child(fork())) {
		CHECK((a.context = ibv_import_device(dup(a.context->cmd_fd))));
		CHECK((a.pd = ibv_import_pd(a.context, a.pd->handle)) && !pipe(alive));
		work_in(a.pd);
		if (!is_child(fork()))
			_exit(0);
		close(alive[1]);
		CHECK(read(alive[0], &byte, 1) == 0);
		work_in(a.pd);
		_exit(write(result[1], "", 1) != 1);
	}
	close(result[1]);
	reap();
	CHECK(read(result[0], &byte, 1) == 1 && read(result[0], &byte, 1) == 0);
	access_b(IBV_WR_RDMA_WRITE, b.own.rkey, b.own.memory, IBV_WC_SUCCESS);
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "new-queues", new_queues }, { "inherited-objects", inherited_objects },
		{ "held-locks", held_locks }, { "daemon", daemonized },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
