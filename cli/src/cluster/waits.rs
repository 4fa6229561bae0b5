//! What a cluster was waiting for when its time ran out.

use std::time::Duration;

use super::Cluster;
use crate::signals;

/// A node that is unwinding stacks says every second that it is still at work.
const SILENCE: Duration = Duration::from_secs(5);
const MAX_QUEUES: usize = 100;

impl Cluster {
    /// Returns what each QP waits for, and the stacks of the processes that have the device open.
    /// Each line begins with a line break.
    pub(crate) fn describe_waits(&mut self) -> String {
        let mut queues = self.device.diagnosis.waits();
        if queues.len() > MAX_QUEUES {
            let more = queues.split_off(MAX_QUEUES).len();
            queues.push(format!("{more} more queues are left out"));
        }
        let mut text = section("The queues stand so:", &queues);
        for node in self.nodes.iter().filter(|node| self.power.is_paused(node.number)) {
            text += &format!("\nA fault rule has paused node{}.", node.number);
        }
        self.release_nodes();
        self.nodes.iter_mut().for_each(|node| node.ask("stacks"));
        let mut busy: Vec<_> = self.nodes.iter_mut().collect();
        let answered = signals::wait_for(|| {
            busy.retain_mut(|node| {
                node.check().is_ok() && node.answer.is_none() && node.silence() < SILENCE
            });
            Ok(busy.is_empty().then_some(()))
        });
        for node in self.nodes.iter_mut().filter(|_| answered.is_ok()) {
            let title = format!(
                "On node{}, the processes that have the device open stand here:",
                node.number
            );
            text += &section(&title, &node.take_text());
        }
        text
    }
}

fn section(title: &str, lines: &[String]) -> String {
    if lines.is_empty() { String::new() } else { format!("\n{title}\n  {}", lines.join("\n  ")) }
}
