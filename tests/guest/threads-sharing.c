/* Threads READ in loopback, and share what the argument names: a "qp", a "context" or "nothing". */
#include <pthread.h>

#include "pair.h"

enum { THREADS = 48, WINDOW = 8, WINDOWS = 16 };

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static void *read_windows(void *own)
{
	struct end *end = own;
	struct ibv_sge word = entry(end, 0, 8);
	for (int window = 0; window < WINDOWS; window++) {
		/* The advice needs only the order of the posts, and a guest has too few CPUs for spinning. */
		pthread_mutex_lock(&turn);
		for (int i = 0; i < WINDOW; i++)
			CHECK(!post(end, request(end, IBV_WR_RDMA_READ, 0, &word, 1)));
		for (int i = 0; i < WINDOW; i++)
			expect(end, 1, IBV_WC_SUCCESS);
		pthread_mutex_unlock(&turn);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	static struct end ends[THREADS];
	pthread_t threads[THREADS];
	CHECK(argc == 2);
	open_pair();
	for (int i = 0; i < THREADS; i++) {
		if (strcmp(argv[1], "qp")) {
			struct ibv_parent_domain_init_attr domain = { .pd = a.pd };
			if (!strcmp(argv[1], "nothing"))
				CHECK((domain.td = ibv_alloc_td(a.context, &(struct ibv_td_init_attr){ 0 })));
			struct ibv_qp_init_attr init[] = { usual_qp(a.cq), usual_qp(b.cq) };
			use_qp(&a, &b, ibv_create_qp(ibv_alloc_parent_domain(a.context, &domain), &init[0]));
			use_qp(&b, &a, ibv_create_qp(b.pd, &init[1]));
			reconnect();
		}
		ends[i] = a;
		CHECK(!pthread_create(&threads[i], NULL, read_windows, &ends[i]));
	}
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(threads[i], NULL));
}
