/* The card of weak.toml reports its limits, allows each of them, and refuses one more. */
#include "common.h"

static bool creates(struct end *end, struct ibv_qp_cap cap)
{
	struct ibv_qp_init_attr init = usual_qp(end->cq);
	init.cap = cap;
	end->qp = ibv_create_qp(end->pd, &init);
	CHECK(end->qp ? init.cap.max_inline_data == 20 : errno == EINVAL);
	return end->qp;
}

int main(void)
{
	struct end end = { .context = open_device() };
	struct ibv_device_attr device;
	struct ibv_port_attr port;
	CHECK(!ibv_query_device(end.context, &device) && !ibv_query_port(end.context, 1, &port));
	CHECK(device.max_qp_wr == 64 && device.max_cqe == 128 && device.max_sge == 2);
	CHECK(device.max_qp_rd_atom == 4 && device.atomic_cap == IBV_ATOMIC_NONE && !device.max_srq);
	CHECK(!(device.device_cap_flags & (IBV_DEVICE_XRC | IBV_DEVICE_SRQ_RESIZE)));
	CHECK(port.active_speed == 16);

	CHECK((end.pd = ibv_alloc_pd(end.context)));
	CHECK(!ibv_create_cq(end.context, 129, NULL, NULL, 0) && errno == EINVAL);
	CHECK((end.cq = ibv_create_cq(end.context, 128, NULL, NULL, 0)));
	CHECK(!ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } }) && errno == EOPNOTSUPP);
	const struct ibv_qp_cap beyond[] = { { 65, 1, 1, 1, 0 }, { 1, 65, 1, 1, 0 }, { 1, 1, 3, 1, 0 },
					     { 1, 1, 1, 3, 0 },  { 1, 1, 1, 1, 21 } };
	for (size_t index = 0; index < COUNT(beyond); index++)
		CHECK(!creates(&end, beyond[index]));
	CHECK(creates(&end, (struct ibv_qp_cap){ 64, 64, 2, 2, 20 }));
}
