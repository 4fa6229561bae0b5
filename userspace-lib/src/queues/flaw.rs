//! The error of a post. It is one byte, and is put into words only afterwards.

use vhca_abi::{queue::PostError, wqe::SendOpcode};

use crate::sys::ffi::Errno;

pub(crate) type Posted<T = ()> = Result<T, Flaw>;

/// Why a WR was not posted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// The work queue has refused it.
    Queue(PostError),
    /// An object has come from the parent process.
    Inherited,
    /// The QP or the SRQ has no queue for this verb.
    NoQueue,
    /// The device has no such opcode.
    Opcode,
    /// A flag is unknown.
    Flags,
    /// An atomic's SGE does not have 8 bytes, which mlx5's provider mends.
    AtomicLength,
    /// The count of SGEs is negative, or their list is null.
    List,
    /// A datagram has no AH.
    NoAh,
    /// A bind has no MW.
    NoMw,
    /// A bind has an MW of the other type.
    MwType,
    /// A bind has an unknown access flag.
    MwAccess,
    /// A FLUSH is too long.
    #[cfg(flush)]
    FlushLength,
    /// An `ibv_wr_set_*` has come before any WR of its batch.
    NoWr,
}

/// What is known of the WR that a post has failed at.
#[derive(Clone, Copy, Default)]
pub(crate) struct BadWr {
    pub(crate) id: Option<u64>,
    pub(crate) opcode: Option<SendOpcode>,
    /// The opcode and the flags as the program has given them.
    pub(crate) raw_opcode: u32,
    pub(crate) raw_flags: u32,
    pub(crate) sges: i64,
    pub(crate) inline_bytes: u64,
}

impl From<PostError> for Flaw {
    #[inline]
    fn from(error: PostError) -> Self {
        Self::Queue(error)
    }
}

impl From<Flaw> for Errno {
    fn from(flaw: Flaw) -> Self {
        match flaw {
            Flaw::Queue(PostError::Full) => Self::NO_MEMORY,
            Flaw::Queue(PostError::DeviceDead) => Self::IO,
            Flaw::Inherited => Self::INHERITED,
            _ => Self::INVALID,
        }
    }
}
