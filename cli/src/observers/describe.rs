//! The words for each of the devices' steps.

use vhca_abi::{cqe::Cqe, doorbell::Doorbell, ids::UarIndex};
use vhca_faults::status_name;
use vhca_wire::Headers;

use super::steps::Step;

pub(super) fn describe(step: &Step) -> Option<(&'static str, String)> {
    let named = |name: Option<&'static str>| name.unwrap_or("unknown");
    Some(match step {
        Step::Scheduled(_) => return None,
        Step::Command(text) => ("command", text.clone()),
        Step::CommandEnded(status) => match status.errno() {
            Some(errno) => ("answer", format!("errno {errno}")),
            None => ("answer", named(status.name()).into()),
        },
        Step::Doorbell(UarIndex(uar), Doorbell { kind, queue, index, .. }) => {
            let kind = named(kind.name());
            ("doorbell", format!("{kind} for queue {queue} up to {index}, on UAR {uar}"))
        }
        Step::Posted { line, header, .. } => {
            let opcode = named(header.opcode.name());
            let remote = format!(
                "remote address {:#x}, rkey {:#x}",
                header.remote_address, header.remote_key.0
            );
            ("posted", format!("{opcode} of {} bytes at line {line}, {remote}", header.length))
        }
        Step::Timer(_) => ("timer", "the wait for a response, or after an RNR NAK, is over".into()),
        Step::Begun { first_psn, packets, .. } => {
            ("begun", format!("PSNs {} to {}", first_psn.0, first_psn.plus(packets - 1).0))
        }
        Step::Lookups { cache, hits, misses } => {
            ("cache", format!("{cache}: {hits} hit, {misses} missed"))
        }
        Step::Dma { purpose, direction, address, bytes } => {
            ("dma", format!("{}: {direction} {bytes} bytes at {:#x}", purpose.name(), address.0))
        }
        Step::Sent(headers, bytes) => {
            let [_, destination] = ends(headers);
            let qp = headers.bth.destination.0;
            ("sent", format!("{}, to QP {qp} at {destination}", packet(headers, *bytes)))
        }
        Step::Received(headers, bytes) => {
            let [source, _] = ends(headers);
            ("received", format!("{}, from {source}", packet(headers, *bytes)))
        }
        Step::Completion(cq, Cqe { opcode, wqe_index, status, length, .. }) => {
            let opcode = named(opcode.name());
            let status = status_name(*status);
            ("cqe", format!("{opcode} {wqe_index} on CQ {}: {status}, {length} bytes", cq.0))
        }
        Step::Interrupt(vector) => ("interrupt", format!("vector {vector}")),
        Step::Note(text) => ("note", text.clone()),
    })
}

fn packet(headers: &Headers, bytes: usize) -> String {
    format!("{}, PSN {}, {bytes} bytes", headers.operation, headers.bth.psn.0)
}

/// What users call a packet's source and its destination.
fn ends(headers: &Headers) -> [String; 2] {
    match headers.grh.filter(|grh| grh.ethernet.is_some()) {
        Some(grh) => [grh.source, grh.destination].map(|gid| gid.ip().to_string()),
        None => [headers.lrh.source, headers.lrh.destination].map(|lid| format!("LID {}", lid.0)),
    }
}
