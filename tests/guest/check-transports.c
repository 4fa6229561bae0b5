/* Checks of UC, UD, SRQs and XRC. The argument names the check. */
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

#define OK IBV_WC_SUCCESS

static enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

static void unreliable(void)
{
	open_pair_of(IBV_QPT_UC);
	struct ibv_sge data = entry(&a, 0, 5000), bad = { data.addr, 8, data.lkey + 1 }, room = entry(&b, 0, 5000);
	CHECK(post(&a, request(&a, IBV_WR_RDMA_READ, 0, &data, 1)) == EINVAL);
	CHECK(!post(&a, request(&a, IBV_WR_SEND, 0, &bad, 1)) && !post(&a, request(&a, IBV_WR_SEND, 0, &data, 1)));
	expect(&a, 1, IBV_WC_LOC_PROT_ERR);
	expect(&a, 1, IBV_WC_WR_FLUSH_ERR);
	CHECK(state_of(a.qp) == IBV_QPS_SQE && !enter(a.qp, IBV_QPS_RTS) && enter(a.qp, IBV_QPS_SQE) == EINVAL);
	a.memory[4999] = 5;
	CHECK(!post_recv(&b, 2, &room, 1) && !post(&a, request(&a, IBV_WR_SEND, 0, &data, 1)));
	expect(&a, 1, OK);
	CHECK(expect(&b, 2, OK).byte_len == 5000 && b.memory[4999] == 5);
}

static struct ibv_send_wr datagram(struct end *from, struct ibv_ah *ah, uint32_t qp, struct ibv_sge *data)
{
	struct ibv_send_wr wr = request(from, IBV_WR_SEND, 0, data, 1);
	wr.wr.ud.ah = ah;
	wr.wr.ud.remote_qpn = qp;
	wr.wr.ud.remote_qkey = QKEY;
	return wr;
}

/* The receiver answers by the address in the completion and the GRH. */
static void datagrams(void)
{
	open_pair_of(IBV_QPT_UD);
	struct ibv_ah_attr attr = { .dlid = b.own.lid, .port_num = 1, .is_global = 1, .grh.hop_limit = 4, .sl = 16 };
	struct ibv_sge data = entry(&a, 0, 100), rooms[] = { entry(&a, 0, 200), entry(&b, 0, 200) };
	struct ibv_port_attr before, after;
	CHECK(!ibv_query_gid(b.context, 1, 0, &attr.grh.dgid) && !ibv_query_port(b.context, 1, &before));
	CHECK(!ibv_create_ah(a.pd, &attr) && errno == EINVAL);
	attr.sl = 2;
	attr.grh.sgid_index = 1;
	CHECK(!ibv_create_ah(a.pd, &attr));
	attr.grh.sgid_index = 0;
	struct ibv_ah *ah = ibv_create_ah(a.pd, &attr);
	CHECK(ah && post(&a, datagram(&a, NULL, b.own.qp, &data)) == EINVAL);
	CHECK(post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, &data, 1)) == EINVAL);

	struct ibv_send_wr wr = datagram(&a, ah, b.own.qp, &data), stranger = wr;
	stranger.wr.ud.remote_qkey++;
	wr.send_flags |= IBV_SEND_INLINE;
	a.memory[99] = 6;
	CHECK(!post_recv(&b, 2, &rooms[1], 1) && !post(&a, stranger) && !post(&a, wr) && !ibv_destroy_ah(ah));
	expect(&a, 1, OK);
	expect(&a, 1, OK);
	struct ibv_wc wc = expect(&b, 2, OK);
	CHECK(wc.byte_len == GRH + 100 && b.memory[GRH + 99] == 6 && wc.wc_flags == IBV_WC_GRH);
	CHECK(wc.src_qp == a.own.qp && wc.slid == a.own.lid && wc.sl == 2);
	CHECK(!ibv_query_port(b.context, 1, &after) && after.qkey_viol_cntr == before.qkey_viol_cntr + 1);

	CHECK((ah = ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)b.memory, 1)));
	data = entry(&b, GRH, 100);
	CHECK(!post_recv(&a, 3, &rooms[0], 1) && !post(&b, datagram(&b, ah, wc.src_qp, &data)));
	CHECK(expect(&a, 3, OK).src_qp == b.own.qp && a.memory[GRH + 99] == 6);
}

static int post_shared(struct ibv_srq *srq, uint64_t id, struct ibv_sge *room)
{
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = room, .num_sge = !!room }, *bad = NULL;
	int error = ibv_post_srq_recv(srq, &wr, &bad);
	CHECK(!error || bad == &wr);
	return error;
}

static void send_nothing(uint32_t srq)
{
	struct ibv_send_wr wr = request(&a, IBV_WR_SEND, 0, NULL, 0);
	wr.qp_type.xrc.remote_srqn = srq;
	CHECK(!post(&a, wr));
	expect(&a, 1, OK);
}

