//! What software sees of the device on PCI: configuration space, the UARs and the EQs.

mod config_space;
mod eq;
mod uar;

pub(crate) use self::{
    config_space::{CONFIG_SPACE_BYTES, ConfigSpace},
    eq::EventQueues,
    uar::{BlueFlameSlot, Uars},
};
