/* SPDX-License-Identifier: GPL-2.0 */
/* What bindgen reads: ib_core's headers, and wrappers for their inline functions and macros. */

#include <rdma/ib_cache.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_umem_odp.h>
#include <rdma/ib_verbs.h>
#include <rdma/iter.h>
#include <rdma/uverbs_ioctl.h>

struct ib_device *rdma_helper_alloc_device(size_t size, struct device *parent);
struct ib_udata *rdma_helper_bundle_udata(struct uverbs_attr_bundle *bundle);
struct ib_ucontext *rdma_helper_udata_context(struct ib_udata *udata);
struct ib_umem *rdma_helper_umem_get(struct ib_device *device, unsigned long address, size_t size,
				     int access);
u64 rdma_helper_umem_start(struct ib_umem *umem);
size_t rdma_helper_umem_num_blocks(struct ib_umem *umem, unsigned long page_size);
void rdma_helper_block_iter_start(struct ib_block_iter *iter, struct ib_umem *umem,
				  unsigned long page_size);
bool rdma_helper_block_iter_next(struct ib_block_iter *iter, u64 *address);
u32 rdma_helper_dm_handle(struct uverbs_attr_bundle *bundle);

struct ib_umem_odp *rdma_helper_odp_root(struct ib_device *device, int access);
void rdma_helper_odp_release_root(struct ib_umem_odp *root);
struct ib_umem_odp *rdma_helper_odp_child(struct ib_umem_odp *root, unsigned long address,
					  size_t size, void *owner,
					  void (*revoke)(void *owner, u64 start, u64 end));
int rdma_helper_odp_fault_and_lock(struct ib_umem_odp *odp, u64 start, u64 size, bool write,
				   bool fault);
int rdma_helper_odp_map_page(struct ib_umem_odp *odp, size_t index, u64 *address, bool *writable);
void rdma_helper_odp_unlock(struct ib_umem_odp *odp);
void rdma_helper_odp_release_child(struct ib_umem_odp *odp);

int rdma_helper_mmap_io(struct ib_ucontext *context, struct vm_area_struct *vma, u64 address,
			size_t size, bool write_combine, struct rdma_user_mmap_entry *entry);
int rdma_helper_mmap_read_only(struct ib_ucontext *context, struct vm_area_struct *vma,
			       const void *page, struct rdma_user_mmap_entry *entry);
struct net_device *rdma_helper_notifier_netdev(void *info);
const u8 *rdma_helper_netdev_permanent_address(const struct net_device *netdev);
const u8 *rdma_helper_netdev_address(const struct net_device *netdev);
enum ib_port_state rdma_helper_netdev_state(struct net_device *netdev);
enum ib_mtu rdma_helper_netdev_mtu(const struct net_device *netdev);
void rdma_helper_netdev_put(struct net_device *netdev);
void rdma_helper_init_work(struct delayed_work *work, work_func_t function);
void rdma_helper_queue_work(struct delayed_work *work, unsigned int milliseconds);
void rdma_helper_hurry_work(struct delayed_work *work);
void rdma_helper_device_lock(struct device *device);
bool rdma_helper_device_trylock(struct device *device);
void rdma_helper_device_unlock(struct device *device);
void rdma_helper_bh_disable(void);
void rdma_helper_bh_enable(void);
bool rdma_helper_start_module_thread(int (*function)(void *), void *data);
int rdma_helper_leave_module_thread(void);
