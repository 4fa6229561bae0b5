/*
 * The two ends of an rdma_cm connection, for tests of what happens when a node fails.
 *
 * `peer` alone is the server. It lets each client READ the name of its host.
 * `peer HOST` is the client. It answers each line of its input, `connect` or `read`, with a line.
 */
#include <err.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PORT "7471"

/* The server's MR, which travels in the private data of its reply. */
struct target {
	uint64_t address;
	uint32_t rkey;
};

static char name[64];

static struct rdma_cm_id *create_endpoint(const char *host)
{
	struct rdma_addrinfo *address, hints = { .ai_port_space = RDMA_PS_TCP,
						 .ai_flags = host ? 0 : RAI_PASSIVE };
	struct ibv_qp_init_attr qp = { .cap = { 1, 1, 1, 1, 0 }, .sq_sig_all = 1 };
	struct rdma_cm_id *id = NULL;

	if (rdma_getaddrinfo(host ? host : "0.0.0.0", PORT, &hints, &address))
		return NULL;
	if (rdma_create_ep(&id, address, NULL, &qp))
		id = NULL;
	rdma_freeaddrinfo(address);
	return id;
}

static void serve(void)
{
	struct rdma_cm_id *client, *listener = create_endpoint(NULL);

	if (!listener || rdma_listen(listener, 8) || gethostname(name, sizeof(name)))
		err(1, "cannot listen");
	puts("listening");
	while (!rdma_get_request(listener, &client)) {
		struct ibv_mr *mr = rdma_reg_read(client, name, sizeof(name));

		if (!mr)
			err(1, "cannot register the name");
		struct target target = { (uintptr_t)name, mr->rkey };
		struct rdma_conn_param reply = { .private_data = &target, .responder_resources = 1,
						 .private_data_len = sizeof(target) };
		if (rdma_accept(client, &reply))
			warn("cannot accept a client");
	}
	err(1, "cannot wait for a client");
}

static struct rdma_cm_id *connect_to(const char *host, struct target *target)
{
	struct rdma_conn_param request = { .initiator_depth = 1, .retry_count = 7 };
	struct rdma_cm_id *id = create_endpoint(host);

	if (id && !rdma_connect(id, &request)) {
		memcpy(target, id->event->param.conn.private_data, sizeof(*target));
		puts("connected");
		return id;
	}
	printf("not connected: %m\n");
	if (id)
		rdma_destroy_ep(id);
	return NULL;
}

static void read_name(struct rdma_cm_id *id, const struct target *target)
{
	struct ibv_mr *mr = rdma_reg_msgs(id, memset(name, 0, sizeof(name)), sizeof(name));
	struct ibv_wc wc;

	if (!mr || rdma_post_read(id, NULL, name, sizeof(name), mr, 0, target->address, target->rkey) ||
	    rdma_get_send_comp(id, &wc) < 1)
		err(1, "cannot READ");
	puts(wc.status ? ibv_wc_status_str(wc.status) : name);
	rdma_dereg_mr(mr);
}

int main(int count, char **arguments)
{
	struct rdma_cm_id *id = NULL;
	struct target target = { 0 };
	char line[64];

	setlinebuf(stdout);
	if (count == 1)
		serve();
	while (fgets(line, sizeof(line), stdin)) {
		if (!strcmp(line, "connect\n")) {
			if (id)
				rdma_destroy_ep(id);
			id = connect_to(arguments[1], &target);
		} else if (!strcmp(line, "read\n") && id) {
			read_name(id, &target);
		} else {
			errx(2, "expected `connect`, and then `read`");
		}
	}
	if (id)
		rdma_destroy_ep(id);
	return 0;
}
