//! The errors of the timing model.

/// Why an experiment or a replay has no result.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The host, a command or a work request failed.
    #[error(transparent)]
    Sim(vhca_sim::Error),
    /// A packet or a completion has gone missing.
    #[error("the model has come to a halt, or has lost a message")]
    Lost,
    /// A modelled program got a wrong answer.
    #[error("{0}")]
    WrongAnswer(&'static str),
    /// The settings exceed a limit of the experiment.
    #[error("{0}")]
    TooLarge(&'static str),
    /// A setting has a value that means nothing.
    #[error("{0}")]
    Invalid(&'static str),
    /// The profile lacks a feature that the experiment needs.
    #[error("this profile has no {0}")]
    Lacks(&'static str),
}

impl<E: Into<vhca_sim::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self::Sim(error.into())
    }
}
