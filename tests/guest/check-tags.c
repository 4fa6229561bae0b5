/* Checks of tag matching. Each prints nothing when it passes. */
#include "pair.h"

#include <endian.h>
#include <infiniband/tm_types.h>

enum { TAGS = 4, DATA = 1 << 20, RECV_ID = 100 };

static struct ibv_srq *srq;
static struct ibv_cq_ex *cq;

struct completion {
	uint64_t id;
	enum ibv_wc_status status;
	enum ibv_wc_opcode opcode;
	unsigned flags, length;
	struct ibv_wc_tm_info info;
};

/* b gets a QP that matches. */
static void open_matcher(void)
{
	open_pair();
	struct ibv_cq_init_attr_ex cq_init = { .cqe = 64, .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_TM_INFO };
	CHECK((cq = ibv_create_cq_ex(b.context, &cq_init)));
	struct ibv_srq_init_attr_ex srq_init = {
		.attr = { .max_wr = 4, .max_sge = 1 }, .srq_type = IBV_SRQT_TM, .pd = b.pd,
		.cq = ibv_cq_ex_to_cq(cq), .tm_cap = { TAGS, 16 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM,
	};
	CHECK((srq = ibv_create_srq_ex(b.context, &srq_init)));
	struct ibv_qp_init_attr init = usual_qp(b.cq);
	init.srq = srq;
	CHECK(!ibv_create_qp(b.pd, &init) && errno == EINVAL);
	init.cap.max_send_wr = 0;
	use_qp(&b, &a, ibv_create_qp(b.pd, &init));
	reconnect();
}

static struct completion next(void)
{
	int error;
	while ((error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 })))
		CHECK(error == ENOENT);
	struct completion it = { cq->wr_id, cq->status, ibv_wc_read_opcode(cq), ibv_wc_read_wc_flags(cq), ibv_wc_read_byte_len(cq), { 0 } };
	ibv_wc_read_tm_info(cq, &it.info);
	ibv_end_poll(cq);
	return it;
}

static int operate(enum ibv_ops_wr_opcode opcode, uint64_t tag, uint32_t *handle)
{
	struct ibv_sge room = entry(&b, 0, DATA);
	struct ibv_ops_wr *bad = NULL, wr = { .wr_id = tag, .opcode = opcode, .flags = IBV_OPS_SIGNALED,
					      .tm = { .handle = *handle, .add = { RECV_ID, &room, 1, tag, 0xff } } };
	int error = ibv_post_srq_ops(srq, &wr, &bad);
	CHECK(!error || bad == &wr);
	*handle = wr.tm.handle;
	return error;
}

static void succeed(enum ibv_ops_wr_opcode opcode, uint64_t tag, uint32_t *handle)
{
	CHECK(!operate(opcode, tag, handle));
	struct completion it = next();
	CHECK(it.id == tag && !it.status && it.opcode == (opcode == IBV_WR_TAG_ADD ? IBV_WC_TM_ADD : IBV_WC_TM_DEL));
}

/* A rendezvous offers the second MiB of a's memory. */
static void send_tag(enum ibv_tmh_op opcode, uint64_t tag)
{
	struct ibv_tmh header = { .opcode = opcode, .app_ctx = htobe32(77), .tag = htobe64(tag) };
	struct ibv_rvh offer = { htobe64(a.own.memory + DATA), htobe32(a.own.rkey), htobe32(DATA) };
	struct ibv_sge message = entry(&a, 0, sizeof(header) + sizeof(offer));
	memcpy(a.memory, &header, sizeof(header));
	memcpy(a.memory + sizeof(header), &offer, sizeof(offer));
	CHECK(!post(&a, request(&a, IBV_WR_SEND, 0, &message, 1)));
	expect(&a, 1, IBV_WC_SUCCESS);
}

static void rendezvous(void)
{
	uint32_t handle = 0;
	open_matcher();
	for (size_t i = 0; i < DATA; i++)
		a.memory[DATA + i] = 1 + i % 251;
	succeed(IBV_WR_TAG_ADD, 5, &handle);

	/* From here until the data has been compared, no call is made for b. */
	CHECK(!post_recv(&a, 2, (struct ibv_sge[]){ entry(&a, 100, 64) }, 1));
	send_tag(IBV_TMH_RNDV, 0x305);
	CHECK(expect(&a, 2, IBV_WC_SUCCESS).byte_len == 32 && a.memory[100] == IBV_TMH_FIN);
	CHECK(!memcmp(b.memory, a.memory + DATA, DATA));

	struct completion match = next(), data = next();
	CHECK(match.id == RECV_ID && !match.status && match.flags == IBV_WC_TM_MATCH);
	CHECK(match.info.tag == 0x305 && match.info.priv == 77);
	CHECK(data.id == RECV_ID && !data.status && data.flags == IBV_WC_TM_DATA_VALID && data.length == DATA);
	CHECK(post(&b, request(&b, IBV_WR_SEND, 0, NULL, 0)) == EINVAL);
	CHECK(!ibv_destroy_qp(b.qp) && !ibv_destroy_srq(srq) && !ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
}

static void full_list(void)
{
	uint32_t handles[TAGS + 1] = { 0 };
	open_matcher();
	for (int tag = 0; tag < TAGS; tag++)
		succeed(IBV_WR_TAG_ADD, tag, &handles[tag]);
	CHECK(operate(IBV_WR_TAG_ADD, 9, &handles[TAGS]) == ENOMEM);
	send_tag(IBV_TMH_EAGER, 2);
	struct completion eager = next();
	CHECK(eager.flags == (IBV_WC_TM_MATCH | IBV_WC_TM_DATA_VALID) && eager.length == 16 && eager.info.tag == 2);
	CHECK(!operate(IBV_WR_TAG_DEL, 2, &handles[2]) && next().status == IBV_WC_TM_ERR);
	succeed(IBV_WR_TAG_DEL, 0, &handles[0]);
	succeed(IBV_WR_TAG_ADD, 0, &handles[0]);
	succeed(IBV_WR_TAG_ADD, 2, &handles[2]);
	CHECK(operate(IBV_WR_TAG_ADD, 9, &handles[TAGS]) == ENOMEM);
}

int main(int argc, char **argv)
{
	const struct check checks[] = { { "rendezvous", rendezvous }, { "full-list", full_list } };
	return run_check(argc, argv, checks, COUNT(checks));
}
