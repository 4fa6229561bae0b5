/* Checks of libibverbs' newer interfaces. The argument names the check. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

#define OK IBV_WC_SUCCESS

static const uint64_t OPERATIONS = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE |
				   IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV |
				   IBV_QP_EX_WITH_SEND_WITH_INV;

static struct ibv_qp *create_qp_ex(struct ibv_pd *pd, struct ibv_cq *cq, enum ibv_qp_type type, uint64_t operations)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 2, 1, 28 }, .qp_type = type, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = operations,
	};
	return ibv_create_qp_ex(pd->context, &init);
}

/* Adds an inline WRITE of `length` bytes to a batch. Its id is its offset, and its bytes are `byte`. */
static void add_write(struct ibv_qp_ex *qp, size_t offset, uint8_t byte, size_t length)
{
	uint8_t bytes[MAX_INLINE + 1];
	struct ibv_data_buf pieces[] = { { bytes, 1 }, { bytes + 1, length - 1 } };
	memset(bytes, byte, sizeof(bytes));
	qp->wr_id = offset;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, b.own.rkey, b.own.memory + offset);
	ibv_wr_set_inline_data_list(qp, COUNT(pieces), pieces);
	memset(bytes, 0xee, sizeof(bytes));
}

static void batches(void)
{
	open_pair();
	CHECK(!ibv_qp_to_qp_ex(a.qp));
	CHECK(!create_qp_ex(a.pd, a.cq, IBV_QPT_UD, OPERATIONS) && errno == EOPNOTSUPP);
	CHECK(!create_qp_ex(a.pd, a.cq, IBV_QPT_RC, IBV_QP_EX_WITH_TSO) && errno == EOPNOTSUPP);
	use_qp(&a, &b, create_qp_ex(a.pd, a.cq, IBV_QPT_RC, OPERATIONS));
	reconnect();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	struct ibv_sge list[] = { entry(&a, 0, 1), entry(&a, 8, 1), entry(&a, 0, 1) };

	/* Each of these batches is refused whole. */
	for (int fault = 0; fault < 5; fault++) {
		ibv_wr_start(qp);
		add_write(qp, 0, 1, 8);
		add_write(qp, 8, 1, fault == 0 ? 100 : fault == 1 ? MAX_INLINE + 1 : 8);
		if (fault == 2)
			ibv_wr_set_sge_list(qp, COUNT(list), list);
		for (int extra = 0; extra < (fault == 3 ? 3 : 1); extra++)
			add_write(qp, 16, 1, 8);
		if (fault == 4)
			ibv_wr_abort(qp);
		else
			CHECK(ibv_wr_complete(qp) == (fault == 3 ? ENOMEM : EINVAL));
	}
	struct ibv_mw *mw = ibv_alloc_mw(a.pd, IBV_MW_TYPE_2);
	a.memory[0] = 3;
	a.memory[8] = 4;
	ibv_wr_start(qp);
	add_write(qp, 100, 2, 28);
	ibv_wr_rdma_write(qp, b.own.rkey, b.own.memory + 200);
	ibv_wr_set_sge_list(qp, 2, list);
	ibv_wr_bind_mw(qp, mw, ibv_inc_rkey(mw->rkey), &(struct ibv_mw_bind_info){ a.mr, a.own.memory, 8, 0 });
	ibv_wr_local_inv(qp, ibv_inc_rkey(mw->rkey));
	CHECK(!ibv_wr_complete(qp));
	const enum ibv_wc_opcode opcodes[] = { IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_BIND_MW, IBV_WC_LOCAL_INV };
	for (size_t i = 0; i < COUNT(opcodes); i++)
		CHECK(expect(&a, 100, OK).opcode == opcodes[i]);
	CHECK(!b.memory[0] && !b.memory[8] && !b.memory[16] && b.memory[100] == 2 && b.memory[127] == 2);
	CHECK(!b.memory[128] && b.memory[200] == 3 && b.memory[201] == 4);
	access_b(IBV_WR_RDMA_READ, b.own.rkey, b.own.memory, OK);
}

static uint64_t device_clock(void)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	CHECK(!ibv_query_rt_values_ex(b.context, &values) && values.comp_mask == IBV_VALUES_MASK_RAW_CLOCK);
	return values.raw_clock.tv_nsec;
}

static void use_cq(struct end *end, struct end *peer, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = usual_qp(end->cq = cq);
	CHECK(cq);
	use_qp(end, peer, ibv_create_qp(end->pd, &init));
	reconnect();
}

static void send_to_b(uint64_t id)
{
	struct ibv_send_wr wr = request(&a, IBV_WR_SEND_WITH_IMM, 0, NULL, 0);
	wr.imm_data = id;
	CHECK(!post_recv(&b, id, NULL, 0) && !post(&a, wr));
	expect(&a, 1, OK);
}

