// SPDX-License-Identifier: GPL-2.0

//! An adapter that runs an RDMA device on a PCI function with MSI-X, and resets it when it fails.
//!
//! A driver need not use it. It exists because interrupt handlers, work items and a
//! [`Registration`] that borrow from a bound function must never be leaked, which safe code cannot
//! promise. They are made only here, and last until the unbind at most.

mod bar;
mod recovery;
mod sibling;
mod watchdog;
mod workers;

use core::{marker::PhantomData, ops::RangeInclusive};

use kernel::{
    bindings::{self, pci_dev, pci_driver},
    device::{Bound, Core, CoreInternal, DeviceContext},
    dma::{Device as _, DmaMask},
    driver::{DriverLayout, RegistrationOps},
    error::to_result,
    irq,
    module::ModuleMetadata,
    pci::{self, IrqType, IrqTypes, IrqVectorRegistration},
    prelude::*,
    sync::Arc,
    types::Opaque,
};

pub use self::{bar::WriteCombiningBar, sibling::SiblingPage, workers::Workers};
use self::{
    recovery::{Binding, Recovery},
    watchdog::{Handler, Watchdog},
    workers::WorkqueueGuard,
};
use crate::{Device, Events, Registration};

/// An RDMA driver for a PCI function with MSI-X and 64-bit DMA.
pub trait Driver: 'static {
    /// The device of a function that is bound for `'bound`.
    type Device<'bound>: Function + 'bound;

    /// The functions that the driver binds to.
    const ID_TABLE: pci::IdTable<()>;

    /// Returns how many MSI-X vectors the driver can use.
    fn vectors() -> RangeInclusive<u32>;

    /// Brings up an enabled function that has been given `vectors` vectors. It is called again
    /// after each fatal error. An earlier kernel may have left the device running, so the driver
    /// must reset the device before it calls [`set_bus_master`].
    fn probe(
        function: &pci::Device<Bound>,
        vectors: usize,
        workers: Arc<Workers>,
    ) -> Result<Self::Device<'_>>;
}

/// What the [`Adapter`] needs of a device besides its verbs.
pub trait Function: Device {
    /// Handles an MSI-X vector, and returns what its events say of the device. Must not sleep.
    fn interrupt(&self, vector: usize, events: &Events) -> Health;

    /// Does the work that [`Workers::wake`] was called for. Several calls may run at once.
    fn work(&self) {}

    /// Asks the device whether it works. A device that is found dead must do no more DMA, let its
    /// QPs enter the error state, and flush their WRs. It is then dropped and probed again.
    fn check_health(&self) -> Health;

    /// Ends all DMA, because the machine is going down. The device then counts as dead.
    fn shut_down(&self);
}

/// Whether a device works.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    /// The device works.
    Alive,
    /// The device works, but must be removed in good order and probed again.
    Stale,
    /// The device has had a fatal error, or does not answer.
    Dead,
}

/// Makes a PCI driver of a [`Driver`], for [`kernel::module_driver`].
pub struct Adapter<T>(PhantomData<T>);

/// `Device` is a transparent wrapper, but keeps its accessor to the kernel crate.
fn as_raw<C: DeviceContext>(function: &pci::Device<C>) -> *mut pci_dev {
    core::ptr::from_ref(function).cast_mut().cast()
}

/// Lets the function do DMA and raise MSI-X interrupts, or keeps it from both.
pub fn set_bus_master(function: &pci::Device<Bound>, is_master: bool) {
    if is_master {
        // SAFETY: `function` is a reference, so the pointer is to a valid `pci_dev`.
        unsafe { bindings::pci_set_master(as_raw(function)) }
    } else {
        // SAFETY: `function` is a reference, so the pointer is to a valid `pci_dev`.
        unsafe { bindings::pci_clear_master(as_raw(function)) }
    }
}

/// Keeps a function enabled. Dropping it turns bus mastering off too.
struct Enabled<'bound>(&'bound pci::Device<Bound>);

