//! Where a picture has each node: a row for each tier, with the HCAs below their leaves.

use std::collections::BTreeMap;

use vhca_fabric::{Role, Survey};

use super::shape::{Shape, directions};

/// In a fabric with more HCAs, those of one switch share a box, but for those with a guest.
const MOST_DRAWN_HCAS: usize = 200;
const COLUMN: f64 = 22.0;
const LEAST_WIDTH: f64 = 800.0;
/// The room for names below the bottom row. Less is above the top one.
const MARGIN: f64 = 180.0;
const CHARACTER: f64 = 6.5;

/// A box in the picture.
pub(super) struct Spot {
    pub(super) nodes: Vec<usize>,
    pub(super) x: f64,
    pub(super) y: f64,
    /// The distance to the next box of the row.
    pub(super) room: f64,
}

pub(super) struct Layout {
    pub(super) spots: Vec<Spot>,
    /// By node: the index of its spot. Aggregation nodes have none.
    pub(super) spot_of: Vec<Option<usize>>,
    pub(super) width: f64,
    pub(super) height: f64,
}

/// Returns about how wide a label is.
pub(super) fn width_of(label: &str) -> f64 {
    CHARACTER * label.chars().count() as f64
}

impl Layout {
    pub(super) fn new(survey: &Survey, shape: &Shape) -> Self {
        let mut neighbours = vec![Vec::new(); survey.nodes.len()];
        directions(survey).for_each(|(_, from, to)| neighbours[from].push(to));
        let mut rows = rows(survey, shape, &neighbours);
        let switches = rows.get(&1).map_or(0, Vec::len);
        let columns = rows.values().map(Vec::len).max().unwrap_or(0);
        let width = LEAST_WIDTH.max(COLUMN * columns as f64).max(3.0 * COLUMN * switches as f64);
        let gap = (width / 12.0).clamp(130.0, 1200.0);
        let height = 1.7 * MARGIN + gap * rows.len().saturating_sub(1) as f64;
        let mut layout = Self {
            spots: Vec::new(),
            spot_of: vec![None; survey.nodes.len()],
            width: width + MARGIN / 2.0,
            height,
        };
        // The leaves come first, in the order of their names. Each other box goes near the nodes that it
        // is linked to.
        let mut order: Vec<_> = rows.keys().copied().enumerate().collect();
        order.sort_by_key(|&(_, level)| level == 0);
        for (row, level) in order {
            let mut groups = rows.remove(&level).unwrap_or_default();
            groups.sort_by_cached_key(|nodes| {
                let placed = neighbours[nodes[0]].iter().filter_map(|&other| layout.spot_of[other]);
                let places: Vec<_> = placed.map(|spot| layout.spots[spot].x as u64).collect();
                let name = &survey.nodes[nodes[0]].name;
                (
                    places.iter().sum::<u64>().checked_div(places.len() as u64),
                    name.len(),
                    name.clone(),
                )
            });
            let room = width / groups.len() as f64;
            for (column, nodes) in groups.into_iter().enumerate() {
                nodes.iter().for_each(|&node| layout.spot_of[node] = Some(layout.spots.len()));
                let y = height - MARGIN - gap * row as f64;
                layout.spots.push(Spot { nodes, x: room * (column as f64 + 0.5), y, room });
            }
        }
        layout
    }
}

/// Returns by level, from the HCAs up to the routers, the nodes of each box.
fn rows(
    survey: &Survey,
    shape: &Shape,
    neighbours: &[Vec<usize>],
) -> BTreeMap<usize, Vec<Vec<usize>>> {
    let is_crowded =
        survey.nodes.iter().filter(|node| node.role == Role::Hca).count() > MOST_DRAWN_HCAS;
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    let mut by_switch = BTreeMap::<_, Vec<_>>::new();
    for (index, node) in survey.nodes.iter().enumerate() {
        let level = match node.role {
            Role::Aggregator => continue,
            Role::Hca if is_crowded && node.guest.is_none() => {
                by_switch.entry(neighbours[index].first()).or_default().push(index);
                continue;
            }
            Role::Hca => 0,
            Role::Switch => shape.tiers[index].unwrap_or(1),
            Role::Router => usize::MAX,
        };
        rows.entry(level).or_default().push(vec![index]);
    }
    by_switch.into_values().for_each(|hcas| rows.entry(0).or_default().push(hcas));
    rows
}
