/* Makes as many objects of a kind as the device says that it can. The argument names the kind. */
#include "pair.h"

/*
 * Makes `limit` objects, of which `existing` are there already, and must then get ENOMEM. The
 * last is handed to `use`. After they are destroyed there must be room again.
 */
static void exhaust(int limit, int existing, void *(*create)(void), int (*destroy)(void *), void (*use)(void *))
{
	int count = limit - existing;
	void **objects = calloc(count, sizeof(*objects));
	for (int i = 0; i < count; i++)
		CHECK((objects[i] = create()));
	CHECK(!create() && errno == ENOMEM);
	use(objects[count - 1]);
	for (int i = 0; i < count; i++)
		CHECK(!destroy(objects[i]));
	CHECK(create());
}

static struct ibv_device_attr open_limits(void)
{
	struct ibv_device_attr limits;
	open_pair();
	CHECK(!ibv_query_device(b.context, &limits));
	return limits;
}

static struct ibv_qp *small_qp(struct ibv_cq *cq, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	return ibv_create_qp(b.pd, &init);
}

static void receive_on(void *qp)
{
	struct ibv_recv_wr wr = { .wr_id = 2 }, *bad;
	use_qp(&b, &a, qp);
	reconnect();
	CHECK(!(b.qp->srq ? ibv_post_srq_recv(b.qp->srq, &wr, &bad) : ibv_post_recv(b.qp, &wr, &bad)));
	CHECK(!post(&a, request(&a, IBV_WR_SEND, 0, NULL, 0)));
	expect(&a, 1, IBV_WC_SUCCESS);
	expect(&b, 2, IBV_WC_SUCCESS);
}

/* Two of each kind are the pair's. Linux's MAD layer has a PD, its local DMA lkey and a CQ. */
static void *create_qp(void) { return small_qp(b.cq, NULL); }
static int destroy_qp(void *qp) { return ibv_destroy_qp(qp); }
static void qps(void) { exhaust(open_limits().max_qp, 2, create_qp, destroy_qp, receive_on); }

static void *create_cq(void) { return ibv_create_cq(b.context, 1, NULL, NULL, 0); }
static int destroy_cq(void *cq) { return ibv_destroy_cq(cq); }
static void use_cq(void *cq) { receive_on(small_qp(b.cq = cq, NULL)); CHECK(!ibv_destroy_qp(b.qp)); }
static void cqs(void) { exhaust(open_limits().max_cq, 3, create_cq, destroy_cq, use_cq); }

static void *create_srq(void) { return ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){ .attr.max_wr = 1 }); }
static int destroy_srq(void *srq) { return ibv_destroy_srq(srq); }
static void use_srq(void *srq) { receive_on(small_qp(b.cq, srq)); CHECK(!ibv_destroy_qp(b.qp)); }
static void srqs(void) { exhaust(open_limits().max_srq, 0, create_srq, destroy_srq, use_srq); }

static void *create_pd(void) { return ibv_alloc_pd(b.context); }
static int destroy_pd(void *pd) { return ibv_dealloc_pd(pd); }
static void use_pd(void *pd) { b.pd = pd; receive_on(create_qp()); CHECK(!ibv_destroy_qp(b.qp)); }
static void pds(void) { exhaust(open_limits().max_pd, 3, create_pd, destroy_pd, use_pd); }

static void *create_mr(void) { return ibv_reg_mr(b.pd, b.memory, 8, IBV_ACCESS_REMOTE_READ); }
static int destroy_mr(void *mr) { return ibv_dereg_mr(mr); }
static void use_mr(void *mr) { access_b(IBV_WR_RDMA_READ, ((struct ibv_mr *)mr)->rkey, b.own.memory, IBV_WC_SUCCESS); }
static void mrs(void) { exhaust(open_limits().max_mr, 3, create_mr, destroy_mr, use_mr); }

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "qps", qps }, { "cqs", cqs }, { "srqs", srqs }, { "pds", pds }, { "mrs", mrs },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
