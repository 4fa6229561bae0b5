/*
 * Programs for `--check`: `check-bugs NAME buggy|mended [SERVER]`. Each prints the lines of the calls
 * that its report must name. The mended ones get their order in as many different ways as there are.
 */
#include <pthread.h>
#include <sys/mman.h>

#include "link.h"
#include "pair.h"

#define CULPRIT(call) (printf("%d\n", __LINE__), (call))
#define POSTS(end, wr) CHECK(!CULPRIT(post(end, wr)))

enum { ROUNDS = 3, PAGE = 4096 };

static bool is_mended, is_client;

static void await(struct end *end)
{
	expect(end, 1, IBV_WC_SUCCESS);
}

/* Connects `a` to the other node's. */
static void open_remote(void)
{
	a = open_end();
	exchange(&a.own, &a.peer, sizeof(a.own));
	connect_end(&a, IBV_MTU_1024);
	barrier();
}

/* Gives `a` a QP for `ibv_wr_*`, and starts a batch on it. */
static struct ibv_qp_ex *open_extended(void)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RC, .cap = { 8, 8, 2, 1, 64 }, .pd = a.pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ,
	};
	use_qp(&a, &b, ibv_create_qp_ex(a.context, &init));
	reconnect();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	qp->wr_id = 1;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_start(qp);
	return qp;
}

static struct ibv_srq *open_srq(void)
{
	struct ibv_qp_init_attr init = usual_qp(b.cq);

	CHECK((init.srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1, 0 } })));
	use_qp(&b, &a, ibv_create_qp(b.pd, &init));
	reconnect();
	return init.srq;
}

static int post_shared(struct ibv_srq *srq, struct ibv_sge room)
{
	struct ibv_recv_wr wr = { .wr_id = 1, .sg_list = &room, .num_sge = 1 }, *bad;
	return ibv_post_srq_recv(srq, &wr, &bad);
}

static void in_thread(void *(*work)(void *), void *argument)
{
	pthread_t thread;
	CHECK(!pthread_create(&thread, NULL, work, argument) && !pthread_join(thread, NULL));
}

static struct ibv_sge whole(const struct ibv_mr *mr)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr, mr->length, mr->lkey };
}

static void *map_page(void *address)
{
	address = mmap(address, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
	CHECK(address != MAP_FAILED);
	return address;
}

/* buffer-reused */

/* A sleep is no order. An answer is, even if the request has no completion. */
static void reuse_after_sleep(void)
{
	open_pair();
	struct ibv_sge data = entry(&a, 0, 100), room = entry(&b, 0, 100);
	struct ibv_send_wr send = request(&a, IBV_WR_SEND_WITH_IMM, 0, &data, 1);

	send.send_flags = 0;
	for (int round = 0; round < ROUNDS; round++) {
		CHECK(!post_recv(&b, 1, &room, 1));
		POSTS(&a, send);
		is_mended ? await(&b) : (void)usleep(5000);
		a.memory[99]++;
		is_mended ? (void)0 : await(&b);
	}
}

/* An inline request has its own copy. */
static void reuse_in_batch(void)
{
	open_pair();
	struct ibv_qp_ex *qp = open_extended();
	struct ibv_sge list[] = { entry(&a, 0, 8), entry(&a, 100, 8) };

	ibv_wr_rdma_write(qp, a.peer.rkey, a.peer.memory);
	is_mended ? ibv_wr_set_inline_data(qp, a.memory + 100, 8) : ibv_wr_set_sge_list(qp, 2, list);
	CHECK(!CULPRIT(ibv_wr_complete(qp)));
	a.memory[100]++;
	await(&a);
}

static void *scribble(void *memory)
{
	/* A flag that is polled in the target's memory shows that the WRITE has read it. */
	while (is_mended && !*(volatile uint8_t *)b.memory)
		;
	return memset(memory, 2, 1);
}

static void reuse_by_thread(void)
{
	open_pair_of(IBV_QPT_UC);
	struct ibv_sge flag = entry(&a, 0, 1);

	a.memory[0] = 1;
	POSTS(&a, request(&a, IBV_WR_RDMA_WRITE, 0, &flag, 1));
	in_thread(scribble, a.memory);
	await(&a);
}

/* The server's message on the socket says that it has the data. */
static void reuse_across_nodes(void)
{
	open_remote();
	struct ibv_sge data = entry(&a, 0, 70000);

	for (int round = 0; round < ROUNDS; round++) {
		if (is_client) {
			a.memory[69999] = round;
			POSTS(&a, request(&a, IBV_WR_SEND, 0, &data, 1));
		} else {
			CHECK(!post_recv(&a, 1, &data, 1));
			is_mended ? await(&a) : (void)0;
		}
		barrier();
	}
	for (int round = 0; round < ROUNDS && (is_client || !is_mended); round++)
		await(&a);
	barrier();
}

/* mr-in-use */

static void deregister_read_sink(void)
{
	open_pair();
	struct ibv_qp_ex *qp = open_extended();
	struct ibv_mr *mr = ibv_reg_mr(a.pd, a.memory, 64, ALL_RIGHTS);

	ibv_wr_rdma_read(qp, a.peer.rkey, a.peer.memory);
	ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)a.memory, 64);
	CHECK(!CULPRIT(ibv_wr_complete(qp)));
	is_mended ? await(&a) : (void)0;
	CHECK(!CULPRIT(ibv_dereg_mr(mr)));
}

