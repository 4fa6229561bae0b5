//! Drawing a fabric. Each link has a tooltip with its ports, its rate, its load and its errors.

use std::collections::HashMap;

use svg::{
    Document, Node,
    node::element::{Group, Path, Rectangle, Text, Title},
};
use vhca_fabric::{Role, Survey, SurveyedLink};

use super::{
    layout::{Layout, Spot, width_of},
    load::{Load, Loads},
    shape::Shape,
    summary::{percent, port_name},
};

/// The space between parallel links.
const SPACING: f64 = 3.0;
const BOX_HEIGHT: f64 = 18.0;

/// How a link is drawn. Later ones lie on top.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Look {
    Plain,
    Light,
    Heavy,
    Full,
    Blocked,
    Slow,
    Down,
    Faulty,
}

impl Look {
    /// Returns the legend's text, the colour, the stroke's width and its dashes.
    fn style(self) -> (&'static str, &'static str, f64, &'static str) {
        match self {
            Self::Plain => ("idle", "#b8bcc2", 1.0, "none"),
            Self::Light => ("load under 50%", "#8ec1e8", 1.5, "none"),
            Self::Heavy => ("under 90%", "#2f7ec0", 2.0, "none"),
            Self::Full => ("full", "#0b2e6b", 2.5, "none"),
            Self::Blocked => ("blocked over 10%", "#9b4dca", 2.5, "none"),
            Self::Slow => ("slow or narrow", "#e69500", 2.5, "none"),
            Self::Down => ("down", "#333333", 1.5, "2 4"),
            Self::Faulty => ("errors", "#d62020", 3.0, "7 3"),
        }
    }

    fn of(link: &SurveyedLink, is_slow: bool, loads: Option<&[Load; 2]>) -> Self {
        let most =
            |share: fn(&Load) -> f64| loads.into_iter().flatten().map(share).fold(0.0, f64::max);
        match most(|it| it.load) {
            _ if link.is_down => Self::Down,
            _ if link.ports.iter().any(|port| !port.errors.is_empty()) => Self::Faulty,
            _ if is_slow => Self::Slow,
            0.9.. => Self::Full,
            _ if most(|it| it.blocked) > 0.1 => Self::Blocked,
            0.5.. => Self::Heavy,
            0.001.. => Self::Light,
            _ => Self::Plain,
        }
    }

    fn stroke(self, data: String) -> Path {
        let (_, colour, width, dashes) = self.style();
        Path::new()
            .set("d", data)
            .set("stroke", colour)
            .set("stroke-width", width)
            .set("stroke-dasharray", dashes)
    }
}

pub(super) fn draw(survey: &Survey, shape: &Shape, loads: Option<&Loads>) -> String {
    let layout = Layout::new(survey, shape);
    let mut document = Document::new()
        .set("viewBox", (0, 0, layout.width.ceil(), layout.height.ceil()))
        .set("font-family", "sans-serif")
        .set("font-size", 11);
    document
        .append(Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "white"));
    document.append(links(survey, shape, loads, &layout));
    layout.spots.iter().for_each(|spot| document.append(node(survey, spot)));
    let running = [
        Look::Plain,
        Look::Light,
        Look::Heavy,
        Look::Full,
        Look::Blocked,
        Look::Slow,
        Look::Down,
        Look::Faulty,
    ];
    let mut x = 10.0;
    for &look in if loads.is_some() { &running[..] } else { &[Look::Slow] } {
        let (text, ..) = look.style();
        document.append(look.stroke(format!("M{x} 12h20")));
        document.append(Text::new(text).set("x", x + 24.0).set("y", 16));
        x += 34.0 + width_of(text);
    }
    format!("{document}\n")
}

