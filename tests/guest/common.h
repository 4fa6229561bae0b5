/* What the guest's test programs share. They use only stock libibverbs. */
#pragma once

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The driver keeps one UAR for kernel clients. */
#define USER_UARS 1023
/* One process can have this many UARs. */
#define PROCESS_UARS (USER_UARS - 256)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define ALL_RIGHTS                                                                   \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | \
	 IBV_ACCESS_REMOTE_ATOMIC)

enum { MR_BYTES = 3 << 20, DEPTH = 256, MAX_SGE = 16, MAX_INLINE = 444, QKEY = 0x1234, GRH = 40 };

/* What the program is doing, for the report of a failure. */
static char doing[128];

#define CHECK(condition)                                                                        \
	do {                                                                                    \
		if (!(condition)) {                                                             \
			fprintf(stderr, "%s:%d: %s failed (%s; errno %d)\n", __FILE__, __LINE__, \
				#condition, doing, errno);                                      \
			exit(1);                                                                \
		}                                                                               \
	} while (0)

/* What one end tells the other. */
struct address {
	uint64_t memory;
	uint32_t rkey, qp;
	uint16_t lid;
	union ibv_gid gid;
};

struct end {
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *memory;
	struct address own, peer;
	/* The SLID of the peer's packets, which in another subnet is a router's. */
	uint16_t last_hop;
	bool is_roce;
};

static inline struct ibv_context *open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	ibv_free_device_list(devices);
	return context;
}

static inline struct ibv_qp_init_attr usual_qp(struct ibv_cq *cq)
{
	return (struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
					  .cap = { DEPTH, DEPTH, MAX_SGE, MAX_SGE, MAX_INLINE } };
}

/* On RoCE the second GID is the node's IPv4 address. */
static inline uint8_t gid_index(void)
{
	const char *index = getenv("GID_INDEX");
	return index ? atoi(index) : 1;
}

static inline struct end open_end(void)
{
	struct end end = { .context = open_device() };
	struct ibv_port_attr port;
	CHECK(end.context && !ibv_query_port(end.context, 1, &port));
	CHECK((end.channel = ibv_create_comp_channel(end.context)));
	CHECK((end.pd = ibv_alloc_pd(end.context)));
	CHECK((end.cq = ibv_create_cq(end.context, 2 * DEPTH, NULL, end.channel,
				      end.context->num_comp_vectors - 1)));
	struct ibv_qp_init_attr init = usual_qp(end.cq);
	CHECK((end.qp = ibv_create_qp(end.pd, &init)));
	CHECK((end.memory = calloc(1, MR_BYTES)));
	CHECK((end.mr = ibv_reg_mr(end.pd, end.memory, MR_BYTES, ALL_RIGHTS | IBV_ACCESS_MW_BIND)));
	end.own = (struct address){ (uintptr_t)end.memory, end.mr->rkey, end.qp->qp_num, port.lid, { { 0 } } };
	end.is_roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
	CHECK(!ibv_query_gid(end.context, 1, end.is_roce ? gid_index() : 0, &end.own.gid));
	return end;
}

