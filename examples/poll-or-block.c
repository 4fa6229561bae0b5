/*
 * Polling has the lower latency, and blocking uses less of the CPU.
 *
 *     vhca run --nodes 2 -- vhca-pair node1 ./poll-or-block
 *
 * The client sends a message now and then, and the server returns it at once. The server waits for
 * the first series of messages by polling its CQ, and for the second by sleeping on its channel.
 */
#include "connect.h"

enum { MESSAGES = 500, PAUSE_MICROSECONDS = 2000 };

static struct ibv_comp_channel *channel;
static struct ibv_cq *send_cq, *recv_cq;
static struct ibv_qp *qp;
static struct ibv_sge buffer;

static void send_message(void)
{
	struct ibv_send_wr request = { .sg_list = &buffer, .num_sge = 1, .opcode = IBV_WR_SEND,
				       .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE }, *bad;
	struct ibv_wc done[2];

	CALL(ibv_post_send(qp, &request, &bad));
	poll_cq(send_cq, 2, done);
}

static void receive_message(bool blocks)
{
	struct ibv_cq *cq;
	struct ibv_wc done;
	void *context;

	while (!poll_cq(recv_cq, 1, &done)) {
		if (!blocks)
			continue;
		/* A message may have come before the CQ was armed, so look again before sleeping. */
		CALL(ibv_req_notify_cq(recv_cq, 0));
		if (poll_cq(recv_cq, 1, &done))
			break;
		NEED(!ibv_get_cq_event(channel, &cq, &context));
		ibv_ack_cq_events(cq, 1);
	}
	post_recv(qp, 0, buffer);
}

/* Serves one series, and returns the share of a core that the server has used. */
static double echo(bool blocks)
{
	double start = seconds(CLOCK_MONOTONIC), used = seconds(CLOCK_PROCESS_CPUTIME_ID);

	for (int message = 0; message < MESSAGES; message++) {
		receive_message(blocks);
		send_message();
	}
	return (seconds(CLOCK_PROCESS_CPUTIME_ID) - used) / (seconds(CLOCK_MONOTONIC) - start);
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Returns the median round trip. */
static double ask(void)
{
	static double trips[MESSAGES];

	for (int message = 0; message < MESSAGES; message++) {
		usleep(PAUSE_MICROSECONDS);
		double start = seconds(CLOCK_MONOTONIC);
		send_message();
		receive_message(false);
		trips[message] = seconds(CLOCK_MONOTONIC) - start;
	}
	qsort(trips, MESSAGES, sizeof(trips[0]), compare);
	return trips[MESSAGES / 2];
}

int main(int argc, char **argv)
{
	if (argc > 2 || (argc == 2 && argv[1][0] == '-'))
		errx(2, "usage: poll-or-block [SERVER]");

	static uint64_t message;
	struct device device = open_device();
	struct ibv_mr *mr;

	NEED(mr = ibv_reg_mr(device.pd, &message, sizeof(message), IBV_ACCESS_LOCAL_WRITE));
	NEED(channel = ibv_create_comp_channel(device.context));
	NEED(send_cq = ibv_create_cq(device.context, DEPTH, NULL, NULL, 0));
	NEED(recv_cq = ibv_create_cq(device.context, DEPTH, NULL, channel, 0));
	qp = create_qp(&device, IBV_QPT_RC, send_cq, recv_cq);
	buffer = (struct ibv_sge){ (uintptr_t)&message, sizeof(message), mr->lkey };

	int socket = meet(argv[1]);
	uint32_t peer[] = { device.lid, qp->qp_num };
	exchange(socket, peer, sizeof(peer));
	connect_qp(qp, peer[0], peer[1]);
	post_recv(qp, 0, buffer);

	if (argv[1])
		printf("%-10s %16s %14s\n", "the server", "round trip (us)", "its CPU (%)");
	for (int blocks = 0; blocks <= 1; blocks++) {
		barrier(socket);
		double own = argv[1] ? ask() : echo(blocks), other = own;
		exchange(socket, &other, sizeof(other));
		if (argv[1])
			printf("%-10s %16.1f %14.0f\n", blocks ? "blocks" : "polls", own * 1e6, other * 100);
	}
}
