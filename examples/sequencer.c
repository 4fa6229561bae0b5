/*
 * A server of unique, rising numbers, with each optimisation of "Design Guidelines for High
 * Performance RDMA Systems" (Kalia, Kaminsky and Andersen, 2016) as a flag.
 *
 *     vhca run --nodes 2 --profile cib --advise -- vhca-pair node1 ./sequencer --batch
 *
 * The client asks for a window of numbers, and waits for all of them. A request is a UC WRITE into
 * a slot that the server polls, and an answer is a UD SEND.
 */
#include <getopt.h>

#include "connect.h"

#define USAGE                                                                            \
	"usage: sequencer [OPTION]... [SERVER]\n"                                        \
	"  --atomic        fetch and add, with no help from the server's CPU\n"          \
	"  --batch         post a window's requests, and its answers, with one call\n"   \
	"  --multi-queue   send through three QPs in turn\n"                             \
	"  --header-only   carry requests and answers in the immediate of a UD SEND\n"   \
	"  --windows N     ask for N windows of 32 numbers (1000)\n"                     \
	"Give both ends the same options.\n"

enum { WINDOW = 32, LANES = 3, GRH = 40 };

static struct {
	int atomic, batch, multi_queue, header_only, windows;
} options = { .windows = 1000 };

static struct {
	/* The server's counter, for atomics. */
	uint64_t counter;
	/* At the server the number of the latest window that has asked; at the client an atomic's result. */
	volatile uint64_t slots[WINDOW];
	struct {
		uint8_t grh[GRH];
		uint64_t number;
	} datagrams[WINDOW];
} memory;

/* What each end tells the other. */
static struct {
	uint64_t memory;
	uint32_t rkey, connected[LANES], datagram[LANES];
	uint16_t lid;
	char options[sizeof(options)];
} peer;

static struct ibv_qp *connected[LANES], *datagram[LANES];
static struct ibv_cq *send_cq, *recv_cq;
static struct ibv_mr *mr;
static struct ibv_ah *way_to_peer;

static struct ibv_sge entry(const volatile void *start, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)start, length, mr->lkey };
}

static void expect_datagram(int lane, int place)
{
	post_recv(datagram[lane], place, entry(&memory.datagrams[place], sizeof(memory.datagrams[0])));
}

static int set_up(const char *server)
{
	struct device device = open_device();

	NEED(mr = ibv_reg_mr(device.pd, &memory, sizeof(memory), RIGHTS));
	NEED(send_cq = ibv_create_cq(device.context, DEPTH, NULL, NULL, 0));
	NEED(recv_cq = ibv_create_cq(device.context, DEPTH, NULL, NULL, 0));
	for (int lane = 0; lane < LANES; lane++) {
		connected[lane] = create_qp(&device, options.atomic ? IBV_QPT_RC : IBV_QPT_UC, send_cq, recv_cq);
		datagram[lane] = create_qp(&device, IBV_QPT_UD, send_cq, recv_cq);
		peer.connected[lane] = connected[lane]->qp_num;
		peer.datagram[lane] = datagram[lane]->qp_num;
	}
	peer.memory = (uintptr_t)&memory;
	peer.rkey = mr->rkey;
	peer.lid = device.lid;
	memcpy(peer.options, &options, sizeof(options));

	int socket = meet(server);
	exchange(socket, &peer, sizeof(peer));
	if (memcmp(peer.options, &options, sizeof(options)))
		errx(2, "the two ends have different options");
	NEED(way_to_peer = ibv_create_ah(device.pd, &(struct ibv_ah_attr){ .dlid = peer.lid, .port_num = PORT }));
	for (int lane = 0; lane < LANES; lane++) {
		connect_qp(connected[lane], peer.lid, peer.connected[lane]);
		connect_qp(datagram[lane], 0, 0);
		for (int place = 0; place < WINDOW; place++)
			expect_datagram(lane, place);
	}
	barrier(socket);
	return socket;
}

/* Posts a window's requests, and waits for the last, which is the only one that is signalled. */
static void post_window(struct ibv_qp *qp, struct ibv_send_wr *requests)
{
	struct ibv_send_wr *bad;
	struct ibv_wc done;

	requests[WINDOW - 1].send_flags |= IBV_SEND_SIGNALED;
	for (int place = 0; options.batch && place < WINDOW - 1; place++)
		requests[place].next = &requests[place + 1];
	for (int place = 0; place < (options.batch ? 1 : WINDOW); place++)
		CALL(ibv_post_send(qp, &requests[place], &bad));
	while (!poll_cq(send_cq, 1, &done))
		;
}

