/*
 * Mistakes that `--explain` has a line for. Beside each mistake the program prints that line, in
 * which `#` stands for a number and `*` for any text.
 */
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pair.h"

#define FAILS(call, line) ({ CHECK(call); puts(line); })
#define GIVES_NULL(call, line) FAILS(!(call), line)

enum {
	TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
	TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	TO_RTS = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		 IBV_QP_MAX_QP_RD_ATOMIC,
};

/* Modifies a's QP with good attributes, but for those that follow the mask. */
#define MODIFY(state, mask, ...)                                                                  \
	({                                                                                        \
		struct ibv_qp_attr attr = { .qp_state = IBV_QPS_##state, .port_num = 1,           \
					    .path_mtu = IBV_MTU_1024, .dest_qp_num = b.qp->qp_num, \
					    .ah_attr = { .dlid = b.own.lid, .port_num = 1 } };    \
		__VA_ARGS__;                                                                      \
		ibv_modify_qp(a.qp, &attr, mask);                                                 \
	})

/* Gives `a` a QP that holds 4 WRs of one SGE, and no inline data to speak of. */
static void use_small_qp(enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = { .send_cq = a.cq, .recv_cq = a.cq, .qp_type = type, .cap = { 4, 4, 1, 1, 0 } };
	use_qp(&a, &b, ibv_create_qp(a.pd, &init));
}

static void modify_qp(void)
{
	open_pair();
	CHECK(!enter(a.qp, IBV_QPS_RESET));
	FAILS(MODIFY(INIT, TO_INIT & ~IBV_QP_PORT), "ibv_modify_qp(QP #, RESET to INIT): EINVAL: attr_mask lacks IBV_QP_PORT");
	FAILS(MODIFY(INIT, TO_INIT | IBV_QP_QKEY),
	      "ibv_modify_qp(QP #, RESET to INIT): EINVAL: attr_mask has IBV_QP_QKEY, and for IBV_QPT_RC this change allows only IBV_QP_STATE|IBV_QP_ACCESS_FLAGS|IBV_QP_PKEY_INDEX|IBV_QP_PORT");
	FAILS(MODIFY(RTR, TO_RTR), "ibv_modify_qp(QP #, RESET to RTR): EINVAL: qp_state is RTR, and from RESET a QP can go only to RESET, INIT");
	FAILS(MODIFY(INIT, TO_INIT, attr.port_num = 0), "ibv_modify_qp(QP #, RESET to INIT): EINVAL: port_num is 0, and only 1 is allowed");
	FAILS(MODIFY(INIT, TO_INIT, attr.pkey_index = 99), "ibv_modify_qp(QP #, RESET to INIT): EINVAL: pkey_index is 99, and 0 to 31 are allowed");
	CHECK(!MODIFY(INIT, TO_INIT));

	FAILS(MODIFY(RTR, TO_RTR & ~IBV_QP_MIN_RNR_TIMER), "ibv_modify_qp(QP #, INIT to RTR): EINVAL: attr_mask lacks IBV_QP_MIN_RNR_TIMER");
	FAILS(MODIFY(RTR, TO_RTR, attr.ah_attr.port_num = 0), "ibv_modify_qp(QP #, INIT to RTR): EINVAL: ah_attr.port_num is 0, and only 1 is allowed");
	FAILS(MODIFY(RTR, TO_RTR, attr.ah_attr.is_global = 1, attr.ah_attr.grh.sgid_index = 3),
	      "ibv_modify_qp(QP #, INIT to RTR): E*: ah_attr.grh.sgid_index is 3, and port 1 has a GID only at 0");
	FAILS(MODIFY(RTR, TO_RTR, attr.path_mtu = 1024),
	      "ibv_modify_qp(QP #, INIT to RTR): EINVAL: path_mtu is 1024, and must be an enum ibv_mtu, from IBV_MTU_256 (1) to IBV_MTU_4096 (5)");
	FAILS(MODIFY(RTR, TO_RTR, attr.max_dest_rd_atomic = 64), "ibv_modify_qp(QP #, INIT to RTR): EINVAL: max_dest_rd_atomic is 64, and 0 to 16 are allowed");
	FAILS(MODIFY(RTR, TO_RTR, attr.min_rnr_timer = 32), "ibv_modify_qp(QP #, INIT to RTR): EINVAL: min_rnr_timer is 32, and 0 to 31 are allowed");
	FAILS(MODIFY(RTR, TO_RTR, attr.ah_attr.sl = 16), "ibv_modify_qp(QP #, INIT to RTR): EINVAL: ah_attr.sl is 16, and 0 to 15 are allowed");
	CHECK(!MODIFY(RTR, TO_RTR));

	FAILS(MODIFY(RTS, TO_RTS & ~IBV_QP_SQ_PSN), "ibv_modify_qp(QP #, RTR to RTS): EINVAL: attr_mask lacks IBV_QP_SQ_PSN");
	FAILS(MODIFY(RTS, TO_RTS, attr.retry_cnt = 10), "ibv_modify_qp(QP #, RTR to RTS): EINVAL: retry_cnt is 10, and 0 to 7 are allowed");
	FAILS(MODIFY(RTS, TO_RTS, attr.timeout = 100), "ibv_modify_qp(QP #, RTR to RTS): EINVAL: timeout is 100, and 0 to 31 are allowed");
	CHECK(errno == EINVAL);
	/* Only the device knows this cause. */
	FAILS(MODIFY(RTS, TO_RTS | IBV_QP_PATH_MIG_STATE, attr.path_mig_state = IBV_MIG_REARM),
	      "ibv_modify_qp(QP #, RTR to RTS): EINVAL: command MODIFY_QP: *the QP has no alternate path to arm");
}

