//! The benchmark's picture: how each target fares, and then the figures by unit.

use anyhow::Result;
use plotters::{coord::Shift, prelude::*};

use super::report::{Report, Unit};
use crate::table::rounded;

const WIDTH: u32 = 900;
const ROW_HEIGHT: u32 = 20;
/// What a panel needs beside its rows, for its title and its axis.
const FRAME_HEIGHT: u32 = 70;
const LABEL_WIDTH: u32 = 400;
const GOOD: RGBColor = RGBColor(0, 114, 178);
const BAD: RGBColor = RGBColor(213, 94, 0);

struct Panel {
    title: String,
    rows: Vec<Row>,
}

/// A dot on a line from `span[0]` to `span[1]`, and perhaps a cross.
struct Row {
    label: String,
    dot: f64,
    span: [f64; 2],
    cross: Option<f64>,
    colour: RGBColor,
}

pub(super) fn draw(report: &Report) -> Result<String> {
    let mut panels = vec![targets(report)];
    let units = [Unit::Microseconds, Unit::MillionsASecond, Unit::MibASecond];
    panels.extend(units.map(|unit| figures(report, unit)));
    panels.retain(|panel| !panel.rows.is_empty());
    let height = |panel: &Panel| FRAME_HEIGHT + ROW_HEIGHT * panel.rows.len() as u32;
    let mut svg = String::new();
    {
        let size = (WIDTH, FRAME_HEIGHT / 2 + panels.iter().map(height).sum::<u32>());
        let whole = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        whole.fill(&WHITE)?;
        let mut rest = whole.titled(&report.heading(), ("sans-serif", 20))?;
        for panel in &panels {
            let area;
            (area, rest) = rest.split_vertically(height(panel));
            panel.draw(&area)?;
        }
        whole.present()?;
    }
    Ok(svg)
}

fn targets(report: &Report) -> Panel {
    let rows = report.ratios.iter().map(|ratio| {
        let margin = ratio.target.margin(ratio.value);
        Row {
            label: format!("{}: {} ({})", ratio.title, rounded(ratio.value), ratio.target.text()),
            dot: margin,
            span: [1.0, margin],
            cross: None,
            colour: if ratio.met { GOOD } else { BAD },
        }
    });
    Panel { title: "Times better than the target".into(), rows: rows.collect() }
}

fn figures(report: &Report, unit: Unit) -> Panel {
    let rows = report.measurements.iter().filter(|figure| figure.unit == unit).map(|figure| Row {
        label: format!("{}: {}", figure.title, rounded(figure.median)),
        dot: figure.median,
        span: [figure.min, figure.max],
        cross: figure.p99,
        colour: GOOD,
    });
    let cross = if unit == Unit::Microseconds { ", and the 99th percentile (x)" } else { "" };
    Panel {
        title: format!("{}: the median, the least and the most{cross}", unit.symbol()),
        rows: rows.collect(),
    }
}

impl Panel {
    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Result<()> {
        let values = || self.rows.iter().flat_map(|row| row.span.into_iter().chain(row.cross));
        let (least, most) = (values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max));
        // The first row is at the top.
        let last = self.rows.len() as i32 - 1;
        let mut chart = ChartBuilder::on(area)
            .caption(&self.title, ("sans-serif", 18))
            .margin_right(20)
            .x_label_area_size(25)
            .y_label_area_size(LABEL_WIDTH)
            .build_cartesian_2d((least / 1.5..most * 1.5).log_scale(), -1..last + 1)?;
        let label = |place: &i32| {
            let row = usize::try_from(last - place).ok().and_then(|index| self.rows.get(index));
            row.map(|row| row.label.clone()).unwrap_or_default()
        };
        chart
            .configure_mesh()
            .label_style(("sans-serif", 16))
            .light_line_style(TRANSPARENT)
            .x_label_formatter(&|value| format!("{}", *value as f32))
            .y_labels(self.rows.len() + 2)
            .y_label_formatter(&label)
            .draw()?;
        for (place, row) in (0..=last).rev().zip(&self.rows) {
            let line = row.span.map(|value| (value, place));
            chart.draw_series([PathElement::new(line, row.colour.stroke_width(2))])?;
            chart.draw_series([Circle::new((row.dot, place), 4, row.colour.filled())])?;
            chart.draw_series(row.cross.map(|value| Cross::new((value, place), 4, row.colour)))?;
        }
        Ok(())
    }
}
