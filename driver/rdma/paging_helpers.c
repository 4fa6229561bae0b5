// SPDX-License-Identifier: GPL-2.0

#include <linux/hmm.h>
#include <linux/pci-p2pdma.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>

#include "helpers.h"

#ifndef CONFIG_INFINIBAND_ON_DEMAND_PAGING
#error "vhca needs a kernel with CONFIG_INFINIBAND_ON_DEMAND_PAGING"
#endif

/* It outlives its child, whose notifier finds it from the start. */
struct watcher {
	struct mmu_interval_notifier_ops ops;
	void (*revoke)(void *owner, u64 start, u64 end);
	void *owner;
};

struct ib_umem_odp *rdma_helper_odp_root(struct ib_device *device, int access)
{
	struct ib_umem_odp *root = ib_umem_odp_alloc_implicit(device, access);

	/* The context may outlive the process, and ib_core takes no reference. */
	if (!IS_ERR(root))
		mmgrab(root->umem.owning_mm);
	return root;
}

void rdma_helper_odp_release_root(struct ib_umem_odp *root)
{
	struct mm_struct *mm = root->umem.owning_mm;

	ib_umem_odp_release(root);
	mmdrop(mm);
}

static bool invalidate(struct mmu_interval_notifier *notifier,
		       const struct mmu_notifier_range *range, unsigned long sequence)
{
	struct ib_umem_odp *odp = container_of(notifier, struct ib_umem_odp, notifier);
	const struct watcher *watcher = container_of(notifier->ops, struct watcher, ops);
	u64 start = max(range->start, ib_umem_start(odp));
	u64 end = min(range->end, ib_umem_end(odp));

	if (!mmu_notifier_range_blockable(range))
		return false;
	mutex_lock(&odp->umem_mutex);
	mmu_interval_set_seq(notifier, sequence);
	watcher->revoke(watcher->owner, start, end);
	ib_umem_odp_unmap_dma_pages(odp, start, end);
	mutex_unlock(&odp->umem_mutex);
	return true;
}

struct ib_umem_odp *rdma_helper_odp_child(struct ib_umem_odp *root, unsigned long address,
					  size_t size, void *owner,
					  void (*revoke)(void *owner, u64 start, u64 end))
{
	struct watcher *watcher = kzalloc(sizeof(*watcher), GFP_KERNEL);
	struct ib_umem_odp *odp;

	if (!watcher)
		return ERR_PTR(-ENOMEM);
	watcher->ops.invalidate = invalidate;
	watcher->revoke = revoke;
	watcher->owner = owner;
	odp = ib_umem_odp_alloc_child(root, address, size, &watcher->ops);
	if (IS_ERR(odp))
		kfree(watcher);
	else
		odp->private = watcher;
	return odp;
}

int rdma_helper_odp_fault_and_lock(struct ib_umem_odp *odp, u64 start, u64 size, bool write,
				   bool fault)
{
	return ib_umem_odp_map_dma_and_lock(odp, start, size, write ? HMM_PFN_WRITE : 0, fault);
}

int rdma_helper_odp_map_page(struct ib_umem_odp *odp, size_t index, u64 *address, bool *writable)
{
	struct device *device = odp->umem.ibdev->dma_device;
	unsigned long pfn = odp->map.pfn_list[index];
	struct pci_p2pdma_map_state peer = {};

	if (!(pfn & HMM_PFN_VALID))
		return -ENOENT;
	*address = hmm_dma_map_pfn(device, &odp->map, index, &peer);
	if (*address == DMA_MAPPING_ERROR)
		return -ENOMEM;
	odp->npages += !(pfn & HMM_PFN_DMA_MAPPED);
	*writable = (pfn & HMM_PFN_WRITE) && odp->umem.writable;
	return 0;
}

void rdma_helper_odp_unlock(struct ib_umem_odp *odp)
{
	mutex_unlock(&odp->umem_mutex);
}

void rdma_helper_odp_release_child(struct ib_umem_odp *odp)
{
	struct watcher *watcher = odp->private;

	mutex_lock(&odp->umem_mutex);
	watcher->revoke(watcher->owner, ib_umem_start(odp), ib_umem_end(odp));
	mutex_unlock(&odp->umem_mutex);
	ib_umem_odp_release(odp);
	kfree(watcher);
}
