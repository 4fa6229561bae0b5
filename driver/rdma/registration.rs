// SPDX-License-Identifier: GPL-2.0

//! A device's registration with `ib_core`.

use core::{
    marker::PhantomData,
    ptr::{self, NonNull},
};

use kernel::{
    device::{self, Bound},
    error::to_result,
    prelude::*,
    str::CString,
    sync::Arc,
};

use crate::{
    bindings as c, board::BoardGroup, callback::Arg, events::Target, netdev::NetdevNotifier,
    object::Object, Device, DeviceAttr, Events, Ops, Protocol,
};

/// What lies behind the `ib_device` of a [`Registration<D>`], which is called a *device of `D`*.
pub(crate) struct Shared<D> {
    pub(crate) device: Arc<D>,
    pub(crate) events: Arc<Events>,
    /// The driver is asked only once, because `ib_core` sizes its tables by the answer.
    pub(crate) attr: DeviceAttr,
}

impl<D> Shared<D> {
    /// # Safety
    ///
    /// `device` must be a device of `D`, whose registration is not freed during `'a`.
    pub(crate) unsafe fn of<'a>(device: *mut c::ib_device) -> &'a Self {
        // SAFETY: By the invariant of `Registration`, its device begins an object with this data.
        unsafe { Object::get(device) }
    }
}

/// The device of an operation.
pub(crate) struct Dev<'a, D>(pub(crate) &'a Shared<D>);

/// The pointer must be to a device of `D`.
impl<D> Arg for Dev<'_, D> {
    type Raw = *mut c::ib_device;

    unsafe fn from_raw(device: *mut c::ib_device) -> Self {
        // SAFETY: `device` is a device of `D` for as long as the result exists.
        Self(unsafe { Shared::of(device) })
    }
}

/// A registered `ib_device`.
///
/// Dropping it destroys every object that processes and kernel clients still hold. It then waits
/// until each [`Umem`](crate::Umem) and each ODP object of the device has been dropped, so those
/// belong in the objects of verbs and not in `D` itself.
///
/// # Invariants
///
/// `ib` is owned, and begins an `Object<ib_device, Shared<D>>` whose data is initialized.
pub struct Registration<D: Device> {
    ib: NonNull<c::ib_device>,
    is_registered: bool,
    netdevs: Option<NetdevNotifier>,
    /// sysfs uses this until the device is unregistered, which comes before the fields are dropped.
    board: Option<BoardGroup>,
    _data: PhantomData<*mut D>,
}

// SAFETY: Any task may unregister a device and its notifier, and `D` is `Send` and `Sync`.
unsafe impl<D: Device> Send for Registration<D> {}
// SAFETY: A shared reference has no public method.
unsafe impl<D: Device> Sync for Registration<D> {}

/// `Device` is a transparent wrapper, but keeps its accessor to the kernel crate.
pub(crate) fn raw_device(device: &device::Device) -> *mut kernel::bindings::device {
    ptr::from_ref(device).cast_mut().cast()
}

impl<D: Device> Registration<D> {
    /// Registers a device that does no DMA. Its clients give it the kernel's virtual addresses.
    #[cfg(CONFIG_INFINIBAND_VIRT_DMA)]
    pub fn new_virtual(parent: &device::Device, device: Arc<D>, events: Arc<Events>) -> Result<Self>
    where
        D: 'static,
    {
        // SAFETY: `D` borrows nothing, and there is no DMA device that could be unbound.
        unsafe { Self::register(parent, ptr::null_mut(), device, events) }
    }

    /// Registers a device that does DMA through `parent`.
    ///
    /// # Safety
    ///
    /// The result must be dropped while `parent` is still bound and what `D` borrows still lives.
    pub unsafe fn new(
        parent: &device::Device<Bound>,
        device: Arc<D>,
        events: Arc<Events>,
    ) -> Result<Self> {
        // SAFETY: The caller drops the result while the DMA device is bound and `D` is valid.
        unsafe { Self::register(parent, raw_device(parent), device, events) }
    }

