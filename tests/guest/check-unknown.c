/* Verbs refuse input that they do not know, so that a later version can give it a meaning. */
#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <unistd.h>

#include "pair.h"

/* The room for a command's response. The bytes after the core's part are the driver's. */
static uint64_t response[64];

/* Writes a command whose driver part is `last`, and returns its errno. */
static int run(uint32_t command, const void *core, size_t core_bytes, size_t response_bytes, uint64_t last)
{
	bool is_extended = command & IB_USER_VERBS_CMD_FLAG_EXTENDED;
	struct ib_uverbs_cmd_hdr header = { command, (8 + core_bytes + 8) / 4, response_bytes ? (response_bytes + 8) / 4 : 0 };
	struct ib_uverbs_ex_cmd_hdr extension = { (uintptr_t)response, 1, 1, 0 };
	uint8_t message[512], *end = message + sizeof(header);
	if (is_extended) {
		header = (struct ib_uverbs_cmd_hdr){ command, core_bytes / 8, response_bytes / 8 };
		end = (uint8_t *)memcpy(end, &extension, sizeof(extension)) + sizeof(extension);
	}
	memcpy(message, &header, sizeof(header));
	memcpy(end, core, core_bytes);
	memcpy(end + core_bytes, &last, sizeof(last));
	memset(response, 0xff, sizeof(response));
	return write(a.context->cmd_fd, message, end + core_bytes + sizeof(last) - message) < 0 ? errno : 0;
}

#define TRY(command, type, response_bytes, ...)                                                   \
	do {                                                                                      \
		struct type core = { __VA_ARGS__ };                                               \
		snprintf(doing, sizeof(doing), #type);                                            \
		CHECK(run(command, &core, sizeof(core), response_bytes, 1) == EOPNOTSUPP);        \
		CHECK(run(command, &core, sizeof(core), response_bytes, 0) == 0);                 \
		CHECK(!(response_bytes) || ((uint8_t *)response)[(response_bytes) + 7] != 0xff); \
	} while (0)

#define TRY_CREATING(command, type, ...) \
	TRY(command, type, sizeof(struct type##_resp), .response = (uintptr_t)response, __VA_ARGS__)

static void udata(void)
{
	open_pair();
	struct ibv_srq *srq = ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr.max_wr = 4 });
	uint64_t start = (uintptr_t)a.memory;
	CHECK(srq);
	TRY_CREATING(IB_USER_VERBS_CMD_ALLOC_PD, ib_uverbs_alloc_pd, );
	TRY_CREATING(IB_USER_VERBS_CMD_OPEN_XRCD, ib_uverbs_open_xrcd, .fd = -1, .oflags = O_CREAT);
	TRY_CREATING(IB_USER_VERBS_CMD_ALLOC_MW, ib_uverbs_alloc_mw, .pd_handle = a.pd->handle, .mw_type = IBV_MW_TYPE_1);
	TRY_CREATING(IB_USER_VERBS_CMD_REG_MR, ib_uverbs_reg_mr, .pd_handle = a.pd->handle, .start = start, .hca_va = start, .length = 8);
	TRY_CREATING(IB_USER_VERBS_CMD_CREATE_AH, ib_uverbs_create_ah, .pd_handle = a.pd->handle, .attr = { .dlid = 1, .port_num = 1 });
	TRY(IB_USER_VERBS_CMD_MODIFY_SRQ, ib_uverbs_modify_srq, 0, .srq_handle = srq->handle, .attr_mask = IBV_SRQ_LIMIT, .srq_limit = 1);
	TRY(IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_MODIFY_QP, ib_uverbs_ex_modify_qp, sizeof(struct ib_uverbs_ex_modify_qp_resp),
	    .base = { .qp_handle = a.qp->handle, .attr_mask = IBV_QP_STATE, .qp_state = IBV_QPS_ERR });
}

static void flags(void)
{
	enum { UNKNOWN = 1 << 30 };
	open_pair();
	struct ibv_send_wr wr = request(&a, IBV_WR_RDMA_WRITE, 0, NULL, 0);
	wr.send_flags |= UNKNOWN;
	CHECK(post(&a, wr) == EINVAL);
	wr.send_flags = IBV_SEND_IP_CSUM;
	CHECK(post(&a, wr) == EINVAL);

	struct ibv_mw *mw = ibv_alloc_mw(a.pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { .bind_info = { a.mr, a.own.memory, 8, IBV_ACCESS_REMOTE_READ | UNKNOWN } };
	CHECK(mw && ibv_bind_mw(a.qp, mw, &bind) == EINVAL);
	CHECK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_access_flags = UNKNOWN }, IBV_QP_ACCESS_FLAGS) == EOPNOTSUPP);
	CHECK(!ibv_reg_mr(a.pd, a.memory, 8, UNKNOWN));
	CHECK(ibv_query_rt_values_ex(a.context, &(struct ibv_values_ex){ .comp_mask = UNKNOWN }) == EINVAL);
	CHECK(!ibv_create_cq_ex(a.context, &(struct ibv_cq_init_attr_ex){ .cqe = 1, .comp_mask = UNKNOWN }));

	struct ibv_srq_init_attr_ex init = {
		.attr = { 4, 1, 0 }, .srq_type = IBV_SRQT_TM, .pd = a.pd, .cq = a.cq, .tm_cap = { 4, 4 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM,
	};
	struct ibv_srq *srq = ibv_create_srq_ex(a.context, &init);
	struct ibv_ops_wr operation = { .opcode = IBV_WR_TAG_SYNC, .flags = UNKNOWN }, *bad;
	CHECK(srq && ibv_post_srq_ops(srq, &operation, &bad) == EINVAL);
	init.comp_mask |= UNKNOWN;
	CHECK(!ibv_create_srq_ex(a.context, &init));
}

int main(int argc, char **argv)
{
	const struct check checks[] = { { "udata", udata }, { "flags", flags } };
	return run_check(argc, argv, checks, COUNT(checks));
}
