//! One line for each verb that fails, whether the provider, `ib_core` or the device has refused it.

use std::{collections::VecDeque, time::Duration};

use vhca_abi::{
    annotation::{Annotation, ObjectKind},
    ids::{Mkey, UarIndex},
};
use vhca_hca::{LogEntry, Time};

use super::Explanation;
use crate::{
    guest::{Caller, Guest, ObjectId, list_objects, printable},
    hcas::Hcas,
};

/// A failed command waits this long for the verb that it was part of.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
const MAX_COMMANDS: usize = 64;

/// One HCA's failed commands that no verb has claimed yet.
#[derive(Default)]
pub(crate) struct Refusals {
    commands: VecDeque<(Time, LogEntry)>,
}

impl Refusals {
    /// Keeps a failed command back. Returns an older one, if too many wait.
    pub(crate) fn defer(&mut self, now: Time, command: LogEntry) -> Option<LogEntry> {
        self.commands.push_back((now, command));
        let is_full = self.commands.len() > MAX_COMMANDS;
        is_full.then(|| self.commands.pop_front())?.map(|(_, command)| command)
    }

    /// Gives up the commands that have waited in vain or, with no time, all of them.
    pub(crate) fn take_unclaimed(&mut self, now: Option<Time>) -> impl Iterator<Item = LogEntry> {
        let is_old = |time| now.is_none_or(|now| time + LONGEST_WAIT <= now);
        let old = self.commands.partition_point(|&(time, _)| is_old(time));
        self.commands.drain(..old).map(|(_, command)| command)
    }

    /// Explains a `REFUSED` annotation of the process that has `uar`.
    pub(crate) fn explain(
        &mut self,
        hcas: &Hcas<'_>,
        (hca, uar): (usize, UarIndex),
        guest: &Guest,
        caller: Caller,
        header: &Annotation,
        text: &str,
    ) -> Explanation {
        let mut lines = text.lines().map(printable);
        let [call, result, cause] = std::array::from_fn(|_| lines.next().unwrap_or_default());
        let command = (header.arguments[0] == 1).then(|| self.commands.pop_back()).flatten();
        let command = command.map(|(_, command)| format!("{}: {}", command.object, command.text));
        let holders = (result == "EBUSY").then(|| holders(hcas, (hca, uar), guest, header));
        let cause = match (command, holders.flatten()) {
            // A fault rule fails a command whatever the program has asked for.
            (Some(command), _) if command.ends_with("` fired") => command,
            (_, Some(holders)) => holders,
            (Some(command), _) if cause.is_empty() => command,
            _ if cause.is_empty() => "the kernel has refused it, and gives no cause".into(),
            _ => cause,
        };
        Explanation::new(hca, Some(caller.process), call, format!("{result}: {cause}"))
    }
}

/// Names the objects that keep an object from being destroyed.
fn holders(
    hcas: &Hcas<'_>,
    (hca, uar): (usize, UarIndex),
    guest: &Guest,
    header: &Annotation,
) -> Option<String> {
    let id = ObjectId::of(header);
    let holders = match id.kind() {
        ObjectKind::MR => {
            let mkeys = hcas.contexts(hca)?.mkeys;
            let mws = guest.numbers(ObjectKind::MW, 0);
            let mws = mws.filter_map(|key| mkeys.peek(&hcas.envs[hca], Mkey(key).index()));
            let bound = mws.filter(|mw| mw.length > 0 && mw.mr.index() == Mkey(id.number).index());
            bound.map(|mw| ObjectId::new(ObjectKind::MW, mw.mkey.0)).collect()
        }
        _ => guest.children(uar, id),
    };
    let verb = if holders.len() == 1 { "uses" } else { "use" };
    (!holders.is_empty()).then(|| format!("{} still {verb} it", list_objects(&holders)))
}
