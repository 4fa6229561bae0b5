/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What bindgen reads: ib_core's headers, and functions for what Rust cannot reach. bindgen itself
 * writes a wrapper for each inline function that Rust calls.
 */

#include <linux/kthread.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/vmalloc.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_verbs.h>
#include <rdma/iter.h>
#include <rdma/uverbs_ioctl.h>

#include "iwarp/helpers.h"
#ifdef CONFIG_INFINIBAND_ON_DEMAND_PAGING
#include "odp_helpers.h"
#include "unmap_helpers.h"
#endif

static inline struct ib_device *rdma_helper_alloc_device(size_t size, struct device *parent)
{
	struct ib_device *device = _ib_alloc_device(size, &init_net);

	if (device)
		device->dev.parent = parent;
	return device;
}

#define RDMA_HELPER_BOARD_FILES 3

struct rdma_helper_board {
	struct attribute_group group;
	struct attribute *list[RDMA_HELPER_BOARD_FILES + 1];
	struct dev_ext_attribute files[RDMA_HELPER_BOARD_FILES];
	char texts[RDMA_HELPER_BOARD_FILES][17];
};

/* Each text has 16 bytes, and need not end with a NUL. The result is for kfree(). */
static inline struct attribute_group *rdma_helper_alloc_board(const u8 *hca_type, u32 hw_rev,
							      const u8 *board_id)
{
	static const char *const names[] = { "hca_type", "hw_rev", "board_id" };
	struct rdma_helper_board *board = kzalloc(sizeof(*board), GFP_KERNEL);

	if (!board)
		return NULL;
	memcpy(board->texts[0], hca_type, 16);
	snprintf(board->texts[1], sizeof(board->texts[1]), "%x", hw_rev);
	memcpy(board->texts[2], board_id, 16);
	for (int i = 0; i < RDMA_HELPER_BOARD_FILES; i++) {
		struct dev_ext_attribute *file = &board->files[i];

		sysfs_attr_init(&file->attr.attr);
		file->attr.attr.name = names[i];
		file->attr.attr.mode = 0444;
		file->attr.show = device_show_string;
		file->var = board->texts[i];
		board->list[i] = &file->attr.attr;
	}
	board->group.attrs = board->list;
	return &board->group;
}

static inline const u8 *rdma_helper_netdev_mac(const struct net_device *netdev, bool permanent)
{
	return permanent ? netdev->perm_addr : netdev->dev_addr;
}

static inline u32 rdma_helper_netdev_mtu(const struct net_device *netdev)
{
	return READ_ONCE(netdev->mtu);
}

/* NETDEV_UNREGISTER also comes when a netdev changes its namespace, and when a notifier goes. */
static inline bool rdma_helper_netdev_is_leaving(const struct net_device *netdev)
{
	return netdev->reg_state != NETREG_REGISTERED;
}

static inline u32 rdma_helper_dm_handle(struct uverbs_attr_bundle *bundle)
{
	return uverbs_attr_get_uobject(bundle, UVERBS_ATTR_ALLOC_DM_HANDLE)->id;
}

static inline int rdma_helper_mmap_io(struct ib_ucontext *context, struct vm_area_struct *vma,
				      u64 address, size_t size, bool write_combine,
				      struct rdma_user_mmap_entry *entry)
{
	pgprot_t prot = write_combine ? pgprot_writecombine(vma->vm_page_prot) :
					pgprot_noncached(vma->vm_page_prot);

	return rdma_user_mmap_io(context, vma, PHYS_PFN(address), size, prot, entry);
}

static inline int rdma_helper_mmap_read_only(struct ib_ucontext *context,
					     struct vm_area_struct *vma, const void *page,
					     struct rdma_user_mmap_entry *entry)
{
	/* Behind an IOMMU, coherent memory is mapped through the vmalloc area. */
	unsigned long pfn = is_vmalloc_addr(page) ? vmalloc_to_pfn(page) : PHYS_PFN(__pa(page));

	if (vma->vm_flags & VM_WRITE)
		return -EPERM;
	vm_flags_clear(vma, VM_MAYWRITE);
	return rdma_user_mmap_io(context, vma, pfn, PAGE_SIZE, vma->vm_page_prot, entry);
}

static inline void rdma_helper_init_work(struct delayed_work *work, work_func_t function)
{
	INIT_DELAYED_WORK(work, function);
}

static inline void rdma_helper_queue_work(struct delayed_work *work, unsigned int milliseconds)
{
	queue_delayed_work(system_dfl_wq, work, msecs_to_jiffies(milliseconds));
}

static inline void rdma_helper_hurry_work(struct delayed_work *work)
{
	mod_delayed_work(system_dfl_wq, work, 0);
}

static inline bool rdma_helper_start_module_thread(int (*function)(void *), void *data)
{
	if (!try_module_get(THIS_MODULE))
		return false;
	if (!IS_ERR(kthread_run(function, data, KBUILD_MODNAME)))
		return true;
	module_put(THIS_MODULE);
	return false;
}

static inline int rdma_helper_leave_module_thread(void)
{
	module_put_and_kthread_exit(0);
}