    /// # Safety
    ///
    /// What `D` borrows must outlive the registration, and so must the binding of `dma_device`
    /// unless that is null.
    unsafe fn register(
        parent: &device::Device,
        dma_device: *mut kernel::bindings::device,
        device: Arc<D>,
        events: Arc<Events>,
    ) -> Result<Self> {
        let attr = device.attributes();
        // `ib_core` uses the name as a format string, and divides by the number of vectors.
        let name = CString::try_from(device.name())?;
        let bytes = name.to_bytes();
        let is_name_valid = !bytes.strip_suffix(b"%d").unwrap_or(bytes).contains(&b'%');
        if !is_name_valid || attr.phys_port_cnt == 0 || attr.num_comp_vectors == 0 {
            return Err(EINVAL);
        }
        let board = attr
            .board
            .map(|board| BoardGroup::new(&board, attr.hw_ver))
            .transpose()?;
        let size = size_of::<Object<c::ib_device, Shared<D>>>();
        // SAFETY: The size is at least that of an `ib_device`, and `parent` is a valid device.
        let raw = unsafe { c::rdma_helper_alloc_device(size, raw_device(parent)) };
        let ib = NonNull::new(raw).ok_or(ENOMEM)?;
        let shared = Shared {
            device,
            events,
            attr,
        };
        // SAFETY: The allocation is new, and has the size of the whole object.
        unsafe { Object::init(raw, shared) };
        // INVARIANT: The device has just been allocated, and its data initialized.
        let mut this = Self {
            ib,
            is_registered: false,
            netdevs: None,
            board,
            _data: PhantomData,
        };

        let attr = this.shared().attr;
        let is_rnic = attr.protocol == Protocol::Iwarp;
        // SAFETY: The device is allocated, and no other task knows it yet.
        unsafe {
            (*raw).node_type = if is_rnic {
                c::RDMA_NODE_RNIC
            } else {
                c::RDMA_NODE_IB_CA
            } as u8;
            // An RNIC's TCP ports are reserved here, and not by the port mapper.
            (*raw).iw_driver_flags = c::IW_F_NO_PORT_MAP;
            (*raw).node_guid = attr.node_guid.to_be();
            (*raw).node_desc = attr.node_desc.unwrap_or([0; 64]);
            (*raw).phys_port_cnt = attr.phys_port_cnt.into();
            (*raw).num_comp_vectors = attr.num_comp_vectors.into();
        }
        let mut ops = Ops::<D>::new();
        if is_rnic && (ops.table.iw_connect.is_none() || ops.table.create_qp.is_none()) {
            return Err(EINVAL);
        }
        ops.table.device_group = this.board.as_ref().map_or(ptr::null(), BoardGroup::as_raw);
        // SAFETY: The table is for a device of `D`, by the invariant of `Ops`, and is copied.
        unsafe { c::ib_set_device_ops(raw, &ops.table) };
        this.shared().events.expect_device(attr.phys_port_cnt)?;
        if let Some(watch) = ops
            .watch_netdevs
            .filter(|_| attr.protocol != Protocol::InfiniBand)
        {
            // SAFETY: `watch` is for a device of `D`, and the notifier is dropped before it.
            this.netdevs = Some(unsafe { watch(raw) }?);
        }
        // `ib_core` cannot query an RNIC's port without its netdev, whose driver may come later.
        if is_rnic && !(1..=attr.phys_port_cnt).all(|port| this.has_netdev(port)) {
            return Err(EPROBE_DEFER);
        }
        // SAFETY: The device is complete, the name has no conversion but a final `%d`, and the
        // caller keeps `dma_device` bound.
        to_result(unsafe { c::ib_register_device(raw, name.as_char_ptr(), dma_device) })?;
        this.is_registered = true;
        // SAFETY: The device is registered, and `drop` removes it from the events before that ends.
        unsafe { this.shared().events.add(Target::Device, raw, None) }?;
        this.shared().events.replay_port_events();
        Ok(this)
    }

    fn has_netdev(&self, port: u8) -> bool {
        // SAFETY: The device is allocated, by the invariant, and the call checks the port.
        let netdev = unsafe { c::ib_device_get_netdev(self.ib.as_ptr(), port.into()) };
        // SAFETY: The call has returned null or a reference.
        unsafe { c::dev_put(netdev) };
        !netdev.is_null()
    }

    fn shared(&self) -> &Shared<D> {
        // SAFETY: `ib` is a device of `D` until `self` is dropped, by the invariant.
        unsafe { Shared::of(self.ib.as_ptr()) }
    }
}

impl<D: Device> Drop for Registration<D> {
    fn drop(&mut self) {
        let ib = self.ib.as_ptr();
        self.shared().events.remove(Target::Device, ib);
        if self.is_registered {
            // SAFETY: The device is registered, and only this value unregisters it.
            unsafe { c::ib_unregister_device(ib) };
        }
        self.netdevs = None;
        // SAFETY: Neither `ib_core` nor the notifier calls a function of the device any more.
        unsafe { Object::<_, Shared<D>>::drop_data(ib) };
        // SAFETY: This value owns the device, which is not registered.
        unsafe { c::ib_dealloc_device(ib) };
    }
}

/// Keeps a device registered: `ib_unregister_device` waits until this has been dropped.
///
/// Safe code can leak any value, so a lifetime alone cannot keep pinned pages or an MMU notifier
/// from outlasting their device. With this guard inside them, a leak only blocks the unbind.
///
/// # Invariants
///
/// The value owns a reference from `ib_device_try_get`.
pub(crate) struct RegistrationGuard(NonNull<c::ib_device>);

impl RegistrationGuard {
    /// # Safety
    ///
    /// `device` must be allocated.
    pub(crate) unsafe fn new(device: NonNull<c::ib_device>) -> Result<Self> {
        // SAFETY: The device is allocated.
        if !unsafe { c::ib_device_try_get(device.as_ptr()) } {
            return Err(ENODEV);
        }
        // INVARIANT: The call has taken the reference.
        Ok(Self(device))
    }

    pub(crate) fn device(&self) -> NonNull<c::ib_device> {
        self.0
    }
}

impl Drop for RegistrationGuard {
    fn drop(&mut self) {
        // SAFETY: This value owns a reference, by the invariant.
        unsafe { c::ib_device_put(self.0.as_ptr()) };
    }
}
