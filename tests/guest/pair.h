/* Two ends in one process, and the choice of a check by its name. */
#pragma once

#include "common.h"

static struct end a, b;

static inline void reconnect(void)
{
	connect_end(&a, IBV_MTU_1024);
	connect_end(&b, IBV_MTU_1024);
}

static inline void open_pair(void)
{
	a = open_end();
	b = open_end();
	a.peer = b.own;
	b.peer = a.own;
	reconnect();
}

static inline bool is_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds) == 1;
}

static inline void expect_event(struct end *end, enum ibv_event_type type, void *object)
{
	struct ibv_async_event event;
	CHECK(!ibv_get_async_event(end->context, &event));
	CHECK(event.event_type == type && (void *)event.element.qp == object);
	ibv_ack_async_event(&event);
}

/* Gives an end another QP. Call reconnect() next. */
static inline void use_qp(struct end *end, struct end *peer, struct ibv_qp *qp)
{
	CHECK(qp);
	end->qp = qp;
	end->own.qp = peer->peer.qp = qp->qp_num;
}

static inline void open_pair_of(enum ibv_qp_type type)
{
	open_pair();
	struct ibv_qp_init_attr init[] = { usual_qp(a.cq), usual_qp(b.cq) };
	init[0].qp_type = init[1].qp_type = type;
	use_qp(&a, &b, ibv_create_qp(a.pd, &init[0]));
	use_qp(&b, &a, ibv_create_qp(b.pd, &init[1]));
	reconnect();
}

/* Runs an operation on 8 bytes of b's, and connects again if it is meant to fail. */
static inline void access_b(enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t address,
			    enum ibv_wc_status status)
{
	struct ibv_sge word = entry(&a, 0, 8);
	struct ibv_send_wr wr = request(&a, opcode, 0, &word, 1);
	wr.wr.rdma.remote_addr = address;
	wr.wr.rdma.rkey = rkey;
	CHECK(!post(&a, wr));
	expect(&a, 1, status);
	if (status != IBV_WC_SUCCESS)
		reconnect();
}

struct check {
	const char *name;
	void (*run)(void);
};

static inline int run_check(int argc, char **argv, const struct check *checks, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		if (argc == 2 && !strcmp(argv[1], checks[i].name)) {
			checks[i].run();
			return 0;
		}
	}
	fprintf(stderr, "no such check\n");
	return 2;
}
