//! The benchmark's results. Scripts depend on the fields, which are those of `--json`.

use std::fs;

use serde::Serialize;

use crate::{
    commands::perftest::Figure,
    host::resources,
    table::{rounded, table},
};

#[derive(Serialize)]
pub(super) struct Report {
    version: u32,
    cpu: String,
    cores: usize,
    /// KVM or TCG, if a guest ran.
    pub(super) accelerator: Option<&'static str>,
    pub(super) measurements: Vec<Measurement>,
    ratios: Vec<Ratio>,
    /// What a reader must know about the figures.
    pub(super) notes: Vec<String>,
}

/// The summary of several runs of one test.
#[derive(Serialize)]
pub(super) struct Measurement {
    id: String,
    pub(super) title: String,
    #[serde(rename = "unit")]
    pub(super) figure: Figure,
    pub(super) median: f64,
    pub(super) min: f64,
    pub(super) max: f64,
    /// For a latency, the median of the runs' 99th percentiles.
    pub(super) p99: Option<f64>,
    runs: Vec<f64>,
}

/// The results of one test's runs so far.
#[derive(Default)]
pub(super) struct Runs {
    values: Vec<f64>,
    p99s: Vec<f64>,
}

/// The ratio of two medians. The count of instructions is reported among these too.
#[derive(Serialize)]
struct Ratio {
    id: String,
    title: String,
    value: f64,
}

impl Runs {
    pub(super) fn push(&mut self, value: f64, p99: Option<f64>) {
        self.values.push(value);
        self.p99s.extend(p99);
    }

    pub(super) fn median(&self) -> f64 {
        percentile(&mut self.values.clone(), 50).unwrap_or(f64::NAN)
    }

    pub(super) fn p99(&self) -> Option<f64> {
        percentile(&mut self.p99s.clone(), 50)
    }
}

/// The least of `values` that `percent` of them do not exceed.
pub(super) fn percentile(values: &mut [f64], percent: usize) -> Option<f64> {
    let rank = (values.len() * percent).div_ceil(100).checked_sub(1)?;
    Some(*values.select_nth_unstable_by(rank, f64::total_cmp).1)
}

impl Report {
    pub(super) fn new() -> Self {
        let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Self {
            version: 1,
            cpu: model.map_or("an unknown CPU", |(_, name)| name.trim()).into(),
            cores: resources::cores(),
            accelerator: None,
            measurements: Vec::new(),
            ratios: Vec::new(),
            notes: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, id: &str, title: &str, figure: Figure, runs: &Runs) {
        let values = || runs.values.iter().copied();
        self.measurements.push(Measurement {
            id: id.into(),
            title: title.into(),
            figure,
            median: runs.median(),
            min: values().fold(f64::NAN, f64::min),
            max: values().fold(f64::NAN, f64::max),
            p99: runs.p99(),
            runs: runs.values.clone(),
        });
    }

    pub(super) fn ratio(&mut self, id: &str, title: &str, value: f64) {
        self.ratios.push(Ratio { id: id.into(), title: title.into(), value });
    }

    pub(super) fn heading(&self) -> String {
        let guest = self.accelerator.map(|name| format!(" The guest ran under {name}."));
        format!("On {} cores of {}.{}", self.cores, self.cpu, guest.unwrap_or_default())
    }

    pub(super) fn text(&self) -> String {
        let mut figures = vec![["", "median", "least", "most", "99%", ""].map(String::from)];
        figures.extend(self.measurements.iter().map(|row| {
            let [median, min, max] = [row.median, row.min, row.max].map(rounded);
            let p99 = row.p99.map(rounded).unwrap_or_default();
            [row.title.clone(), median, min, max, p99, row.figure.unit().into()]
        }));
        let mut ratios = vec![["", "ratio"].map(String::from)];
        ratios.extend(self.ratios.iter().map(|ratio| [ratio.title.clone(), rounded(ratio.value)]));
        let notes: String = self.notes.iter().map(|note| format!("\n{note}\n")).collect();
        format!("{}\n\n{}\n{}{notes}", self.heading(), table(&figures), table(&ratios))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let mut values: Vec<_> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(
            [50, 99].map(|percent| percentile(&mut values, percent)),
            [Some(100.0), Some(198.0)]
        );
        assert_eq!(percentile(&mut [3.0, 1.0, 2.0], 50), Some(2.0));
        assert_eq!(percentile(&mut [], 50), None);
    }

    #[test]
    fn a_ratio_is_printed_with_no_verdict() {
        let mut report = Report::new();
        report.ratio("guest.register", "1 GiB / 100 MiB", 8.84);
        let json = serde_json::json!([{"id": "guest.register", "title": "1 GiB / 100 MiB", "value": 8.84}]);
        assert_eq!(serde_json::to_value(&report).unwrap()["ratios"], json);
        assert!(report.text().ends_with("1 GiB / 100 MiB    8.84\n"));
    }
}
