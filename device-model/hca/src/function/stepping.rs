//! For an owner that decides itself which QP works when, as a timing model does.

use vhca_abi::{
    ids::QpNumber,
    qp::{Path, Transport},
};

use super::Hca;
use crate::{
    device::Device,
    env::Env,
    link::{Quantum, TxClass},
    time::Time,
    transport::{QpContext, Role},
};

impl Hca {
    /// Takes the QP that has waited longest for a quantum of this class out of the scheduler.
    pub fn take_waiting(&mut self, env: &Env, class: TxClass) -> Option<QpNumber> {
        self.run(env, |device| Ok(device.chip.transport.scheduler.next(class)))?
    }

    /// Makes a QP that [`Hca::take_waiting`] has returned the first of the bulk class, unless it waits again.
    pub fn put_back(&mut self, env: &Env, number: QpNumber) {
        self.run(env, |device| {
            device.chip.transport.scheduler.request_first(number, TxClass::Bulk);
            Ok(())
        });
    }

    /// Returns the port and the path of a QP's next packet.
    pub fn next_path(&self, env: &Env, number: QpNumber) -> Option<(u8, Path)> {
        let QpContext { wq, attributes, requester, .. } =
            self.contexts()?.qps.peek(env, number.0)?;
        let path = match wq.transport {
            Transport::UD => wq.peek_send_wqes(env, requester.next.line).next()?.1.segment(),
            _ => attributes.path,
        };
        Some((attributes.port, path))
    }

    /// Returns the QP to which [`Hca::transmit`] would give the next quantum of this class.
    pub fn next_waiting(&self, class: TxClass) -> Option<QpNumber> {
        self.device().filter(|_| self.wants(class))?.chip.transport.scheduler.peek(class)
    }

    /// Gives a quantum to one QP, for one role. The packets are as those of [`Hca::transmit`].
    pub fn transmit_as<'m>(
        &mut self,
        env: &'m Env,
        now: Time,
        number: QpNumber,
        role: Role,
        quantum: &mut Quantum<'m>,
    ) {
        quantum.clear();
        let work = |device: &mut Device| {
            device.transmit(env, now, number, quantum, |qp, quantum| qp.transmit_as(role, quantum))
        };
        if self.run(env, work).is_none() {
            quantum.clear();
        }
    }
}