static void posts(void)
{
	open_pair();
	use_small_qp(IBV_QPT_RC);
	struct ibv_sge list[] = { entry(&a, 0, 500), entry(&a, 0, 8) };
	struct ibv_send_wr send = request(&a, IBV_WR_SEND, 0, list, 1), wr;

	FAILS(post(&a, send), "ibv_post_send(QP #, wr_id 1): EINVAL: the QP is in RESET, and sends can be posted only once it is in RTS");
	FAILS(post_recv(&a, 2, list, 1), "ibv_post_recv(QP #, wr_id 2): EINVAL: the QP is in RESET, and receives can be posted only from INIT on");
	CHECK(!MODIFY(INIT, TO_INIT) && !MODIFY(RTR, TO_RTR));
	FAILS(post(&a, send), "ibv_post_send(QP #, wr_id 1): EINVAL: the QP is in RTR, and sends can be posted only once it is in RTS");
	reconnect();

	wr = send, wr.send_flags |= IBV_SEND_INLINE;
	FAILS(post(&a, wr), "ibv_post_send(QP #, wr_id 1): EINVAL: the WR has 500 bytes of inline data, and the QP's max_inline_data is 28");
	wr = request(&a, IBV_WR_RDMA_READ, 0, &list[1], 1), wr.send_flags |= IBV_SEND_INLINE;
	FAILS(post(&a, wr), "ibv_post_send(QP #, wr_id 1): EINVAL: opcode is IBV_WR_RDMA_READ, and only a SEND or a WRITE can have IBV_SEND_INLINE");
	wr = send, wr.num_sge = 2;
	FAILS(post(&a, wr), "ibv_post_send(QP #, wr_id 1): EINVAL: num_sge is 2, and the QP's max_send_sge is 1");
	FAILS(post_recv(&a, 2, list, 2), "ibv_post_recv(QP #, wr_id 2): EINVAL: num_sge is 2, and the QP's max_recv_sge is 1");
	wr = send, wr.opcode = IBV_WR_TSO;
	FAILS(post(&a, wr), "ibv_post_send(QP #, wr_id 1): EINVAL: opcode is IBV_WR_TSO, and RC allows only IBV_WR_SEND, *");
	wr = send, wr.send_flags = IBV_SEND_IP_CSUM;
	FAILS(post(&a, wr), "ibv_post_send(QP #, wr_id 1): EINVAL: send_flags is IBV_SEND_IP_CSUM, and the device has only *");
	wr = send, wr.sg_list = NULL;
	FAILS(post(&a, wr), "ibv_post_send(QP #, wr_id 1): EINVAL: num_sge is 1, and sg_list is NULL");

	/* A full queue is explained once, however often the program tries. */
	wr = request(&a, IBV_WR_RDMA_WRITE, 0, list, 1), wr.send_flags = 0;
	for (int i = 0; i < 100; i++)
		CHECK(post(&a, wr) == (i < 4 ? 0 : ENOMEM));
	puts("ibv_post_send(QP #, wr_id 1): ENOMEM: the send queue is full of unsignalled WRs: max_send_wr is 4, *");
	for (int i = 0; i < 100; i++)
		CHECK(post_recv(&a, i, list, 1) == (i < 4 ? 0 : ENOMEM));
	puts("ibv_post_recv(QP #, wr_id 4): ENOMEM: the receive queue is full: max_recv_wr is 4, *");

	use_small_qp(IBV_QPT_UD);
	connect_end(&a, IBV_MTU_1024);
	send.wr.ud.ah = NULL;
	FAILS(post(&a, send), "ibv_post_send(QP #, wr_id 1): EINVAL: the AH is NULL, and a WR of a UD QP needs one");
	FAILS(post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, list, 1)),
	      "ibv_post_send(QP #, wr_id 1): EINVAL: opcode is IBV_WR_RDMA_WRITE, and UD allows only IBV_WR_SEND, IBV_WR_SEND_WITH_IMM");

	struct ibv_qp_init_attr_ex init = { .send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1, 0 }, .pd = a.pd,
					    .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND };
	use_qp(&a, &b, ibv_create_qp_ex(a.context, &init));
	reconnect();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	ibv_wr_start(qp);
	qp->wr_id = 9;
	ibv_wr_send(qp);
	ibv_wr_set_inline_data(qp, a.memory, 1000);
	FAILS(ibv_wr_complete(qp), "ibv_wr_complete(QP #, wr_id 9): EINVAL: the WR has 1000 bytes of inline data, and the QP's max_inline_data is 28");
}

