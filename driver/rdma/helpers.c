// SPDX-License-Identifier: GPL-2.0

#include <linux/kthread.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/vmalloc.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_user_ioctl_cmds.h>

#include "helpers.h"

struct ib_device *rdma_helper_alloc_device(size_t size, struct device *parent)
{
	struct ib_device *device = _ib_alloc_device(size, &init_net);

	if (device)
		device->dev.parent = parent;
	return device;
}

struct ib_udata *rdma_helper_bundle_udata(struct uverbs_attr_bundle *bundle)
{
	return &bundle->driver_udata;
}

struct ib_ucontext *rdma_helper_udata_context(struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata)->context;
}

struct ib_umem *rdma_helper_umem_get(struct ib_device *device, unsigned long address, size_t size,
				     int access)
{
	return ib_umem_get_va(device, address, size, access);
}

u64 rdma_helper_umem_start(struct ib_umem *umem)
{
	return ib_umem_start_dma_addr(umem);
}

size_t rdma_helper_umem_num_blocks(struct ib_umem *umem, unsigned long page_size)
{
	return ib_umem_num_dma_blocks(umem, page_size);
}

void rdma_helper_block_iter_start(struct ib_block_iter *iter, struct ib_umem *umem,
				  unsigned long page_size)
{
	__rdma_umem_block_iter_start(iter, umem, page_size);
}

bool rdma_helper_block_iter_next(struct ib_block_iter *iter, u64 *address)
{
	if (!__rdma_umem_block_iter_next(iter))
		return false;
	*address = rdma_block_iter_dma_address(iter);
	return true;
}

u32 rdma_helper_dm_handle(struct uverbs_attr_bundle *bundle)
{
	return uverbs_attr_get_uobject(bundle, UVERBS_ATTR_ALLOC_DM_HANDLE)->id;
}

int rdma_helper_mmap_io(struct ib_ucontext *context, struct vm_area_struct *vma, u64 address,
			size_t size, bool write_combine, struct rdma_user_mmap_entry *entry)
{
	pgprot_t prot = write_combine ? pgprot_writecombine(vma->vm_page_prot) :
					pgprot_noncached(vma->vm_page_prot);

	return rdma_user_mmap_io(context, vma, PHYS_PFN(address), size, prot, entry);
}

int rdma_helper_mmap_read_only(struct ib_ucontext *context, struct vm_area_struct *vma,
			       const void *page, struct rdma_user_mmap_entry *entry)
{
	/* Behind an IOMMU, coherent memory is mapped through the vmalloc area. */
	unsigned long pfn = is_vmalloc_addr(page) ? vmalloc_to_pfn(page) : PHYS_PFN(__pa(page));

	if (vma->vm_flags & VM_WRITE)
		return -EPERM;
	vm_flags_clear(vma, VM_MAYWRITE);
	return rdma_user_mmap_io(context, vma, pfn, PAGE_SIZE, vma->vm_page_prot, entry);
}

struct net_device *rdma_helper_notifier_netdev(void *info)
{
	return netdev_notifier_info_to_dev(info);
}

const u8 *rdma_helper_netdev_permanent_address(const struct net_device *netdev)
{
	return netdev->perm_addr;
}

const u8 *rdma_helper_netdev_address(const struct net_device *netdev)
{
	return netdev->dev_addr;
}

enum ib_port_state rdma_helper_netdev_state(struct net_device *netdev)
{
	return ib_get_curr_port_state(netdev);
}

enum ib_mtu rdma_helper_netdev_mtu(const struct net_device *netdev)
{
	return iboe_get_mtu(READ_ONCE(netdev->mtu));
}

void rdma_helper_netdev_put(struct net_device *netdev)
{
	dev_put(netdev);
}

void rdma_helper_init_work(struct delayed_work *work, work_func_t function)
{
	INIT_DELAYED_WORK(work, function);
}

void rdma_helper_queue_work(struct delayed_work *work, unsigned int milliseconds)
{
	queue_delayed_work(system_dfl_wq, work, msecs_to_jiffies(milliseconds));
}

void rdma_helper_hurry_work(struct delayed_work *work)
{
	mod_delayed_work(system_dfl_wq, work, 0);
}

void rdma_helper_device_lock(struct device *device)
{
	device_lock(device);
}

bool rdma_helper_device_trylock(struct device *device)
{
	return device_trylock(device);
}

void rdma_helper_device_unlock(struct device *device)
{
	device_unlock(device);
}

void rdma_helper_bh_disable(void)
{
	local_bh_disable();
}

void rdma_helper_bh_enable(void)
{
	local_bh_enable();
}

bool rdma_helper_start_module_thread(int (*function)(void *), void *data)
{
	if (!try_module_get(THIS_MODULE))
		return false;
	if (!IS_ERR(kthread_run(function, data, KBUILD_MODNAME)))
		return true;
	module_put(THIS_MODULE);
	return false;
}

int rdma_helper_leave_module_thread(void)
{
	module_put_and_kthread_exit(0);
}