static void timestamps(void)
{
	open_pair();
	struct ibv_cq_init_attr_ex init = { .cqe = 8, .channel = b.channel, .wc_flags = IBV_WC_EX_WITH_CVLAN };
	struct ibv_poll_cq_attr attr = { 0 };
	struct ibv_device_attr_ex device;
	CHECK(!ibv_create_cq_ex(b.context, &init) && errno == EOPNOTSUPP);
	init.wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
	struct ibv_cq_ex *cq = ibv_create_cq_ex(b.context, &init);
	use_cq(&b, &a, ibv_cq_ex_to_cq(cq));
	CHECK(ibv_start_poll(cq, &attr) == ENOENT && !ibv_query_device_ex(b.context, NULL, &device));

	uint64_t before = device_clock();
	send_to_b(5);
	usleep(20000);
	send_to_b(6);
	CHECK(!ibv_start_poll(cq, &attr) && cq->wr_id == 5 && cq->status == OK);
	uint64_t first = ibv_wc_read_completion_ts(cq);
	CHECK(ibv_wc_read_opcode(cq) == IBV_WC_RECV && ibv_wc_read_wc_flags(cq) == IBV_WC_WITH_IMM);
	CHECK(ibv_wc_read_imm_data(cq) == 5 && ibv_wc_read_byte_len(cq) == 0 && ibv_wc_read_sl(cq) == 3);
	CHECK(ibv_wc_read_qp_num(cq) == b.own.qp && ibv_wc_read_src_qp(cq) == a.own.qp && ibv_wc_read_slid(cq) == a.own.lid);
	CHECK(!ibv_req_notify_cq(b.cq, 0) && !ibv_next_poll(cq) && cq->wr_id == 6);
	uint64_t second = ibv_wc_read_completion_ts(cq);
	struct ibv_qp_init_attr accepted = usual_qp(b.cq);
	b.pd->handle += 1000;
	CHECK(!ibv_create_qp(b.pd, &accepted) && errno == ENOENT);
	b.pd->handle -= 1000;
	CHECK(ibv_create_qp(b.pd, &accepted) && ibv_next_poll(cq) == ENOENT);
	ibv_end_poll(cq);
	CHECK(before <= first && (second - first) / device.hca_core_clock >= 19 && second <= device_clock());
}

static void resizing(void)
{
	open_pair();
	use_cq(&b, &a, ibv_create_cq(b.context, 2, NULL, b.channel, 0));
	for (uint64_t id = 0; id < 8; id++) {
		CHECK(!ibv_resize_cq(b.cq, id + 1) && b.cq->cqe > (int)id);
		send_to_b(id);
	}
	CHECK(ibv_resize_cq(b.cq, 4) == EINVAL && ibv_resize_cq(b.cq, 0) == EINVAL && ibv_resize_cq(b.cq, 1 << 23) == EINVAL);
	for (uint64_t id = 0; id < 8; id++) {
		expect(&b, id, OK);
		CHECK(!ibv_resize_cq(b.cq, 8 - id));
	}
	CHECK(b.cq->cqe == 1 && !ibv_req_notify_cq(b.cq, 0) && !is_readable(b.channel->fd, 20));
	send_to_b(9);
	CHECK(is_readable(b.channel->fd, -1));
	expect(&b, 9, OK);
}

static atomic_bool done;

static void *resize_until_done(void *unused)
{
	for (int round = 0; !done; round++)
		CHECK(!ibv_resize_cq(b.cq, 8 << round % 2) && !usleep(100));
	return unused;
}

/* The entry is there before the CQ is armed, so only the count in the doorbell brings the event. */
static void arming_beside_resizing(void)
{
	pthread_t resizer;
	struct ibv_cq *cq;
	void *cookie;
	open_pair();
	CHECK(!pthread_create(&resizer, NULL, resize_until_done, NULL));
	for (uint64_t id = 0; id < 200; id++) {
		send_to_b(id);
		CHECK(!ibv_req_notify_cq(b.cq, 0) && is_readable(b.channel->fd, 30000));
		CHECK(!ibv_get_cq_event(b.channel, &cq, &cookie));
		expect(&b, id, OK);
	}
	done = true;
	CHECK(!pthread_join(resizer, NULL));
}

/* An event for one entry waits out the whole period, as the device's own clock shows. */
static void moderation(void)
{
	enum { PERIOD = 60000 };
	open_pair();
	struct ibv_modify_cq_attr attr = { IBV_CQ_ATTR_MODERATE, { 8, PERIOD } };
	CHECK(!ibv_modify_cq(b.cq, &attr) && !ibv_req_notify_cq(b.cq, 0));
	uint64_t before = device_clock();
	send_to_b(1);
	CHECK(is_readable(b.channel->fd, -1) && device_clock() - before >= PERIOD * 1000);
}

static int allocated;