/* A receive that is flushed needs no MR. */
static void deregister_shared_receive(void)
{
	open_pair();
	struct ibv_srq *srq = open_srq();
	struct ibv_mr *mr = ibv_reg_mr(b.pd, b.memory, 64, ALL_RIGHTS);
	struct ibv_sge data = entry(&a, 0, 8);

	CHECK(!CULPRIT(post_shared(srq, whole(mr))));
	CHECK(!CULPRIT(ibv_dereg_mr(mr)));
	if (is_mended) {
		CHECK(!enter(b.qp, IBV_QPS_ERR) && !ibv_destroy_qp(b.qp) && !ibv_destroy_srq(srq));
		return;
	}
	CHECK(!post(&a, request(&a, IBV_WR_SEND, 0, &data, 1)));
	expect(&b, 1, IBV_WC_LOC_PROT_ERR);
}

static void *deregister(void *mr)
{
	is_mended ? await(&a) : (void)0;
	CHECK(!CULPRIT(ibv_dereg_mr(mr)));
	return NULL;
}

static void deregister_by_thread(void)
{
	open_pair();
	struct ibv_mr *mr = ibv_reg_mr(a.pd, a.memory, 8, ALL_RIGHTS);
	struct ibv_sge result = whole(mr);

	POSTS(&a, request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &result, 1));
	in_thread(deregister, mr);
}

/* The client says that it is done, before or after its WRITE has completed. */
static void deregister_peers_target(void)
{
	open_remote();
	struct ibv_sge data = entry(&a, 0, 64);

	if (is_client) {
		POSTS(&a, request(&a, IBV_WR_RDMA_WRITE, 0, &data, 1));
		is_mended ? await(&a) : (void)0;
	}
	barrier();
	CHECK(is_client || !ibv_dereg_mr(a.mr));
	barrier();
}

/* mr-stale */

/* Returns an MR whose page `replace` has taken away, or else the MR of the new page. */
static struct ibv_mr *cached_mr(struct end *end, void (*replace)(void *page), int access)
{
	void *page = memset(map_page(NULL), 1, PAGE);
	struct ibv_mr *mr = CULPRIT(ibv_reg_mr(end->pd, page, PAGE, ALL_RIGHTS | access));

	replace(page);
	if (is_mended && !access) {
		CHECK(!ibv_dereg_mr(mr));
		mr = ibv_reg_mr(end->pd, page, PAGE, ALL_RIGHTS);
	}
	CHECK(mr);
	return mr;
}

static void map_over(void *page)
{
	map_page(page);
}

static void discard(void *page)
{
	CHECK(!madvise(page, PAGE, MADV_DONTNEED));
}

static void *unmap(void *page)
{
	CHECK(!munmap(page, PAGE));
	return map_page(page);
}

