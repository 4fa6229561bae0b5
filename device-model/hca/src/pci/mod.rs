//! What software sees of the device on PCI: configuration space, the UARs, annotations and the EQs.

mod annotations;
mod config_space;
mod eq;
mod uar;

pub(crate) use self::{
    annotations::Annotations,
    config_space::{CONFIG_SPACE_BYTES, ConfigSpace},
    eq::EventQueues,
    uar::{BlueFlameSlot, Uars},
};
