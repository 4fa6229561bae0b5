/* SPDX-License-Identifier: GPL-2.0 */

#include <linux/mm.h>
#include <linux/mmu_notifier.h>
#include <linux/slab.h>

typedef void (*unmapped_fn)(void *owner, u64 start, u64 end);

struct unmap_notifier {
	struct mmu_interval_notifier notifier;
	unmapped_fn unmapped;
	void *owner;
};

/*
 * MMU_NOTIFY_CLEAR has many senders. A pinned anonymous page is never migrated or swapped, so there
 * it means that the page is discarded or replaced, unless a huge page is being split or collapsed.
 * A page of a file comes back with the next access.
 */
static bool loses_pages(const struct mmu_notifier_range *range)
{
	struct vm_area_struct *vma;
	bool is_anonymous;

	if (range->event != MMU_NOTIFY_CLEAR)
		return range->event == MMU_NOTIFY_UNMAP;
	if (range->end - range->start == PMD_SIZE && IS_ALIGNED(range->start, PMD_SIZE))
		return false;
	rcu_read_lock();
	vma = vma_lookup(range->mm, range->start);
	is_anonymous = vma && vma_is_anonymous(vma);
	rcu_read_unlock();
	return is_anonymous;
}

static bool notify_unmap(struct mmu_interval_notifier *notifier,
			 const struct mmu_notifier_range *range, unsigned long sequence)
{
	struct unmap_notifier *own = container_of(notifier, struct unmap_notifier, notifier);

	/* Only the OOM killer cannot block, and its victim uses no page again. */
	if (mmu_notifier_range_blockable(range) && loses_pages(range))
		own->unmapped(own->owner, max(range->start, notifier->interval_tree.start),
			      min(range->end, notifier->interval_tree.last + 1));
	return true;
}

static const struct mmu_interval_notifier_ops unmap_ops = { .invalidate = notify_unmap };

static inline struct unmap_notifier *rdma_helper_unmap_insert(unsigned long start, size_t size,
							      void *owner, unmapped_fn unmapped)
{
	struct unmap_notifier *own = kzalloc(sizeof(*own), GFP_KERNEL);
	int error;

	if (!own)
		return ERR_PTR(-ENOMEM);
	own->unmapped = unmapped;
	own->owner = owner;
	error = mmu_interval_notifier_insert(&own->notifier, current->mm, start, size, &unmap_ops);
	if (!error)
		return own;
	kfree(own);
	return ERR_PTR(error);
}

static inline void rdma_helper_unmap_remove(struct unmap_notifier *own)
{
	mmu_interval_notifier_remove(&own->notifier);
	kfree(own);
}
