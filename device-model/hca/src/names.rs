//! Bits, as people read them.

use vhca_abi::memory::Access;

/// Returns the names of the `bits` that are set, from the table of `codes` of their type.
pub fn bit_names<T: Copy + Into<u64>>(codes: &[(&str, T, &str)], bits: T) -> String {
    let set = codes.iter().filter(|code| bits.into() & code.1.into() != 0);
    let names: Vec<_> = set.map(|code| code.0).collect();
    if names.is_empty() { "none".into() } else { names.join("|") }
}

/// Returns the names of some access rights.
pub fn access_names(access: Access) -> String {
    bit_names(Access::CODES, access.0)
}
