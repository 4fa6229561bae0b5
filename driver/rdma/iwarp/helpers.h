/* SPDX-License-Identifier: GPL-2.0 */
/* The socket addresses of iw_cm, and what an RNIC needs of the kernel's own IP stack. */

#include <net/ipv6.h>
#include <net/sock.h>
#include <rdma/iw_cm.h>

/* The address is IPv6, or IPv4 mapped to that. The port is in the CPU's byte order. */
struct rdma_helper_endpoint {
	u8 address[16];
	u16 port;
};

static inline struct rdma_helper_endpoint rdma_helper_cm_endpoint(struct iw_cm_id *id, bool remote)
{
	struct sockaddr_storage *from = remote ? &id->remote_addr : &id->local_addr;
	struct rdma_helper_endpoint to = { .port = ntohs(((struct sockaddr_in *)from)->sin_port) };
	union ib_gid gid = {};

	rdma_ip2gid((struct sockaddr *)from, &gid);
	memcpy(to.address, gid.raw, sizeof(to.address));
	return to;
}

static inline void rdma_helper_to_sockaddr(struct sockaddr_storage *to,
					   const struct rdma_helper_endpoint *from)
{
	union ib_gid gid;

	memcpy(gid.raw, from->address, sizeof(gid.raw));
	rdma_gid2ip((struct sockaddr *)to, &gid);
	((struct sockaddr_in *)to)->sin_port = htons(from->port);
}

static inline bool rdma_helper_cm_is_v6_only(struct iw_cm_id *id)
{
	return id->afonly && id->local_addr.ss_family == AF_INET6;
}

/*
 * Binds a TCP socket to the id's local address with @port, which may be 0 for any, and returns the
 * port. The socket is on the device's first netdev, so that each device can take the same port.
 */
static inline int rdma_helper_reserve_port(struct iw_cm_id *id, u16 port, void **result)
{
	struct net_device *netdev = ib_device_get_netdev(id->device, 1);
	struct sockaddr_storage address = id->local_addr;
	struct sockaddr_in6 *in6 = (struct sockaddr_in6 *)&address;
	struct socket *socket;
	int error;

	if (!netdev)
		return -ENODEV;
	error = sock_create_kern(dev_net(netdev), address.ss_family, SOCK_STREAM, IPPROTO_TCP, &socket);
	if (error)
		goto put;
	/* The namespace must outlive the socket. */
	sk_net_refcnt_upgrade(socket->sk);
	socket->sk->sk_bound_dev_if = netdev->ifindex;
	socket->sk->sk_ipv6only = rdma_helper_cm_is_v6_only(id);
	/* A socket in TIME_WAIT may share the port, but none may listen on it from now on. */
	socket->sk->sk_reuse = SK_CAN_REUSE;
	in6->sin6_port = htons(port);
	error = kernel_bind(socket, (void *)&address, rdma_addr_size((struct sockaddr *)&address));
	socket->sk->sk_reuse = SK_NO_REUSE;
	if (error) {
		sock_release(socket);
		goto put;
	}
	*result = socket;
	error = socket->sk->sk_num;
put:
	dev_put(netdev);
	return error;
}

static inline void rdma_helper_release_port(void *socket)
{
	sock_release(socket);
}

struct rdma_helper_next_hop {
	u32 port;
	u16 vlan;
	u8 mac[ETH_ALEN];
};

struct rdma_helper_resolution {
	struct completion done;
	int status;
};

static inline void rdma_resolution_done(int status, struct sockaddr *source,
					struct rdma_dev_addr *address, void *context)
{
	struct rdma_helper_resolution *resolution = context;

	resolution->status = status;
	complete(&resolution->done);
}

/* Does again what rdma_cm has done for the id, since iw_cm does not pass the result on. */
static inline int rdma_helper_resolve(struct iw_cm_id *id, struct rdma_helper_next_hop *hop)
{
	struct net_device *netdev = ib_device_get_netdev(id->device, 1);
	struct sockaddr_storage source = id->local_addr;
	struct rdma_helper_resolution resolution;
	struct rdma_dev_addr address = {};
	u32 port;
	int error;

	if (!netdev)
		return -ENODEV;
	address.net = maybe_get_net(dev_net(netdev));
	dev_put(netdev);
	if (!address.net)
		return -ENODEV;
	init_completion(&resolution.done);
	error = rdma_translate_ip((struct sockaddr *)&source, &address) ?:
			rdma_resolve_ip((struct sockaddr *)&source, (struct sockaddr *)&id->remote_addr,
					&address, 2000, rdma_resolution_done, false, &resolution);
	if (!error) {
		wait_for_completion(&resolution.done);
		error = resolution.status;
	}
	netdev = error ? NULL : dev_get_by_index(address.net, address.bound_dev_if);
	put_net(address.net);
	if (!netdev)
		return error ?: -ENODEV;

	error = -ENETUNREACH;
	rdma_for_each_port(id->device, port) {
		struct net_device *own = ib_device_get_netdev(id->device, port);

		if (own == (rdma_vlan_dev_real_dev(netdev) ?: netdev)) {
			hop->port = port;
			error = 0;
		}
		dev_put(own);
	}
	hop->vlan = rdma_vlan_dev_vlan_id(netdev);
	memcpy(hop->mac, address.dst_dev_addr, ETH_ALEN);
	dev_put(netdev);
	return error;
}
