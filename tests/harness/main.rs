//! The device, driven by the real ring code over plain memory.

mod commands;
mod completions;
mod data;
mod doorbells;
mod errors;
mod hostile;
mod pair;
mod retries;
mod states;
