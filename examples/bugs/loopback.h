/* What the gallery's programs share: two RC QPs that are each connected to themselves, and an MR. */
#pragma once

#include "../connect.h"

static struct device device;
static struct ibv_cq *cq;
static struct ibv_qp *qps[2];
static struct { char source[64], target[64], spare[64]; } memory;
static struct ibv_mr *mr;

static inline void set_up(void)
{
	device = open_device();
	NEED(cq = ibv_create_cq(device.context, DEPTH, NULL, NULL, 0));
	NEED(mr = ibv_reg_mr(device.pd, &memory, sizeof(memory), RIGHTS));
	for (int i = 0; i < 2; i++) {
		qps[i] = create_qp(&device, IBV_QPT_RC, cq, cq);
		connect_qp(qps[i], device.lid, qps[i]->qp_num);
	}
}

static inline void tear_down(void)
{
	for (int i = 0; i < 2; i++)
		CALL(ibv_destroy_qp(qps[i]));
	CALL(ibv_dereg_mr(mr));
	CALL(ibv_destroy_cq(cq));
	CALL(ibv_dealloc_pd(device.pd));
	CALL(ibv_close_device(device.context));
}

/* A signalled READ or WRITE of 64 bytes, between `local` in the MR `in` and `remote` in `mr`. */
#define REQUEST(id, operation, in, local, remote)                                             \
	(struct ibv_send_wr)                                                                  \
	{                                                                                     \
		.wr_id = (id), .opcode = (operation), .send_flags = IBV_SEND_SIGNALED,        \
		.sg_list = &(struct ibv_sge){ (uintptr_t)(local), 64, (in)->lkey },           \
		.num_sge = 1, .wr.rdma = { (uintptr_t)(remote), mr->rkey },                   \
	}

static inline void await_completions(int count)
{
	while (count > 0)
		count -= poll_cq(cq, 1, &(struct ibv_wc){ 0 });
}
