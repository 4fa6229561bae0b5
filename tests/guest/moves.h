/* One operation between two ends, after which both check its bytes and the bytes around it. */
#pragma once

#include "link.h"

enum { GUARD = 16, UNTOUCHED = 0xee };
enum shape { ONE_ENTRY, MANY_ENTRIES, INLINE };

static bool is_requester;
static uint8_t expected[MR_BYTES];
static unsigned cases;
static int many_entries = MAX_SGE;

/* Cuts a message into uneven entries, some of them empty, with a gap after each. */
static int lay_out(const struct end *end, struct ibv_sge *list, size_t offset, size_t length,
		   bool many)
{
	int entries = many ? many_entries : 1;
	for (int i = 0; i < entries; i++) {
		size_t part = i == entries - 1 ? length : length * ((i + is_requester) % 4) / 11;
		list[i] = entry(end, offset, part);
		offset += part + 3;
		length -= part;
	}
	return entries;
}

/* siw's kernel panics if it sends a message with an empty entry. */
static int drop_empty(struct ibv_sge *list, int entries)
{
	int kept = 0;
	for (int i = 0; i < entries; i++)
		if (list[i].length)
			list[kept++] = list[i];
	return kept ? kept : 1;
}

/* Writes this case's message into the entries of an image of the MR. */
static void fill(uint8_t *image, const struct end *end, const struct ibv_sge *list, int entries)
{
	uint32_t state = cases;
	for (int i = 0; i < entries; i++) {
		uint8_t *bytes = image + (list[i].addr - (uintptr_t)end->memory);
		for (uint32_t at = 0; at < list[i].length; at++)
			bytes[at] = (state = state * 1664525 + 1013904223) >> 24;
	}
}

static void check_move(struct end *end, enum ibv_wr_opcode opcode, enum shape shape, size_t offset,
		       size_t length)
{
	bool is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
	bool has_immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	bool is_iwarp = end->context->device->transport_type == IBV_TRANSPORT_IWARP;
	bool is_source = is_requester != (opcode == IBV_WR_RDMA_READ);
	size_t start = offset - GUARD, span = length + 3 * MAX_SGE + 2 * GUARD;
	struct ibv_sge list[MAX_SGE];
	int entries = lay_out(end, list, offset, length, shape != ONE_ENTRY && (is_requester || is_send));

	cases++;
	snprintf(doing, sizeof(doing), "opcode %d, shape %d, %zu bytes at %zu", opcode, shape, length, offset);
	memset(expected + start, UNTOUCHED, span);
	memset(end->memory + start, UNTOUCHED, span);
	fill(expected, end, list, entries);
	if (is_source)
		memcpy(end->memory + start, expected + start, span);
	if (!is_requester && (is_send || has_immediate))
		CHECK(!post_recv(end, cases, list, is_send ? entries : 0));
	barrier();

	if (is_requester) {
		if (!strncmp(end->context->device->name, "siw", 3))
			entries = drop_empty(list, entries);
		struct ibv_send_wr wr = request(end, opcode, offset, list, entries);
		wr.imm_data = htonl(cases);
		wr.send_flags |= shape == INLINE ? IBV_SEND_INLINE : 0;
		for (int i = 0; shape == INLINE && i < entries; i++)
			list[i].lkey = 0;
		CHECK(!post(end, wr));
		struct ibv_wc wc = expect(end, 1, IBV_WC_SUCCESS);
		CHECK(wc.opcode == (is_send ? IBV_WC_SEND : is_source ? IBV_WC_RDMA_WRITE : IBV_WC_RDMA_READ));
		CHECK(is_source || wc.byte_len == length);
	}
	if (is_requester && is_iwarp && opcode == IBV_WR_RDMA_WRITE) {
		/* On iWARP only a later READ shows that a WRITE has been placed. */
		struct ibv_sge first = entry(end, 0, 1);
		CHECK(!post(end, request(end, IBV_WR_RDMA_READ, 0, &first, 1)));
		expect(end, 1, IBV_WC_SUCCESS);
	}
	barrier();
	if (!is_requester && (is_send || has_immediate)) {
		struct ibv_wc wc = expect(end, cases, IBV_WC_SUCCESS);
		CHECK(wc.opcode == (is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM));
		CHECK(wc.byte_len == length);
		CHECK(end->is_roce || is_iwarp || (wc.slid == end->last_hop && wc.sl == 3));
		/* Soft-RoCE reports the IP header of a connection's packets too. */
		if (end->is_roce)
			wc.wc_flags &= ~IBV_WC_GRH;
		CHECK(wc.wc_flags == (has_immediate ? IBV_WC_WITH_IMM : 0));
		CHECK(!has_immediate || ntohl(wc.imm_data) == cases);
	}
	CHECK(!memcmp(end->memory + start, expected + start, span));
}
