/* What the verbs do under the profile of a ConnectX-5 or later. Each check prints nothing when it passes. */
#include <infiniband/mlx5dv.h>
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "pair.h"

static struct ibv_qp *try_qp(enum ibv_qp_type type, struct ibv_qp_cap *cap)
{
	struct ibv_qp_init_attr init = { .send_cq = a.cq, .recv_cq = a.cq, .qp_type = type, .cap = *cap };
	struct ibv_qp *qp = ibv_create_qp(a.pd, &init);
	*cap = init.cap;
	return qp;
}

static void expect_nothing(struct end *end)
{
	struct ibv_wc wc;
	usleep(100000);
	CHECK(!ibv_poll_cq(end->cq, 1, &wc));
}

static void limits(void)
{
	open_pair();
	struct ibv_device_attr device;
	CHECK(!ibv_query_device(a.context, &device));
	CHECK(device.max_sge == 30 && device.max_qp_wr == 32768 && device.max_cqe == (1 << 22) - 1);
	CHECK(device.max_qp_rd_atom == 16 && device.max_qp_init_rd_atom == 16);
	CHECK(!(device.device_cap_flags & IBV_DEVICE_SRQ_RESIZE));
	CHECK(ibv_create_cq(a.context, 256, NULL, NULL, 0)->cqe == 511);
	CHECK(ibv_create_cq(a.context, 255, NULL, NULL, 0)->cqe == 255);
	CHECK(!ibv_create_cq(a.context, device.max_cqe + 1, NULL, NULL, 0) && errno == EINVAL);

	/* mlx5 counts lines against max_qp_wr, and an RC WQE has four. */
	CHECK(try_qp(IBV_QPT_RC, &(struct ibv_qp_cap){ 8192, 32768, 1, 1, 0 }));
	CHECK(!try_qp(IBV_QPT_RC, &(struct ibv_qp_cap){ 8193, 1, 1, 1, 0 }) && errno == EINVAL);
	CHECK(!try_qp(IBV_QPT_RC, &(struct ibv_qp_cap){ 1, 1, 31, 1, 0 }) && errno == EINVAL);
	CHECK(!try_qp(IBV_QPT_RC, &(struct ibv_qp_cap){ 1, 1, 1, 1, 989 }) && errno == EINVAL);
	CHECK(try_qp(IBV_QPT_UD, &(struct ibv_qp_cap){ 1, 1, 1, 1, 512 }));
	struct ibv_qp_cap cap = { 1, 1, 1, 1, 0 };
	CHECK(try_qp(IBV_QPT_RC, &cap) && cap.max_inline_data == 60);
	cap = (struct ibv_qp_cap){ 6553, 1, 1, 1, 64 };
	CHECK(try_qp(IBV_QPT_RC, &cap) && cap.max_inline_data == 124 && cap.max_send_wr == 6553);
	cap = (struct ibv_qp_cap){ 128, 100, 1, 1, 64 };
	CHECK(try_qp(IBV_QPT_RC, &cap) && cap.max_send_wr == 204 && cap.max_recv_wr == 128);

	struct ibv_srq_init_attr sized = { .attr = { 128, 1, 0 } };
	CHECK(device.max_srq_wr == 32767 && ibv_create_srq(a.pd, &sized) && sized.attr.max_wr == 255);
	sized.attr.max_wr = 32768;
	CHECK(!ibv_create_srq(a.pd, &sized) && errno == EINVAL);

	struct ibv_srq_init_attr init = { .attr = { 0, 30, 0 } };
	struct ibv_srq *srq = ibv_create_srq(a.pd, &init);
	CHECK(srq && ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 64 }, IBV_SRQ_MAX_WR) == EINVAL);
}

static void largest_requests(void)
{
	open_pair();
	use_qp(&a, &b, try_qp(IBV_QPT_RC, &(struct ibv_qp_cap){ 4, 4, 30, 30, 988 }));
	reconnect();
	struct ibv_sge list[31];
	for (int i = 0; i < 1000; i++)
		a.memory[i] = i % 251 + 1;
	for (int i = 0; i < 31; i++)
		list[i] = entry(&a, 10 * i, 10);
	CHECK(!post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, list, 30)));
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(!memcmp(a.memory, b.memory, 300) && !b.memory[300]);
	errno = 0;
	CHECK(post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, list, 31)) == ENOMEM && errno == ENOMEM);

	struct ibv_send_wr wr = request(&a, IBV_WR_RDMA_WRITE, 0, list, 1);
	wr.send_flags |= IBV_SEND_INLINE;
	list[0].length = 989;
	CHECK(post(&a, wr) == ENOMEM);
	list[0].length = 988;
	CHECK(!post(&a, wr));
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(!memcmp(a.memory, b.memory, 988) && !b.memory[988]);
}

static void empty_queues(void)
{
	open_pair();
	struct ibv_sge word = entry(&a, 0, 8);
	struct ibv_qp_cap cap = { 0, 0, 1, 1, 0 };
	use_qp(&a, &b, try_qp(IBV_QPT_RC, &cap));
	reconnect();
	CHECK(!cap.max_send_wr && !cap.max_recv_wr);
	CHECK(post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, &word, 1)) == ENOMEM);
	CHECK(post_recv(&a, 1, &word, 1) == ENOMEM);

	use_qp(&a, &b, try_qp(IBV_QPT_RC, &(struct ibv_qp_cap){ 4, 4, 0, 0, 0 }));
	reconnect();
	struct ibv_send_wr wr = request(&a, IBV_WR_RDMA_WRITE, 0, &word, 1);
	wr.send_flags |= IBV_SEND_INLINE;
	CHECK(post(&a, wr) == ENOMEM && !post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, NULL, 0)));
	expect(&a, 1, IBV_WC_SUCCESS);
}

