/*
 * Checks every byte of every operation, and the bytes around it, at every MTU.
 * With no argument it is the responder, and waits on TCP port 18515. With a host it is the requester.
 */
#include "moves.h"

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
