//! Choosing a section for each HCA, from the traffic between them.
//!
//! There are three candidates: all HCAs together, HCAs that talk to each other together, and the HCAs
//! of each busy group apart. Each is taken only if it is estimated to be clearly faster than the
//! one before.

use std::cmp::Reverse;

use crate::network::flows::Flow;

/// Rough costs in nanoseconds, of which only the ratios matter. `vhca bench --only threads` has
/// the measurements.
const PACKET_COST: u64 = 16;
const BATCH_COST: u64 = 60;
/// A queue multiplies those two, since their cache lines go from one core to the other.
const HAND_OVER_FACTOR: u64 = 2;
const BYTES_COPIED_PER_NANOSECOND: u64 = 48;
/// A flow with less than this fraction of the work does not keep its HCAs together.
const LIGHT: u64 = 256;

/// Returns the section of each of `hcas` HCAs. There are at most `threads` sections.
pub fn assign(hcas: usize, flows: &[Flow], threads: usize) -> Vec<usize> {
    let together = vec![0; hcas];
    let total = slowest(&together, flows);
    let groups = talking_groups(hcas, flows, total / LIGHT);
    let group_loads = loads(&groups, flows);
    let is_busy = |group: usize| group_loads[group] > total / threads.max(1) as u64;
    let apart = groups.iter().enumerate().map(|(hca, &it)| if is_busy(it) { hca } else { it });
    let candidates = [pack(&groups, flows, threads), pack(&Vec::from_iter(apart), flows, threads)];
    candidates.into_iter().fold(together, |best, candidate| {
        if slowest(&candidate, flows) * 4 < slowest(&best, flows) * 3 { candidate } else { best }
    })
}

/// Returns what a flow costs its sender and its receiver, which does the copy.
fn costs(flow: &Flow, is_handed_over: bool) -> [u64; 2] {
    let direct = flow.volume.batches * BATCH_COST + flow.volume.packets * PACKET_COST;
    let each = if is_handed_over { direct * HAND_OVER_FACTOR } else { direct };
    [each, each + flow.volume.bytes / BYTES_COPIED_PER_NANOSECOND]
}

/// Returns the work of each group, by its number.
fn loads(groups: &[usize], flows: &[Flow]) -> Vec<u64> {
    let mut loads = vec![0; groups.len()];
    for flow in flows {
        let [sending, receiving] = costs(flow, groups[flow.from] != groups[flow.to]);
        loads[groups[flow.from]] += sending;
        loads[groups[flow.to]] += receiving;
    }
    loads
}

fn slowest(assignment: &[usize], flows: &[Flow]) -> u64 {
    loads(assignment, flows).into_iter().max().unwrap_or(0)
}

/// Returns for each HCA the number of an HCA that stands for all that it is joined with by flows
/// that cost more than `light`.
fn talking_groups(hcas: usize, flows: &[Flow], light: u64) -> Vec<usize> {
    let mut groups = Vec::from_iter(0..hcas);
    // Among many HCAs that all talk to each other, every flow is a small part of the whole.
    let light = light * 2 / hcas.max(2) as u64;
    for flow in flows.iter().filter(|flow| costs(flow, false).iter().sum::<u64>() > light) {
        let (kept, merged) = (groups[flow.from], groups[flow.to]);
        groups.iter_mut().filter(|group| **group == merged).for_each(|group| *group = kept);
    }
    groups
}

/// Puts whole groups on threads, the busiest first. A group gets a new thread only if it would
/// otherwise make one the slowest.
fn pack(groups: &[usize], flows: &[Flow], threads: usize) -> Vec<usize> {
    let loads = loads(groups, flows);
    let busiest = loads.iter().copied().max().unwrap_or(0);
    let mut order = Vec::from_iter(0..groups.len());
    order.sort_by_key(|&group| Reverse(loads[group]));
    let mut thread_loads = vec![0];
    let mut thread_of = vec![0; groups.len()];
    for group in order {
        let least = (0..thread_loads.len()).min_by_key(|&it| thread_loads[it]).unwrap_or(0);
        let fits = thread_loads[least] + loads[group] <= busiest + busiest / 8;
        thread_of[group] = if fits || thread_loads.len() >= threads {
            least
        } else {
            thread_loads.push(0);
            thread_loads.len() - 1
        };
        thread_loads[thread_of[group]] += loads[group];
    }
    // In the order of their first HCAs, so that a small change of load moves no HCA to another core.
    let mut used = Vec::new();
    let number = |&group: &usize| {
        used.iter().position(|&it| it == thread_of[group]).unwrap_or_else(|| {
            used.push(thread_of[group]);
            used.len() - 1
        })
    };
    groups.iter().map(number).collect()
}

#[cfg(test)]
mod tests {
    use vhca_abi::ids::Lid;

    use super::*;
    use crate::network::flows::Volume;

    const SMALL: Volume = Volume { batches: 1000, packets: 16_000, bytes: 800_000 };
    const LARGE: Volume = Volume { batches: 1000, packets: 32_000, bytes: 131_000_000 };
    const ACKS: Volume = Volume { batches: 1000, packets: 1000, bytes: 30_000 };

    fn streams(pairs: &[(usize, usize)], volume: Volume) -> Vec<Flow> {
        let flow =
            |from, to, volume| Flow { from, to, volume, from_port: 1, to_port: 1, lid: Lid(1) };
        pairs
            .iter()
            .flat_map(|&(from, to)| [flow(from, to, volume), flow(to, from, ACKS)])
            .collect()
    }

    #[test]
    fn a_stream_pays_for_no_hand_over() {
        for volume in [SMALL, LARGE, ACKS] {
            assert_eq!(assign(2, &streams(&[(0, 1)], volume), 8), [0, 0]);
        }
        assert_eq!(assign(2, &streams(&[(0, 1), (1, 0)], SMALL), 8), [0, 0]);
    }

    #[test]
    fn independent_pairs_get_a_thread_each_and_idle_hcas_none() {
        let flows = streams(&[(0, 2), (3, 1)], SMALL);
        for threads in [2, 8] {
            assert_eq!(assign(5, &flows, threads), [0, 1, 0, 1, 0]);
        }
        assert_eq!(assign(5, &flows, 1), [0; 5]);
        assert_eq!(assign(3, &[], 8), [0; 3]);
    }

    #[test]
    fn a_few_messages_between_two_pairs_do_not_join_them() {
        let mut flows = streams(&[(0, 1), (2, 3)], LARGE);
        flows.extend(
            streams(&[(1, 2)], Volume { batches: 1, packets: 1, bytes: 50 }).into_iter().take(1),
        );
        assert_eq!(assign(4, &flows, 2), [0, 0, 1, 1]);
    }

    #[test]
    fn hcas_part_where_their_copies_outweigh_the_hand_over() {
        assert_eq!(assign(2, &streams(&[(0, 1), (1, 0)], LARGE), 8), [0, 1]);
        let all_to_all: Vec<_> = (0..64).map(|n| (n / 8, n % 8)).filter(|(a, b)| a != b).collect();
        assert_eq!(assign(8, &streams(&all_to_all, SMALL), 16), Vec::from_iter(0..8));
        assert_eq!(assign(8, &streams(&all_to_all, SMALL), 2), [0; 8]);
        assert_eq!(assign(8, &streams(&all_to_all, LARGE), 2), [0, 1, 0, 1, 0, 1, 0, 1]);
    }
}
