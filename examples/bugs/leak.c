/* Registers a buffer for each message, and deregisters none of them. */
#include "../connect.h"

int main(void)
{
	struct device device = open_device();
	static char messages[3][64];

	for (int i = 0; i < 3; i++) {
		struct ibv_mr *mr;

		NEED(mr = ibv_reg_mr(device.pd, messages[i], sizeof(messages[i]), 0));
#ifdef MENDED
		CALL(ibv_dereg_mr(mr));
#endif
	}
	/* This fails with EBUSY while the PD has an MR, and few programs look. */
	ibv_dealloc_pd(device.pd);
	CALL(ibv_close_device(device.context));
	return 0;
}