static void unmap_in_thread(void *page)
{
	in_thread(unmap, page);
}

/* An ODP MR follows the process's mappings. */
static void stale_read_sink(void)
{
	open_pair();
	struct ibv_qp_ex *qp = open_extended();
	struct ibv_mr *mr = cached_mr(&a, map_over, is_mended ? IBV_ACCESS_ON_DEMAND : 0);

	ibv_wr_rdma_read(qp, a.peer.rkey, a.peer.memory);
	ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)mr->addr, 64);
	CHECK(!CULPRIT(ibv_wr_complete(qp)));
	await(&a);
}

static void stale_shared_receive(void)
{
	open_pair();
	struct ibv_srq *srq = open_srq();
	struct ibv_sge data = entry(&a, 0, 8), room = whole(cached_mr(&b, discard, 0));

	CHECK(!CULPRIT(post_shared(srq, room)) && !post(&a, request(&a, IBV_WR_SEND, 0, &data, 1)));
	await(&b);
}

/* Neither a fork nor a change of protection takes a pinned page away. */
static void stale_by_thread(void)
{
	open_pair();
	struct ibv_mr *mr = cached_mr(&a, unmap_in_thread, 0);
	struct ibv_sge data = whole(mr);

	CHECK(!system("true") && !mprotect(mr->addr, PAGE, PROT_READ) && !mprotect(mr->addr, PAGE, PROT_READ | PROT_WRITE));
	if (!fork())
		_exit(0);
	memset(mr->addr, 2, PAGE);
	POSTS(&a, request(&a, IBV_WR_RDMA_WRITE, 0, &data, 1));
	await(&a);
}

static void stale_peers_target(void)
{
	open_remote();
	struct ibv_mr *mr = cached_mr(&a, map_over, 0);
	struct ibv_sge data = entry(&a, 0, 64);

	a.own.memory = (uintptr_t)mr->addr;
	a.own.rkey = mr->rkey;
	exchange(&a.own, &a.peer, sizeof(a.own));
	if (is_client) {
		POSTS(&a, request(&a, IBV_WR_RDMA_WRITE, 0, &data, 1));
		await(&a);
	}
	barrier();
}

/* Allocators discard whole huge pages, and punch holes into shared memory. */
static void stale_after_advice(size_t size, int flags, int advice)
{
	open_pair();
	char *room = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
	char *start = room + (-(uintptr_t)room & (size - 1));
	struct ibv_mr *mr = ibv_reg_mr(a.pd, start, size, ALL_RIGHTS);

	CHECK(mr && !madvise(is_mended ? start + PAGE : start, is_mended ? PAGE : size, advice));
	POSTS(&a, request(&a, IBV_WR_RDMA_WRITE, 0, (&(struct ibv_sge){ (uintptr_t)start, 64, mr->lkey }), 1));
}

static void stale_huge_page(void)
{
	stale_after_advice(2 << 20, MAP_PRIVATE, MADV_DONTNEED);
	await(&a);
}

static void stale_hole(void)
{
	stale_after_advice(2 * PAGE, MAP_SHARED, MADV_REMOVE);
	await(&a);
}

/* missing-fence */

static void unfenced_batch(void)
{
	open_pair();
	struct ibv_qp_ex *qp = open_extended();

	ibv_wr_rdma_read(qp, a.peer.rkey, a.peer.memory);
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.memory, 64);
	qp->wr_flags |= is_mended ? IBV_SEND_FENCE : 0;
	ibv_wr_rdma_write(qp, a.peer.rkey, a.peer.memory + 100);
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.memory + 60, 64);
	b.memory[63] = 1;
	CHECK(!CULPRIT(ibv_wr_complete(qp)));
	await(&a), await(&a);
}

