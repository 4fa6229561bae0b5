/* Checks of MRs and MWs. The argument names the check. */
#define _GNU_SOURCE
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

#define WRITE IBV_WR_RDMA_WRITE
#define READ IBV_WR_RDMA_READ
#define OK IBV_WC_SUCCESS
#define DENIED IBV_WC_REM_ACCESS_ERR

static uint8_t *map(size_t length, int protection, int flags)
{
	void *memory = mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	CHECK(memory != MAP_FAILED);
	return memory;
}

static void mws(void)
{
	open_pair();
	uint64_t start = b.own.memory + 4096;
	struct ibv_mw *one = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1), *two = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2);
	struct ibv_mw_bind bind = { 5, IBV_SEND_SIGNALED, { b.mr, start, 8, IBV_ACCESS_REMOTE_READ } };
	CHECK(one && two && !ibv_alloc_mw(b.pd, 3) && errno == EINVAL);

	uint32_t old = one->rkey;
	CHECK(!ibv_bind_mw(b.qp, one, &bind) && one->rkey == ibv_inc_rkey(old));
	CHECK(expect(&b, 5, OK).opcode == IBV_WC_BIND_MW);
	access_b(READ, one->rkey, start, OK);
	access_b(READ, old, start, DENIED);
	access_b(WRITE, one->rkey, start, DENIED);
	CHECK(ibv_dereg_mr(b.mr) == EBUSY);
	CHECK(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0) && errno == EBUSY);
	bind.bind_info.length = MR_BYTES;
	CHECK(!ibv_bind_mw(b.qp, one, &bind));
	expect(&b, 5, IBV_WC_MW_BIND_ERR);
	reconnect();

	struct ibv_send_wr wr = request(&b, IBV_WR_BIND_MW, 0, NULL, 0);
	wr.bind_mw.mw = one;
	CHECK(post(&b, wr) == EINVAL);
	wr.bind_mw.mw = two;
	wr.bind_mw.rkey = ibv_inc_rkey(two->rkey);
	wr.bind_mw.bind_info = (struct ibv_mw_bind_info){ b.mr, start, 8, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED };
	CHECK(!post(&b, wr));
	expect(&b, 1, OK);
	a.memory[0] = 7;
	access_b(WRITE, wr.bind_mw.rkey, 0, OK);
	CHECK(b.memory[4096] == 7);
	struct ibv_send_wr send = request(&a, IBV_WR_SEND_WITH_INV, 0, NULL, 0);
	send.invalidate_rkey = wr.bind_mw.rkey;
	CHECK(!post_recv(&b, 6, NULL, 0) && !post(&a, send));
	expect(&a, 1, OK);
	struct ibv_wc wc = expect(&b, 6, OK);
	CHECK(wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == wr.bind_mw.rkey);
	access_b(WRITE, wr.bind_mw.rkey, 0, DENIED);

	/* The process ends with this MW bound, and must leave nothing behind. */
	CHECK(!ibv_dealloc_mw(one) && !post(&b, wr));
	expect(&b, 1, OK);
}

static void addresses(void)
{
	open_pair();
	uint8_t *memory = map(3 * 4096, PROT_READ | PROT_WRITE, 0);
	const uint64_t iovas[] = { 16, 0xffffffffffff0010, (1ull << 40) + 4096 + 16 };

	for (size_t i = 0; i <= COUNT(iovas); i++) {
		bool zero_based = i == COUNT(iovas);
		uint64_t iova = zero_based ? 0 : iovas[i];
		struct ibv_mr *mr = zero_based ? ibv_reg_mr(b.pd, memory + 16, 8192, ALL_RIGHTS | IBV_ACCESS_ZERO_BASED) :
						 ibv_reg_mr_iova(b.pd, memory + 16, 8192, iova, ALL_RIGHTS);
		CHECK(mr);
		a.memory[7] = i + 1;
		access_b(WRITE, mr->rkey, iova + 8184, OK);
		CHECK(memory[16 + 8191] == i + 1);
		access_b(WRITE, mr->rkey, iova + 8185, DENIED);
		access_b(WRITE, mr->rkey, iova - 1, DENIED);
		access_b(WRITE, mr->rkey, (uintptr_t)memory + 16, DENIED);
		CHECK(!ibv_dereg_mr(mr));
	}
	CHECK(!ibv_reg_mr_iova(b.pd, memory, 8192, 0xfffffffffffff000, ALL_RIGHTS) && errno == EINVAL);
}

static void reregistration(void)
{
	open_pair();
	/* Until it is written, all of this is the one page of zeroes that every process shares. */
	uint8_t *fresh = map(4096, PROT_READ | PROT_WRITE, 0), *constant = map(4096, PROT_READ, 0);
	struct ibv_mr *mr = ibv_reg_mr(b.pd, fresh, 4096, IBV_ACCESS_REMOTE_READ);
	CHECK(mr && ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_RIGHTS) && errno == EACCES);
	CHECK(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_ACCESS, NULL,
			    fresh, 4096, ALL_RIGHTS));
	a.memory[0] = 9;
	access_b(WRITE, mr->rkey, (uintptr_t)fresh, OK);
	CHECK(fresh[0] == 9 && constant[0] == 0);

	/* A change that fails leaves the MR as it was. */
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, constant, 4096, 0) && errno == EFAULT);
	access_b(WRITE, mr->rkey, (uintptr_t)fresh, OK);
	CHECK(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_ACCESS, NULL,
			    constant, 4096, IBV_ACCESS_REMOTE_READ));
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_RIGHTS) && errno == EACCES);
	access_b(READ, mr->rkey, (uintptr_t)fresh, DENIED);
	access_b(WRITE, mr->rkey, (uintptr_t)constant, DENIED);
	access_b(READ, mr->rkey, (uintptr_t)constant, OK);
	CHECK(a.memory[0] == 0);
}

