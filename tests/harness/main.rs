//! The device, driven by the real ring code over plain memory.

mod commands;
mod completions;
mod data;
mod datagrams;
mod dispersion;
mod doorbells;
mod errors;
mod fairness;
mod fast_regions;
mod hostile;
mod management;
mod multicast;
mod pair;
mod retries;
mod shared;
mod states;
mod topologies;
mod unreliable;
mod windows;
mod xrc;
