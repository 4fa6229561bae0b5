//! Following the error logs of a fabric's HCAs.

use std::sync::Arc;

use vhca_abi::{
    annotation::{Annotation, AnnotationKind, Diagnostics, ObjectKind},
    ids::{CqNumber, Mkey, QpNumber, UarIndex},
};
use vhca_hca::{LogEntry, LogItem, Object, ProcessEvent, Time};

use crate::{
    check::{Checker, Findings, Rule},
    explain::{Explanation, Refusals, Stalls, Wait, list_waits},
    guest::{Guest, ObjectId, Process, list_objects},
    hcas::{Hcas, QpId},
};

/// What is known about the processes on a fabric's HCAs.
pub struct Diagnosis {
    nodes: Vec<Node>,
    checker: Option<Checker>,
    explanations: Vec<Explanation>,
}

#[derive(Default)]
struct Node {
    guest: Guest,
    refusals: Refusals,
    stalls: Stalls,
}

impl Diagnosis {
    /// Creates the diagnosis of this many HCAs, with no checker.
    pub fn new(hcas: usize) -> Self {
        let nodes = std::iter::repeat_with(Node::default).take(hcas).collect();
        Self { nodes, checker: None, explanations: Vec::new() }
    }

    /// Starts the checker, with all rules but the `ignored`.
    pub fn check(&mut self, ignored: &[Rule]) {
        self.checker = Some(Checker::new(ignored));
    }

    /// Returns what the checker has found, if there is one.
    pub fn findings(&self) -> Option<&Findings> {
        self.checker.as_ref().map(|checker| &checker.findings)
    }

    /// Returns the process that has created a QP, a CQ, an SRQ, an MR or an MW.
    pub fn owner(&self, hca: usize, kind: ObjectKind, number: u32) -> Option<&Arc<Process>> {
        Some(self.nodes[hca].guest.owner(ObjectId::new(kind, number))?.0)
    }

    /// Takes the explanations that have come up since the last call.
    pub fn take_explanations(&mut self) -> Vec<Explanation> {
        std::mem::take(&mut self.explanations)
    }

    /// Empties every HCA's error log, and runs the checker's timers.
    pub fn collect(&mut self, hcas: &mut Hcas<'_>) {
        for hca in 0..self.nodes.len() {
            for item in hcas.envs[hca].error_log().take_entries() {
                match item {
                    LogItem::Entry(entry) => self.take_entry(hcas, hca, entry),
                    LogItem::Process(event) => self.take_event(hcas, hca, event),
                }
            }
        }
        if let Some(checker) = &mut self.checker {
            checker.run_timers(hcas);
        }
    }

    /// Returns when [`Diagnosis::collect`] is next due, even if no log has an entry.
    pub fn next_deadline(&self) -> Option<Time> {
        self.checker.as_ref()?.next_deadline()
    }

    /// Looks for QPs that have stalled. The owner calls this a few times a second.
    pub fn watch(&mut self, hcas: &Hcas<'_>) {
        for (hca, Node { guest, stalls, .. }) in self.nodes.iter_mut().enumerate() {
            self.explanations.extend(stalls.look(hcas, hca, guest));
        }
        self.explain_commands(Some(hcas.now));
    }

    /// Explains the failed commands that wait for their verbs, at once.
    pub fn flush(&mut self) {
        self.explain_commands(None);
    }

    /// Says what each QP of each process waits for, and which CQs hold CQEs.
    pub fn waits(&self, hcas: &Hcas<'_>) -> Vec<Wait> {
        let nodes = self.nodes.iter().enumerate();
        nodes.flat_map(|(hca, node)| list_waits(hcas, hca, &node.guest)).collect()
    }

    /// If `text` is about an lkey or rkey that a QP has missed, adds what has become of that key.
    pub fn add_key_history(&self, hcas: &Hcas<'_>, hca: usize, qp: QpNumber, text: &mut String) {
        let key = hcas.envs[hca].error_log().missing_mkey(qp);
        let key = key.filter(|key| text.contains(&format!("key {:#x}", key.0)));
        if let Some(fate) = key.and_then(|key| self.nodes[hca].guest.fate_of(hcas.now, key)) {
            *text = format!("{text}; {fate}");
        }
    }

    fn explain_commands(&mut self, now: Option<Time>) {
        for (hca, node) in self.nodes.iter_mut().enumerate() {
            let commands = node.refusals.take_unclaimed(now);
            self.explanations.extend(commands.map(|entry| Explanation::of(hca, None, entry)));
        }
    }

