/* Sends small requests in loopback as well as it can, but for the flaws that its arguments name. */
#include <sys/mman.h>

#include "common.h"

enum { REQUESTS = 32768, BATCH = 32, MOST_QPS = 512, HUGE_PAGE = 2 << 20, SPAN = 64 << 20 };

static char **flaws;

static bool has(const char *flaw)
{
	for (char **given = flaws; *given; given++)
		if (!strcmp(*given, flaw))
			return true;
	return false;
}

int main(int, char **argv)
{
	flaws = argv + 1;
	bool atomics = has("one-counter") || has("many-counters"), one_counter = has("one-counter");
	bool signals_all = has("signals"), inlines = !atomics && !has("no-inline");
	int batch = has("no-batch") ? 1 : BATCH, qps = has("one-qp") ? 1 : has("many-qps") ? MOST_QPS : 16;

	struct end end = open_end();
	uint8_t *target = mmap(NULL, SPAN + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(target != MAP_FAILED);
	target += -(uintptr_t)target % HUGE_PAGE;
	CHECK(!madvise(target, SPAN, has("small-pages") ? MADV_NOHUGEPAGE : MADV_HUGEPAGE));
	struct ibv_mr *mr = ibv_reg_mr(end.pd, target, SPAN, ALL_RIGHTS);
	CHECK(mr);

	static struct ibv_qp *senders[MOST_QPS];
	for (int index = 0; index < qps; index++) {
		struct ibv_qp_init_attr init = usual_qp(end.cq);
		init.cap = (struct ibv_qp_cap){ 2 * BATCH, 1, 1, 1, 8 };
		struct ibv_qp *pair[] = { ibv_create_qp(end.pd, &init), ibv_create_qp(end.pd, &init) };
		CHECK(pair[0] && pair[1]);
		for (int side = 0; side < 2; side++) {
			end.qp = pair[side];
			end.peer = (struct address){ (uintptr_t)target, mr->rkey, pair[!side]->qp_num, end.own.lid, end.own.gid };
			connect_end(&end, IBV_MTU_4096);
		}
		senders[index] = pair[0];
	}

	struct ibv_sge word = entry(&end, 0, 8);
	struct ibv_send_wr requests[BATCH];
	static int posted[MOST_QPS];
	for (int call = 0; call < REQUESTS / batch; call++) {
		int signalled = 0;
		for (int place = 0; place < batch; place++) {
			size_t offset = one_counter ? 0 : 8 * (random() % (SPAN / 8));
			bool signals = ++posted[call % qps] % BATCH == 0 || signals_all;
			requests[place] = request(&end, atomics ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_RDMA_WRITE, offset, &word, 1);
			requests[place].send_flags = (signals ? IBV_SEND_SIGNALED : 0) | (inlines ? IBV_SEND_INLINE : 0);
			requests[place].next = place + 1 < batch ? &requests[place + 1] : NULL;
			signalled += signals;
		}
		end.qp = senders[call % qps];
		CHECK(!post(&end, requests[0]));
		while (signalled--)
			expect(&end, 1, IBV_WC_SUCCESS);
	}
}
