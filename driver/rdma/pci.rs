// SPDX-License-Identifier: GPL-2.0

//! Binding an RDMA driver to a PCI function.
//!
//! Interrupt handlers, the watchdog and the `ib_device` borrow from the bound function, so they must
//! never be leaked. They are made only here, in an [`Instance`] that lasts until the unbind at most.

use core::marker::PhantomData;

use kernel::{
    bindings::{self, pci_dev, pci_driver},
    device::{Bound, Core, CoreInternal},
    dma::{Device as _, DmaMask},
    driver::{DriverLayout, RegistrationOps},
    error::to_result,
    irq,
    module::{this_module, ModuleMetadata},
    pci::{self, IrqType, IrqTypes, IrqVectorRegistration},
    prelude::*,
    sync::Arc,
    types::Opaque,
};

use super::{
    recovery::{Binding, Recovery},
    registration::{Registration, Shared},
    watchdog::{Alarm, Watchdog},
    workers::Shift,
    Device, Events,
};

/// An RDMA driver for a PCI function with MSI-X and 64-bit DMA.
pub(crate) trait Driver: 'static {
    /// The module that must stay loaded while processes use the device.
    type Module: ModuleMetadata;
    type Device<'bound>: Device + 'bound;

    const ID_TABLE: pci::IdTable<()>;

    /// The fewest and the most vectors that it can use.
    fn vectors() -> (u32, u32);

    /// Brings up an enabled function that has been given `vectors` vectors. It is called again after
    /// each failure. An earlier kernel may have left the device running, so it must reset the device
    /// before it calls [`set_bus_master`].
    fn probe(function: &pci::Device<Bound>, vectors: usize) -> Result<Self::Device<'_>>;
}

/// Makes a PCI driver of a [`Driver`].
pub(crate) struct Adapter<T>(PhantomData<T>);

/// `Device` is a transparent wrapper, but keeps its accessor to the kernel crate.
pub(super) fn as_raw(function: &pci::Device<Bound>) -> *mut pci_dev {
    core::ptr::from_ref(function).cast_mut().cast()
}

/// Lets the function do DMA and raise MSI-X interrupts, or keeps it from both.
pub(crate) fn set_bus_master(function: &pci::Device<Bound>, is_master: bool) {
    if is_master {
        // SAFETY: The pointer is to a live function.
        unsafe { bindings::pci_set_master(as_raw(function)) }
    } else {
        // SAFETY: The pointer is to a live function.
        unsafe { bindings::pci_clear_master(as_raw(function)) }
    }
}

/// Keeps a function enabled. Dropping it turns bus mastering off too.
struct Enabled<'bound>(&'bound pci::Device<Bound>);

impl<'bound> Enabled<'bound> {
    fn new(function: &'bound pci::Device<Bound>) -> Result<Self> {
        // SAFETY: The pointer is to a live function.
        to_result(unsafe { bindings::pci_enable_device_mem(as_raw(function)) })?;
        Ok(Self(function))
    }
}

impl Drop for Enabled<'_> {
    fn drop(&mut self) {
        // SAFETY: The pointer is to a live function, which `new` has enabled.
        unsafe { bindings::pci_disable_device(as_raw(self.0)) };
    }
}

/// A device in service, from one reset to the next. The order of the fields is that of the teardown.
pub(super) struct Instance<'bound, D: Device> {
    _registration: Registration<D>,
    _handlers: KVec<Pin<KBox<irq::Registration<'bound, Handler<D>>>>>,
    _watchdog: Watchdog<D>,
    _shift: Shift<D>,
    device: Arc<D>,
    _vectors: Pin<KBox<IrqVectorRegistration<'bound>>>,
    _enabled: Enabled<'bound>,
}

struct Handler<D> {
    alarm: Alarm<D>,
    vector: usize,
}

impl<D: Device> irq::Handler for Handler<D> {
    fn handle(&self) -> irq::IrqReturn {
        self.alarm.interrupt(self.vector);
        irq::IrqReturn::Handled
    }
}

