/* Checks of on-demand paging. Each prints nothing when it passes. */
#define _GNU_SOURCE
#include "pair.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, ODP_RIGHTS = ALL_RIGHTS | IBV_ACCESS_ON_DEMAND, AREA = 32 * PAGE };
#define READ_WRITE (PROT_READ | PROT_WRITE)

static uint8_t *map(void *place, size_t bytes)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0);
	uint8_t *memory = mmap(place, bytes, READ_WRITE, flags, -1, 0);
	CHECK(memory != MAP_FAILED);
	return memory;
}

/* Gives an end a new ODP MR. Its peer must then be told. */
static void page(struct end *end, size_t bytes)
{
	end->memory = map(NULL, bytes);
	CHECK((end->mr = ibv_reg_mr(end->pd, end->memory, bytes, ODP_RIGHTS)));
	end->own.memory = (uintptr_t)end->memory;
	end->own.rkey = end->mr->rkey;
}

static void page_both(struct end *one, struct end *other, size_t bytes)
{
	page(one, bytes);
	page(other, bytes);
	one->peer = other->own;
	other->peer = one->own;
}

static long faults(void)
{
	long count;
	/* ib_core keeps what it has read for 10 ms. */
	usleep(30000);
	FILE *file = fopen("/sys/class/infiniband/vhca_0/ports/1/hw_counters/page_faults", "r");
	CHECK(file && fscanf(file, "%ld", &count) == 1 && !fclose(file));
	return count;
}

static void transfer(struct end *end, enum ibv_wr_opcode opcode, size_t offset, size_t length,
		     enum ibv_wc_status status)
{
	struct ibv_sge part = entry(end, offset, length);
	CHECK(!post(end, request(end, opcode, offset, &part, 1)));
	expect(end, 1, status);
}

static void errors(void)
{
	open_pair();
	page_both(&a, &b, 4 * PAGE);
	struct end other = open_end();
	other.peer = other.own;
	connect_end(&other, IBV_MTU_1024);
	for (struct end *end = &a; end; end = end == &a ? &b : NULL) {
		enum ibv_wc_status refused = end == &a ? IBV_WC_LOC_PROT_ERR : IBV_WC_REM_ACCESS_ERR;
		enum ibv_wr_opcode reads = end == &a ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
		enum ibv_wr_opcode writes = end == &a ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
		transfer(&a, writes, 0, 4 * PAGE, IBV_WC_SUCCESS);
		CHECK(!mprotect(end->memory + PAGE, PAGE, PROT_READ) && !munmap(end->memory + 3 * PAGE, PAGE));
		transfer(&a, reads, 0, 3 * PAGE, IBV_WC_SUCCESS);
		transfer(&a, writes, 0, 2 * PAGE, refused);
		reconnect();
		transfer(&a, reads, 2 * PAGE, 2 * PAGE, refused);
		reconnect();
		transfer(&other, IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_SUCCESS);
		map(end->memory, 4 * PAGE);
	}

	/* A receive may be larger than what is mapped, as long as the message is not. */
	struct ibv_sge room = entry(&b, 0, 4 * PAGE);
	CHECK(!munmap(b.memory + 2 * PAGE, 2 * PAGE) && !post_recv(&b, 2, &room, 1));
	transfer(&a, IBV_WR_SEND, 0, 2 * PAGE, IBV_WC_SUCCESS);
	CHECK(expect(&b, 2, IBV_WC_SUCCESS).byte_len == 2 * PAGE);
}

