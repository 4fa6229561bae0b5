//! Fatal errors, which stop the whole HCA until it is reset, and the errors of commands.

use vhca_abi::{command::Status, pci::FaultCode};

/// A fatal error. The guest gets a code in the `FAULT` register, and the error log gets the cause.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Fatal {
    #[error("a DMA at {0:#x} found no usable memory")]
    Dma(u64),
    #[error("ICM does not hold what the device put there")]
    Icm,
    #[error("the command queue is misaligned, or its doorbell is more than a queue ahead")]
    CommandQueue,
    #[error("a fault rule has failed it")]
    Injected,
}

impl Fatal {
    pub(crate) fn code(self) -> FaultCode {
        match self {
            Self::Dma(_) => FaultCode::DMA,
            Self::Icm => FaultCode::CONTEXT,
            Self::CommandQueue => FaultCode::COMMAND_QUEUE,
            Self::Injected => FaultCode::INTERNAL,
        }
    }
}

/// Why a command did not succeed.
pub(crate) enum CommandError {
    Refused(Status),
    /// The command is refused, for a cause that its status does not show.
    Explained(Status, String),
    /// The command is refused, since a reserved field is not zero.
    Reserved,
    Fatal(Fatal),
}

impl From<Status> for CommandError {
    fn from(status: Status) -> Self {
        Self::Refused(status)
    }
}

impl From<Fatal> for CommandError {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}
