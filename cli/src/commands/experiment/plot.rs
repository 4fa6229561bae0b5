//! An experiment's picture: a panel for each setting that is swept, and a line for each variant.

use anyhow::Result;
use plotters::{coord::Shift, prelude::*};

use super::Point;

const PANEL: (u32, u32) = (640, 380);
const LEGEND_WIDTH: u32 = 200;
const FONT: (&str, u32) = ("sans-serif", 16);
/// Okabe and Ito's colours, which people with any colour vision tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

pub(super) fn draw(title: &str, points: &[Point]) -> Result<String> {
    // The title has a file's name. plotters escapes markup, but XML cannot hold these characters.
    let is_forbidden = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    let title = &title.replace(is_forbidden, "\u{fffd}");
    let panels = grouped(points.iter(), |point| point.trial.axis);
    let mut svg = String::new();
    {
        let size = (PANEL.0 + LEGEND_WIDTH, PANEL.1 * panels.len() as u32);
        let whole = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        whole.fill(&WHITE)?;
        for (area, (axis, points)) in whole.split_evenly((panels.len(), 1)).iter().zip(&panels) {
            panel(area, title, axis, points)?;
        }
        whole.present()?;
    }
    Ok(svg)
}

/// Groups `points` by `key`, in the order of each group's first member.
fn grouped<'a, K: PartialEq>(
    points: impl Iterator<Item = &'a Point>,
    key: impl Fn(&Point) -> K,
) -> Vec<(K, Vec<&'a Point>)> {
    let mut groups: Vec<(K, Vec<_>)> = Vec::new();
    for point in points {
        match groups.iter_mut().find(|group| group.0 == key(point)) {
            Some(group) => group.1.push(point),
            None => groups.push((key(point), vec![point])),
        }
    }
    groups
}

/// How values lie along an axis. An axis that spans a wide range is logarithmic, and has room for 0.
#[derive(Clone, Copy)]
struct Scale {
    is_logarithmic: bool,
    zero: f64,
}

impl Scale {
    fn of(values: &[f64], widest_linear: f64) -> Self {
        let least = values.iter().copied().filter(|&value| value > 0.0).fold(f64::MAX, f64::min);
        let is_logarithmic = values.iter().any(|value| value / least > widest_linear);
        Self { is_logarithmic, zero: least.log2().floor() - 1.0 }
    }

    fn place(self, value: f64) -> f64 {
        if self.is_logarithmic { value.log2().max(self.zero) } else { value }
    }

    fn range(self, values: &[f64]) -> std::ops::Range<f64> {
        let places = || values.iter().map(|&value| self.place(value));
        let most = places().fold(f64::MIN, f64::max);
        if self.is_logarithmic {
            places().fold(most, f64::min) - 0.4..most + 0.4
        } else {
            0.0..(most * 1.08).max(1.0)
        }
    }

    fn label(self, place: f64, has_zero: bool) -> String {
        match self.is_logarithmic {
            true if place.fract() != 0.0 => String::new(),
            true if has_zero && place == self.zero => "0".into(),
            true if place >= 20.0 => format!("{}Mi", (place - 20.0).exp2()),
            true if place >= 13.0 => format!("{}Ki", (place - 10.0).exp2()),
            true => format!("{}", (place.exp2() * 1e3).round() / 1e3),
            false => format!("{}", place as f32),
        }
    }
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    title: &str,
    axis: &str,
    points: &[&Point],
) -> Result<()> {
    let along = |point: &Point| f64::from(point.trial.settings.get(axis));
    let xs: Vec<_> = points.iter().map(|point| along(point)).collect();
    let published = points.iter().filter_map(|point| Some(point.published?.value));
    let ys: Vec<_> =
        points.iter().map(|point| point.outcome.figures[0].1).chain(published).collect();
    let x = Scale::of(&xs, 16.0);
    let y = Scale::of(&ys, 100.0);
    let (area, legend) = area.split_horizontally(PANEL.0);
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 20))
        .margin(10)
        .x_label_area_size(45)
        .y_label_area_size(60)
        .build_cartesian_2d(x.range(&xs), y.range(&ys))?;
    chart
        .configure_mesh()
        .label_style(FONT)
        .light_line_style(TRANSPARENT)
        .x_desc(axis)
        .y_desc(unit(points[0].outcome.figures[0].0))
        .x_label_formatter(&|&place| x.label(place, xs.contains(&0.0)))
        .y_label_formatter(&|&place| y.label(place, false))
        .draw()?;

    // A line is named by its variant, and by the settings in which the lines differ.
    let name = |point: &Point| {
        let differs = |&&(name, value): &&(&str, u32)| {
            name != axis && points.iter().any(|other| other.trial.settings.get(name) != value)
        };
        let settings = point.trial.settings.0.iter().filter(differs);
        settings.fold(point.outcome.variant.to_owned(), |text, (name, value)| {
            format!("{text}, {name}={value}")
        })
    };
    let mut key_row = 50;
    for ((name, line), colour) in
        grouped(points.iter().copied(), name).into_iter().zip(COLOURS.iter().cycle())
    {
        let at = |point: &Point, value| (x.place(along(point)), y.place(value));
        let path: Vec<_> = line.iter().map(|point| at(point, point.outcome.figures[0].1)).collect();
        chart.draw_series(path.iter().map(|&place| Circle::new(place, 3, colour.filled())))?;
        chart.draw_series([PathElement::new(path, colour.stroke_width(2))])?;
        let crosses = line.iter().filter_map(|point| Some(at(point, point.published?.value)));
        chart.draw_series(crosses.map(|place| Cross::new(place, 5, colour.stroke_width(2))))?;
        legend.draw(&Circle::new((10, key_row + 6), 4, colour.filled()))?;
        legend.draw(&Text::new(name, (22, key_row), FONT))?;
        key_row += 22;
    }
    if points.iter().any(|point| point.published.is_some()) {
        legend.draw(&Cross::new((10, key_row + 6), 5, BLACK.stroke_width(2)))?;
        legend.draw(&Text::new("published", (22, key_row), FONT))?;
    }
    Ok(())
}

fn unit(figure: &str) -> &str {
    match figure {
        "mops" => "millions a second",
        "gbps" => "Gb/s",
        "us" => "µs",
        "mib" => "MiB",
        "contention" => "busiest uplink / mean",
        other => other,
    }
}
