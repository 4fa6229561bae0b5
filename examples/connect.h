/*
 * What the examples share: opening the device, and meeting the peer over TCP. As with perftest, the
 * end that is given no host is the server, so `vhca-pair` can run both.
 */
#pragma once

#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TCP_PORT "18515"
#define RIGHTS                                                                       \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | \
	 IBV_ACCESS_REMOTE_ATOMIC)
#define NEED(success) ((success) ? (void)0 : err(1, "%s", #success))
/* For the verbs that return an error number. */
#define CALL(verb) ((errno = (verb)) ? err(1, "%s", #verb) : (void)0)

enum { PORT = 1, QKEY = 0x1234, DEPTH = 256, INLINE = 16, READS = 16 };

struct device {
	struct ibv_context *context;
	struct ibv_pd *pd;
	uint16_t lid;
};

static inline struct device open_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_port_attr port;
	struct device device;

	if (!list || !list[0])
		errx(1, "there is no RDMA device");
	NEED(device.context = ibv_open_device(list[0]));
	NEED(device.pd = ibv_alloc_pd(device.context));
	CALL(ibv_query_port(device.context, PORT, &port));
	device.lid = port.lid;
	ibv_free_device_list(list);
	return device;
}

static inline struct ibv_qp *create_qp(const struct device *device, enum ibv_qp_type type,
				       struct ibv_cq *send_cq, struct ibv_cq *recv_cq)
{
	struct ibv_qp_init_attr init = { .send_cq = send_cq, .recv_cq = recv_cq, .qp_type = type,
					 .cap = { DEPTH, DEPTH, 1, 1, INLINE } };
	struct ibv_qp *qp;

	NEED(qp = ibv_create_qp(device->pd, &init));
	return qp;
}

/* Takes a QP to RTS. A UD QP ignores the peer. */
static inline void connect_qp(struct ibv_qp *qp, uint16_t lid, uint32_t peer)
{
	struct ibv_qp_attr attr = {
		.port_num = PORT, .qp_access_flags = RIGHTS, .qkey = QKEY, .path_mtu = IBV_MTU_4096,
		.dest_qp_num = peer, .ah_attr = { .dlid = lid, .port_num = PORT },
		.max_rd_atomic = READS, .max_dest_rd_atomic = READS, .min_rnr_timer = 12,
		.timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
	};
	int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT, receive = 0, send = IBV_QP_SQ_PSN;

	if (qp->qp_type == IBV_QPT_UD) {
		init |= IBV_QP_QKEY;
	} else {
		init |= IBV_QP_ACCESS_FLAGS;
		receive |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	}
	if (qp->qp_type == IBV_QPT_RC) {
		receive |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		send |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	}
	attr.qp_state = IBV_QPS_INIT;
	CALL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | init));
	attr.qp_state = IBV_QPS_RTR;
	CALL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | receive));
	attr.qp_state = IBV_QPS_RTS;
	CALL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | send));
}

/* Returns a socket to the other end. With no host, waits for it. */
static inline int meet(const char *host)
{
	struct addrinfo hints = { .ai_flags = AI_PASSIVE, .ai_family = AF_INET,
				  .ai_socktype = SOCK_STREAM }, *found;
	int error = getaddrinfo(host, TCP_PORT, &hints, &found), own, peer;

	if (error)
		errx(1, "%s: %s", host ?: "port " TCP_PORT, gai_strerror(error));
	NEED((peer = own = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
	if (host) {
		NEED(!connect(own, found->ai_addr, found->ai_addrlen));
	} else {
		NEED(!setsockopt(own, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
		NEED(!bind(own, found->ai_addr, found->ai_addrlen) && !listen(own, 1));
		NEED((peer = accept(own, NULL, NULL)) >= 0);
		close(own);
	}
	freeaddrinfo(found);
	return peer;
}

/* Sends `size` bytes, and replaces them with the other end's. */
static inline void exchange(int socket, void *data, size_t size)
{
	if (send(socket, data, size, MSG_NOSIGNAL) != (ssize_t)size ||
	    recv(socket, data, size, MSG_WAITALL) != (ssize_t)size)
		errx(1, "the other end has gone");
}

/* Returns when the other end has come as far. */
static inline void barrier(int socket)
{
	exchange(socket, &(char){ 0 }, 1);
}

/* Takes up to `most` completions, all of which must be successes. */
static inline int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *done)
{
	int count = ibv_poll_cq(cq, most, done);

	if (count < 0)
		errx(1, "the CQ has failed");
	for (int i = 0; i < count; i++)
		if (done[i].status != IBV_WC_SUCCESS)
			errx(1, "a request failed: %s", ibv_wc_status_str(done[i].status));
	return count;
}

static inline void post_recv(struct ibv_qp *qp, uint64_t id, struct ibv_sge room)
{
	struct ibv_recv_wr request = { .wr_id = id, .sg_list = &room, .num_sge = 1 }, *bad;

	CALL(ibv_post_recv(qp, &request, &bad));
}

static inline long number(const char *option, const char *text, long least, long most)
{
	char *end;
	long value = strtol(text, &end, 10);

	if (end == text || *end || value < least || value > most)
		errx(2, "%s takes a number from %ld to %ld, not `%s`", option, least, most, text);
	return value;
}

static inline double seconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}
