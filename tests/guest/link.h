/* The TCP connection between the two ends of a program that `vhca-pair` runs. */
#pragma once

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "common.h"

static int link_fd;

static inline void open_link(const char *host)
{
	struct addrinfo *found, hints = { .ai_flags = AI_PASSIVE, .ai_family = AF_INET,
					  .ai_socktype = SOCK_STREAM };
	int on = 1;
	CHECK(!getaddrinfo(host, "18515", &hints, &found));
	CHECK((link_fd = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
	if (host) {
		CHECK(!connect(link_fd, found->ai_addr, found->ai_addrlen));
	} else {
		CHECK(!setsockopt(link_fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)));
		CHECK(!bind(link_fd, found->ai_addr, found->ai_addrlen) && !listen(link_fd, 1));
		CHECK((link_fd = accept(link_fd, NULL, NULL)) >= 0);
	}
	CHECK(!setsockopt(link_fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
}

static inline void exchange(const void *own, void *peer, ssize_t size)
{
	CHECK(write(link_fd, own, size) == size && recv(link_fd, peer, size, MSG_WAITALL) == size);
}

static inline void barrier(void)
{
	char byte = 0;
	exchange(&byte, &byte, 1);
}
