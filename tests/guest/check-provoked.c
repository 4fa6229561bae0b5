/*
 * The bugs that no device can see, and that `--adversarial` provokes: `check-provoked NAME buggy|mended`.
 * Each prints `passes` or `fails`.
 */
#include <unistd.h>

#include "pair.h"

enum { ROUNDS = 4, BYTES = 16384 };

static bool is_mended;

static void require(bool condition)
{
	if (!condition) {
		puts("fails");
		exit(0);
	}
}

static void read_before_completion(void)
{
	struct ibv_sge room = entry(&a, 0, 64);

	for (int round = 1; round <= ROUNDS; round++) {
		b.memory[0] = round;
		CHECK(!post(&a, request(&a, IBV_WR_RDMA_READ, 0, &room, 1)));
		is_mended ? (void)expect(&a, 1, IBV_WC_SUCCESS) : (void)usleep(5000);
		require(*(volatile uint8_t *)a.memory == round);
		is_mended ? (void)0 : (void)expect(&a, 1, IBV_WC_SUCCESS);
	}
}

static void rounded_up_room(void)
{
	struct ibv_qp_init_attr init = usual_qp(a.cq);

	init.cap.max_send_wr = is_mended ? 8 : 5;
	use_qp(&a, &b, ibv_create_qp(a.pd, &init));
	reconnect();
	for (int i = 0; i < 8; i++)
		require(!post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, NULL, 0)));
}

static void last_byte_as_proof(void)
{
	struct ibv_sge data = entry(&a, 0, BYTES);

	for (int round = 1; round <= ROUNDS; round++) {
		memset(a.memory, round, BYTES);
		CHECK(!post_recv(&b, 1, NULL, 0) && !post(&a, request(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 0, &data, 1)));
		while (((volatile uint8_t *)b.memory)[BYTES - 1] != round)
			;
		is_mended ? (void)expect(&b, 1, IBV_WC_SUCCESS) : (void)0;
		require(!memcmp(a.memory, b.memory, BYTES));
		is_mended ? (void)0 : (void)expect(&b, 1, IBV_WC_SUCCESS);
		expect(&a, 1, IBV_WC_SUCCESS);
	}
}

static void lkey_as_rkey(void)
{
	struct ibv_sge data = entry(&a, 0, 8);
	struct ibv_wc wc;

	a.peer.rkey = is_mended ? b.mr->rkey : b.mr->lkey;
	CHECK(!post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, &data, 1)));
	while (!ibv_poll_cq(a.cq, 1, &wc))
		;
	require(wc.status == IBV_WC_SUCCESS);
}

static void no_poll_after_arming(void)
{
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *context;

	for (int round = 0; round < ROUNDS; round++) {
		CHECK(!post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, NULL, 0)));
		while (!ibv_poll_cq(a.cq, 1, &wc)) {
			CHECK(!ibv_req_notify_cq(a.cq, 0));
			if (is_mended && ibv_poll_cq(a.cq, 1, &wc))
				break;
			require(is_readable(a.channel->fd, is_mended ? -1 : 1000));
			CHECK(!ibv_get_cq_event(a.channel, &cq, &context));
			ibv_ack_cq_events(cq, 1);
		}
	}
}

int main(int argc, char **argv)
{
	const struct check checks[] = {
		{ "read-before-completion", read_before_completion }, { "rounded-up-room", rounded_up_room },
		{ "last-byte-as-proof", last_byte_as_proof }, { "lkey-as-rkey", lkey_as_rkey },
		{ "no-poll-after-arming", no_poll_after_arming },
	};

	CHECK(argc == 3);
	is_mended = !strcmp(argv[2], "mended");
	open_pair();
	CHECK(!run_check(2, argv, checks, COUNT(checks)));
	puts("passes");
	return 0;
}
