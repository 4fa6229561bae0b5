//! Commands for an RNIC's listeners and connections.

use vhca_abi::{
    command::{
        Accept, Accepted, CmEvent, Connect, Connecting, Listen, Listening, Offer, ReadDepths,
        Reject, Status, TakeCmEvent, Unlisten,
    },
    ids::QpNumber,
    limits::NO_VLAN,
};
use vhca_faults::Purpose;
use vhca_iwarp::Route;

use super::{Executor, require, require_zero};
use crate::{
    fatal::CommandError,
    rnic::{Host, Rnic, Terms},
};

impl Executor<'_> {
    pub(super) fn listen(&mut self, command: &Listen) -> Result<Listening, CommandError> {
        let (rnic, _) = self.rnic()?;
        require_zero(&command.reserved)?;
        let is_valid = command.local.port != 0 && command.backlog != 0 && command.is_v6_only <= 1;
        require(is_valid, Status::BAD_PARAMETER)?;
        Ok(Listening { listener: rnic.listen(command)?, reserved: 0 })
    }

    pub(super) fn unlisten(&mut self, command: &Unlisten) -> Result<(), CommandError> {
        let (rnic, host) = self.rnic()?;
        require_zero(&command.reserved)?;
        Ok(rnic.unlisten(host.now, command.listener)?)
    }

    pub(super) fn connect(&mut self, command: &Connect) -> Result<Connecting, CommandError> {
        let terms = self.read_offer(&command.offer)?;
        require_zero(&command.reserved)?;
        let route = Route {
            local: command.local.into(),
            remote: command.remote.into(),
            own_mac: self.port(command.port)?.mac().0,
            next_hop: command.next_hop.0,
            vlan: Some(command.vlan).filter(|id| (1..NO_VLAN).contains(id)),
        };
        let (rnic, mut host) = self.rnic()?;
        let connection = rnic.connect(&mut host, command.qp, command.port as u8, route, terms)?;
        Ok(Connecting { connection, reserved: 0 })
    }

    pub(super) fn accept(&mut self, command: &Accept) -> Result<Accepted, CommandError> {
        let terms = self.read_offer(&command.offer)?;
        let (rnic, mut host) = self.rnic()?;
        let depths = rnic.accept(&mut host, command.connection, command.qp, terms)?;
        Ok(Accepted { depths, reserved: [0; _] })
    }

    pub(super) fn reject(&mut self, command: &Reject) -> Result<(), CommandError> {
        let terms = self.read_offer(&Offer { depths: ReadDepths::default(), ..command.offer })?;
        require_zero(&command.reserved)?;
        let (rnic, host) = self.rnic()?;
        rnic.reject(host.now, command.connection, terms.private_data);
        Ok(())
    }

    pub(super) fn take_cm_event(&mut self, command: &TakeCmEvent) -> Result<CmEvent, CommandError> {
        let (event, private_data) = self.rnic()?.0.take_event().unwrap_or_default();
        if !private_data.is_empty() {
            self.env.write(Purpose::Command, command.private_data, &private_data)?;
        }
        Ok(event)
    }

    /// Ends the connection of a QP that software has flushed, reset or destroyed, if it has one.
    pub(super) fn disconnect(&mut self, qp: QpNumber) {
        if let Ok((rnic, mut host)) = self.rnic() {
            rnic.disconnect(&mut host, qp);
        }
    }

    fn read_offer(&mut self, offer: &Offer) -> Result<Terms, CommandError> {
        let limits = self.rnic()?.1.chip.transport.limits;
        require_zero(&offer.reserved)?;
        let ReadDepths { ird, ord } = offer.depths;
        let (most_ird, most_ord) = (limits.reads, limits.requested_reads());
        if ird > most_ird || ord > most_ord {
            let cause = format!(
                "responder_resources is {ird} and initiator_depth is {ord}, and up to {most_ird} and {most_ord} are allowed"
            );
            return Err(CommandError::Explained(Status::BAD_PARAMETER, cause));
        }
        let mut private_data = vec![0; offer.private_length.into()];
        if !private_data.is_empty() {
            self.env.read(Purpose::Command, offer.private_data, &mut private_data)?;
        }
        Ok(Terms { depths: offer.depths, private_data })
    }

    fn rnic(&mut self) -> Result<(&mut Rnic, Host<'_>), Status> {
        self.device.rnic(self.env, self.now).ok_or(Status::BAD_OPCODE)
    }
}