impl<'bound> Enabled<'bound> {
    fn new(function: &'bound pci::Device<Bound>) -> Result<Self> {
        // SAFETY: `function` is a reference, so the pointer is to a valid `pci_dev`.
        to_result(unsafe { bindings::pci_enable_device_mem(as_raw(function)) })?;
        Ok(Self(function))
    }
}

impl Drop for Enabled<'_> {
    fn drop(&mut self) {
        // SAFETY: The pointer is to a valid `pci_dev`, which `new` has enabled.
        unsafe { bindings::pci_disable_device(as_raw(self.0)) };
    }
}

/// A device from one reset to the next. The fields are in the order of the teardown.
struct Instance<'bound, D: Function> {
    _registration: Registration<D>,
    _handlers: KVec<Pin<KBox<irq::Registration<'bound, Handler<D>>>>>,
    _watchdog: Watchdog<D>,
    _workqueue: WorkqueueGuard<D>,
    device: Arc<D>,
    _vectors: Pin<KBox<IrqVectorRegistration<'bound>>>,
    _enabled: Enabled<'bound>,
}

impl<'bound, D: Function + 'bound> Instance<'bound, D> {
    /// # Safety
    ///
    /// The result must be dropped before `'bound` ends.
    unsafe fn start<T: Driver<Device<'bound> = D>>(
        function: &'bound pci::Device<Bound>,
        recovery: Recovery,
    ) -> Result<Self> {
        let enabled = Enabled::new(function)?;
        let (fewest, most) = T::vectors().into_inner();
        let types = IrqTypes::default().with(IrqType::MsiX);
        let vectors = KBox::pin(function.alloc_irq_vectors(fewest, most, types)?, GFP_KERNEL)?;
        let mut workqueue = WorkqueueGuard::new()?;
        let device = T::probe(function, vectors.len(), workqueue.workers())?;
        let device = Arc::new(device, GFP_KERNEL)?;
        // SAFETY: The guard is dropped here on failure, and otherwise with the `Instance`.
        unsafe { workqueue.start(device.clone()) };
        let events = Events::new()?;

        // SAFETY: The box does not move. It is dropped after the handlers that borrow from it: as a
        // local it is declared before them, and in an `Instance` after them.
        let borrowed: &'bound IrqVectorRegistration<'bound> =
            unsafe { &*core::ptr::from_ref(&*vectors) };
        // SAFETY: The watchdog is dropped here on failure, and otherwise with the `Instance`.
        let watchdog = unsafe { Watchdog::start(&device, &events, borrowed.len(), recovery) }?;
        let mut handlers = KVec::new();
        for vector in 0..borrowed.len() {
            let request = borrowed.index(vector)?.into();
            let name = <<D as Device>::OwnerModule as ModuleMetadata>::NAME;
            let handler = Ok(watchdog.handler(vector));
            // SAFETY: The handler is dropped here on failure, and otherwise with the `Instance`.
            let handler =
                unsafe { irq::Registration::new(request, irq::Flags::TRIGGER_NONE, name, handler) };
            handlers.push(KBox::pin_init(handler, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        // SAFETY: The caller drops the `Instance` before `'bound` ends, and `D` lives for as long.
        let registration = unsafe { Registration::new(function.as_ref(), device.clone(), events) }?;
        watchdog.finish_probe()?;
        Ok(Self {
            _registration: registration,
            _handlers: handlers,
            _watchdog: watchdog,
            _workqueue: workqueue,
            device,
            _vectors: vectors,
            _enabled: enabled,
        })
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
        // SAFETY: The driver core holds the device lock now, and when it drops the binding.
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
        // SAFETY: That function has the same requirements as this one.
        unsafe { pci::Adapter::<Self>::register(driver, name, module) }
    }

    unsafe fn unregister(driver: &Opaque<pci_driver>) {
        // SAFETY: The caller has registered `driver` through `register`, and so with that adapter.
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