fn links(survey: &Survey, shape: &Shape, loads: Option<&Loads>, layout: &Layout) -> Group {
    let mut parallel = HashMap::<_, usize>::new();
    let mut strokes = Vec::new();
    for (index, link) in survey.links.iter().enumerate() {
        let [Some(a), Some(b)] = link.ports.each_ref().map(|port| layout.spot_of[port.node]) else {
            continue;
        };
        let earlier =
            parallel.entry((a.min(b), a.max(b))).and_modify(|count| *count += 1).or_default();
        let [a, b] = [a, b].map(|spot| &layout.spots[spot]);
        // Parallel links go to either side in turn.
        let shift =
            SPACING * earlier.div_ceil(2) as f64 * if *earlier % 2 == 0 { 1.0 } else { -1.0 };
        let shift = shift * (a.room.min(b.room) / 60.0).min(1.0) / (1.0 + *earlier as f64 / 20.0);
        let rise = if a.y == b.y { (30.0 + (a.x - b.x).abs() / 4.0).min(150.0) } else { 0.0 };
        let data = format!(
            "M{:.1} {:.0}Q{:.1} {:.1} {:.1} {:.0}",
            a.x + shift,
            a.y,
            (a.x + b.x) / 2.0 + shift,
            (a.y + b.y) / 2.0 - rise - shift,
            b.x + shift,
            b.y
        );
        let loads = loads.map(|loads| &loads.0[index]);
        let look = Look::of(link, shape.better[index].is_some(), loads);
        strokes.push((look, look.stroke(data).add(Title::new(tooltip(survey, link, loads)))));
    }
    strokes.sort_by_key(|&(look, _)| look);
    strokes
        .into_iter()
        .fold(Group::new().set("fill", "none"), |group, (_, stroke)| group.add(stroke))
}

fn tooltip(survey: &Survey, link: &SurveyedLink, loads: Option<&[Load; 2]>) -> String {
    let side = |side: usize| {
        let port = &link.ports[side];
        let load = loads.map(|it| {
            format!(" sends {}, blocked {}", percent(it[side].load), percent(it[side].blocked))
        });
        let errors: String =
            port.errors.iter().map(|(name, count)| format!(", {name} {count}")).collect();
        format!("{}{}{errors}", port_name(survey, port), load.unwrap_or_default())
    };
    format!("{}\n{}\n{}", link.rate, side(0), side(1))
}

fn node(survey: &Survey, &Spot { ref nodes, x, y, room }: &Spot) -> Group {
    let first = &survey.nodes[nodes[0]];
    let label = match (nodes.len(), first.guest.map(|guest| format!("node{guest}"))) {
        (1, Some(guest)) if guest != first.name => format!("{} ({guest})", first.name),
        (1, _) => first.name.clone(),
        (count, _) => format!("{count} HCAs"),
    };
    let fill = match first.role {
        _ if first.guest.is_some() => "#bfe6c0",
        Role::Switch => "#dde6f2",
        Role::Router => "#f5e3bf",
        _ => "#f2f2f2",
    };
    let fits = width_of(&label) + 12.0 < room;
    let width = if fits { width_of(&label) + 8.0 } else { 0.7 * room.min(40.0) };
    let frame = Rectangle::new()
        .set("x", (x - width / 2.0).round())
        .set("y", (y - BOX_HEIGHT / 2.0).round());
    let frame = frame
        .set("width", width.round())
        .set("height", BOX_HEIGHT)
        .set("rx", 3)
        .set("fill", fill)
        .set("stroke", "#555");
    let text = Text::new(if fits { label.clone() } else { shortened(&label) });
    let text = match (fits, first.role) {
        (true, _) => {
            text.set("text-anchor", "middle").set("x", x.round()).set("y", (y + 4.0).round())
        }
        (_, Role::Hca) => {
            text.set("transform", format!("translate({:.0} {:.0}) rotate(90)", x - 4.0, y + 14.0))
        }
        _ => text.set("transform", format!("translate({x:.0} {:.0}) rotate(-30)", y - 14.0)),
    };
    Group::new().add(Title::new(label)).add(frame).add(text)
}

/// Leaves out the middle of a long label. The names of one product's chips differ at their ends.
fn shortened(label: &str) -> String {
    const KEPT: usize = 11;
    let characters: Vec<_> = label.chars().collect();
    match characters.len().checked_sub(KEPT).filter(|&end| end > KEPT + 1) {
        Some(end) => characters[..KEPT].iter().chain(&['…']).chain(&characters[end..]).collect(),
        None => label.into(),
    }
}
