//! The benchmark's picture: a panel of measurements for each unit.

use anyhow::Result;
use plotters::{coord::Shift, prelude::*};

use super::report::{Measurement, Report};
use crate::{commands::perftest::Figure, table::rounded};

const WIDTH: u32 = 900;
const ROW_HEIGHT: u32 = 20;
/// What a panel needs beside its rows, for its title and its axis.
const FRAME_HEIGHT: u32 = 70;
const LABEL_WIDTH: u32 = 400;
const COLOUR: RGBColor = RGBColor(0, 114, 178);

pub(super) fn draw(report: &Report) -> Result<String> {
    let rows_of = |figure| report.measurements.iter().filter(|row| row.figure == figure).collect();
    let mut panels: Vec<Vec<_>> =
        [Figure::Latency, Figure::Rate, Figure::Bandwidth].map(rows_of).into();
    panels.retain(|rows| !rows.is_empty());
    let height = |rows: &Vec<_>| FRAME_HEIGHT + ROW_HEIGHT * rows.len() as u32;
    let mut svg = String::new();
    {
        let size = (WIDTH, FRAME_HEIGHT / 2 + panels.iter().map(height).sum::<u32>());
        let whole = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        whole.fill(&WHITE)?;
        let mut rest = whole.titled(&report.heading(), ("sans-serif", 20))?;
        for rows in &panels {
            let area;
            (area, rest) = rest.split_vertically(height(rows));
            panel(&area, rows)?;
        }
        whole.present()?;
    }
    Ok(svg)
}

fn panel(area: &DrawingArea<SVGBackend<'_>, Shift>, rows: &[&Measurement]) -> Result<()> {
    let figure = rows[0].figure;
    let cross = if figure == Figure::Latency { ", and the 99th percentile (x)" } else { "" };
    let title = format!("{}: the median, the least and the most{cross}", figure.unit());
    let values = || rows.iter().flat_map(|row| [row.min, row.max].into_iter().chain(row.p99));
    let least = values().fold(f64::MAX, f64::min);
    let most = values().fold(0.0, f64::max);
    // The first row is at the top.
    let last = rows.len() as i32 - 1;
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 18))
        .margin_right(20)
        .x_label_area_size(25)
        .y_label_area_size(LABEL_WIDTH)
        .build_cartesian_2d((least / 1.5..most * 1.5).log_scale(), -1..last + 1)?;
    let label = |place: &i32| {
        let row = usize::try_from(last - place).ok().and_then(|index| rows.get(index));
        row.map(|row| format!("{}: {}", row.title, rounded(row.median))).unwrap_or_default()
    };
    chart
        .configure_mesh()
        .label_style(("sans-serif", 16))
        .light_line_style(TRANSPARENT)
        .x_label_formatter(&|value| format!("{}", *value as f32))
        .y_labels(rows.len() + 2)
        .y_label_formatter(&label)
        .draw()?;
    for (place, row) in (0..=last).rev().zip(rows) {
        let line = [row.min, row.max].map(|value| (value, place));
        chart.draw_series([PathElement::new(line, COLOUR.stroke_width(2))])?;
        chart.draw_series([Circle::new((row.median, place), 4, COLOUR.filled())])?;
        chart.draw_series(row.p99.map(|value| Cross::new((value, place), 4, COLOUR)))?;
    }
    Ok(())
}