static void *lend(struct ibv_pd *pd, void *cookie, size_t size, size_t alignment, uint64_t type)
{
	CHECK(pd && type);
	if (*(bool *)cookie)
		return NULL;
	allocated++;
	return memset(aligned_alloc(alignment, size), 0xff, size);
}

static void take_back(struct ibv_pd *pd, void *cookie, void *memory, uint64_t type)
{
	CHECK(pd && cookie && type);
	allocated--;
	free(memory);
}

static void domains(void)
{
	static struct ibv_td *many[USER_UARS];
	size_t count = 0;
	bool refuse = true;
	open_pair();
	struct ibv_td_init_attr td_init = { 0 };
	for (; count < COUNT(many); count++)
		CHECK((many[count] = ibv_alloc_td(a.context, &td_init)));
	while (count)
		CHECK(!ibv_dealloc_td(many[--count]));

	struct ibv_parent_domain_init_attr init = {
		ibv_alloc_pd(a.context), ibv_alloc_td(a.context, &td_init),
		IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT, lend, take_back, &refuse,
	};
	CHECK(init.td && (a.pd = ibv_alloc_parent_domain(a.context, &init)));
	struct ibv_cq_init_attr_ex cq_init = { .cqe = 4, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = a.pd };
	CHECK(!ibv_create_cq_ex(a.context, &cq_init) && errno == ENOMEM);
	refuse = false;
	use_cq(&a, &b, ibv_cq_ex_to_cq(ibv_create_cq_ex(a.context, &cq_init)));
	struct ibv_srq *srq = ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr.max_wr = 1 });
	CHECK(srq && (a.mr = ibv_reg_mr(init.pd, a.memory, 8, ALL_RIGHTS)) && !ibv_resize_cq(a.cq, 8) && allocated == 3);
	for (int i = 0; i < 600; i++)
		access_b(IBV_WR_RDMA_READ, b.own.rkey, b.own.memory, OK);

	CHECK(!ibv_dereg_mr(a.mr) && ibv_dealloc_pd(a.pd) == EBUSY);
	CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_srq(srq) && !ibv_destroy_cq(a.cq) && allocated == 0);
	CHECK(ibv_dealloc_td(init.td) == EBUSY && ibv_dealloc_pd(init.pd) == EBUSY);
	CHECK(!ibv_dealloc_pd(a.pd) && !ibv_dealloc_td(init.td) && !ibv_dealloc_pd(init.pd));
}

/* A child imports a's objects, and posts while its parent does. It dies without cleaning up. */
static void importing(void)
{
	enum { POSTS = 2000 };
	int status;
	open_pair();
	uint32_t pd = a.pd->handle, mr = a.mr->handle;
	uint64_t *sum = (uint64_t *)a.memory + 1;

	pid_t child = fork();
	if (!child) {
		struct end own = { .context = ibv_import_device(dup(a.context->cmd_fd)), .memory = a.memory, .own = a.own };
		CHECK(own.context && !ibv_import_pd(own.context, pd + 1000) && errno == ENOENT);
		CHECK((own.pd = ibv_import_pd(own.context, pd)) && !ibv_import_mr(own.pd, mr + 1000));
		CHECK((own.mr = ibv_import_mr(own.pd, mr)) && own.mr->rkey == a.own.rkey && own.mr->length == MR_BYTES);
		b = own;
		a = open_end();
		a.peer = b.own;
		b.peer = a.own;
		struct ibv_qp_init_attr init = usual_qp(b.cq = ibv_create_cq(b.context, 4, NULL, NULL, 0));
		use_qp(&b, &a, ibv_create_qp(b.pd, &init));
		reconnect();
		for (int i = 0; i < POSTS; i++) {
			struct ibv_sge result = entry(&a, 0, 8), source = entry(&b, 8, 8);
			CHECK(!post(&a, request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, &result, 1)));
			expect(&a, 1, OK);
			CHECK(!post(&b, request(&b, IBV_WR_RDMA_WRITE, 8, &source, 1)));
			expect(&b, 1, OK);
		}
		ibv_unimport_mr(b.mr);
		_exit(((uint64_t *)a.memory)[1] != POSTS);
	}
	while (!waitpid(child, &status, WNOHANG))
		access_b(IBV_WR_RDMA_READ, b.own.rkey, b.own.memory, OK);
	CHECK(status == 0 && *sum == POSTS);

	/* There are more imports than UARs, so each import must give its UAR back. */
	for (int i = 0; i < 1100; i++) {
		struct ibv_context *context = ibv_import_device(dup(a.context->cmd_fd));
		CHECK(context && !ibv_close_device(context));
	}
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "batches", batches }, { "timestamps", timestamps }, { "resizing", resizing },
		{ "moderation", moderation }, { "domains", domains }, { "importing", importing },
		{ "arming-beside-resizing", arming_beside_resizing },
	};
	return run_check(argc, argv, checks, COUNT(checks));
}
