/* What a program sees of fault rules. A check that needs a rule says "ready", and waits for it. */
#include <fcntl.h>
#include <unistd.h>

#include "pair.h"

static void say_ready(void)
{
	CHECK(write(STDOUT_FILENO, "ready\n", 6) == 6);
}

/* Takes events until one of this type comes. Those of the ports come when they like. */
static void await_event(struct end *end, enum ibv_event_type type)
{
	struct ibv_async_event event;
	do {
		CHECK(!ibv_get_async_event(end->context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
}

/* A program that sleeps is woken when its device dies, and gets every request back. */
static void flushed(void)
{
	open_pair();
	struct ibv_sge word = entry(&a, 0, 8);
	struct ibv_send_wr send = request(&a, IBV_WR_SEND, 0, &word, 1);
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *context;

	/* b has no receive, so the sends wait for ever. */
	for (send.wr_id = 1, send.send_flags = 0; send.wr_id <= 2; send.wr_id++)
		CHECK(!post(&a, send));
	CHECK(!post_recv(&a, 3, &word, 1) && !ibv_req_notify_cq(a.cq, 0));
	say_ready();

	CHECK(!ibv_get_cq_event(a.channel, &cq, &context) && !ibv_req_notify_cq(a.cq, 0));
	for (uint64_t id = 1; id <= 3; id++)
		expect(&a, id, IBV_WC_WR_FLUSH_ERR);
	CHECK(ibv_poll_cq(a.cq, 1, &wc) == -EIO && post(&a, send) == EIO);
	await_event(&a, IBV_EVENT_DEVICE_FATAL);
}

/* The rules are in tests/vm/faults.rs. */
static void chosen(void)
{
	open_pair();
	struct ibv_qp_init_attr init = usual_qp(a.cq);
	CHECK(!ibv_reg_mr(a.pd, a.memory, 8, 0) && errno == EPERM);
	CHECK(ibv_reg_mr(a.pd, a.memory, 8, 0));
	CHECK(!ibv_create_qp(a.pd, &init) && errno == ENOSPC);
	access_b(IBV_WR_RDMA_READ, b.own.rkey, b.own.memory, IBV_WC_SUCCESS);
	access_b(IBV_WR_RDMA_READ, b.own.rkey, b.own.memory, IBV_WC_GENERAL_ERR);
	say_ready();
	await_event(&a, IBV_EVENT_QP_ACCESS_ERR);
}

/* The driver's watchdog delivers an event whose interrupt is lost. */
static void interrupt(void)
{
	struct ibv_cq *cq;
	void *context;
	open_pair();
	CHECK(!ibv_req_notify_cq(a.cq, 0));
	access_b(IBV_WR_RDMA_READ, b.own.rkey, b.own.memory, IBV_WC_SUCCESS);
	CHECK(!ibv_get_cq_event(a.channel, &cq, &context));
}

/* Takes a QP in RTS to a peer at `lid`, with port 1's loopback as its alternate path. */
static void set_paths(struct end *end, uint8_t port, uint16_t lid)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_SQD, .port_num = port, .ah_attr = { .dlid = lid, .port_num = port },
		.timeout = 12, .alt_port_num = 1, .alt_timeout = 14, .path_mig_state = IBV_MIG_REARM,
		.alt_ah_attr = { .dlid = end->own.lid, .port_num = 1 },
	};
	CHECK(!enter(end->qp, IBV_QPS_SQD));
	CHECK(!ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_AV | IBV_QP_TIMEOUT));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
}

/* A connection between the two ports of one HCA outlives the second's link. */
static void migration(void)
{
	struct ibv_qp_init_attr init;
	struct ibv_port_attr second;
	struct ibv_qp_attr attr;

	open_pair();
	CHECK(!ibv_query_port(a.context, 2, &second));
	set_paths(&a, 1, second.lid);
	set_paths(&b, 2, a.own.lid);
	access_b(IBV_WR_RDMA_READ, b.own.rkey, b.own.memory, IBV_WC_SUCCESS);
	CHECK(!ibv_query_qp(b.qp, &attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE, &init));
	CHECK(attr.path_mig_state == IBV_MIG_ARMED && attr.port_num == 2);
	CHECK(attr.alt_port_num == 1 && attr.alt_timeout == 14 && attr.alt_ah_attr.dlid == a.own.lid);
	say_ready();

	await_event(&a, IBV_EVENT_PORT_ERR);
	access_b(IBV_WR_RDMA_READ, b.own.rkey, b.own.memory, IBV_WC_SUCCESS);
	await_event(&a, IBV_EVENT_PATH_MIG);
	await_event(&b, IBV_EVENT_PATH_MIG);
	CHECK(!ibv_query_qp(b.qp, &attr, IBV_QP_PORT | IBV_QP_PATH_MIG_STATE, &init));
	CHECK(attr.path_mig_state == IBV_MIG_MIGRATED && attr.port_num == 1);
}