impl<'bound, D: Device + 'bound> Instance<'bound, D> {
    /// # Safety
    ///
    /// The result must be dropped before `'bound` ends.
    pub(super) unsafe fn start<T: Driver<Device<'bound> = D>>(
        function: &'bound pci::Device<Bound>,
        recovery: Recovery,
    ) -> Result<Self> {
        let enabled = Enabled::new(function)?;
        let (fewest, most) = T::vectors();
        let vectors = KBox::pin(
            function.alloc_irq_vectors(fewest, most, IrqTypes::default().with(IrqType::MsiX))?,
            GFP_KERNEL,
        )?;
        let device = Arc::new(T::probe(function, vectors.len())?, GFP_KERNEL)?;
        let events = Arc::pin_init(Events::new(), GFP_KERNEL)?;
        // SAFETY: It is dropped here on failure, and otherwise with the `Instance`.
        let shift = unsafe { Shift::start(&device) }?;
        let shared = || Shared {
            workers: shift.workers.clone(),
            device: device.clone(),
            events: events.clone(),
        };

        // SAFETY: The box does not move. It is dropped after the handlers that borrow from it: as a
        // local it is declared before them, and in an `Instance` after them.
        let borrowed: &'bound IrqVectorRegistration<'bound> =
            unsafe { &*core::ptr::from_ref(&*vectors) };
        // SAFETY: The watchdog is dropped here on failure, and otherwise with the `Instance`. Only the
        // registration below adds objects to the events.
        let watchdog = unsafe { Watchdog::start(shared(), borrowed.len(), recovery) }?;
        let mut handlers = KVec::new();
        for vector in 0..borrowed.len() {
            let (request, name) = (
                borrowed.index(vector)?.into(),
                <T::Module as ModuleMetadata>::NAME,
            );
            // SAFETY: The handler is dropped here on failure, and otherwise with the `Instance`.
            let handler = unsafe {
                irq::Registration::new(
                    request,
                    irq::Flags::TRIGGER_NONE,
                    name,
                    Ok(Handler {
                        alarm: watchdog.alarm(),
                        vector,
                    }),
                )
            };
            handlers.push(KBox::pin_init(handler, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        let (parent, module) = (function.as_ref(), this_module::<T::Module>());
        // SAFETY: The caller drops the `Instance` before `'bound` ends.
        let registration = unsafe { Registration::new(parent, module, shared()) }?;
        watchdog.finish_probe()?;
        Ok(Self {
            _registration: registration,
            _handlers: handlers,
            _watchdog: watchdog,
            _shift: shift,
            device,
            _vectors: vectors,
            _enabled: enabled,
        })
    }

    pub(super) fn shut_down(&self) {
        self.device.shut_down();
    }
}

impl<T: Driver> pci::Driver for Adapter<T> {
    type IdInfo = ();
    type Data<'bound> = Binding<'bound, T>;

    const ID_TABLE: pci::IdTable<()> = T::ID_TABLE;

    fn probe<'bound>(
        function: &'bound pci::Device<Core<'_>>,
        _: Option<&'bound ()>,
    ) -> impl PinInit<Self::Data<'bound>, Error> + 'bound {
        // SAFETY: No DMA memory has been allocated or mapped for the function yet.
        unsafe {
            function.dma_set_mask_and_coherent(DmaMask::new::<64>())?;
            function.dma_set_max_seg_size(u32::MAX);
        }
        // SAFETY: The driver core holds the device lock now, and when it drops the binding at the unbind.
        unsafe { Binding::new(function) }
    }
}

// SAFETY: The layout is that of the kernel crate's adapter, which registers the driver.
unsafe impl<T: Driver> DriverLayout for Adapter<T> {
    type DriverType = pci_driver;
    type DriverData<'bound> = Binding<'bound, T>;
    const DEVICE_DRIVER_OFFSET: usize = pci::Adapter::<Self>::DEVICE_DRIVER_OFFSET;
}

/// This adds `shutdown`, which the kernel crate's adapter lacks.
// SAFETY: Both calls go to that adapter, which keeps the trait's promise.
unsafe impl<T: Driver> RegistrationOps for Adapter<T> {
    unsafe fn register(
        driver: &Opaque<pci_driver>,
        name: &'static CStr,
        module: &'static ThisModule,
    ) -> Result {
        // SAFETY: The structure is initialized, and the PCI core does not know it yet.
        unsafe { (*driver.get()).shutdown = Some(shutdown::<T>) };
        // SAFETY: The caller's promise is the same.
        unsafe { pci::Adapter::<Self>::register(driver, name, module) }
    }

    unsafe fn unregister(driver: &Opaque<pci_driver>) {
        // SAFETY: The caller's promise is the same.
        unsafe { pci::Adapter::<Self>::unregister(driver) }
    }
}

/// # Safety
///
/// `function` must be bound to the driver for `T`, and the caller must hold its device lock.
unsafe extern "C" fn shutdown<T: Driver>(function: *mut pci_dev) {
    // SAFETY: `Device` is a transparent wrapper, and this is a callback of the bus.
    let function = unsafe { &*function.cast::<pci::Device<CoreInternal<'_>>>() };
    // SAFETY: The probe has stored a binding, and the lock keeps the unbind from dropping it.
    unsafe { function.as_ref().drvdata_borrow::<Binding<'_, T>>() }.shut_down();
}
