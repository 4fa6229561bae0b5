/* Drives libvhca as a simulator would, and gives it what it must refuse. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vhca.h>

#define CHECK(condition)                                                                  \
	do {                                                                              \
		if (!(condition)) {                                                       \
			fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, vhca_error()); \
			exit(1);                                                          \
		}                                                                         \
	} while (0)
#define REFUSED(call, error, words) CHECK((call) == -(error) && strstr(vhca_error(), words))

enum { STATE = 0x04, FAULT = 0x08, COMMAND_ADDRESS = 0x10, START = 0x18, COMMAND_DOORBELL = 0x1c };
enum { READY = 1, RUNNING, FAILED };

static struct vhca_fabric *fabric;

static uint32_t get(uint32_t region, uint64_t offset)
{
	uint32_t value;

	CHECK(!vhca_read(fabric, 1, region, offset, &value, 4));
	return value;
}

static void set(uint32_t region, uint64_t offset, uint32_t value)
{
	CHECK(!vhca_write(fabric, 1, region, offset, &value, 4, 1000));
}

int main(void)
{
	static _Alignas(4096) char ram[1 << 16], json[1 << 16];
	struct vhca_doorbells doorbells;
	struct vhca_pass pass;

	REFUSED(vhca_fabric_new(0, NULL, NULL, 0, &fabric), EINVAL, "topology");
	REFUSED(vhca_fabric_new(1, "hca = 3", NULL, 0, &fabric), EINVAL, "topology");
	REFUSED(vhca_fabric_new(1, NULL, "cx9", 0, &fabric), EINVAL, "profile");
	REFUSED(vhca_fabric_new(1, NULL, NULL, 2, &fabric), EINVAL, "flags");
	REFUSED(vhca_fabric_new(1, NULL, NULL, 0, NULL), EINVAL, "NULL");
	CHECK(!vhca_fabric_new(2, NULL, "cx3", 0, &fabric));

	REFUSED(vhca_read(NULL, 0, VHCA_CONFIG, 0, ram, 4), EINVAL, "NULL");
	REFUSED(vhca_read(fabric, 2, VHCA_CONFIG, 0, ram, 4), ENODEV, "no HCA 2");
	REFUSED(vhca_read(fabric, 0, 1, 0, ram, 4), EINVAL, "no region 1");
	REFUSED(vhca_read(fabric, 0, VHCA_CONFIG, 254, ram, 4), EINVAL, "not within");
	REFUSED(vhca_write(fabric, 0, VHCA_REGISTERS, UINT64_MAX, ram, 4, 0), EINVAL, "not within");
	REFUSED(vhca_write(fabric, 0, VHCA_REGISTERS, 0, ram, SIZE_MAX, 0), EINVAL, "no region");
	REFUSED(vhca_dma_map(fabric, 0, 0, ram + 1, 4096, VHCA_WRITABLE), EINVAL, "begin a page");
	REFUSED(vhca_dma_map(fabric, 0, -4096ull, ram, 8192, VHCA_WRITABLE), EINVAL, "cannot be mapped");
	REFUSED(vhca_add_fault(fabric, "dorp", 0), EINVAL, "dorp");
	REFUSED(vhca_poll(fabric, 0, NULL), EINVAL, "NULL");

	CHECK(get(VHCA_CONFIG, 0) == 0x10f71af4 && get(VHCA_REGISTERS, STATE) == READY);
	CHECK(!vhca_get_doorbells(fabric, 1, &doorbells) && doorbells.fd >= 0);
	set(VHCA_DOORBELLS, vhca_region_size(VHCA_DOORBELLS) - 4, 77);
	CHECK(((char *)doorbells.memory)[vhca_region_size(VHCA_DOORBELLS) - 4] == 77);
	CHECK(get(VHCA_DOORBELLS, vhca_region_size(VHCA_DOORBELLS) - 4) == 77);

	/* It answers a command by DMA, and stops once that memory has gone. */
	static const char zeros[4096];
	CHECK(!vhca_dma_map(fabric, 1, 0x100000, ram, sizeof(ram), VHCA_WRITABLE));
	set(VHCA_CONFIG, 4, 6);
	set(VHCA_REGISTERS, COMMAND_ADDRESS, 0x100000);
	set(VHCA_REGISTERS, START, 1);
	set(VHCA_REGISTERS, COMMAND_DOORBELL, 1);
	CHECK(get(VHCA_REGISTERS, STATE) == RUNNING && memcmp(ram, zeros, sizeof(zeros)));
	CHECK(!vhca_dma_unmap(fabric, 1, 0x100000, sizeof(ram)));
	set(VHCA_REGISTERS, COMMAND_DOORBELL, 2);
	CHECK(get(VHCA_REGISTERS, STATE) == FAILED && get(VHCA_REGISTERS, FAULT) == 1);
	CHECK(!vhca_reset(fabric, 1) && get(VHCA_REGISTERS, STATE) == READY);
	CHECK(vhca_take_interrupts(fabric, 1) == 0);

	/* The time is the caller's. */
	CHECK(!vhca_poll(fabric, 2000, &pass) && pass.deadline_ns == UINT64_MAX && !pass.is_watching);
	CHECK(!vhca_add_fault(fabric, "remove,at=1s", 3000));
	REFUSED(vhca_write(fabric, 9, VHCA_CONFIG, 0, ram, 4, 5000000000), ENODEV, "no HCA 9");
	CHECK(!vhca_poll(fabric, 0, &pass) && pass.deadline_ns == 1000003000);
	CHECK(!vhca_poll(fabric, pass.deadline_ns, &pass) && get(VHCA_CONFIG, 0) == UINT32_MAX);
	CHECK(!vhca_clear_faults(fabric) && get(VHCA_CONFIG, 0) == 0x10f71af4);
	CHECK(!vhca_add_fault(fabric, "link-down=node1,for=200ms,every=3s", 0));
	REFUSED(vhca_poll(fabric, UINT64_MAX, &pass), EINVAL, "INT64_MAX");
	CHECK(!vhca_poll(fabric, INT64_MAX, &pass) && vhca_version() == VHCA_VERSION);

	int length = vhca_get_counters(fabric, NULL, 0);
	CHECK(vhca_get_counters(fabric, json, 2) == length && !strcmp(json, "{"));
	CHECK(vhca_get_counters(fabric, json, sizeof(json)) == length && strlen(json) == (size_t)length);
	CHECK(strstr(json, "\"trapped\""));
	vhca_fabric_free(fabric);
	vhca_fabric_free(NULL);
	return 0;
}
