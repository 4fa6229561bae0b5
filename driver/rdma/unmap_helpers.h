/* SPDX-License-Identifier: GPL-2.0 */

#include <asm/syscall.h>
#include <linux/mm.h>
#include <linux/mman.h>
#include <linux/mmu_notifier.h>
#include <linux/slab.h>

typedef void (*unmapped_fn)(void *owner, u64 start, u64 end);

struct unmap_notifier {
	struct mmu_interval_notifier notifier;
	unmapped_fn unmapped;
	void *owner;
	bool can_map_again;
};

/*
 * MMU_NOTIFY_CLEAR also comes for changes that keep a pinned page, such as MADV_FREE or the split of
 * a huge page. Only the system call tells those apart, and it has the exact addresses too.
 */
static bool is_discarding(struct mm_struct *mm, unsigned long *start, unsigned long *end)
{
	struct pt_regs *regs = task_pt_regs(current);
	struct vm_area_struct *vma;
	unsigned long args[6];
	bool is_anonymous;

	if (current->mm != mm || current->flags & PF_KTHREAD ||
	    syscall_get_nr(current, regs) != __NR_madvise)
		return false;
	syscall_get_arguments(current, regs, args);
	*start = max(*start, args[0]);
	*end = min(*end, args[0] + PAGE_ALIGN(args[1]));
	if ((int)args[2] != MADV_DONTNEED && (int)args[2] != MADV_DONTNEED_LOCKED)
		return (int)args[2] == MADV_REMOVE;
	/* A page of a file comes back with the next access. */
	rcu_read_lock();
	vma = vma_lookup(mm, *start);
	is_anonymous = vma && vma_is_anonymous(vma);
	rcu_read_unlock();
	return is_anonymous;
}

static bool notify_unmap(struct mmu_interval_notifier *notifier,
			 const struct mmu_notifier_range *range, unsigned long sequence)
{
	struct unmap_notifier *own = container_of(notifier, struct unmap_notifier, notifier);
	unsigned long start = max(range->start, notifier->interval_tree.start);
	unsigned long end = min(range->end, notifier->interval_tree.last + 1);
	bool loses_pages = range->event == MMU_NOTIFY_CLEAR ?
				   is_discarding(range->mm, &start, &end) :
				   range->event == MMU_NOTIFY_UNMAP && !own->can_map_again;

	/* Only the OOM killer cannot block, and its victim uses no page again. */
	if (loses_pages && start < end && mmu_notifier_range_blockable(range))
		own->unmapped(own->owner, start, end);
	return true;
}

/* A process can map the same pages of a shared file again, and no notifier would tell. */
static bool is_shared_file(struct mm_struct *mm, unsigned long address)
{
	struct vm_area_struct *vma;

	guard(mmap_read_lock)(mm);
	vma = vma_lookup(mm, address);
	/* Anonymous shared memory has a private inode. */
	return vma && vma->vm_flags & VM_SHARED && vma->vm_file &&
	       !IS_PRIVATE(file_inode(vma->vm_file));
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
	own->can_map_again = is_shared_file(current->mm, start);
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
