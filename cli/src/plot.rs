//! The file of `--plot`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

pub(crate) struct PlotFile(PathBuf);

impl PlotFile {
    /// Fails before any work is done if the plot could not be written. It changes nothing.
    pub(crate) fn check(path: &Path) -> Result<Self> {
        let file = Self(path.into());
        let is_svg = path.extension().is_none_or(|extension| extension.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "{}: a plot is SVG, so end its name with .svg", file.cannot_write());
        let existed = path.symlink_metadata().is_ok();
        fs::File::options()
            .create(true)
            .append(true)
            .open(path)
            .with_context(|| file.cannot_write())?;
        if !existed {
            fs::remove_file(path).with_context(|| file.cannot_write())?;
        }
        Ok(file)
    }

    pub(crate) fn write(&self, svg: &str) -> Result<()> {
        fs::write(&self.0, svg).with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write the plot to {}", self.0.display())
    }
}
