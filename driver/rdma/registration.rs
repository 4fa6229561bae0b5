// SPDX-License-Identifier: GPL-2.0

//! A device's registration with ib_core.

use core::{marker::PhantomData, ptr::NonNull};

use kernel::{
    device::{self, Bound},
    error::to_result,
    prelude::*,
    sync::Arc,
};

use super::{
    bindings as c, events::Target, object::Object, ops, partners::Partners, Device, Events, Workers,
};

/// What lies behind the `ib_device`.
pub(super) struct Shared<D> {
    pub(super) device: Arc<D>,
    pub(super) events: Arc<Events>,
    pub(super) workers: Arc<Workers>,
}

/// An `ib_device`. Dropping it destroys every object that processes still hold.
///
/// # Invariants
///
/// `ib` begins an `Object<ib_device, Shared<D>>` whose data is initialized.
pub(super) struct Registration<D: Device> {
    ib: NonNull<c::ib_device>,
    registered: bool,
    partners: Option<Partners>,
    _data: PhantomData<Shared<D>>,
}

// SAFETY: Any task may unregister a device, and `Shared<D>` is `Send`.
unsafe impl<D: Device> Send for Registration<D> {}

impl<D: Device> Registration<D> {
    /// # Safety
    ///
    /// The result must be dropped while `parent` is still bound and what `D` borrows still lives.
    pub(super) unsafe fn new(
        parent: &device::Device<Bound>,
        module: &'static ThisModule,
        shared: Shared<D>,
    ) -> Result<Self> {
        let attributes = shared.device.attributes();
        // `Device` is a transparent wrapper, but keeps its accessor to the kernel crate.
        let parent = core::ptr::from_ref(parent)
            .cast::<kernel::bindings::device>()
            .cast_mut();
        // SAFETY: The size is at least that of an `ib_device`, and `parent` is valid.
        let ib = unsafe {
            c::rdma_helper_alloc_device(size_of::<Object<c::ib_device, Shared<D>>>(), parent)
        };
        let this = NonNull::new(ib).ok_or(ENOMEM)?;
        // SAFETY: The allocation is new, and has the size of the whole object.
        unsafe { Object::init(ib, shared) };
        // INVARIANT: The data has just been initialized.
        let mut this = Self {
            ib: this,
            registered: false,
            partners: None,
            _data: PhantomData,
        };

        // SAFETY: Nothing else knows the device yet. ib_core copies the table, whose functions
        // expect the data that lies behind this device.
        unsafe {
            (*ib).node_type = c::RDMA_NODE_IB_CA as u8;
            (*ib).node_guid = attributes.guid.to_be();
            (*ib).node_desc = attributes.description;
            (*ib).phys_port_cnt = attributes.ports.into();
            (*ib).num_comp_vectors = attributes.completion_vectors.try_into()?;
            c::ib_set_device_ops(ib, &ops::table::<D>(module));
        }
        if attributes.is_ethernet {
            let mut addresses = KVec::new();
            for port in 1..=attributes.ports {
                addresses.push(
                    this.shared().device.query_port(port.into())?.mac,
                    GFP_KERNEL,
                )?;
            }
            // SAFETY: The device has these ports, and `drop` frees it and its data after the partners.
            this.partners = Some(unsafe { Partners::watch::<D>(ib, addresses) }?);
        }
        // SAFETY: The device is complete, and the caller promises that `parent` outlives it.
        to_result(unsafe { c::ib_register_device(ib, D::NAME.as_char_ptr(), parent) })?;
        this.registered = true;
        // SAFETY: `drop` removes the device again before it is freed.
        unsafe { this.shared().events.add(Target::Device, ib) }?;
        this.shared().events.replay_port_events();
        Ok(this)
    }

    fn shared(&self) -> &Shared<D> {
        // SAFETY: The data is initialized by the invariant, until `self` is dropped.
        unsafe { Object::get(self.ib.as_ptr()) }
    }
}

impl<D: Device> Drop for Registration<D> {
    fn drop(&mut self) {
        let ib = self.ib.as_ptr();
        self.shared().events.remove(Target::Device, ib);
        // SAFETY: The device is ours, by the invariant. Once it is unregistered ib_core calls none
        // of its functions, so nothing can use the data.
        unsafe {
            if self.registered {
                c::ib_unregister_device(ib);
            }
            // A worker may hold the last reference to a region's memory, which needs the `ib_device`.
            self.shared().workers.stop();
            self.partners = None;
            Object::<_, Shared<D>>::drop_data(ib);
            c::ib_dealloc_device(ib);
        }
    }
}
