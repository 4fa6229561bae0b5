//! iWARP's protocols: TCP, MPA (RFC 5044 and 6581), DDP (RFC 5041) and RDMAP (RFC 5040).
//!
//! This crate turns messages into a connection's bytes and back. It does no I/O, has no clock, and
//! knows of no QP or MR. A [`Tcp`] carries those bytes in Ethernet frames. They begin with an exchange of [`Startup`] frames. After that a
//! [`Sender`] and a [`Receiver`] serve it, until either end has a [`Cause`] to terminate it.
//!
//! CRCs are always on. Markers are not supported, as in Linux's siw.

#![forbid(unsafe_code)]

mod mpa;
mod segment;
mod stream;
mod tcp;
mod terminate;

pub use mpa::{Agreement, Depths, Role, Rtr, Startup, StartupError};
pub use segment::{Message, ReadRequest, Segment, TaggedBuffer};
pub use stream::{Receiver, Sender};
pub use tcp::{Frames, Route, Tcp, TcpEnd, TcpFrame};
pub use terminate::Cause;