/* Takes a's QP from RESET to RTS, with values that do not fit their fields. */
static void connect_loosely(void)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = a.peer.qp | 1 << 24, .rq_psn = 0xfffff0, .sq_psn = 0xfffff0,
		.ah_attr = { { a.peer.gid, 0, gid_index(), 64, 0 }, a.peer.lid, .is_global = a.is_roce, .port_num = 1 },
		.max_dest_rd_atomic = 3, .min_rnr_timer = 12, .timeout = 32 + 18, .retry_cnt = 15, .rnr_retry = 7,
	};
	CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
					  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					  IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void cut_values(void)
{
	open_pair();
	CHECK(!enter(a.qp, IBV_QPS_RESET));
	connect_loosely();
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	CHECK(!ibv_query_qp(a.qp, &attr, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT, &init));
	CHECK(attr.timeout == 18 && attr.retry_cnt == 7 && attr.max_rd_atomic == 1 && attr.max_dest_rd_atomic == 4);
	access_b(IBV_WR_RDMA_READ, a.peer.rkey, a.peer.memory, IBV_WC_SUCCESS);
}

static void early_posts(void)
{
	open_pair();
	struct ibv_sge word = entry(&a, 0, 8), reply = entry(&b, 0, 8);
	struct ibv_send_wr early = request(&a, IBV_WR_RDMA_WRITE, 0, &word, 1);
	early.wr_id = 7;
	CHECK(!enter(a.qp, IBV_QPS_RESET) && !post(&a, early) && !post_recv(&a, 8, &word, 1));
	connect_loosely();
	expect_nothing(&a);
	CHECK(!post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, &word, 1)));
	expect(&a, 7, IBV_WC_SUCCESS);
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(!post(&b, request(&b, IBV_WR_SEND, 0, &reply, 1)));
	expect(&a, 8, IBV_WC_SUCCESS);

	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	CHECK(!enter(a.qp, IBV_QPS_RESET));
	CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	CHECK(!post(&a, early) && !enter(a.qp, IBV_QPS_ERR));
	expect(&a, 7, IBV_WC_WR_FLUSH_ERR);
}

static void odd_requests(void)
{
	open_pair();
	struct ibv_sge wide = entry(&a, 0, 64);
	struct ibv_send_wr wr = request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &wide, 1);
	CHECK(!post(&a, wr) && expect(&a, 1, IBV_WC_SUCCESS).byte_len == 8 && b.memory[0] == 1);
	wr = request(&a, IBV_WR_RDMA_READ, 0, &wide, 1);
	wr.send_flags |= 1 << 20;
	CHECK(!post(&a, wr));
	expect(&a, 1, IBV_WC_SUCCESS);
	wr.send_flags = IBV_SEND_INLINE;
	CHECK(!post(&a, wr));
	expect(&a, 1, IBV_WC_LOC_QP_OP_ERR);

	open_pair_of(IBV_QPT_UD);
	CHECK(!post(&a, request(&a, IBV_WR_RDMA_READ, 0, NULL, 0)));
	expect(&a, 1, IBV_WC_LOC_QP_OP_ERR);
}

static void *arm_again_and_again(void *cq)
{
	for (int i = 0; i < 20000; i++)
		CHECK(!ibv_req_notify_cq(cq, 1));
	return NULL;
}

static void arming_beside_posting(void)
{
	open_pair();
	struct ibv_td *td = ibv_alloc_td(a.context, &(struct ibv_td_init_attr){ 0 });
	struct ibv_pd *pd = ibv_alloc_parent_domain(a.context, &(struct ibv_parent_domain_init_attr){ .pd = a.pd, .td = td });
	struct ibv_cq_init_attr_ex attr = { .cqe = 16, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = pd };
	struct ibv_cq *armed = ibv_cq_ex_to_cq(ibv_create_cq_ex(a.context, &attr));
	struct ibv_qp_init_attr init = usual_qp(a.cq);
	CHECK(td && pd && armed);
	init.recv_cq = armed;
	use_qp(&a, &b, ibv_create_qp(pd, &init));
	reconnect();
	pthread_t thread;
	CHECK(!pthread_create(&thread, NULL, arm_again_and_again, armed));
	for (int i = 0; i < 5000; i++)
		access_b(IBV_WR_RDMA_WRITE, a.peer.rkey, a.peer.memory, IBV_WC_SUCCESS);
	CHECK(!pthread_join(thread, NULL));
}

static void no_mlx5dv(void)
{
	void *mlx5 = dlopen("libmlx5.so.1", RTLD_NOW);
	CHECK(mlx5);
	typeof(mlx5dv_is_supported) *is_supported = dlsym(mlx5, "mlx5dv_is_supported");
	typeof(mlx5dv_open_device) *open = dlsym(mlx5, "mlx5dv_open_device");
	typeof(mlx5dv_query_device) *query = dlsym(mlx5, "mlx5dv_query_device");
	struct ibv_context *context = open_device();
	CHECK(!is_supported(context->device) && query(context, &(struct mlx5dv_context){ 0 }) == EOPNOTSUPP);
	CHECK(!open(context->device, &(struct mlx5dv_context_attr){ 0 }) && errno == EOPNOTSUPP);
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "limits", limits }, { "largest-requests", largest_requests }, { "empty-queues", empty_queues },
		{ "cut-values", cut_values }, { "early-posts", early_posts }, { "odd-requests", odd_requests },
		{ "arming-beside-posting", arming_beside_posting }, { "no-mlx5dv", no_mlx5dv },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
