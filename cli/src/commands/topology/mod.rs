//! `vhca topology`: a fabric's summary, its TOML, and its picture.

mod layout;
mod load;
mod picture;
mod shape;
mod summary;

use std::time::Instant;

use anyhow::Result;
use vhca_fabric::Survey;

use self::{load::Loads, shape::Shape, summary::Summary};
use crate::{
    args::tools::TopologyOptions, cache::Cache, control::Request, named::ClusterFile,
    plot::PlotFile, progress::say, signals, stream::print, topology,
};

pub(super) fn run(cache: &Cache, options: &TopologyOptions) -> Result<()> {
    let mut file = options.file.as_deref().map(topology::read).transpose()?;
    if let Some((file, choice)) = file.as_mut().zip(options.nodes.as_ref()) {
        topology::place(file, choice)?;
    }
    let plot = options.plot.as_deref().map(PlotFile::check).transpose()?;
    let (survey, loads) = match &file {
        Some(file) => (file.survey(), None),
        None => measure(cache, options).map(|(survey, loads)| (survey, Some(loads)))?,
    };
    let shape = Shape::of(&survey);
    if let Some(plot) = plot {
        plot.write(&picture::draw(&survey, &shape, loads.as_ref()))?;
    }
    let summary = || Summary::new(&survey, &shape, loads.as_ref());
    match file {
        Some(file) if options.toml => print(&file.to_toml()),
        _ if options.json => print(&(serde_json::to_string_pretty(&summary())? + "\n")),
        _ => print(&summary().to_string()),
    }
}

fn measure(cache: &Cache, options: &TopologyOptions) -> Result<(Survey, Loads)> {
    let mut client = ClusterFile::new(cache, &options.name.name)?.connect()?;
    let before: Survey = client.ask(&Request::Survey)?;
    let start = Instant::now();
    signals::wait_for(|| Ok((start.elapsed() >= options.interval).then_some(())))?;
    let after: Survey = client.ask(&Request::Survey)?;
    after.warnings.iter().for_each(|warning| say(format_args!("{warning}")));
    let loads = Loads::between(&before, &after, start.elapsed());
    Ok((after, loads))
}
