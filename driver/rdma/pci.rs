// SPDX-License-Identifier: GPL-2.0

//! Binding an RDMA driver to a PCI function.
//!
//! Interrupt handlers, the watchdog and the `ib_device` borrow from the bound function, so they must
//! never be leaked. They are made only here, in a value that the driver core drops at the unbind.

use core::marker::PhantomData;

use kernel::{
    device::{Bound, Core},
    dma::{Device as _, DmaMask},
    irq,
    module::{this_module, ModuleMetadata},
    pci::{self, IrqType, IrqTypes, IrqVectorRegistration},
    prelude::*,
    sync::Arc,
};

use super::{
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

    /// Brings up an enabled function that has been given `vectors` vectors.
    fn probe(function: &pci::Device<Bound>, vectors: usize) -> Result<Self::Device<'_>>;
}

/// Makes a PCI driver of a [`Driver`].
pub(crate) struct Adapter<T>(PhantomData<T>);

/// A device in service. The order of the fields is the order of the teardown.
pub(crate) struct Binding<'bound, D: Device> {
    _registration: Registration<D>,
    _handlers: KVec<Pin<KBox<irq::Registration<'bound, Handler<'bound, D>>>>>,
    watchdog: Watchdog<'bound, D>,
    _shift: Shift<D>,
    _vectors: Pin<KBox<IrqVectorRegistration<'bound>>>,
}

impl<D: Device> Drop for Binding<'_, D> {
    fn drop(&mut self) {
        self.watchdog.expect_unbind();
    }
}

struct Handler<'bound, D> {
    alarm: Alarm<'bound, D>,
    vector: usize,
}

impl<D: Device> irq::Handler for Handler<'_, D> {
    fn handle(&self) -> irq::IrqReturn {
        self.alarm.interrupt(self.vector);
        irq::IrqReturn::Handled
    }
}

impl<T: Driver> pci::Driver for Adapter<T> {
    type IdInfo = ();
    type Data<'bound> = Binding<'bound, T::Device<'bound>>;

    const ID_TABLE: pci::IdTable<()> = T::ID_TABLE;

    fn probe<'bound>(
        function: &'bound pci::Device<Core<'_>>,
        _: Option<&'bound ()>,
    ) -> impl PinInit<Self::Data<'bound>, Error> + 'bound {
        function.enable_device_mem()?;
        function.set_master();
        // SAFETY: No DMA memory has been allocated or mapped for the function yet.
        unsafe {
            function.dma_set_mask_and_coherent(DmaMask::new::<64>())?;
            function.dma_set_max_seg_size(u32::MAX);
        }
        let (fewest, most) = T::vectors();
        let vectors = KBox::pin(
            function.alloc_irq_vectors(fewest, most, IrqTypes::default().with(IrqType::MsiX))?,
            GFP_KERNEL,
        )?;
        let device = Arc::new(T::probe(function, vectors.len())?, GFP_KERNEL)?;
        let events = Arc::pin_init(Events::new(), GFP_KERNEL)?;
        // SAFETY: It is dropped here on failure, and otherwise with the `Binding`.
        let shift = unsafe { Shift::start(&device) }?;
        let shared = || Shared {
            workers: shift.workers.clone(),
            device: device.clone(),
            events: events.clone(),
        };

        // SAFETY: The box does not move. It is dropped after the handlers that borrow from it: as a
        // local it is declared before them, and in a `Binding` after them.
        let borrowed: &'bound IrqVectorRegistration<'bound> =
            unsafe { &*core::ptr::from_ref(&*vectors) };
        // SAFETY: The watchdog is dropped here on failure, and otherwise with the `Binding`. Only the
        // registration below adds objects to the events.
        let watchdog = unsafe { Watchdog::start(function.as_ref(), shared(), borrowed.len()) }?;
        let mut handlers = KVec::new();
        for vector in 0..borrowed.len() {
            let (request, name) = (
                borrowed.index(vector)?.into(),
                <T::Module as ModuleMetadata>::NAME,
            );
            // SAFETY: The handler is dropped here on failure, and otherwise with the `Binding`.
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
        // SAFETY: The driver core drops the `Binding` before `'bound` ends.
        let registration = unsafe { Registration::new(parent, module, shared()) }?;
        watchdog.finish_probe()?;
        Ok(Binding {
            _registration: registration,
            _handlers: handlers,
            watchdog,
            _shift: shift,
            _vectors: vectors,
        })
    }
}
