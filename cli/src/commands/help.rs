//! The command line's description, for shells and for `man`.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{args::Cli, stream::print};

pub(super) fn print_completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "vhca", &mut script);
    print(&String::from_utf8_lossy(&script))
}

pub(super) fn write_man_pages(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .with_context(|| format!("cannot write the man pages in {}", folder.display()))
}