/* Sends a window of numbers from `first`. A header has room only for their low halves. */
static void send_datagrams(int lane, uint64_t first)
{
	struct ibv_send_wr requests[WINDOW];
	struct ibv_sge entries[WINDOW];
	uint64_t numbers[WINDOW];

	for (int place = 0; place < WINDOW; place++) {
		numbers[place] = first + place;
		entries[place] = entry(&numbers[place], sizeof(numbers[0]));
		requests[place] = (struct ibv_send_wr){
			.sg_list = &entries[place], .num_sge = !options.header_only,
			.opcode = options.header_only ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND,
			.send_flags = options.header_only ? 0 : IBV_SEND_INLINE,
			.imm_data = htobe32(numbers[place]),
			.wr.ud = { way_to_peer, peer.datagram[lane], QKEY },
		};
	}
	post_window(datagram[lane], requests);
}

static void receive_datagrams(int lane, uint64_t *numbers)
{
	struct ibv_wc done;

	for (int place = 0; place < WINDOW; place++) {
		while (!poll_cq(recv_cq, 1, &done))
			;
		numbers[place] = options.header_only ? be32toh(done.imm_data) : memory.datagrams[done.wr_id].number;
		expect_datagram(lane, done.wr_id);
	}
}

/* Writes the window's number into every slot, or adds 1 to the counter as often. */
static void send_one_sided(int lane, uint64_t window)
{
	struct ibv_send_wr requests[WINDOW];
	struct ibv_sge entries[WINDOW];

	for (int place = 0; place < WINDOW; place++) {
		uint64_t slot = peer.memory + ((uintptr_t)&memory.slots[place] - (uintptr_t)&memory);
		struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_INLINE,
					     .wr.rdma = { slot, peer.rkey } };
		struct ibv_send_wr add = { .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
					   .wr.atomic = { peer.memory, 1, 0, peer.rkey } };

		entries[place] = entry(options.atomic ? &memory.slots[place] : &window, sizeof(window));
		requests[place] = options.atomic ? add : write;
		requests[place].sg_list = &entries[place];
		requests[place].num_sge = 1;
	}
	post_window(connected[lane], requests);
}

static int lane_of(int window)
{
	return options.multi_queue ? window % LANES : 0;
}

static void serve(void)
{
	uint64_t next = 0, requests[WINDOW];

	for (int window = 1; window <= options.windows && !options.atomic; window++, next += WINDOW) {
		if (options.header_only)
			receive_datagrams(lane_of(window), requests);
		for (int place = 0; place < WINDOW && !options.header_only; place++)
			while (memory.slots[place] != (uint64_t)window)
				;
		send_datagrams(lane_of(window), next);
	}
}

static void ask(void)
{
	uint64_t least = 0, numbers[WINDOW];
	double start = seconds(CLOCK_MONOTONIC);

	for (int window = 1; window <= options.windows; window++) {
		if (options.header_only)
			send_datagrams(lane_of(window), 0);
		else
			send_one_sided(lane_of(window), window);
		if (!options.atomic)
			receive_datagrams(lane_of(window), numbers);
		for (int place = 0; place < WINDOW; place++) {
			uint64_t number = options.atomic ? memory.slots[place] : numbers[place];

			if (number < least)
				errx(1, "%lu came after %lu", number, least - 1);
			least = number + 1;
		}
	}
	printf("%d numbers, unique and rising, at %.0f a second\n", options.windows * WINDOW,
	       options.windows * WINDOW / (seconds(CLOCK_MONOTONIC) - start));
}

int main(int argc, char **argv)
{
	const struct option flags[] = {
		{ "atomic", no_argument, &options.atomic, 1 },
		{ "batch", no_argument, &options.batch, 1 },
		{ "multi-queue", no_argument, &options.multi_queue, 1 },
		{ "header-only", no_argument, &options.header_only, 1 },
		{ "windows", required_argument, NULL, 'w' },
		{ "help", no_argument, NULL, 'h' },
		{},
	};

	for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
		if (flag == 'w') {
			options.windows = number("--windows", optarg, 1, 10000000);
		} else if (flag) {
			fputs(USAGE, flag == 'h' ? stdout : stderr);
			return flag == 'h' ? 0 : 2;
		}
	}
	if (options.atomic && options.header_only)
		errx(2, "an atomic cannot be header-only");
	if (argc - optind > 1)
		errx(2, "give one server at most");

	int socket = set_up(argv[optind]);
	if (argv[optind])
		ask();
	else
		serve();
	barrier(socket);
}
