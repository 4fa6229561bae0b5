//! The words for each of the devices' steps.

use vhca_faults::status_name;

use super::steps::Step;

pub(super) fn describe(step: &Step) -> Option<(&'static str, String)> {
    let named = |name: Option<&'static str>| name.unwrap_or("unknown");
    Some(match step {
        Step::Scheduled(_) => return None,
        Step::Command(text) => ("command", text.clone()),
        Step::CommandEnded(status) => (
            "answer",
            status
                .errno()
                .map_or_else(|| named(status.name()).into(), |errno| format!("errno {errno}")),
        ),
        Step::Doorbell(uar, bell) => (
            "doorbell",
            format!(
                "{} for queue {} up to {}, on UAR {}",
                named(bell.kind.name()),
                bell.queue,
                bell.index,
                uar.0
            ),
        ),
        Step::Posted { line, header, .. } => {
            let opcode = named(header.opcode.name());
            let key = header.remote_key.0;
            (
                "posted",
                format!(
                    "{opcode} of {} bytes at line {line}, remote address {:#x}, rkey {key:#x}",
                    header.length, header.remote_address
                ),
            )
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
            let bth = headers.bth;
            let [_, destination] = ends(headers);
            (
                "sent",
                format!(
                    "{}, PSN {}, {bytes} bytes, to QP {} at {destination}",
                    headers.operation, bth.psn.0, bth.destination.0
                ),
            )
        }
        Step::Received(headers, bytes) => (
            "received",
            format!(
                "{}, PSN {}, {bytes} bytes, from {}",
                headers.operation,
                headers.bth.psn.0,
                ends(headers)[0]
            ),
        ),
        Step::Completion(cq, cqe) => (
            "cqe",
            format!(
                "{} {} on CQ {}: {}, {} bytes",
                named(cqe.opcode.name()),
                cqe.wqe_index,
                cq.0,
                status_name(cqe.status),
                cqe.length
            ),
        ),
        Step::Interrupt(vector) => ("interrupt", format!("vector {vector}")),
        Step::Note(text) => ("note", text.clone()),
    })
}

/// What users call a packet's source and its destination.
fn ends(headers: &vhca_wire::Headers) -> [String; 2] {
    match headers.grh.filter(|grh| grh.ethernet.is_some()) {
        Some(grh) => [grh.source, grh.destination].map(|gid| gid.ip().to_string()),
        None => [headers.lrh.source, headers.lrh.destination].map(|lid| format!("LID {}", lid.0)),
    }
}
