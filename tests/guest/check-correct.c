/* Correct programs that look like bugs. `--check` must report none, and break none. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pair.h"

enum { PAGE = 4096, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS, READ_WRITE = PROT_READ | PROT_WRITE };

static void post_one(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge data, int flags)
{
	struct ibv_send_wr wr = request(end, opcode, 0, &data, 1);

	wr.send_flags = flags;
	CHECK(!post(end, wr));
}

/* Opens a second pair of QPs, whose WRITEs go to the same memory as a's. */
static void open_rival(struct end *rival, struct end *responder)
{
	struct ibv_qp_init_attr init[] = { usual_qp(a.cq), usual_qp(b.cq) };

	*rival = a;
	*responder = b;
	use_qp(rival, responder, ibv_create_qp(a.pd, &init[0]));
	use_qp(responder, rival, ibv_create_qp(b.pd, &init[1]));
	connect_end(rival, IBV_MTU_1024);
	connect_end(responder, IBV_MTU_1024);
	a.memory[0] = 1;
	a.memory[1] = 2;
}

static void write_behind_rnr(void)
{
	struct end rival, responder;

	open_pair();
	open_rival(&rival, &responder);
	struct ibv_sge room = entry(&b, 100, 8);

	post_one(&a, IBV_WR_RDMA_WRITE, entry(&a, 0, 1), IBV_SEND_SIGNALED);
	post_one(&rival, IBV_WR_SEND, entry(&a, 8, 8), 0);
	post_one(&rival, IBV_WR_RDMA_WRITE, entry(&a, 1, 1), IBV_SEND_SIGNALED);
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(!post_recv(&responder, 1, &room, 1));
	expect(&rival, 1, IBV_WC_SUCCESS);
	CHECK(b.memory[0] == 2);
}

static void write_in_sqd(void)
{
	struct end rival, responder;

	open_pair();
	open_rival(&rival, &responder);
	CHECK(!enter(rival.qp, IBV_QPS_SQD));
	post_one(&a, IBV_WR_RDMA_WRITE, entry(&a, 0, 1), IBV_SEND_SIGNALED);
	post_one(&rival, IBV_WR_RDMA_WRITE, entry(&a, 1, 1), IBV_SEND_SIGNALED);
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(!enter(rival.qp, IBV_QPS_RTS));
	expect(&rival, 1, IBV_WC_SUCCESS);
	CHECK(b.memory[0] == 2);
}

/* Sends a byte from a page, after `disturb` has done something that keeps the page. */
static void send_after(uint8_t *page, int fd, void (*disturb)(void *page, int fd))
{
	struct ibv_mr *mr = ibv_reg_mr(a.pd, page, PAGE, ALL_RIGHTS);

	CHECK(mr);
	disturb(page, fd);
	page[0] = b.memory[0] + 1;
	post_one(&a, IBV_WR_RDMA_WRITE, (struct ibv_sge){ (uintptr_t)page, 1, mr->lkey }, IBV_SEND_SIGNALED);
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(b.memory[0] == page[0]);
}

static void map_again(void *page, int fd)
{
	CHECK(mmap(page, PAGE, READ_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == page);
}

static void free_lazily(void *page, int fd)
{
	CHECK(fd < 0 && !madvise(page, PAGE, MADV_FREE));
}

static void same_pages(void)
{
	int fd = memfd_create("page", 0);

	open_pair();
	CHECK(!ftruncate(fd, PAGE));
	send_after(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0), fd, map_again);
	send_after(mmap(NULL, PAGE, READ_WRITE, ANONYMOUS, -1, 0), -1, free_lazily);
}

static void *open_in_thread(void *unused)
{
	CHECK((a.context = open_device()) && (a.pd = ibv_alloc_pd(a.context)));
	return unused;
}

static void small_stack(void)
{
	pthread_attr_t attr;
	pthread_t thread;

	CHECK(!pthread_attr_init(&attr) && !pthread_attr_setstacksize(&attr, 64 << 10));
	CHECK(!pthread_create(&thread, &attr, open_in_thread, NULL) && !pthread_join(thread, NULL));
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "write-behind-rnr", write_behind_rnr }, { "write-in-sqd", write_in_sqd }, { "same-pages", same_pages },
		{ "small-stack", small_stack },
	};

	/* Without the handlers of exit(), the objects that are left count as no leak. */
	_exit(run_check(argc, argv, checks, COUNT(checks)));
}
