//! The file of `--plot`.

use std::{io::Write, path::Path};

use anyhow::{Context, Result, ensure};

use crate::files::Output;

pub(crate) struct PlotFile(Output);

impl PlotFile {
    /// Fails before any work is done if the plot could not be written.
    pub(crate) fn check(path: &Path) -> Result<Self> {
        let is_svg = path.extension().is_none_or(|extension| extension.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "{}: a plot is SVG, so end its name with .svg", cannot_write(path));
        Output::open(path).map(Self)
    }

    pub(crate) fn write(mut self, svg: &str) -> Result<()> {
        let written = self.0.replace(|file| file.write_all(svg.as_bytes()));
        written.with_context(|| cannot_write(self.0.path()))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the plot to {}", path.display())
}