/* Copies 32 MiB from one huge-page MR to another. The caller looks at the counters. */
static void huge_pages(void)
{
	enum { LENGTH = 32 << 20, OFFSET = 4099 };
	open_pair();
	uint8_t *from = map(LENGTH, PROT_READ | PROT_WRITE, MAP_HUGETLB);
	uint8_t *to = map(LENGTH, PROT_READ | PROT_WRITE, MAP_HUGETLB);
	struct ibv_mr *source = ibv_reg_mr(a.pd, from + OFFSET, LENGTH - OFFSET, 0);
	struct ibv_mr *target = ibv_reg_mr(b.pd, to, LENGTH, ALL_RIGHTS | IBV_ACCESS_HUGETLB);
	CHECK(source && target);
	for (size_t at = 0; at < LENGTH; at += 4096)
		*(size_t *)(from + at) = at;
	struct ibv_sge all = { (uintptr_t)source->addr, source->length, source->lkey };
	a.peer = (struct address){ .memory = (uintptr_t)to, .rkey = target->rkey };
	CHECK(!post(&a, request(&a, WRITE, 0, &all, 1)));
	expect(&a, 1, OK);
	CHECK(!memcmp(from + OFFSET, to, LENGTH - OFFSET));
}

/* The parent writes to its pages and rings while a child lives, and the device must follow. */
static void forking(void)
{
	int hold[2], status;
	char byte;
	open_pair();
	CHECK(!pipe(hold));
	a.memory[0] = b.memory[0] = 1;
	pid_t child = fork();
	if (!child) {
		close(hold[1]);
		bool woken = read(hold[0], &byte, 1) == 0;
		_exit(!woken || (ibv_is_fork_initialized() == IBV_FORK_UNNEEDED && b.memory[0] != 1));
	}
	a.memory[0] = b.memory[1] = 2;
	access_b(WRITE, b.own.rkey, b.own.memory, IBV_WC_SUCCESS);
	CHECK(b.memory[0] == 2 && b.memory[1] == 0 && ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
	close(hold[1]);
	CHECK(waitpid(child, &status, 0) == child && status == 0 && system("true") == 0);
	access_b(READ, b.own.rkey, b.own.memory, OK);
}

/* Sixteen entries for the same 64 MiB make the longest message. */
static void longest_message(void)
{
	enum { PART = 64 << 20 };
	struct ibv_port_attr port;
	struct ibv_sge from[MAX_SGE], to[MAX_SGE];
	open_pair();
	uint8_t *source = map(PART + 1, PROT_READ | PROT_WRITE, 0), *target = map(PART, PROT_READ | PROT_WRITE, 0);
	struct ibv_mr *mrs[] = { ibv_reg_mr(a.pd, source, PART + 1, ALL_RIGHTS), ibv_reg_mr(b.pd, target, PART, ALL_RIGHTS) };
	CHECK(mrs[0] && mrs[1] && !ibv_query_port(a.context, 1, &port) && port.max_msg_sz == 1u << 30);
	for (int i = 0; i < MAX_SGE; i++) {
		from[i] = (struct ibv_sge){ (uintptr_t)source, PART, mrs[0]->lkey };
		to[i] = (struct ibv_sge){ (uintptr_t)target, PART, mrs[1]->lkey };
	}
	source[PART - 1] = 3;
	CHECK(!post_recv(&b, 2, to, MAX_SGE) && !post(&a, request(&a, IBV_WR_SEND, 0, from, MAX_SGE)));
	expect(&a, 1, OK);
	CHECK(expect(&b, 2, OK).byte_len == port.max_msg_sz && target[PART - 1] == 3);
	from[0].length++;
	CHECK(!post(&a, request(&a, IBV_WR_SEND, 0, from, MAX_SGE)));
	expect(&a, 1, IBV_WC_LOC_LEN_ERR);
}

/* One MR takes nine tenths of the memory that is available. */
static void largest_mr(void)
{
	struct ibv_device_attr device;
	size_t kib = 0;
	char line[100];
	open_pair();
	for (FILE *info = fopen("/proc/meminfo", "r"); !kib && fgets(line, sizeof(line), info);)
		sscanf(line, "MemAvailable: %zu", &kib);
	size_t length = kib / 40 * 9 * 4096;
	uint8_t *memory = map(length, PROT_READ | PROT_WRITE, MAP_NORESERVE);
	struct ibv_mr *mr = ibv_reg_mr(b.pd, memory, length, ALL_RIGHTS);
	CHECK(mr && length > 256 << 20);
	for (size_t end = length; end > 0; end = end / 4096 * 3 / 4 * 4096) {
		*(size_t *)a.memory = end;
		access_b(WRITE, mr->rkey, (uintptr_t)memory + end - 8, OK);
		CHECK(*(size_t *)(memory + end - 8) == end);
	}
	CHECK(!ibv_query_device(b.context, &device));
	CHECK(!ibv_reg_mr(b.pd, memory, device.max_mr_size + 1, 0) && errno == EINVAL);
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "mws", mws }, { "addresses", addresses }, { "reregistration", reregistration },
		{ "huge-pages", huge_pages }, { "fork", forking }, { "longest-message", longest_message },
		{ "largest-mr", largest_mr },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
