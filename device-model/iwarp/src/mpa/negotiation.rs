//! What the two ends agree on, by RFC 6581.

use super::{Depths, Role, Rtr, Startup, StartupError};
use crate::Cause;

/// The outcome of the set-up, for one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    /// This end's depths.
    pub depths: Depths,
    /// The initiator's first message is a zero-length WRITE or READ, so either program may send
    /// first. In any case the responder sends nothing until it has had an FPDU.
    pub has_rtr: bool,
}

impl Startup {
    /// Returns a request for the enhanced set-up, in which the active side's program sends first.
    pub fn request(depths: Depths, private_data: Vec<u8>) -> Self {
        Self {
            sender: Role::Initiator,
            revision: 2,
            wants_markers: false,
            is_rejection: false,
            depths: Some(depths),
            rtr: None,
            private_data,
        }
    }

    /// Returns the reply that accepts this request, for a responder that asks for `depths`.
    pub fn accept(
        &self,
        depths: Depths,
        private_data: Vec<u8>,
    ) -> Result<(Self, Agreement), StartupError> {
        if self.wants_markers {
            return Err(StartupError::Markers);
        }
        let ord = self.depths.map_or(depths.ord, |peer| depths.ord.min(peer.ird));
        let depths = Depths { ord, ..depths };
        // A SEND would take one of the program's receives, and a READ needs an IRD.
        let rtr = self.rtr.map(|offered| {
            let read = offered.read && !offered.write && depths.ird > 0;
            Rtr { send: false, write: !read, read }
        });
        let unless_unstated =
            |own: u16, peer: u16| if peer == Depths::UNSTATED { peer } else { own };
        let stated = self.depths.map(|peer| Depths {
            ird: unless_unstated(depths.ird, peer.ord),
            ord: unless_unstated(depths.ord, peer.ird),
        });
        let reply = Self { is_rejection: false, depths: stated, rtr, ..self.reject(private_data) };
        Ok((reply, Agreement { depths, has_rtr: rtr.is_some() }))
    }

    /// Returns the reply that rejects this request.
    pub fn reject(&self, private_data: Vec<u8>) -> Self {
        Self {
            sender: Role::Responder,
            revision: self.revision,
            wants_markers: false,
            is_rejection: true,
            depths: self.depths.map(|_| Depths { ird: 0, ord: 0 }),
            rtr: None,
            private_data,
        }
    }

    /// Returns what this reply means for an initiator that made a [`Self::request`] for `asked`,
    /// and whose RNIC can serve `max_ird` READs at once.
    pub fn settle(&self, asked: Depths, max_ird: u16) -> Result<Agreement, StartupError> {
        if self.is_rejection {
            return Err(StartupError::Rejected);
        }
        if self.wants_markers {
            return Err(StartupError::Markers);
        }
        if self.rtr.is_some() {
            return Err(StartupError::Unmet(Cause::NO_MATCHING_RTR));
        }
        let mut depths = asked;
        if let Some(peer) = self.depths {
            depths.ord = asked.ord.min(peer.ird);
            if peer.ord != Depths::UNSTATED {
                depths.ird = asked.ird.max(peer.ord);
            }
        }
        if depths.ird > max_ird {
            return Err(StartupError::Unmet(Cause::INSUFFICIENT_IRD));
        }
        Ok(Agreement { depths, has_rtr: false })
    }
}
