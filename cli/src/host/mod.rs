//! What this machine has, and lacks.

pub(crate) mod accel;
pub(crate) mod distribution;
pub(crate) mod limits;
pub(crate) mod namespaces;
pub(crate) mod needs;
pub(crate) mod resources;

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
