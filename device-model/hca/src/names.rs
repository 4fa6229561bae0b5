//! Numbers and bits, as people read them.

use std::fmt::LowerHex;

pub(crate) fn hex(number: impl LowerHex) -> String {
    format!("{number:#x}")
}

/// The names of the bits that are set.
pub(crate) fn bit_names(codes: &[(&str, u8, &str)], bits: u8) -> String {
    let names: Vec<_> = codes.iter().filter(|code| bits & code.1 != 0).map(|code| code.0).collect();
    if names.is_empty() { "none".into() } else { names.join("|") }
}