/* Makes one object of each kind, and prints how many it could not. */
static void objects(void)
{
	static char memory[8192];
	struct ibv_context *context = open_device();
	if (!context) {
		puts("1");
		return;
	}
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 100, NULL, NULL, 0);
	struct ibv_qp_init_attr init = usual_qp(cq);
	struct ibv_xrcd *xrcd = ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){
		IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT });
	CHECK(pd && xrcd);
	int failed = !cq;
	failed += !ibv_reg_mr(pd, memory, sizeof(memory), ALL_RIGHTS);
	failed += !ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	failed += !ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 100, 1, 0 } });
	failed += !ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 });
	failed += cq && !ibv_create_qp(pd, &init);
	failed += !ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd });
	printf("%d\n", failed);
}

static struct range {
	uint64_t *words;
	size_t count;
} own[16];
static size_t ranges;

static void *lend(struct ibv_pd *pd, void *context, size_t size, size_t alignment, uint64_t type)
{
	(void)pd, (void)context, (void)type;
	own[ranges] = (struct range){ aligned_alloc(alignment, size), size / 8 };
	return own[ranges++].words;
}

static void keep(struct ibv_pd *pd, void *context, void *memory, uint64_t type)
{
	(void)pd, (void)context, (void)memory, (void)type;
}

/* Writes noise over its own rings and UARs, until the file `enough` exists. */
static void scribble(void)
{
	char line[512];
	open_pair();
	struct ibv_pd *parent = ibv_alloc_parent_domain(a.context, &(struct ibv_parent_domain_init_attr){
		.pd = a.pd, .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS, .alloc = lend, .free = keep });
	CHECK(parent);
	struct ibv_qp_init_attr init = usual_qp(a.cq);
	use_qp(&a, &b, ibv_create_qp(parent, &init));
	FILE *maps = fopen("/proc/self/maps", "r");
	while (fgets(line, sizeof(line), maps))
		if (strstr(line, " -w-s ") && strstr(line, "uverbs"))
			own[ranges++] = (struct range){ (uint64_t *)strtoul(line, NULL, 16), 512 };
	CHECK(ranges == 5);
	say_ready();

	/* Pure noise would seldom be a doorbell, so half of it has the right count for its place. */
	for (uint64_t lap = 0; access("enough", F_OK); lap++) {
		reconnect();
		for (size_t i = 0; i < ranges; i++) {
			for (size_t word = 0; word < own[i].count && word < 512; word++) {
				uint64_t noise = (uint64_t)mrand48() << 32 | (uint32_t)mrand48();
				uint64_t count = (lap * 256 + word) & 0xfff, queue = a.qp->qp_num + noise % 9 - 4;
				if (i > 0 && lap % 2)
					noise = (1 + noise % 5) << 60 | count << 48 | queue << 24 | noise % 64;
				else if (i > 0 && word == 0)
					noise %= 8;
				((volatile uint64_t *)own[i].words)[word] = noise;
			}
		}
		usleep(20000);
	}
}

/* Uses each kind of object, and gives all back, for tools that look for misuse of memory. */
static void tidy(void)
{
	struct ibv_device_attr_ex device;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	struct ibv_cq *cq;
	void *context;

	open_pair();
	struct ibv_sge from = entry(&a, 0, 100), to = entry(&b, 0, 100);
	struct ibv_srq *srq = ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1, 0 } });
	struct ibv_mw *mw = ibv_alloc_mw(a.pd, IBV_MW_TYPE_1);
	struct ibv_ah *ah = ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .dlid = a.own.lid, .port_num = 1 });
	CHECK(srq && mw && ah && !ibv_resize_cq(a.cq, 4 * DEPTH) && !ibv_req_notify_cq(b.cq, 0));
	CHECK(!ibv_query_device_ex(a.context, NULL, &device) && device.orig_attr.max_qp > 0);
	CHECK(!ibv_query_qp(a.qp, &attr, IBV_QP_STATE, &init) && attr.qp_state == IBV_QPS_RTS);
	memset(a.memory, 7, 100);
	CHECK(!post_recv(&b, 2, &to, 1) && !post(&a, request(&a, IBV_WR_SEND, 0, &from, 1)));
	CHECK(!ibv_get_cq_event(b.channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
	CHECK(expect(&b, 2, IBV_WC_SUCCESS).byte_len == 100 && b.memory[99] == 7);
	expect(&a, 1, IBV_WC_SUCCESS);
	access_b(IBV_WR_RDMA_WRITE, 0, 0, IBV_WC_REM_ACCESS_ERR);

	CHECK(!ibv_destroy_srq(srq) && !ibv_dealloc_mw(mw) && !ibv_destroy_ah(ah));
	for (struct end *end = &a; end; end = end == &a ? &b : NULL) {
		CHECK(!ibv_destroy_qp(end->qp) && !ibv_dereg_mr(end->mr) && !ibv_destroy_cq(end->cq));
		CHECK(!ibv_dealloc_pd(end->pd) && !ibv_destroy_comp_channel(end->channel));
		CHECK(!ibv_close_device(end->context));
		free(end->memory);
	}
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "flushed", flushed }, { "chosen", chosen }, { "interrupt", interrupt }, { "tidy", tidy },
		{ "migration", migration }, { "objects", objects }, { "scribble", scribble },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
