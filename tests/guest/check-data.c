/*
 * Checks every byte of every operation, and the bytes around it, at every MTU.
 * With no argument it is the responder, and waits on TCP port 18515. With a host it is the requester.
 */
#include "link.h"

enum { GUARD = 16, UNTOUCHED = 0xee };
enum shape { ONE_ENTRY, MANY_ENTRIES, INLINE };

static bool is_requester;
static uint8_t expected[MR_BYTES];
static unsigned cases;

/* Cuts a message into uneven entries, some of them empty, with a gap after each. */
static int lay_out(const struct end *end, struct ibv_sge *list, size_t offset, size_t length,
		   bool many)
{
	int entries = many ? MAX_SGE : 1;
	for (int i = 0; i < entries; i++) {
		size_t part = i == entries - 1 ? length : length * ((i + is_requester) % 4) / 11;
		list[i] = entry(end, offset, part);
		offset += part + 3;
		length -= part;
	}
	return entries;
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
	barrier();
	if (!is_requester && (is_send || has_immediate)) {
		struct ibv_wc wc = expect(end, cases, IBV_WC_SUCCESS);
		CHECK(wc.opcode == (is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM));
		CHECK(wc.byte_len == length);
		CHECK(end->is_roce || (wc.slid == end->last_hop && wc.sl == 3));
		/* Soft-RoCE reports the IP header of a connection's packets too. */
		if (end->is_roce)
			wc.wc_flags &= ~IBV_WC_GRH;
		CHECK(wc.wc_flags == (has_immediate ? IBV_WC_WITH_IMM : 0));
		CHECK(!has_immediate || ntohl(wc.imm_data) == cases);
	}
	CHECK(!memcmp(end->memory + start, expected + start, span));
}

/* One unsignalled chain, in which each atomic must see the one before it. */
static void check_atomics(struct end *end)
{
	enum { STEPS = 99 };
	const uint64_t step = 0x0123456789abcdef;
	uint64_t *words = (uint64_t *)end->memory, value = 0;
	struct ibv_send_wr wrs[STEPS], *bad;
	struct ibv_sge list[STEPS];
	uint64_t before[STEPS];

	snprintf(doing, sizeof(doing), "atomics");
	for (int i = 0; i < STEPS; i++) {
		bool adds = i % 3 == 0, matches = i % 3 == 1;
		list[i] = entry(end, 8 * i, 8);
		wrs[i] = request(end, adds ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP, 8, &list[i], 1);
		wrs[i].wr.atomic.compare_add = adds ? step : matches ? value : ~value;
		wrs[i].wr.atomic.swap = value * 31 + i;
		wrs[i].next = i + 1 < STEPS ? &wrs[i + 1] : NULL;
		wrs[i].send_flags = wrs[i].next ? 0 : IBV_SEND_SIGNALED;
		before[i] = value;
		value = adds ? value + step : matches ? value * 31 + i : value;
	}
	memset(words, 0, sizeof(before));
	barrier();
	if (is_requester) {
		CHECK(!ibv_post_send(end->qp, wrs, &bad));
		CHECK(expect(end, 1, IBV_WC_SUCCESS).opcode == IBV_WC_COMP_SWAP);
		CHECK(!memcmp(words, before, sizeof(before)));
	}
	barrier();
	CHECK(is_requester || (words[0] == 0 && words[1] == value && words[2] == 0));
}

int main(int argc, char **argv)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE,
					       IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ };
	struct end end = open_end();
	size_t page = 8192 - (uintptr_t)end.memory % 4096;

	is_requester = argc > 1;
	open_link(is_requester ? argv[1] : NULL);
	exchange(&end.own, &end.peer, sizeof(end.own));
	for (enum ibv_mtu code = IBV_MTU_256; code <= IBV_MTU_4096; code++) {
		size_t mtu = 128 << code;
		size_t lengths[] = { 0, 1, 28, 29, 220, MAX_INLINE, mtu - 1, mtu, mtu + 1, 2 * mtu + 1, 70001 };
		connect_end(&end, code);
		for (size_t op = 0; op < COUNT(opcodes); op++) {
			for (size_t i = 0; i < COUNT(lengths); i++) {
				check_move(&end, opcodes[op], ONE_ENTRY, page, lengths[i]);
				check_move(&end, opcodes[op], ONE_ENTRY, page - 5, lengths[i]);
				check_move(&end, opcodes[op], MANY_ENTRIES, page - 101, lengths[i]);
				if (lengths[i] <= MAX_INLINE && opcodes[op] != IBV_WR_RDMA_READ)
					check_move(&end, opcodes[op], INLINE, page - 1, lengths[i]);
			}
			check_move(&end, opcodes[op], MANY_ENTRIES, page + 1, MR_BYTES - 16384);
		}
		check_atomics(&end);
	}
	barrier();
	printf("%u cases intact\n", cases);
	return 0;
}
