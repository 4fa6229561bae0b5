//! Names for the nodes of a dump, whose descriptions need not be unique and may have colons.

use std::collections::{HashMap, HashSet};

use crate::topology::member::{MAX_NAME_BYTES, Member};

/// Returns as much of `text` as a NodeDescription holds, with spaces for control characters.
pub(super) fn description(text: &str) -> String {
    let mut text = text.replace(|c: char| c.is_control() || c.is_whitespace(), " ");
    while text.len() > MAX_NAME_BYTES {
        text.pop();
    }
    text
}

/// Returns a key by which `mlx5_9` sorts before `mlx5_10`. A dump has the order of discovery, and a
/// host's HCAs and a traffic pattern's senders should have that of their names.
pub(super) fn sort_key(label: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = label.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.into())).collect()
}

/// A managed switch of Mellanox's describes itself as `MF0;HOST:MODEL/SLOT`, and its router adds `/RT`.
fn host_of_switch(label: &str) -> Option<String> {
    let (host, model) = label.strip_prefix("MF0;")?.split_once(':')?;
    Some(if model.ends_with("/RT") { format!("{host}/RT") } else { host.into() })
}

fn without_colons(label: &str) -> Option<String> {
    Some(label.trim().replace(':', "_"))
}

/// Gives each member the first name that is unique of those that its label suggests, or else its GUID
/// as ibnetdiscover writes it.
pub(super) fn assign(members: &mut [Member], labels: &[String]) {
    for member in members.iter_mut() {
        let letter = ["H", "S", "R"][member.node_type as usize - 1];
        member.name = format!("{letter}-{:016x}", member.guid);
    }
    let mut taken: HashSet<_> = members.iter().map(|member| member.name.clone()).collect();
    let mut unnamed: Vec<_> = members.iter_mut().zip(labels).collect();
    for suggest in [host_of_switch, without_colons] {
        let mut counts = HashMap::<_, usize>::new();
        unnamed.iter().for_each(|(_, label)| *counts.entry(suggest(label)).or_default() += 1);
        unnamed.retain_mut(|(member, label)| {
            let suggested = suggest(label);
            let is_unique = counts[&suggested] == 1;
            match suggested {
                Some(name) if is_unique && !name.is_empty() && taken.insert(name.clone()) => {
                    member.name = name;
                    false
                }
                _ => true,
            }
        });
    }
}
