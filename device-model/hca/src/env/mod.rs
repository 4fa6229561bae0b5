//! The HCA's environment: its bus, the consumers of its events, and the fault rules in force.
//!
//! The HCA's owner keeps the environment, and passes it to each call. So the counters outlive a
//! reset, and no DMA mapping can change while a packet borrows guest memory.

mod adversary;
mod dma;
pub(crate) mod fault_rules;

use std::{cell::RefCell, sync::Arc};

use vhca_abi::{annotation::Diagnostics, ids::QpNumber, pci::VECTORS};
use vhca_faults::{DeviceFault, Trigger};
use vm_memory::MmapRegion;

pub use self::adversary::{Adversary, Awkwardness};
use self::fault_rules::FaultRules;
use crate::{
    bus::{AddressSpace, Bus},
    observe::{Counters, Detail, ErrorLog, Event, Object, Observer, Observers, StrictRule},
};

/// Keeps the leases of an HCA whose packets wait in queues.
///
/// An ACK shows that a lease has ended. Before the HCA gives memory back to software for any other
/// reason, it recalls its leases. For a command, a reset or a DMA unmap, its owner must empty the
/// queues first.
pub trait Lender: Send {
    /// Returns when no packet refers to the HCA's memory any more.
    ///
    /// If the HCA is receiving a leased batch, it must read no more of that payload. That lease ends
    /// here too, so that two HCAs cannot wait for each other.
    fn recall(&self);
}

/// What one HCA is plugged into.
pub struct Env {
    /// The memory that the HCA can reach.
    pub bus: Bus,
    /// Set while the HCA's packets may wait in queues.
    pub lender: Option<Box<dyn Lender>>,
    observers: Observers,
    pub(crate) fault_rules: RefCell<FaultRules>,
    /// Whether an observer or a fault rule must see each send WQE as the requester begins it.
    pub(crate) watches_wqes: bool,
    /// Whether an observer or the adversary must see each doorbell of a send queue.
    pub(crate) watches_doorbells: bool,
    /// What the status pages ask of software.
    pub(crate) diagnostics: Diagnostics,
    pub(crate) adversary: Adversary,
    /// A copy of [`Adversary::is_on`], for the fast paths.
    pub(crate) is_adversarial: bool,
}

impl Env {
    /// Creates an environment with `bar` behind the doorbell BAR, and no guest memory yet.
    pub fn new(bar: Arc<MmapRegion>) -> Self {
        Self {
            bus: Bus { memory: AddressSpace::default(), bar },
            lender: None,
            observers: Observers::default(),
            fault_rules: RefCell::default(),
            watches_wqes: false,
            watches_doorbells: false,
            diagnostics: Diagnostics::NONE,
            adversary: Adversary::default(),
            is_adversarial: false,
        }
    }

    /// Makes the HCA take annotations, and be as awkward as `adversary` says. With `checks` it asks
    /// software for what a checker needs. Only UARs that are opened afterwards learn of this.
    pub fn diagnose(&mut self, checks: bool, adversary: Adversary) {
        self.diagnostics = Diagnostics::ANNOTATIONS
            | Diagnostics::CHECK.when(checks)
            | Diagnostics::EXACT_CAPACITY.when(adversary.has(Awkwardness::Capacity))
            | Diagnostics::SEPARATE_LKEYS.when(adversary.has(Awkwardness::Keys))
            | Diagnostics::LATE_ARM.when(adversary.has(Awkwardness::Completion))
            | Diagnostics::LATE_SENDS.when(
                adversary.has(Awkwardness::LateRead) || adversary.has(Awkwardness::Interleave),
            );
        self.is_adversarial = adversary.is_on();
        self.adversary = adversary;
        self.update_fast_paths();
    }

    /// Asks each process that opens the device from now on to say which of its threads posts.
    pub fn ask_for_threads(&mut self) {
        self.diagnostics = self.diagnostics | Diagnostics::ANNOTATIONS | Diagnostics::THREADS;
    }