static inline int enter(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

/* The ACK timeout is about a second, unless packets are going to be lost. */
static inline uint8_t ack_timeout(void)
{
	const char *exponent = getenv("ACK_TIMEOUT");
	return exponent ? atoi(exponent) : 18;
}

/* The SA knows the router that leads to a peer in another subnet. */
static inline struct ibv_ah_attr routed_path(const struct end *end)
{
	char own[INET6_ADDRSTRLEN], peer[INET6_ADDRSTRLEN], command[256];
	unsigned lid;
	snprintf(command, sizeof(command), "saquery -p --sgid-to-dgid %s-%s | sed -n 's/.*dlid\\.*//p'",
		 inet_ntop(AF_INET6, &end->own.gid, own, sizeof(own)),
		 inet_ntop(AF_INET6, &end->peer.gid, peer, sizeof(peer)));
	FILE *answer = popen(command, "r");
	CHECK(answer && fscanf(answer, "%u", &lid) == 1 && !pclose(answer));
	return (struct ibv_ah_attr){ { end->peer.gid, 0, 0, 64, 0 }, lid, .sl = 3, .is_global = 1, .port_num = 1 };
}

/* Takes the QP from any state to RTS. Its PSNs wrap within the first few packets. */
static inline void connect_end(struct end *end, enum ibv_mtu mtu)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_RIGHTS,
		.path_mtu = mtu, .dest_qp_num = end->peer.qp, .rq_psn = 0xfffff0, .sq_psn = 0xfffff0,
		.ah_attr = { .dlid = end->peer.lid, .sl = 3, .port_num = 1 }, .max_rd_atomic = 16,
		.max_dest_rd_atomic = 16, .min_rnr_timer = 12, .timeout = ack_timeout(), .retry_cnt = 7,
		.rnr_retry = 7, .qkey = QKEY,
	};
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			IBV_QP_MAX_QP_RD_ATOMIC,
	};
	const int reliable = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER | IBV_QP_TIMEOUT |
			     IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	int own = ~IBV_QP_QKEY;

	attr.ah_attr.is_global = end->is_roce;
	if (end->is_roce)
		attr.ah_attr.grh = (struct ibv_global_route){ end->peer.gid, 0, gid_index(), 64, 0 };
	else if (end->peer.gid.global.subnet_prefix &&
		 end->peer.gid.global.subnet_prefix != end->own.gid.global.subnet_prefix)
		attr.ah_attr = routed_path(end);
	end->last_hop = attr.ah_attr.dlid;
	if (end->qp->qp_type == IBV_QPT_UC)
		own &= ~reliable;
	if (end->qp->qp_type == IBV_QPT_UD)
		own = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN;
	CHECK(!enter(end->qp, IBV_QPS_RESET));
	for (size_t step = 0; step < COUNT(masks); step++, attr.qp_state++)
		CHECK(!ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | (masks[step] & own)));
}

static inline struct ibv_sge entry(const struct end *end, size_t offset, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)end->memory + offset, length, end->mr->lkey };
}

/* A signalled request for the peer's memory at an offset. As an atomic it adds 1. */
static inline struct ibv_send_wr request(const struct end *end, enum ibv_wr_opcode opcode,
					 size_t offset, struct ibv_sge *list, int entries)
{
	struct ibv_send_wr wr = { .wr_id = 1, .sg_list = list, .num_sge = entries, .opcode = opcode,
				  .send_flags = IBV_SEND_SIGNALED };
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
		wr.wr.atomic.remote_addr = end->peer.memory + offset;
		wr.wr.atomic.rkey = end->peer.rkey;
		wr.wr.atomic.compare_add = 1;
	} else {
		wr.wr.rdma.remote_addr = end->peer.memory + offset;
		wr.wr.rdma.rkey = end->peer.rkey;
	}
	return wr;
}

static inline int post(struct end *end, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad = NULL;
	int error = ibv_post_send(end->qp, &wr, &bad);
	CHECK(!error || bad == &wr);
	return error;
}

static inline int post_recv(struct end *end, uint64_t id, struct ibv_sge *list, int entries)
{
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = list, .num_sge = entries }, *bad = NULL;
	int error = ibv_post_recv(end->qp, &wr, &bad);
	CHECK(!error || bad == &wr);
	return error;
}

/* Waits for the next completion, which must have this id and status. */
static inline struct ibv_wc expect(struct end *end, uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc wc;
	int taken;
	while (!(taken = ibv_poll_cq(end->cq, 1, &wc)))
		;
	CHECK(taken == 1);
	if (wc.status != status)
		fprintf(stderr, "request %lu ended with: %s\n", wc.wr_id, ibv_wc_status_str(wc.status));
	CHECK(wc.status == status);
	CHECK(wc.wr_id == id && wc.qp_num == end->qp->qp_num);
	return wc;
}
