//! The device, driven by the real ring code over plain memory.

mod commands;
mod completions;
mod data;
mod datagrams;
mod dispersion;
mod doorbells;
mod errors;
mod explanations;
mod fairness;
mod fast_regions;
mod faults;
mod hostile;
mod inspection;
mod management;
mod migration;
mod multicast;
mod pair;
mod retries;
mod shared;
mod states;
mod strict;
mod topologies;
mod unreliable;
mod windows;
mod xrc;
