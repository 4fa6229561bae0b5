// SPDX-License-Identifier: GPL-2.0

//! User contexts, and the memory that their processes map.

use kernel::{
    bindings::vm_area_struct,
    dma::Coherent,
    error::{to_result, VTABLE_DEFAULT_ERROR},
    page::PAGE_SIZE,
    prelude::*,
    types::Opaque,
};

use crate::{
    bindings as c,
    callback::Callback,
    object::{kind, Dying, New, Object, Slot},
    Device, Ops, Ref, Udata,
};

/// The verbs by which a process opens the device.
#[vtable]
pub trait UcontextOps: Device {
    /// What a process gets by opening the device.
    type Ucontext: Send + Sync;
    /// Keeps mapped memory from being freed. It is dropped once no process has the memory mapped.
    type MmapEntry: Send + Sync;

    /// Opens the device for a process.
    fn alloc_ucontext(&self, udata: &Udata<'_, Self>) -> Result<Self::Ucontext>;

    /// Returns what a process gets by mapping this offset, which counts pages.
    fn mmap(&self, _context: &Self::Ucontext, _offset: usize) -> Result<Self::MmapEntry> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Returns the memory of an entry. A driver that implements `mmap` implements this too.
    fn mapping(_entry: &Self::MmapEntry) -> Mapping<'_> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

kind!(ib_ucontext, UcontextOps::Ucontext, ());

/// A reference to a [`UcontextOps::Ucontext`].
pub type UcontextRef<'a, D> = Ref<'a, D, c::ib_ucontext>;

type Entry<D> = Object<c::rdma_user_mmap_entry, <D as UcontextOps>::MmapEntry>;

/// Memory for a process to map. `ib_core` replaces it with zeroes when the device goes away.
pub enum Mapping<'a> {
    /// Whole pages of a BAR.
    #[cfg(CONFIG_PCI)]
    Bar {
        /// The PCI function.
        device: &'a kernel::pci::Device<kernel::device::Bound>,
        /// The number of the BAR.
        bar: u32,
        /// The offsets within the BAR.
        bytes: core::ops::Range<usize>,
        /// The memory is write-combining, and not uncached. For that, the kernel must have mapped
        /// the BAR as a `WriteCombiningBar` or not at all.
        write_combining: bool,
    },
    /// A page of another function in the device's slot, uncached.
    #[cfg(CONFIG_PCI)]
    Sibling(&'a crate::pci::SiblingPage),
    /// The first page of coherent memory, for reading only.
    ReadOnly(&'a Coherent<[u64]>),
}

impl Mapping<'_> {
    /// # Safety
    ///
    /// `context` and `vma` must be those of the `mmap` verb that is running. `entry` must belong to
    /// `context`, and keep what `self` borrows.
    unsafe fn insert(
        self,
        context: *mut c::ib_ucontext,
        vma: *mut vm_area_struct,
        entry: *mut c::rdma_user_mmap_entry,
    ) -> Result {
        to_result(match self {
            #[cfg(CONFIG_PCI)]
            Self::Bar {
                device,
                bar,
                bytes,
                write_combining,
            } => {
                let is_aligned = (bytes.start | bytes.end) % PAGE_SIZE == 0;
                if !is_aligned || bytes.end as u64 > device.resource_len(bar)? {
                    return Err(EINVAL);
                }
                let size = bytes.end.checked_sub(bytes.start).ok_or(EINVAL)?;
                let address = device.resource_start(bar)? + bytes.start as u64;
                // SAFETY: The pointers are those of this verb, and the pages lie within the BAR.
                unsafe {
                    c::rdma_helper_mmap_io(context, vma, address, size, write_combining, entry)
                }
            }
            #[cfg(CONFIG_PCI)]
            // SAFETY: The pointers are those of this verb, and the entry keeps the page reserved.
            Self::Sibling(page) => unsafe {
                c::rdma_helper_mmap_io(context, vma, page.address(), PAGE_SIZE, false, entry)
            },
            // SAFETY: The pointers are those of this verb. The memory has a whole page, and the
            // mapping keeps the entry, which keeps the memory.
            Self::ReadOnly(memory) if memory.size() >= PAGE_SIZE => unsafe {
                c::rdma_helper_mmap_read_only(context, vma, memory.as_ptr().cast(), entry)
            },
            Self::ReadOnly(_) => return Err(EINVAL),
        })
    }
}

impl<D: UcontextOps> Ops<D> {
    /// Adds [`UcontextOps`].
    pub fn ucontext(&mut self) -> &mut Self {
        self.table.size_ib_ucontext = size_of::<Slot<D, c::ib_ucontext>>();
        // SAFETY: `ib_core` passes a new ucontext with its `udata`, a live one to destroy, and a
        // live one with a VMA that no other task can use until the verb returns.
        unsafe {
            self.table.alloc_ucontext = Self::alloc_ucontext.to_c();
            self.table.dealloc_ucontext = Self::dealloc_ucontext.to_c();
            self.table.mmap = Self::mmap.to_c_if(D::HAS_MMAP);
        }
        self.table.query_ucontext = Some(Self::query_ucontext);
        self.table.disassociate_ucontext = Some(Self::disassociate_ucontext);
        self.table.mmap_free = D::HAS_MMAP.then_some(Self::mmap_free);
        self
    }

    fn alloc_ucontext(context: New<'_, D, c::ib_ucontext>, udata: Option<Udata<'_, D>>) -> Result {
        let data = D::alloc_ucontext(&context.shared().device, &udata.ok_or(EINVAL)?)?;
        context.init((), data);
        Ok(())
    }

    fn dealloc_ucontext(_: Dying<'_, D, c::ib_ucontext>) {}

    /// The presence of this verb lets a process import a ucontext.
    extern "C" fn query_ucontext(_: *mut c::ib_ucontext, _: *mut c::uverbs_attr_bundle) -> c_int {
        0
    }

    /// The presence of this verb tells `ib_core` not to wait for processes when it unregisters.
    extern "C" fn disassociate_ucontext(_: *mut c::ib_ucontext) {}

    fn mmap(context: UcontextRef<'_, D>, vma: &mut vm_area_struct) -> Result {
        let raw = context.as_ptr();
        let data = context.device().mmap(&context, vma.vm_pgoff)?;
        let core = Opaque::zeroed();
        let object = KBox::new(Entry::<D> { core, data }, GFP_KERNEL)?;
        // SAFETY: The ucontext is live, and the entry stays in its box until `mmap_free`.
        to_result(unsafe { c::rdma_user_mmap_entry_insert(raw, object.core.get(), PAGE_SIZE) })?;
        let entry = KBox::into_raw(object).cast::<c::rdma_user_mmap_entry>();
        // SAFETY: The insertion has given us a reference to the entry, which keeps its data.
        let mapping = D::mapping(unsafe { Entry::<D>::get(entry) });
        // SAFETY: The pointers are those of this verb, and `mapping` borrows from the entry.
        let outcome = unsafe { mapping.insert(raw, vma, entry) };
        // SAFETY: This gives up our reference. From now on only mappings keep the entry.
        unsafe { c::rdma_user_mmap_entry_remove(entry) };
        outcome
    }

    /// # Safety
    ///
    /// `entry` must come from [`Ops::mmap`], and have no reference left.
    unsafe extern "C" fn mmap_free(entry: *mut c::rdma_user_mmap_entry) {
        // SAFETY: `mmap` has made the pointer from such a box, and this is its last use.
        drop(unsafe { KBox::from_raw(entry.cast::<Entry<D>>()) });
    }
}
