//! The errors of a measurement.

use std::fmt::Display;

use vhca_abi::{command::Status, cqe::CqeStatus, queue::PostError, ring::DeviceGone};

/// Why a measurement has no result.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The two threads of the native benchmark would have to share a core.
    #[error("the native benchmark needs two cores, and this process may use only one")]
    OneCore,
    /// The host refused memory, or a core.
    #[error("cannot set the measurement up: {0}")]
    Host(String),
    /// A command failed.
    #[error("the device refused a command: {0:?}")]
    Command(Status),
    /// A post failed.
    #[error("a work request could not be posted: {0:?}")]
    Post(PostError),
    /// A WR failed.
    #[error("a work request failed: {0:?}")]
    Completion(CqeStatus),
    /// The device failed.
    #[error("the device has stopped")]
    Stopped,
}

impl Error {
    /// Wraps an error of the host.
    pub fn host(cause: impl Display) -> Self {
        Self::Host(cause.to_string())
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::Command(status)
    }
}

impl From<CqeStatus> for Error {
    fn from(status: CqeStatus) -> Self {
        Self::Completion(status)
    }
}

impl From<PostError> for Error {
    fn from(error: PostError) -> Self {
        Self::Post(error)
    }
}

impl From<DeviceGone> for Error {
    fn from(_: DeviceGone) -> Self {
        Self::Stopped
    }
}