    /// Returns what the HCA asks of software.
    pub fn diagnostics(&self) -> Diagnostics {
        self.diagnostics
    }

    /// Reports that UC or UD packets of a QP are lost for the reason `text`, unless that is known.
    pub fn report_loss(&self, qp: QpNumber, text: &str) {
        if self.error_log().is_new(qp, text) {
            self.emit(Event::SilentDrop { qp, text, sender: None });
        }
    }

    /// Returns the HCA's counters.
    pub fn counters(&self) -> &Counters {
        &self.observers.counters
    }

    /// Returns the HCA's error log.
    #[inline]
    pub fn error_log(&self) -> &ErrorLog {
        &self.observers.log
    }

    /// Hands the HCA's events to `observer` from now on.
    pub fn attach(&mut self, observer: impl Observer) {
        self.observers.attach(observer);
        self.update_fast_paths();
    }

    /// Removes the observer of type `T`, and returns it.
    pub fn detach<T: Observer>(&mut self) -> Option<T> {
        let observer = self.observers.detach();
        self.update_fast_paths();
        observer
    }

    /// Shows the observer of type `T` to `read`, if one is attached.
    pub fn with_observer<T: Observer, R>(&self, read: impl FnOnce(&T) -> R) -> Option<R> {
        self.observers.with(read)
    }

    /// Adds a fault rule, which the user wrote as `text`. If several fire, the lowest id decides.
    pub fn add_fault_rule(&mut self, id: u64, text: String, fault: DeviceFault, trigger: Trigger) {
        self.fault_rules.get_mut().add(id, text, fault, trigger);
        self.update_fast_paths();
    }

    /// Removes the fault rule with this id, if the HCA has it.
    pub fn remove_fault_rule(&mut self, id: u64) {
        self.fault_rules.get_mut().remove(id);
        self.update_fast_paths();
    }

    /// Reports an event.
    #[inline(always)]
    pub fn emit(&self, event: Event<'_>) {
        self.observers.emit(&self.bus.memory, event);
    }

    /// Returns whether any observer needs the events of this level.
    #[inline(always)]
    pub(crate) fn wants(&self, detail: Detail) -> bool {
        self.observers.wants(detail)
    }

    /// Ends every lease on the HCA's memory. See [`Lender::recall`].
    #[cold]
    pub(crate) fn recall_leases(&self) {
        self.lender.iter().for_each(|lender| lender.recall());
    }

    /// Reports an error, with a sentence that explains it.
    #[cold]
    pub(crate) fn error(&self, object: Object, text: &str) {
        self.emit(Event::Error { object, text, peer: None, request: None });
    }

    /// Reports that the driver has broken a rule of the hardware manual.
    #[cold]
    pub(crate) fn breach(&self, rule: StrictRule, object: Object, text: &str) {
        self.emit(Event::Breach { rule, object, text });
    }

    /// Reports each of the MSI-X `vectors`, and returns those that no fault rule loses.
    #[inline(never)]
    pub(crate) fn raise_interrupts(&self, mut vectors: u32) -> u32 {
        for vector in (0..VECTORS).filter(move |vector| vectors & (1 << vector) != 0) {
            if let Some(rule) = self.fault_rules.borrow_mut().loses_interrupt(vector) {
                let note = format!("the rule `{rule}` lost an interrupt on vector {vector}");
                self.emit(Event::Note(&note));
                vectors &= !(1 << vector);
            } else {
                self.emit(Event::Interrupt(vector));
            }
        }
        vectors
    }

    /// Turns off the fast paths that would hide something from an observer or a fault rule.
    fn update_fast_paths(&mut self) {
        let sees_all = self.wants(Detail::Full);
        self.watches_doorbells = self.wants(Detail::Wqes) || self.is_adversarial;
        let rules = self.fault_rules.get_mut();
        self.bus.memory.set_fast_path(!sees_all && !rules.watches_dma());
        self.watches_wqes = sees_all || rules.watches_wqes();
    }
}
