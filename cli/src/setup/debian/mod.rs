//! The Debian root: where its packages come from, and how they are installed without privileges.

mod access;
mod apt;
mod bootstrap;
mod config;
mod extras;
mod mirror;
mod packages;
mod root;
mod versions;

pub(super) use self::{
    access::Access,
    apt::Apt,
    bootstrap::make_root,
    config::Config,
    extras::{Extras, STAMP as EXTRAS_STAMP, install_extras},
    mirror::Mirror,
    packages::{install_packages, install_tools, remove_tools},
    root::close as close_root,
    versions::Versions,
};
pub(crate) use self::{
    packages::{GUEST_UID, GUEST_USER},
    root::OWNERS,
};
