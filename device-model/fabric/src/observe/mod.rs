//! What users see of a fabric, in the shape of the JSON of `--stats` and `vhca inspect`.

pub(crate) mod inspect;
mod inspect_qp;
pub(crate) mod stats;
pub(crate) mod survey;

use std::fmt::LowerHex;

use serde_json::{Value, json};
use vhca_abi::wqe::Sge;

/// The entries of a list that are in use.
fn describe_sges(entries: &[Sge]) -> Value {
    let used = entries.iter().filter(|sge| sge.length > 0);
    used.map(
        |sge| json!({ "address": hex(sge.address), "length": sge.length, "key": hex(sge.key.0) }),
    )
    .collect()
}

fn hex(number: impl LowerHex) -> String {
    format!("{number:#x}")
}
