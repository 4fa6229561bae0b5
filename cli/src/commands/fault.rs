//! `vhca fault`: changing and listing the rules of a running cluster.

use anyhow::Result;
use serde_json::Value;

use super::format::format_value;
use crate::{
    args::tools::FaultOptions, cache::Cache, control::Request, exit::BadOption, named::ClusterFile,
    progress::say, stream::print,
};

pub(super) fn run(cache: &Cache, options: FaultOptions) -> Result<()> {
    let FaultOptions { name, rules, clear, json } = options;
    let is_listing = rules.is_empty() && !clear;
    let mut client = ClusterFile::new(cache, &name.name)?.connect()?;
    let list = Request::Faults { clear: false, add: Vec::new() };
    let cleared: Vec<Value> = if clear { client.ask(&list)? } else { Vec::new() };
    let request = Request::Faults { clear, add: rules.into_iter().map(|rule| rule.text).collect() };
    let in_force: Value = client.try_ask(&request)?.map_err(BadOption)?;
    for rule in cleared.iter().filter(|rule| rule["strikes"] == 0) {
        say(format_args!("the fault rule `{}` never fired", rule["rule"].as_str().unwrap_or("")));
    }
    match (json, is_listing) {
        (true, _) => print(&format!("{in_force:#}\n")),
        (false, true) => print(&format_value(&in_force, 0)),
        (false, false) => Ok(()),
    }
}
