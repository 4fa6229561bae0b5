//! The virtio-fs servers of a node: one for its root, and one for the folders that the nodes share.
//!
//! virtiofsd cannot serve either. It passes no file lock to the host, so two nodes would not exclude
//! each other. Without privileges it also keeps a descriptor for every inode that a guest has cached,
//! and a walk of the root uses them up.
//!
//! The guest's kernel is not trusted. A request names one entry of a folder that the server has
//! handed out, the server follows no symlink, and it opens only regular files and folders.

#![forbid(unsafe_code)]

mod attributes;
mod foreign;
mod fuse;
mod interrupts;
mod path;
mod root;
mod shared;
mod transport;

pub use self::{
    foreign::ForeignTree,
    path::Resolution,
    root::Root,
    shared::{Private, SharedFolder, Shares, TEMPORARY_PREFIX, share_name},
    transport::serve,
};