    fn take_entry(&mut self, hcas: &Hcas<'_>, hca: usize, mut entry: LogEntry) {
        // Kernel clients, such as IPoIB, expect to lose datagrams.
        let sender = entry
            .sender
            .and_then(|(lid, qp)| hcas.qp(QpId { hca: hcas.owner_of(hca, lid)?, number: qp.0 }));
        if sender.is_some_and(|qp| qp.wq.is_privileged()) {
            return;
        }
        let Node { guest, refusals, .. } = &mut self.nodes[hca];
        let owner = match entry.object {
            Object::Command(_) if entry.rule.is_none() && guest.has_processes() => {
                let older = refusals.defer(hcas.now, entry);
                return self.explanations.extend(older.map(|it| Explanation::of(hca, None, it)));
            }
            Object::Qp(number) => {
                if let Some((checker, request)) = self.checker.as_mut().zip(entry.request) {
                    checker.fail(hcas, QpId { hca, number }, guest, request);
                }
                self.add_key_history(hcas, hca, QpNumber(number), &mut entry.text);
                self.owner(hca, ObjectKind::QP, number)
            }
            Object::Cq(number) => self.owner(hca, ObjectKind::CQ, number),
            Object::Srq(number) => self.owner(hca, ObjectKind::SRQ, number),
            _ => None,
        };
        self.explanations.push(Explanation::of(hca, owner.cloned(), entry));
    }

    fn take_event(&mut self, hcas: &mut Hcas<'_>, hca: usize, event: ProcessEvent) {
        let guest = &mut self.nodes[hca].guest;
        match event {
            ProcessEvent::Annotation { uar, header, text, ack } => {
                if let Some(ack) = self.annotate(hcas, (hca, uar), &header, &text, ack) {
                    hcas.hcas[hca].acknowledge(&hcas.envs[hca], uar, ack);
                }
            }
            ProcessEvent::UarClosed(uar) => self.close(hcas, hca, uar),
            ProcessEvent::DeviceStarted => {
                guest.uars().into_iter().for_each(|uar| self.close(hcas, hca, uar));
                self.nodes[hca].guest = Guest::default();
                self.nodes[hca].stalls = Stalls::default();
            }
            ProcessEvent::PagesUnmapped(rkey, addresses) => guest.unmap(hcas.now, rkey, addresses),
            ProcessEvent::WatchedAccess { qp, sge, recv_index } => {
                if let Some(checker) = &mut self.checker {
                    checker.access(hcas, QpId { hca, number: qp.0 }, guest, sge, recv_index);
                }
            }
        }
    }

    /// Acts on an annotation. Returns the count to acknowledge now, if any.
    fn annotate(
        &mut self,
        hcas: &mut Hcas<'_>,
        context @ (hca, uar): (usize, UarIndex),
        header: &Annotation,
        text: &str,
        ack: Option<u32>,
    ) -> Option<u32> {
        let Node { guest, refusals, .. } = &mut self.nodes[hca];
        let Some(caller) = guest.annotate(hcas.now, uar, header, text) else { return ack };
        match header.kind {
            AnnotationKind::REFUSED => {
                self.explanations
                    .push(refusals.explain(hcas, context, guest, caller, header, text));
                return ack;
            }
            AnnotationKind::TOLERATED => {
                self.checker.iter_mut().for_each(|it| it.tolerate(hcas, hca, &caller, text));
            }
            AnnotationKind::CREATED => make_awkward(hcas, hca, header),
            _ => {}
        }
        let checker = self.checker.as_mut();
        checker.map_or(ack, |checker| checker.annotate(hcas, context, guest, caller, header, ack))
    }

    fn close(&mut self, hcas: &mut Hcas<'_>, hca: usize, uar: UarIndex) {
        let Some(context) = self.nodes[hca].guest.close(hcas.now, uar) else { return };
        let leaks: Vec<_> = context.leaks().map(|(id, _)| id).collect();
        if !leaks.is_empty() {
            let text = format!(
                "the process closed it or exited without destroying {}",
                list_objects(&leaks)
            );
            let process = Some(Arc::clone(&context.process));
            self.explanations.push(Explanation::new(
                hca,
                process,
                "the verbs context".into(),
                text,
            ));
        }
        if let Some(checker) = &mut self.checker {
            checker.close(hcas, (hca, uar), &context);
        }
    }
}

/// Has the adversary treat a new object of a process. The HCA cannot tell those from the kernel's.
fn make_awkward(hcas: &mut Hcas<'_>, hca: usize, created: &Annotation) {
    let (hca, env) = (&mut hcas.hcas[hca], &hcas.envs[hca]);
    let asks = |diagnostics| env.diagnostics().contains(diagnostics);
    match created.object {
        ObjectKind::MR if asks(Diagnostics::SEPARATE_LKEYS) => {
            hca.separate_lkey(env, Mkey(created.number));
        }
        ObjectKind::CQ if asks(Diagnostics::EXACT_CAPACITY) => {
            hca.limit_cq(env, CqNumber(created.number), created.arguments[4]);
        }
        _ => {}
    }
}