#define CREATE_QP(...)                                          \
	({                                                      \
		struct ibv_qp_init_attr init = usual_qp(a.cq); \
		__VA_ARGS__;                                    \
		ibv_create_qp(a.pd, &init);                     \
	})

static void creations(void)
{
	open_pair();
	GIVES_NULL(CREATE_QP(init.cap.max_inline_data = 1024), "ibv_create_qp(PD #): EINVAL: cap.max_inline_data is 1024, and 0 to 444 are allowed");
	GIVES_NULL(CREATE_QP(init.cap.max_send_sge = 64), "ibv_create_qp(PD #): EINVAL: cap.max_send_sge is 64, and 0 to 16 are allowed");
	GIVES_NULL(CREATE_QP(init.cap.max_recv_wr = 1 << 20), "ibv_create_qp(PD #): EINVAL: cap.max_recv_wr is 1048576, and 0 to 32768 are allowed");
	GIVES_NULL(CREATE_QP(init.recv_cq = NULL), "ibv_create_qp(PD #): EINVAL: recv_cq is NULL, and must be a CQ");
	GIVES_NULL(CREATE_QP(init.send_cq = b.cq), "ibv_create_qp(PD #): EINVAL: send_cq is a CQ of another context");
	GIVES_NULL(CREATE_QP(init.qp_type = IBV_QPT_RAW_PACKET), "ibv_create_qp(PD #): EOPNOTSUPP: qp_type is IBV_QPT_RAW_PACKET, and the device has RC, UC, UD and XRC");

	char *read_only = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(read_only != MAP_FAILED && !munmap(read_only + 4096, 4096));
	GIVES_NULL(ibv_reg_mr(a.pd, read_only, 8192, 0), "ibv_reg_mr(PD #): EFAULT: nothing is mapped at 0x*000, which is in the range");
	GIVES_NULL(ibv_reg_mr(a.pd, a.memory, 64, IBV_ACCESS_REMOTE_WRITE),
		   "ibv_reg_mr(PD #): EINVAL: access has IBV_ACCESS_REMOTE_WRITE, which needs IBV_ACCESS_LOCAL_WRITE too");
	GIVES_NULL(ibv_reg_mr(a.pd, a.memory, 0, ALL_RIGHTS), "ibv_reg_mr(PD #): EINVAL: length is 0, and 1 to # are allowed");
	GIVES_NULL(ibv_reg_mr(a.pd, read_only, 64, IBV_ACCESS_LOCAL_WRITE),
		   "ibv_reg_mr(PD #): EFAULT: access has IBV_ACCESS_LOCAL_WRITE, and the memory at 0x* is read-only");
	GIVES_NULL(ibv_reg_mr(a.pd, NULL, 64, ALL_RIGHTS), "ibv_reg_mr(PD #): EFAULT: addr is NULL");
	CHECK(errno == EFAULT);
	GIVES_NULL(ibv_reg_dmabuf_mr(a.pd, 0, 4096, 0, 99, 0), "ibv_reg_dmabuf_mr(PD #): EBADF: fd is 99, which is not open");
	/* A healthy program probes for dma-buf support in this way, and gets no line. */
	CHECK(!ibv_reg_dmabuf_mr(a.pd, 0, 4096, 0, -1, 0) && errno == EBADF);

	GIVES_NULL(ibv_create_cq(a.context, 16, NULL, NULL, 99), "ibv_create_cq(): EINVAL: comp_vector is 99, and * allowed");
	GIVES_NULL(ibv_create_cq(a.context, 0, NULL, NULL, 0), "ibv_create_cq(): EINVAL: cqe is 0, and 1 to # are allowed");
	GIVES_NULL(ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 16, 99, 0 } }), "ibv_create_srq(): EINVAL: max_sge is 99, and 0 to 16 are allowed");
	GIVES_NULL(ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .dlid = 1 }), "ibv_create_ah(PD #): EINVAL: port_num is 0, and only 1 is allowed");
	GIVES_NULL(ibv_create_flow(a.qp, &(struct ibv_flow_attr){ 0 }), "ibv_create_flow(): EOPNOTSUPP: the device has no flow steering");
	FAILS(ibv_query_port(a.context, 0, &(struct ibv_port_attr){ 0 }), "ibv_query_port(): EINVAL: port_num is 0, and only 1 is allowed");
	FAILS(ibv_attach_mcast(a.qp, &(union ibv_gid){ .raw = { 0xff } }, 0xc001), "ibv_attach_mcast(QP #): EINVAL: only a UD QP can be attached to a multicast group");
}

