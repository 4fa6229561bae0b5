//! TCP over Ethernet, by smoltcp.

mod endpoint;
mod frame;
mod phy;

pub use self::{
    endpoint::{Tcp, TcpEnd},
    frame::{Frames, Route, TcpFrame},
};
