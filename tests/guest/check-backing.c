/* Checks of MRs in device memory and in dma-bufs. Each prints nothing when it passes. */
#define _GNU_SOURCE
#include "pair.h"

#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096 };

static struct ibv_dm *allocate(struct end *end, size_t length)
{
	return ibv_alloc_dm(end->context, &(struct ibv_alloc_dm_attr){ .length = length });
}

static void device_memory(void)
{
	struct ibv_device_attr_ex attr;
	uint64_t word = 41;
	open_pair();
	CHECK(!ibv_query_device_ex(b.context, NULL, &attr));
	struct ibv_dm *most = allocate(&a, attr.max_dm_size - PAGE), *dm = allocate(&b, 100);
	CHECK(most && dm && !allocate(&b, 4) && errno == ENOMEM);
	CHECK(!allocate(&b, 0) && errno == EINVAL);

	struct ibv_mr *mr = ibv_reg_dm_mr(b.pd, dm, 16, 8, ALL_RIGHTS | IBV_ACCESS_ZERO_BASED);
	CHECK(mr && !ibv_memcpy_to_dm(dm, 16, &word, 8) && ibv_free_dm(dm) == EBUSY);
	a.peer.memory = 0;
	a.peer.rkey = mr->rkey;
	CHECK(!post(&a, request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, (struct ibv_sge[]){ entry(&a, 0, 8) }, 1)));
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(!ibv_memcpy_from_dm(&word, dm, 16, 8) && word == 42 && a.memory[0] == 41);
	access_b(IBV_WR_RDMA_READ, mr->rkey, 1, IBV_WC_REM_ACCESS_ERR);

	/* A handle means something only in its own context. */
	struct ibv_dm *again = ibv_import_dm(b.context, dm->handle);
	CHECK(again && !ibv_memcpy_from_dm(&word, again, 16, 8) && word == 42);
	CHECK(ibv_memcpy_from_dm(&word, again, 100, 4) == EFAULT);
	CHECK(!ibv_import_dm(open_device(), dm->handle) && errno == EINVAL);
	ibv_unimport_dm(again);

	/* The next owner of the page sees nothing of the last. */
	CHECK(!ibv_dereg_mr(mr) && !ibv_free_dm(dm) && (dm = allocate(&a, PAGE)));
	CHECK(!ibv_memcpy_from_dm(&word, dm, 16, 8) && word == 0);

	/* Closing a context frees what the program has not. */
	CHECK(!ibv_free_dm(dm));
	struct ibv_context *other = open_device();
	CHECK(ibv_alloc_dm(other, &(struct ibv_alloc_dm_attr){ .length = PAGE }) && !allocate(&a, PAGE));
	CHECK(!ibv_close_device(other) && allocate(&a, PAGE));
}

static void dmabuf(void)
{
	const size_t bytes = 64 * PAGE, offset = PAGE + 24, length = bytes - 2 * PAGE;
	const uint64_t iova = 0x5000 + 24;
	int memory = memfd_create("dmabuf", MFD_ALLOW_SEALING), maker = open("/dev/udmabuf", O_RDWR);
	CHECK(maker >= 0 && !ftruncate(memory, bytes) && !fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
	int buffer = ioctl(maker, UDMABUF_CREATE, &(struct udmabuf_create){ .memfd = memory, .size = bytes });
	uint8_t *view = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
	CHECK(buffer >= 0 && view != MAP_FAILED);
	open_pair();
	CHECK(!ibv_reg_dmabuf_mr(b.pd, 0, bytes + 1, 0, buffer, ALL_RIGHTS) && errno == EINVAL);
	CHECK(!ibv_reg_dmabuf_mr(b.pd, 0, bytes, 0, memory, ALL_RIGHTS) && errno == EINVAL);
	struct ibv_mr *mr = ibv_reg_dmabuf_mr(b.pd, offset, length, iova, buffer, ALL_RIGHTS);
	CHECK(mr && !close(buffer));

	for (size_t i = 0; i < length; i++)
		a.memory[i] = 1 + i % 251;
	a.peer.memory = iova;
	a.peer.rkey = mr->rkey;
	CHECK(!post(&a, request(&a, IBV_WR_RDMA_WRITE, 0, (struct ibv_sge[]){ entry(&a, 0, length) }, 1)));
	expect(&a, 1, IBV_WC_SUCCESS);
	CHECK(!memcmp(view + offset, a.memory, length) && !view[offset - 1] && !view[offset + length]);

	CHECK(!post_recv(&a, 2, (struct ibv_sge[]){ entry(&a, bytes, length) }, 1));
	CHECK(!post(&b, request(&b, IBV_WR_SEND, 0, &(struct ibv_sge){ iova, length, mr->lkey }, 1)));
	expect(&a, 2, IBV_WC_SUCCESS);
	CHECK(!memcmp(a.memory + bytes, a.memory, length) && !ibv_dereg_mr(mr));
}

int main(int argc, char **argv)
{
	const struct check checks[] = { { "device-memory", device_memory }, { "dmabuf", dmabuf } };
	return run_check(argc, argv, checks, COUNT(checks));
}
