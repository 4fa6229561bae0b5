/*
 * Connects by rdma_cm, after one rejection, checks every byte of iWARP's operations, and disconnects.
 * With no argument it is the passive side. With a host it is the active side, and the requester.
 */
#include <rdma/rdma_cma.h>

#include "moves.h"

/* These are siw's limits. */
enum { SGES = 6, INLINE_BYTES = 64 };
static const char refusal[] = "not yet";
static struct rdma_event_channel *channel;

/* Waits for an event of this type, copies its private data, and returns its id. */
static struct rdma_cm_id *await(enum rdma_cm_event_type type, void *data, size_t length)
{
	struct rdma_cm_event *event;
	CHECK(!rdma_get_cm_event(channel, &event));
	snprintf(doing, sizeof(doing), "%s, status %d", rdma_event_str(event->event), event->status);
	CHECK(event->event == type);
	struct rdma_cm_id *id = event->id;
	if (length) {
		CHECK(event->param.conn.private_data_len == length);
		memcpy(data, event->param.conn.private_data, length);
	}
	CHECK(!rdma_ack_cm_event(event));
	return id;
}

/* Gives `id` a QP, and returns what its end offers. */
static struct rdma_conn_param equip(struct end *end, struct rdma_cm_id *id)
{
	end->context = id->verbs;
	CHECK(id->verbs->device->transport_type == IBV_TRANSPORT_IWARP);
	CHECK((end->pd = ibv_alloc_pd(id->verbs)));
	CHECK((end->cq = ibv_create_cq(id->verbs, 2 * DEPTH, NULL, NULL, 0)));
	struct ibv_qp_init_attr init = usual_qp(end->cq);
	init.cap = (struct ibv_qp_cap){ DEPTH, DEPTH, SGES, SGES, INLINE_BYTES };
	CHECK(!rdma_create_qp(id, end->pd, &init));
	end->qp = id->qp;
	CHECK((end->mr = ibv_reg_mr(end->pd, end->memory, MR_BYTES, ALL_RIGHTS & ~IBV_ACCESS_REMOTE_ATOMIC)));
	end->own = (struct address){ .memory = (uintptr_t)end->memory, .rkey = end->mr->rkey };
	return (struct rdma_conn_param){ &end->own, sizeof(end->own), .responder_resources = 4,
					 .initiator_depth = 4 };
}

static void dismantle(struct end *end, struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	CHECK(!ibv_dereg_mr(end->mr) && !ibv_destroy_cq(end->cq) && !ibv_dealloc_pd(end->pd));
	CHECK(!rdma_destroy_id(id));
}

static struct rdma_cm_id *request_connection(struct end *end, struct sockaddr *address)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(id, NULL, address, 60000));
	await(RDMA_CM_EVENT_ADDR_RESOLVED, NULL, 0);
	CHECK(!rdma_resolve_route(id, 60000));
	await(RDMA_CM_EVENT_ROUTE_RESOLVED, NULL, 0);
	struct rdma_conn_param offer = equip(end, id);
	CHECK(!rdma_connect(id, &offer));
	return id;
}

static struct rdma_cm_id *be_active(struct end *end, const char *node)
{
	char host[64], answer[sizeof(refusal)];
	struct rdma_addrinfo *found;
	snprintf(host, sizeof(host), "%s-ib", node);
	CHECK(!rdma_getaddrinfo(host, "7471", NULL, &found));
	barrier();
	request_connection(end, found->ai_dst_addr);
	dismantle(end, await(RDMA_CM_EVENT_REJECTED, answer, sizeof(answer)));
	CHECK(!strcmp(answer, refusal));
	request_connection(end, found->ai_dst_addr);
	return await(RDMA_CM_EVENT_ESTABLISHED, &end->peer, sizeof(end->peer));
}

static struct rdma_cm_id *be_passive(struct end *end)
{
	struct sockaddr_in any = { .sin_family = AF_INET, .sin_port = htons(7471) };
	struct rdma_cm_id *listener, *id;
	CHECK(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&any) && !rdma_listen(listener, 2));
	barrier();
	id = await(RDMA_CM_EVENT_CONNECT_REQUEST, &end->peer, sizeof(end->peer));
	CHECK(!rdma_reject(id, refusal, sizeof(refusal)) && !rdma_destroy_id(id));
	id = await(RDMA_CM_EVENT_CONNECT_REQUEST, &end->peer, sizeof(end->peer));
	struct rdma_conn_param offer = equip(end, id);
	CHECK(!rdma_accept(id, &offer) && !rdma_destroy_id(listener));
	return await(RDMA_CM_EVENT_ESTABLISHED, NULL, 0);
}

int main(int argc, char **argv)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	/* With an MTU of 9000, a payload of 8924 to 8940 bytes fills an FPDU. */
	const size_t lengths[] = { 0, 1, 2, 3, 4, 29, INLINE_BYTES, 4095, 4096, 4097, 8923, 8924, 8925, 8928,
				   8929, 8936, 8937, 8940, 8941, 17881, 70001 };
	struct end end = { .memory = calloc(1, MR_BYTES) };
	size_t page = 8192 - (uintptr_t)end.memory % 4096;

	is_requester = argc > 1;
	many_entries = SGES;
	CHECK(end.memory && (channel = rdma_create_event_channel()));
	open_link(is_requester ? argv[1] : NULL);
	struct rdma_cm_id *id = is_requester ? be_active(&end, argv[1]) : be_passive(&end);
	for (size_t op = 0; op < COUNT(opcodes); op++) {
		bool is_read = opcodes[op] == IBV_WR_RDMA_READ;
		enum shape widest = is_read ? ONE_ENTRY : MANY_ENTRIES;
		for (size_t i = 0; i < COUNT(lengths); i++) {
			check_move(&end, opcodes[op], ONE_ENTRY, page, lengths[i]);
			check_move(&end, opcodes[op], ONE_ENTRY, page - 5, lengths[i]);
			check_move(&end, opcodes[op], widest, page - 101, lengths[i]);
			if (lengths[i] <= INLINE_BYTES && !is_read)
				check_move(&end, opcodes[op], INLINE, page - 1, lengths[i]);
		}
		check_move(&end, opcodes[op], widest, page + 1, MR_BYTES - 16384);
	}

	struct ibv_sge unused = entry(&end, 0, 1);
	CHECK(!post_recv(&end, 2, &unused, 1));
	barrier();
	CHECK(!is_requester || !rdma_disconnect(id));
	await(RDMA_CM_EVENT_DISCONNECTED, NULL, 0);
	expect(&end, 2, IBV_WC_WR_FLUSH_ERR);
	barrier();
	dismantle(&end, id);
	printf("%u cases intact\n", cases);
	return 0;
}
