/* One process must leave the others a share of the UARs, and one QP must not pay for the others of its CQ. */
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

static int hold[2];

/* Runs `hog` in a process that then waits, and uses the device beside it. */
static void work_beside(void (*hog)(void))
{
	int ready[2], status;
	char byte;
	CHECK(!pipe(hold) && !pipe(ready));
	if (!fork()) {
		close(hold[1]);
		open_pair();
		hog();
		CHECK(write(ready[1], "", 1) == 1);
		_exit(read(hold[0], &byte, 1));
	}
	close(ready[1]);
	CHECK(read(ready[0], &byte, 1) == 1);
	open_pair();
	CHECK(ibv_alloc_td(a.context, &(struct ibv_td_init_attr){ 0 }));
	access_b(IBV_WR_RDMA_WRITE, b.own.rkey, b.own.memory, IBV_WC_SUCCESS);
	close(hold[1]);
	CHECK(wait(&status) > 0 && status == 0);
}

/* The last thread domain shares the context's UAR, and works like the first. */
static void hog_thread_domains(void)
{
	struct ibv_parent_domain_init_attr parent = { .pd = a.pd };
	for (int i = 0; i < 2 * USER_UARS; i++)
		CHECK((parent.td = ibv_alloc_td(a.context, &(struct ibv_td_init_attr){ 0 })));
	struct ibv_pd *pd = ibv_alloc_parent_domain(a.context, &parent);
	struct ibv_qp_init_attr init = usual_qp(a.cq);
	CHECK(pd);
	use_qp(&a, &b, ibv_create_qp(pd, &init));
	reconnect();
	access_b(IBV_WR_RDMA_WRITE, b.own.rkey, b.own.memory, IBV_WC_SUCCESS);
	CHECK(ibv_dealloc_td(parent.td) == EBUSY && open_device());
}

/* Imports, contexts and bare mappings all draw on the process's one share. */
static void hog_contexts(void)
{
	int held = 2;
	for (; held < 10; held += 2)
		CHECK(open_device() && ibv_import_device(dup(a.context->cmd_fd)));
	while (mmap(NULL, 4096, PROT_READ, MAP_SHARED, a.context->cmd_fd, 0) != MAP_FAILED)
		held++;
	CHECK(held == PROCESS_UARS && errno == ENOMEM);
	CHECK(!open_device() && errno == ENOMEM);
	CHECK(!ibv_import_device(dup(a.context->cmd_fd)) && errno == ENOMEM);
	CHECK(ibv_alloc_td(a.context, &(struct ibv_td_init_attr){ 0 }));
}

static void thread_domains(void) { work_beside(hog_thread_domains); }
static void contexts(void) { work_beside(hog_contexts); }

static void *ring;
static size_t ring_bytes;

static void *lend(struct ibv_pd *pd, void *cookie, size_t size, size_t alignment, uint64_t type)
{
	CHECK(pd && !cookie && alignment <= 4096 && type);
	return ring = mmap(NULL, ring_bytes = size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void take_back(struct ibv_pd *pd, void *cookie, void *memory, uint64_t type)
{
	CHECK(pd && !cookie && memory && type);
}

/*
 * Each QP leaves CQEs in one CQ. After the first is destroyed, destroying the others must not read
 * those CQEs in the ring again, which the protection of its pages shows.
 */
static void purging(void)
{
	enum { QPS = 32, EACH = 64, CQE_BYTES = 64 };
	struct ibv_qp *qps[QPS];
	struct ibv_cq *cq;
	void *cookie;
	struct ibv_wc wc;
	open_pair();
	struct ibv_parent_domain_init_attr parent = {
		.pd = a.pd, .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS, .alloc = lend, .free = take_back,
	};
	struct ibv_cq_init_attr_ex init = {
		.cqe = 2 * QPS * EACH, .channel = a.channel, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD,
		.parent_domain = ibv_alloc_parent_domain(a.context, &parent),
	};
	CHECK((a.cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(a.context, &init))));
	for (int i = 0; i < QPS; i++) {
		struct ibv_qp_init_attr usual = usual_qp(a.cq);
		CHECK((a.qp = qps[i] = ibv_create_qp(a.pd, &usual)));
		connect_end(&a, IBV_MTU_1024);
		for (int id = 0; id < EACH; id++)
			CHECK(!post_recv(&a, id, NULL, 0));
	}
	for (int i = 0; i < QPS; i++)
		CHECK(!enter(qps[i], IBV_QPS_ERR));
	CHECK(!ibv_destroy_qp(qps[QPS - 1]) && !mprotect(ring, QPS * EACH * CQE_BYTES, PROT_NONE));
	for (int i = QPS - 2; i > 0; i--)
		CHECK(i % 8 == 0 || !(i % 2 ? ibv_destroy_qp(qps[i]) : enter(qps[i], IBV_QPS_RESET)));
	CHECK(!mprotect(ring, ring_bytes, PROT_READ | PROT_WRITE));

	/* What is left still brings an event, survives a resize, and comes before newer CQEs. */
	CHECK(!ibv_req_notify_cq(a.cq, 0) && !ibv_get_cq_event(a.channel, &cq, &cookie));
	CHECK(ibv_resize_cq(a.cq, EACH) == EINVAL && !ibv_resize_cq(a.cq, QPS * EACH));
	a.qp = qps[0];
	CHECK(!post_recv(&a, EACH, NULL, 0));
	for (int i = 0; i < QPS; i += 8) {
		a.qp = qps[i];
		for (int id = 0; id < EACH; id++)
			expect(&a, id, IBV_WC_WR_FLUSH_ERR);
	}
	a.qp = qps[0];
	expect(&a, EACH, IBV_WC_WR_FLUSH_ERR);
	CHECK(!ibv_poll_cq(a.cq, 1, &wc));
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "thread-domains", thread_domains }, { "contexts", contexts }, { "purging", purging },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