static void *acknowledge_late(void *cq)
{
	sleep(2);
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

static void destructions(void)
{
	open_pair();
	struct ibv_mw *mw = ibv_alloc_mw(a.pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { 1, IBV_SEND_SIGNALED, { a.mr, (uintptr_t)a.memory, 64, IBV_ACCESS_REMOTE_READ } };
	struct ibv_cq *cq;
	pthread_t thread;
	void *context;

	CHECK(mw && !ibv_req_notify_cq(a.cq, 0) && !ibv_bind_mw(a.qp, mw, &bind));
	CHECK(!ibv_get_cq_event(a.channel, &cq, &context));
	expect(&a, 1, IBV_WC_SUCCESS);
	FAILS(ibv_destroy_cq(a.cq), "ibv_destroy_cq(CQ #): EBUSY: QP # still uses it");
	FAILS(ibv_dereg_mr(a.mr), "ibv_dereg_mr(MR 0x*): EBUSY: MW 0x* still uses it");
	FAILS(ibv_dealloc_pd(a.pd), "ibv_dealloc_pd(PD #): EBUSY: MR 0x*, MW 0x* and QP # still use it");
	CHECK(!ibv_destroy_qp(a.qp) && !pthread_create(&thread, NULL, acknowledge_late, a.cq) && !ibv_destroy_cq(a.cq));
	puts("ibv_destroy_cq(CQ #): the call hangs: the program has got 1 completion event for it, and has acknowledged 0 with ibv_ack_cq_events; *");
	CHECK(!ibv_dealloc_mw(mw) && !ibv_close_device(a.context));
	puts("the verbs context: the process closed it or exited without destroying PD # and MR 0x*");
}

static void deregistered_keys(void)
{
	open_pair();
	struct ibv_mr *gone = ibv_reg_mr(b.pd, b.memory, 64, ALL_RIGHTS);
	uint32_t rkey = gone->rkey;

	CHECK(!ibv_dereg_mr(gone));
	access_b(IBV_WR_RDMA_WRITE, rkey, b.own.memory, IBV_WC_REM_ACCESS_ERR);
	puts("QP #: *IBV_EVENT_QP_ACCESS_ERR: there is no rkey 0x*; check-explained (pid #) deregistered that MR *s earlier");
	puts("QP #: request 0 (WRITE, 8 bytes, wr_id 1) failed with IBV_WC_REM_ACCESS_ERR: *; check-explained (pid #) deregistered that MR *s earlier");
	access_b(IBV_WR_RDMA_WRITE, 0x7777700, b.own.memory, IBV_WC_REM_ACCESS_ERR);
	puts("QP #: *IBV_EVENT_QP_ACCESS_ERR: there is no rkey 0x7777700");
	puts("QP #: request 0 (WRITE, 8 bytes, wr_id 1) failed with IBV_WC_REM_ACCESS_ERR: *there is no rkey 0x7777700");
}

/* Posts a SEND that gets RNR NAKs for ever, and four unsignalled WRITEs on another QP. */
static void stall(void)
{
	/* Linux destroys a killed process's newest objects first, and a retry must not find its MR gone. */
	open_pair();
	struct ibv_qp *older_than_mrs[] = { a.qp, b.qp };
	struct ibv_qp_init_attr init[] = { usual_qp(a.cq), usual_qp(b.cq) };
	use_qp(&a, &b, ibv_create_qp(a.pd, &init[0]));
	use_qp(&b, &a, ibv_create_qp(b.pd, &init[1]));
	CHECK(!ibv_destroy_qp(older_than_mrs[0]) && !ibv_destroy_qp(older_than_mrs[1]));
	reconnect();

	struct ibv_sge word = entry(&a, 0, 8);
	struct ibv_send_wr unsignalled = request(&b, IBV_WR_RDMA_WRITE, 0, NULL, 0);

	unsignalled.send_flags = 0;
	for (int i = 0; i < 4; i++)
		CHECK(!post(&b, unsignalled));
	CHECK(!post(&a, request(&a, IBV_WR_SEND, 0, &word, 1)));
	puts("QP #: request 0 (SEND, 8 bytes, wr_id 1) gets RNR NAKs: the responder, QP # at LID #, has no receive posted, and rnr_retry is 7, which retries for ever");
	fflush(stdout);
}

static void hang(void)
{
	stall();
	expect(&a, 1, IBV_WC_SUCCESS); /* It hangs here. */
	exit(1);
}

static void datagrams(void)
{
	open_pair_of(IBV_QPT_UD);
	struct ibv_sge data = entry(&a, 0, 64), room = entry(&b, 0, 64);
	struct ibv_send_wr wr = request(&a, IBV_WR_SEND, 0, &data, 1);
	const uint32_t qkeys[] = { QKEY, QKEY + 1, QKEY };

	CHECK((wr.wr.ud.ah = ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .dlid = b.own.lid, .port_num = 1 })));
	wr.wr.ud.remote_qpn = b.qp->qp_num;
	for (size_t step = 0; step < COUNT(qkeys); step++) {
		CHECK(step != 1 || !post_recv(&b, 1, &room, 1));
		wr.wr.ud.remote_qkey = qkeys[step];
		for (int i = 0; i < (step < 2 ? 3 : 1); i++) {
			CHECK(!post(&a, wr));
			expect(&a, 1, IBV_WC_SUCCESS);
		}
	}
	puts("QP #: a datagram from QP # at LID # was dropped: no receive is posted");
	puts("QP #: a datagram from QP # at LID # was dropped: *Q_Key*0x1235*0x1234");
	puts("QP #: a datagram from QP # at LID # was dropped: its 64 bytes and the 40 bytes that every UD receive keeps for a GRH need 104, and the receive has room for 64");
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "modify-qp", modify_qp }, { "posts", posts }, { "creations", creations }, { "destructions", destructions },
		{ "deregistered-keys", deregistered_keys }, { "datagrams", datagrams }, { "hang", hang },
	};
	int status = run_check(argc, argv, checks, COUNT(checks));

	/* Without the handlers of exit(), the objects that are left count as no leak. */
	fflush(stdout);
	_exit(status);
}