static void shared(void)
{
	open_pair();
	struct ibv_srq_init_attr srq_init = { .attr = { .max_wr = 3, .max_sge = 2 } };
	struct ibv_srq *srq = ibv_create_srq(b.pd, &srq_init);
	struct ibv_qp_init_attr init = usual_qp(b.cq);
	uint64_t id = 0;
	CHECK(srq && srq_init.attr.max_wr == 4);
	init.srq = srq;
	use_qp(&b, &a, ibv_create_qp(b.pd, &init));
	reconnect();
	CHECK(init.cap.max_recv_wr == 0 && post_recv(&b, 1, NULL, 0) == EINVAL && ibv_destroy_srq(srq) == EBUSY);

	while (!post_shared(srq, id, NULL))
		id++;
	CHECK(id == 4 && post_shared(srq, id, NULL) == ENOMEM);
	CHECK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 2 }, IBV_SRQ_MAX_WR) == EINVAL);
	struct ibv_srq_attr attr = { .max_wr = 8, .srq_limit = 9 };
	CHECK(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) == EINVAL && post_shared(srq, id, NULL) == ENOMEM);
	attr.srq_limit = 6;
	CHECK(!ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT));
	while (!post_shared(srq, id, NULL))
		id++;
	CHECK(id == 8);
	for (id = 0; id < 5; id++) {
		send_nothing(0);
		expect(&b, id, OK);
		CHECK(!ibv_query_srq(srq, &attr) && attr.max_wr == 8 && attr.srq_limit == (id < 2 ? 6 : 0));
	}
	expect_event(&b, IBV_EVENT_SRQ_LIMIT_REACHED, srq);

	/* The SRQ gets back the places of receives whose completions nobody polled. */
	for (int i = 0; i < 3; i++)
		send_nothing(0);
	CHECK(!enter(b.qp, IBV_QPS_ERR));
	expect_event(&b, IBV_EVENT_QP_LAST_WQE_REACHED, b.qp);
	CHECK(!ibv_destroy_qp(b.qp) && !is_readable(b.context->async_fd, 0));
	for (id = 0; !post_shared(srq, id, NULL);)
		id++;
	CHECK(id == 8 && !ibv_destroy_srq(srq));
}

static struct ibv_xrcd *open_domain(struct end *end)
{
	struct ibv_xrcd_init_attr attr = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
					   open("/tmp/xrc-domain", O_RDONLY | O_CREAT, 0600), O_CREAT };
	struct ibv_xrcd *domain = ibv_open_xrcd(end->context, &attr);
	CHECK(domain);
	return domain;
}

/* A second process opens the target, and keeps it alive after its creator has let go. */
static void xrc(void)
{
	int to_parent[2], status;
	uint32_t number;
	open_pair();
	struct ibv_qp_init_attr sender = usual_qp(a.cq);
	struct ibv_qp_init_attr_ex target = { .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = open_domain(&b) };
	sender.qp_type = IBV_QPT_XRC_SEND;
	use_qp(&a, &b, ibv_create_qp(a.pd, &sender));
	use_qp(&b, &a, ibv_create_qp_ex(b.context, &target));
	reconnect();
	CHECK(post_recv(&a, 1, NULL, 0) == EINVAL && post(&b, request(&b, IBV_WR_SEND, 0, NULL, 0)) == EINVAL);
	CHECK(!post(&a, request(&a, IBV_WR_SEND, 0, NULL, 0)));
	expect(&a, 1, IBV_WC_REM_INV_REQ_ERR);
	expect_event(&b, IBV_EVENT_QP_REQ_ERR, b.qp);
	expect_event(&b, IBV_EVENT_QP_LAST_WQE_REACHED, b.qp);
	reconnect();
	CHECK(!pipe(to_parent));

	pid_t child = fork();
	if (!child) {
		struct end c = open_end();
		struct ibv_srq_init_attr_ex init = {
			.attr.max_wr = 1, .srq_type = IBV_SRQT_XRC, .pd = c.pd, .xrcd = open_domain(&c), .cq = c.cq,
			.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
		};
		struct ibv_qp_open_attr open = { IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
						 b.own.qp, init.xrcd, NULL, IBV_QPT_XRC_RECV };
		struct ibv_srq *srq = ibv_create_srq_ex(c.context, &init);
		CHECK(srq && (c.qp = ibv_open_qp(c.context, &open)) && !ibv_get_srq_num(srq, &number));
		CHECK(!post_shared(srq, 4, NULL) && write(to_parent[1], &number, sizeof(number)) > 0);
		expect(&c, 4, OK);
		/* ib_core passes no event on to a QP that was opened. */
		while (state_of(c.qp) != IBV_QPS_ERR)
			;
		_exit(0);
	}
	close(to_parent[1]);
	CHECK(read(to_parent[0], &number, sizeof(number)) > 0);
	CHECK(!ibv_destroy_qp(b.qp) && !ibv_close_xrcd(target.xrcd));
	send_nothing(number);
	CHECK(!post(&a, request(&a, IBV_WR_SEND, 0, NULL, 0)));
	expect(&a, 1, IBV_WC_REM_INV_REQ_ERR);
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

/* The caller compares the counts of objects. */
static void rounds(void)
{
	open_pair();
	for (int round = 0; round < 2000; round++) {
		struct ibv_qp_init_attr init = usual_qp(b.cq);
		init.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
		CHECK(!ibv_destroy_qp(b.qp));
		use_qp(&b, &a, ibv_create_qp(b.pd, &init));
		reconnect();
		*(int *)a.memory = round;
		access_b(IBV_WR_RDMA_WRITE, b.own.rkey, b.own.memory, OK);
		CHECK(*(int *)b.memory == round);
	}
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "unreliable", unreliable }, { "datagrams", datagrams }, { "shared", shared },
		{ "xrc", xrc }, { "rounds", rounds },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
