//! Bits, as people read them.

use vhca_abi::memory::Access;

/// Returns the names of the `bits` that are set, from the table of `codes` of their type.
pub fn bit_names(codes: &[(&str, u8, &str)], bits: u8) -> String {
    let names: Vec<_> = codes.iter().filter(|code| bits & code.1 != 0).map(|code| code.0).collect();
    if names.is_empty() { "none".into() } else { names.join("|") }
}

/// Returns the names of some access rights.
pub fn access_names(access: Access) -> String {
    bit_names(Access::CODES, access.0)
}
