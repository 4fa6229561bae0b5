// SPDX-License-Identifier: GPL-2.0
/*
 * Drains a kernel QP of each type: on every device that comes, and again when it goes. It prints a
 * line for each. ib_drain_qp() itself warns if its request is refused.
 */
#include <linux/module.h>
#include <rdma/ib_verbs.h>

static const enum ib_qp_type types[] = { IB_QPT_UD, IB_QPT_UC, IB_QPT_RC };

struct queues {
	struct ib_pd *pd;
	struct ib_cq *cq;
	/* The first of each type is drained at once, and the second when the device is removed. */
	struct ib_qp *qps[2][ARRAY_SIZE(types)];
	struct ib_cqe receive;
	int flushed;
};

static struct ib_client client;

static void received(struct ib_cq *cq, struct ib_wc *wc)
{
	struct queues *queues = cq->cq_context;

	queues->flushed += wc->status == IB_WC_WR_FLUSH_ERR;
}

static struct ib_qp *create_qp(struct queues *queues, enum ib_qp_type type)
{
	struct ib_qp_init_attr init = {
		.send_cq = queues->cq, .recv_cq = queues->cq, .qp_type = type,
		.sq_sig_type = IB_SIGNAL_REQ_WR, .cap = { 2, 2, 1, 1 },
	};
	struct ib_qp_attr attr = { .qp_state = IB_QPS_INIT, .port_num = 1 };
	int mask = IB_QP_STATE | IB_QP_PKEY_INDEX | IB_QP_PORT;
	struct ib_recv_wr wr = { .wr_cqe = &queues->receive };
	struct ib_qp *qp = ib_create_qp(queues->pd, &init);

	if (WARN_ON(IS_ERR(qp)))
		return NULL;
	mask |= type == IB_QPT_UD ? IB_QP_QKEY : IB_QP_ACCESS_FLAGS;
	WARN_ON(ib_modify_qp(qp, &attr, mask) || ib_post_recv(qp, &wr, NULL));
	return qp;
}

static void drain(struct queues *queues, int round)
{
	for (int i = 0; i < ARRAY_SIZE(types); i++) {
		if (!queues->qps[round][i])
			continue;
		ib_drain_qp(queues->qps[round][i]);
		ib_destroy_qp(queues->qps[round][i]);
	}
}

static int add(struct ib_device *device)
{
	struct queues *queues = kzalloc(sizeof(*queues), GFP_KERNEL);

	if (!queues)
		return -ENOMEM;
	queues->receive.done = received;
	queues->pd = ib_alloc_pd(device, 0);
	queues->cq = ib_alloc_cq(device, queues, 32, 0, IB_POLL_WORKQUEUE);
	if (WARN_ON(IS_ERR(queues->pd) || IS_ERR(queues->cq)))
		return -EIO;
	for (int round = 0; round < 2; round++)
		for (int i = 0; i < ARRAY_SIZE(types); i++)
			queues->qps[round][i] = create_qp(queues, types[i]);
	ib_set_client_data(device, &client, queues);
	drain(queues, 0);
	pr_info("drain: added, %d flushed\n", queues->flushed);
	return 0;
}

static void remove(struct ib_device *device, void *data)
{
	struct queues *queues = data;

	drain(queues, 1);
	pr_info("drain: removed, %d flushed\n", queues->flushed);
	ib_free_cq(queues->cq);
	ib_dealloc_pd(queues->pd);
	kfree(queues);
}

static struct ib_client client = { .name = "drain", .add = add, .remove = remove };

static int __init drain_init(void)
{
	return ib_register_client(&client);
}

static void __exit drain_exit(void)
{
	ib_unregister_client(&client);
}

module_init(drain_init);
module_exit(drain_exit);
MODULE_DESCRIPTION("Drains kernel QPs");
MODULE_LICENSE("GPL");