static void prefetch(void)
{
	const enum ibv_advise_mr_advice write = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	const size_t bytes = 5 << 20;
	open_pair();
	struct ibv_sge pinned = entry(&a, 0, 8);
	page_both(&a, &b, bytes);
	struct ibv_sge all[] = { entry(&a, 0, bytes), entry(&b, 0, bytes) }, past = entry(&a, 1, bytes);
	CHECK(ibv_advise_mr(a.pd, write, 0, &pinned, 1) == ENOENT);
	CHECK(ibv_advise_mr(a.pd, write, 0, &all[1], 1) == EPERM);
	CHECK(ibv_advise_mr(a.pd, write, 0, &past, 1) == EFAULT);

	/* A huge page could be both ends'. */
	CHECK(!madvise(b.memory, bytes, MADV_NOHUGEPAGE) || errno == EINVAL);
	long before = faults();
	memset(a.memory, 7, bytes);
	CHECK(!ibv_advise_mr(a.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, IBV_ADVISE_MR_FLAG_FLUSH, all, 1));
	CHECK(!ibv_advise_mr(b.pd, write, 0, &all[1], 1));
	/* Advice is followed in order, so the rest is there once the last page is. */
	for (unsigned char is_there = 0; !(is_there & 1); usleep(10000))
		CHECK(!mincore(b.memory + bytes - PAGE, PAGE, &is_there));
	CHECK(!ibv_advise_mr(b.pd, write, IBV_ADVISE_MR_FLAG_FLUSH, (struct ibv_sge[]){ entry(&b, bytes - 1, 1) }, 1));
	transfer(&a, IBV_WR_RDMA_WRITE, 0, bytes, IBV_WC_SUCCESS);
	CHECK(!memcmp(a.memory, b.memory, bytes) && faults() == before);

	CHECK(!madvise(b.memory + PAGE, PAGE, MADV_DONTNEED));
	transfer(&a, IBV_WR_RDMA_WRITE, 0, bytes, IBV_WC_SUCCESS);
	CHECK(!memcmp(a.memory, b.memory, bytes) && faults() == before + 1);
}

/* Enough places, far enough apart, that the driver frees the tables of those that have gone. */
static void implicit(void)
{
	const size_t places = 200, stride = 257 << 20;
	open_pair();
	struct ibv_mr *all = ibv_reg_mr(b.pd, NULL, SIZE_MAX, ODP_RIGHTS);
	CHECK(all);
	uint8_t *space = map(NULL, places * stride);
	for (int round = 1; round <= 2; round++) {
		for (size_t place = 0; place < places; place++) {
			uint8_t *target = space + place * stride;
			a.memory[0] = place + round;
			access_b(IBV_WR_RDMA_WRITE, all->rkey, (uintptr_t)target, IBV_WC_SUCCESS);
			CHECK(*target == a.memory[0] && (place % 8 == 0 || !madvise(target, PAGE, MADV_DONTNEED)));
		}
	}
	access_b(IBV_WR_RDMA_READ, all->rkey, 8, IBV_WC_REM_ACCESS_ERR);
	access_b(IBV_WR_RDMA_READ, all->rkey, 0xffff888000000000, IBV_WC_REM_ACCESS_ERR);
	CHECK(!ibv_dereg_mr(all));
}

static void unreliable(void)
{
	open_pair_of(IBV_QPT_UC);
	page_both(&a, &b, AREA);
	struct ibv_sge room = entry(&b, 0, AREA);
	memset(a.memory, 5, AREA);
	CHECK(!post_recv(&b, 2, &room, 1));
	transfer(&a, IBV_WR_SEND, 0, AREA, IBV_WC_SUCCESS);
	CHECK(expect(&b, 2, IBV_WC_SUCCESS).byte_len == AREA && !memcmp(a.memory, b.memory, AREA));
}

/* In the stress test, a and b have memory that moves but keeps its bytes, and `victim` memory that goes. */
static struct end writer, victim;
static atomic_int rounds_left = 60;
static atomic_long checked, written, refused;

static uint64_t sum(const volatile uint8_t *memory)
{
	uint64_t sum = 0;
	for (size_t word = 0; word < AREA / 8; word++)
		sum = 31 * sum + ((const volatile uint64_t *)memory)[word];
	return sum;
}

/* Nothing, and so no device, may write to this memory. */
static bool stays_still(const uint8_t *memory)
{
	uint64_t before = sum(memory);
	usleep(10000);
	return sum(memory) == before;
}

