// SPDX-License-Identifier: MIT OR Apache-2.0
/* Serves one HCA on each socket that it is given, through libvhca and libvfio-user. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include <libvfio-user.h>
#include <vhca.h>

#define MAX_HCAS 16
#define SECOND_NS 1000000000ull
/* A nap between two looks at the doorbells leaves the cores to the guests. */
#define NAP_NS 10000

static struct vhca_fabric *fabric;
static struct function {
	vfu_ctx_t *context;
	const char *socket;
	bool is_attached;
} functions[MAX_HCAS];
static volatile sig_atomic_t is_stopping;

static void stop(int number)
{
	(void)number;
	is_stopping = true;
}

/* libvfio-user leaves its sockets, which would be in the way of the next start. */
static void remove_sockets(void)
{
	for (int hca = 0; hca < MAX_HCAS && functions[hca].socket; hca++)
		unlink(functions[hca].socket);
}

static int must(int result)
{
	if (result < 0)
		errx(1, "%s", vhca_error());
	return result;
}

static uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * SECOND_NS + now.tv_nsec;
}

static uint32_t hca_of(vfu_ctx_t *context)
{
	return (struct function *)vfu_get_private(context) - functions;
}

/* libvfio-user does not tell a callback its region. */
#define ACCESSOR(name, region)                                                                     \
	static ssize_t name(vfu_ctx_t *context, char *data, size_t size, loff_t at, bool is_write) \
	{                                                                                          \
		uint32_t hca = hca_of(context);                                                    \
		errno = -(is_write ? vhca_write(fabric, hca, region, at, data, size, now_ns()) :   \
				     vhca_read(fabric, hca, region, at, data, size));              \
		return errno ? -1 : (ssize_t)size;                                                 \
	}
ACCESSOR(access_registers, VHCA_REGISTERS)
ACCESSOR(access_doorbells, VHCA_DOORBELLS)
ACCESSOR(access_config, VHCA_CONFIG)

static void map(vfu_ctx_t *context, vfu_dma_info_t *info)
{
	/* A ROM comes with no memory. */
	if (info->vaddr && vhca_dma_map(fabric, hca_of(context), (uintptr_t)info->iova.iov_base,
					info->vaddr, info->iova.iov_len,
					info->prot & PROT_WRITE ? VHCA_WRITABLE : 0))
		warnx("%s", vhca_error());
}

static void unmap(vfu_ctx_t *context, vfu_dma_info_t *info)
{
	must(vhca_dma_unmap(fabric, hca_of(context), (uintptr_t)info->iova.iov_base,
			    info->iova.iov_len));
}

static int reset(vfu_ctx_t *context, vfu_reset_type_t type)
{
	(void)type;
	return must(vhca_reset(fabric, hca_of(context)));
}

static void create(uint32_t hca, const char *socket)
{
	const int memory = VFU_REGION_FLAG_RW | VFU_REGION_FLAG_MEM;
	struct iovec whole = { .iov_len = vhca_region_size(VHCA_DOORBELLS) };
	struct vhca_doorbells doorbells;
	vfu_ctx_t *context = vfu_create_ctx(VFU_TRANS_SOCK, socket, LIBVFIO_USER_FLAG_ATTACH_NB,
					    &functions[hca], VFU_DEV_TYPE_PCI);

	must(vhca_get_doorbells(fabric, hca, &doorbells));
	if (!context || vfu_pci_init(context, VFU_PCI_TYPE_CONVENTIONAL, PCI_HEADER_TYPE_NORMAL, 0) ||
	    vfu_setup_region(context, VHCA_CONFIG, vhca_region_size(VHCA_CONFIG), access_config,
			     VFU_REGION_FLAG_RW | VFU_REGION_FLAG_ALWAYS_CB, NULL, 0, -1, 0) ||
	    vfu_setup_region(context, VHCA_REGISTERS, vhca_region_size(VHCA_REGISTERS),
			     access_registers, memory, NULL, 0, -1, 0) ||
	    vfu_setup_region(context, VHCA_DOORBELLS, whole.iov_len, access_doorbells, memory, &whole,
			     1, doorbells.fd, 0) ||
	    vfu_setup_device_dma(context, map, unmap) || vfu_setup_device_reset_cb(context, reset) ||
	    vfu_setup_device_nr_irqs(context, VFU_DEV_MSIX_IRQ, VHCA_VECTORS) ||
	    vfu_setup_device_nr_irqs(context, VFU_DEV_ERR_IRQ, 1) || vfu_realize_ctx(context))
		err(1, "cannot serve on %s", socket);
	functions[hca].context = context;
	functions[hca].socket = socket;
}

/* Takes a client or one of its messages. A client that goes makes room for the next. */
static void serve(struct function *function)
{
	if (!function->is_attached)
		function->is_attached = !vfu_attach_ctx(function->context);
	else if (vfu_run_ctx(function->context) < 0 && errno == ENOTCONN)
		function->is_attached = false;
}

int main(int argc, char **argv)
{
	uint32_t count = argc - 1;
	sigset_t stops, while_waiting;

	if (count < 1 || count > MAX_HCAS || argv[1][0] == '-')
		errx(2, "usage: %s SOCKET... (up to %d)", argv[0], MAX_HCAS);
	umask(077);
	prctl(PR_SET_TIMERSLACK, 1);
	/* The signals are blocked outside ppoll(), so that no signal comes just before a long wait. */
	sigemptyset(&stops);
	sigaddset(&stops, SIGINT);
	sigaddset(&stops, SIGTERM);
	sigprocmask(SIG_BLOCK, &stops, &while_waiting);
	signal(SIGINT, stop);
	signal(SIGTERM, stop);
	atexit(remove_sockets);
	must(vhca_fabric_new(count, NULL, NULL, 0, &fabric));
	for (uint32_t hca = 0; hca < count; hca++)
		create(hca, argv[1 + hca]);

	while (!is_stopping) {
		struct pollfd sockets[MAX_HCAS];
		struct vhca_pass pass;
		uint64_t now = now_ns();

		must(vhca_poll(fabric, now, &pass));
		for (uint32_t hca = 0; hca < count; hca++) {
			int vectors = must(vhca_take_interrupts(fabric, hca));

			for (int vector = 0; vector < VHCA_VECTORS; vector++)
				if (vectors & 1 << vector)
					vfu_irq_trigger(functions[hca].context, vector);
			sockets[hca] = (struct pollfd){ vfu_get_poll_fd(functions[hca].context), POLLIN, 0 };
		}

		uint64_t wait = pass.worked || pass.deadline_ns <= now ? 0 : pass.deadline_ns - now;
		if (pass.is_watching && wait > NAP_NS)
			wait = NAP_NS;
		ppoll(sockets, count, &(struct timespec){ wait / SECOND_NS, wait % SECOND_NS },
		      &while_waiting);
		for (uint32_t hca = 0; hca < count; hca++)
			if (sockets[hca].revents)
				serve(&functions[hca]);
	}
}
