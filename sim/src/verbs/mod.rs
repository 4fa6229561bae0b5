//! The verbs, as methods of [`Sim`](crate::Sim), and the objects that they create.

mod cm;
mod context;
mod cq;
mod mr;
mod odp;
mod qp;
mod srq;

pub use self::{
    cm::{Destination, Terms},
    context::Context,
    cq::Cq,
    mr::Mr,
    odp::OdpMr,
    qp::{Qp, QpHandle, QpParts, Settings},
    srq::{Srq, TagList},
};