/* A fence on a request between the two is enough. */
static void unfenced_atomic(void)
{
	open_pair();
	struct ibv_srq *srq = open_srq();
	struct ibv_sge word = entry(&a, 0, 8);
	struct ibv_send_wr between = request(&a, IBV_WR_RDMA_WRITE, 0, NULL, 0);

	b.memory[0] = 1;
	between.send_flags = is_mended ? IBV_SEND_FENCE : 0;
	CHECK(!post_shared(srq, entry(&b, 100, 8)));
	POSTS(&a, request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &word, 1));
	CHECK(!post(&a, between));
	POSTS(&a, request(&a, IBV_WR_SEND, 0, &word, 1));
	await(&a), await(&a);
}

/* Returns `a` with a second QP, which is connected to a second one of b's. */
static struct end second_connection(void)
{
	struct end own = a, peer = b;
	struct ibv_qp_init_attr init[] = { usual_qp(a.cq), usual_qp(b.cq) };

	use_qp(&own, &peer, ibv_create_qp(a.pd, &init[0]));
	use_qp(&peer, &own, ibv_create_qp(b.pd, &init[1]));
	connect_end(&own, IBV_MTU_1024);
	connect_end(&peer, IBV_MTU_1024);
	return own;
}

/* A fence does nothing for a READ of another QP. */
static void *forward(void *end)
{
	struct ibv_sge data = entry(end, 0, 64);
	struct ibv_send_wr write = request(end, IBV_WR_RDMA_WRITE, 100, &data, 1);

	write.send_flags |= IBV_SEND_FENCE;
	is_mended ? await(&a) : (void)0;
	POSTS(end, write);
	return NULL;
}

static void unfenced_other_qp(void)
{
	open_pair();
	struct end second = second_connection();
	struct ibv_sge data = entry(&a, 0, 64);

	POSTS(&a, request(&a, IBV_WR_RDMA_READ, 0, &data, 1));
	in_thread(forward, &second);
}

static void unfenced_across_nodes(void)
{
	open_remote();
	struct ibv_sge data = entry(&a, 0, 9000);

	CHECK(is_client || !post_recv(&a, 1, NULL, 0));
	if (is_client) {
		POSTS(&a, request(&a, IBV_WR_RDMA_READ, 0, &data, 1));
		is_mended ? await(&a) : (void)0;
		POSTS(&a, request(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 9000, &data, 1));
	}
	await(&a);
	barrier();
}

/* write-race */

/* Equal data does not race. */
static void race_in_batch(void)
{
	open_pair();
	struct end second = second_connection();
	struct ibv_qp_ex *qp = open_extended();
	struct ibv_sge data = entry(&a, 0, 64);

	a.memory[64] = !is_mended;
	ibv_wr_rdma_write(qp, a.peer.rkey, a.peer.memory + 60);
	ibv_wr_set_inline_data(qp, a.memory + 64, 8);
	CHECK(!CULPRIT(ibv_wr_complete(qp)));
	POSTS(&second, request(&second, IBV_WR_RDMA_WRITE, 0, &data, 1));
}

/* Immediate data tells the receiver that the WRITE has landed. */
static void *overwrite(void *end)
{
	struct ibv_sge data = entry(end, 64, 64);

	is_mended ? await(&b) : (void)0;
	POSTS(end, request(end, IBV_WR_RDMA_WRITE, 0, &data, 1));
	return NULL;
}

static void race_by_threads(void)
{
	open_pair();
	struct end second = second_connection();
	struct ibv_sge data = entry(&a, 0, 64);

	a.memory[64] = 1;
	CHECK(!post_recv(&b, 1, NULL, 0));
	POSTS(&a, request(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 0, &data, 1));
	in_thread(overwrite, &second);
}

/* An atomic after an unsignalled WRITE hands the bytes over. The two WRITEs have different MRs. */
static void race_through_two_mrs(void)
{
	open_pair();
	struct end second = second_connection();
	struct ibv_sge old = entry(&a, 0, 64), new = entry(&a, 64, 64), result = entry(&a, 128, 8);
	struct ibv_send_wr first = request(&a, IBV_WR_RDMA_WRITE, 0, &old, 1);

	second.peer.rkey = ibv_reg_mr(b.pd, b.memory, PAGE, ALL_RIGHTS)->rkey;
	a.memory[64] = 1;
	first.send_flags = 0;
	POSTS(&a, first);
	CHECK(!post(&a, request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 128, &result, 1)));
	while (is_mended && !*(volatile uint64_t *)(b.memory + 128))
		;
	POSTS(&second, request(&second, IBV_WR_RDMA_WRITE, 0, &new, 1));
}

