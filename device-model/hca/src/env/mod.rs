//! What surrounds the HCA.

pub(crate) mod fault_rules;
