//! What software sees of the device on PCI: configuration space, the UARs and the EQs.

pub(crate) mod config_space;
pub(crate) mod eq;
pub(crate) mod uar;