/* Both nodes WRITE to the server's memory, the server through a QP that is connected to itself. */
static void race_across_nodes(void)
{
	open_remote();
	struct end own = a;
	struct ibv_qp_init_attr init = usual_qp(a.cq);
	struct ibv_sge data = entry(&a, 100, 8);

	own.peer = own.own;
	use_qp(&own, &own, ibv_create_qp(a.pd, &init));
	connect_end(&own, IBV_MTU_1024);
	a.memory[100] = is_client;
	for (int turn = 0; turn < 2; turn++) {
		struct end *end = is_client ? &a : &own;

		if (turn == is_client) {
			POSTS(end, request(end, IBV_WR_RDMA_WRITE, 0, &data, 1));
			is_mended ? await(end) : (void)0;
		}
		barrier();
	}
}

/* leak */

static void leak_at_exit(void)
{
	struct ibv_context *context = open_device();
	struct ibv_cq *cq = CULPRIT(ibv_create_cq(context, 8, NULL, NULL, 0));

	CHECK(cq && (!is_mended || !ibv_destroy_cq(cq)));
	exit(0);
}

static void leak_at_close(void)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = CULPRIT(ibv_alloc_pd(context));

	CHECK(pd && (!is_mended || !ibv_dealloc_pd(pd)) && !ibv_close_device(context));
}

static void *make_srq(void *srq)
{
	return *(void **)srq = CULPRIT(ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1, 0 } }));
}

static void leak_by_thread(void)
{
	struct ibv_srq *srq;

	CHECK((a.context = open_device()) && (a.pd = ibv_alloc_pd(a.context)));
	in_thread(make_srq, &srq);
	CHECK(!is_mended || (!ibv_destroy_srq(srq) && !ibv_dealloc_pd(a.pd)));
	exit(0);
}

static struct ibv_ah *last_ah;

static void clean_up(void)
{
	CHECK(!is_mended || (!ibv_destroy_ah(last_ah) && !ibv_dealloc_pd(a.pd)));
}

/* A handler of exit() may do the work, and a child need not destroy what it has inherited. */
static void leak_in_handler(void)
{
	atexit(clean_up);
	CHECK((a.context = open_device()) && (a.pd = ibv_alloc_pd(a.context)));
	CHECK((last_ah = CULPRIT(ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = 1 }))));
	fflush(stdout);
	if (!fork())
		is_mended = false;
	exit(0);
}

int main(int argc, char **argv)
{
#define NAMED(function) { #function, function }
	const struct check checks[] = {
		NAMED(reuse_after_sleep), NAMED(reuse_in_batch), NAMED(reuse_by_thread), NAMED(reuse_across_nodes),
		NAMED(deregister_read_sink), NAMED(deregister_shared_receive), NAMED(deregister_by_thread), NAMED(deregister_peers_target),
		NAMED(stale_read_sink), NAMED(stale_shared_receive), NAMED(stale_by_thread), NAMED(stale_peers_target),
		NAMED(stale_huge_page), NAMED(stale_hole),
		NAMED(unfenced_batch), NAMED(unfenced_atomic), NAMED(unfenced_other_qp), NAMED(unfenced_across_nodes),
		NAMED(race_in_batch), NAMED(race_by_threads), NAMED(race_through_two_mrs), NAMED(race_across_nodes),
		NAMED(leak_at_exit), NAMED(leak_at_close), NAMED(leak_by_thread), NAMED(leak_in_handler),
	};

	CHECK(argc >= 3);
	is_mended = !strcmp(argv[2], "mended");
	is_client = argc > 3;
	if (strstr(argv[1], "nodes") || strstr(argv[1], "peers"))
		open_link(is_client ? argv[3] : NULL);
	int status = run_check(2, argv, checks, COUNT(checks));

	/* Without the handlers of exit(), the objects that are left count as no leak. */
	fflush(stdout);
	_exit(status);
}