static struct ibv_wc await(struct end *end)
{
	struct ibv_wc wc;
	int taken;
	while (!(taken = ibv_poll_cq(end->cq, 1, &wc)))
		sched_yield();
	CHECK(taken == 1);
	return wc;
}

static bool tries(struct end *end, enum ibv_wr_opcode opcode)
{
	struct ibv_sge all = entry(end, 0, AREA);
	CHECK(!post(end, request(end, opcode, 0, &all, 1)));
	return await(end).status == IBV_WC_SUCCESS;
}

static void *send_and_check(void *unused)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND };
	for (; rounds_left > 0; checked++) {
		enum ibv_wr_opcode opcode = opcodes[checked % COUNT(opcodes)];
		uint64_t *source = (uint64_t *)(opcode == IBV_WR_RDMA_READ ? b.memory : a.memory);
		for (size_t word = 0, first = checked << 20; word < AREA / 8; word++)
			source[word] = first + word;
		uint64_t sent = sum((uint8_t *)source);
		CHECK(opcode != IBV_WR_SEND || !post_recv(&b, 2, (struct ibv_sge[]){ entry(&b, 0, AREA) }, 1));
		CHECK(tries(&a, opcode) && (opcode != IBV_WR_SEND || await(&b).status == IBV_WC_SUCCESS));
		CHECK(sum(a.memory) == sent && sum(b.memory) == sent);
	}
	return unused;
}

static void *write_blindly(void *unused)
{
	while (rounds_left > 0) {
		memset(writer.memory, 1 + written % 255, AREA);
		if (tries(&writer, IBV_WR_RDMA_WRITE)) {
			written++;
			continue;
		}
		refused++;
		connect_end(&writer, IBV_MTU_1024);
		connect_end(&victim, IBV_MTU_1024);
	}
	return unused;
}

static void *move_pages(void *unused)
{
	while (rounds_left > 0) {
		int status;
		for (struct end *end = &a; end; end = end == &a ? &b : NULL) {
			CHECK(!madvise(end->memory, AREA, MADV_PAGEOUT));
			CHECK(!mprotect(end->memory, AREA, READ_WRITE | PROT_EXEC));
			CHECK(!mprotect(end->memory, AREA, READ_WRITE));
		}
		pid_t child = fork();
		if (!child)
			_exit(!(stays_still(a.memory) && stays_still(b.memory)));
		CHECK(waitpid(child, &status, 0) == child && status == 0);
	}
	return unused;
}

/* This check needs swap. */
static void stress(void)
{
	void *(*const jobs[])(void *) = { send_and_check, write_blindly, move_pages };
	pthread_t threads[COUNT(jobs)];
	uint8_t *canary = map(NULL, AREA);
	open_pair();
	writer = a;
	victim = b;
	open_pair();
	page_both(&a, &b, AREA);
	page_both(&writer, &victim, AREA);
	for (size_t job = 0; job < COUNT(jobs); job++)
		CHECK(!pthread_create(&threads[job], NULL, jobs[job], NULL));
	for (; rounds_left > 0; rounds_left--) {
		for (long goal = written + 2, other = checked + 1; written < goal || checked < other;)
			usleep(1000);
		CHECK(!madvise(canary, AREA, MADV_DONTNEED));
		if (rounds_left % 3 == 0)
			CHECK(!mprotect(victim.memory, AREA, PROT_READ) && stays_still(victim.memory));
		else if (rounds_left % 3 == 1)
			CHECK(!madvise(victim.memory, AREA, MADV_DONTNEED));
		else
			CHECK(!munmap(victim.memory + PAGE, AREA - 2 * PAGE));
		/* The kernel hands out the pages that it has just got back. */
		memset(canary, 0, AREA);
		CHECK(stays_still(canary) && sum(canary) == 0);
		map(victim.memory, AREA);
	}
	for (size_t job = 0; job < COUNT(jobs); job++)
		CHECK(!pthread_join(threads[job], NULL));
	CHECK(refused > 0);
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "errors", errors },	      { "prefetch", prefetch }, { "implicit", implicit },
		{ "unreliable", unreliable }, { "stress", stress },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
