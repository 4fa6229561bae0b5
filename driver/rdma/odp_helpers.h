/* SPDX-License-Identifier: GPL-2.0 */

#include <linux/hmm.h>
#include <linux/pci-p2pdma.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>
#include <rdma/ib_umem_odp.h>

typedef void (*invalidate_fn)(void *owner, u64 start, u64 end);

/* This outlives its child, whose notifier can be called as soon as it has been inserted. */
struct interval {
	struct mmu_interval_notifier_ops ops;
	invalidate_fn invalidate;
	void *owner;
};

static inline struct ib_umem_odp *rdma_helper_odp_root(struct ib_device *device, int access)
{
	struct ib_umem_odp *root;

	if (ib_uses_virt_dma(device))
		return ERR_PTR(-EOPNOTSUPP);
	root = ib_umem_odp_alloc_implicit(device, access);
	/* The context may outlive the process, and ib_core takes no reference. */
	if (!IS_ERR(root))
		mmgrab(root->umem.owning_mm);
	return root;
}

static inline void rdma_helper_odp_release_root(struct ib_umem_odp *root)
{
	struct mm_struct *mm = root->umem.owning_mm;

	ib_umem_odp_release(root);
	mmdrop(mm);
}

static bool invalidate_interval(struct mmu_interval_notifier *notifier,
				const struct mmu_notifier_range *range, unsigned long sequence)
{
	struct ib_umem_odp *odp = container_of(notifier, struct ib_umem_odp, notifier);
	const struct interval *interval = container_of(notifier->ops, struct interval, ops);
	u64 start = max(range->start, ib_umem_start(odp));
	u64 end = min(range->end, ib_umem_end(odp));

	if (!mmu_notifier_range_blockable(range))
		return false;
	mutex_lock(&odp->umem_mutex);
	mmu_interval_set_seq(notifier, sequence);
	interval->invalidate(interval->owner, start, end);
	ib_umem_odp_unmap_dma_pages(odp, start, end);
	mutex_unlock(&odp->umem_mutex);
	return true;
}

static inline struct ib_umem_odp *rdma_helper_odp_child(struct ib_umem_odp *root,
							unsigned long address, size_t size,
							void *owner, invalidate_fn invalidate)
{
	struct interval *interval = kzalloc(sizeof(*interval), GFP_KERNEL);
	struct ib_umem_odp *odp;

	if (!interval)
		return ERR_PTR(-ENOMEM);
	interval->ops.invalidate = invalidate_interval;
	interval->invalidate = invalidate;
	interval->owner = owner;
	odp = ib_umem_odp_alloc_child(root, address, size, &interval->ops);
	if (IS_ERR(odp))
		kfree(interval);
	else
		odp->private = interval;
	return odp;
}

static inline int rdma_helper_odp_fault_and_lock(struct ib_umem_odp *odp, u64 start, u64 size,
						 bool write, bool fault)
{
	return ib_umem_odp_map_dma_and_lock(odp, start, size, write ? HMM_PFN_WRITE : 0, fault);
}

static inline int rdma_helper_odp_map_page(struct ib_umem_odp *odp, size_t index, u64 *address,
					   bool *writable)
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

static inline void rdma_helper_odp_unlock(struct ib_umem_odp *odp)
{
	mutex_unlock(&odp->umem_mutex);
}

static inline void rdma_helper_odp_release_child(struct ib_umem_odp *odp)
{
	struct interval *interval = odp->private;

	mutex_lock(&odp->umem_mutex);
	interval->invalidate(interval->owner, ib_umem_start(odp), ib_umem_end(odp));
	mutex_unlock(&odp->umem_mutex);
	ib_umem_odp_release(odp);
	kfree(interval);
}
