// SPDX-License-Identifier: GPL-2.0

//! The verbs for QPs. The driver keeps a QP's number and queues, and the device its state.

use kernel::prelude::*;
use rdma::{NewQp, QpAttr, QpCapacity, QpInit, QpOwner, QpParents, QpType, Udata, XrcdRef};

use super::{umem::UserBuffer, Vhca};
use crate::{
    abi::{
        command::{Attach, CreateQp, DestroyQp, Detach, ModifyQp, QueryQp},
        ids::{Lid, Psn, QKey, QpNumber},
        qp::{Migration, QpAttributes, QpMask, QpState, Transport},
        user::QpRequest,
    },
    hw::{IcmEntry, Uar},
    kverbs::{KernelQp, KernelQpParents},
};

pub(crate) struct Qp<'bound> {
    pub(crate) number: QpNumber,
    /// The queues are dropped before the number is freed, since their cookies derive from it.
    queues: Queues<'bound>,
    entry: IcmEntry<'bound>,
}

enum Queues<'bound> {
    /// An XRC target has no work queues.
    None,
    User {
        _buffer: UserBuffer<'bound>,
        _uar: Uar<'bound>,
    },
    Kernel(KernelQp),
}

impl Qp<'_> {
    pub(super) fn kernel(&self) -> Result<&KernelQp> {
        match &self.queues {
            Queues::Kernel(queues) => Ok(queues),
            _ => Err(EINVAL),
        }
    }

    fn attachment(&self, gid: [u8; 16], lid: u16) -> Attach {
        Attach {
            gid,
            qp: self.number,
            lid: Lid(lid),
            reserved: 0,
        }
    }
}

impl<'bound> Vhca<'bound> {
    /// Creates a QP, once `prepare` has made its queues and completed the command.
    fn new_qp(
        &self,
        init: QpInit,
        prepare: impl FnOnce(&mut CreateQp) -> Result<Queues<'bound>>,
    ) -> Result<NewQp<Qp<'bound>>> {
        if self.hca.is_iwarp() && init.kind != QpType::Rc {
            return Err(EOPNOTSUPP);
        }
        let entry = match init.kind {
            QpType::Smi => IcmEntry::special_qp(&self.hca, QpNumber::special(init.port, 0)),
            QpType::Gsi => IcmEntry::special_qp(&self.hca, QpNumber::special(init.port, 1)),
            _ => IcmEntry::new(&self.hca, |hca| &hca.qps),
        }?;
        let transport = match init.kind {
            QpType::Rc if self.hca.is_iwarp() => Transport::IWARP,
            QpType::Rc => Transport::RC,
            QpType::Uc => Transport::UC,
            QpType::Ud | QpType::Smi | QpType::Gsi => Transport::UD,
            QpType::XrcInitiator => Transport::XRC_INITIATOR,
            QpType::XrcTarget => Transport::XRC_TARGET,
        };
        let number = QpNumber(entry.number);
        let mut command = CreateQp {
            qp: number,
            transport,
            ..Default::default()
        };
        let queues = prepare(&mut command)?;
        self.hca.commands.run(&command)?;
        Ok(NewQp {
            qp: Qp {
                number,
                queues,
                entry,
            },
            qpn: number.0,
            capacity: init.capacity,
        })
    }

    /// Kernel clients are held only to the layouts' bounds, and not to these limits. `ib_mad` never
    /// asks for a device's limits, and a port is of no use without it.
    fn is_within_limits(&self, capacity: &QpCapacity) -> bool {
        let info = &self.hca.info;
        capacity.max_send_wr.max(capacity.max_recv_wr) <= info.max_queue_wqes
            && capacity.max_send_sge <= info.max_sge
            // A receive WQE has room for a power of two.
            && capacity.max_recv_sge <= info.max_sge.next_power_of_two()
            && capacity.max_inline_data <= info.max_inline
    }
}

#[vtable]
impl<'bound> rdma::QpOps for Vhca<'bound> {
    type Qp = Qp<'bound>;

    fn create_qp(
        &self,
        parents: QpParents<'_, Self>,
        owner: QpOwner<'_, Self>,
        init: QpInit,
    ) -> Result<NewQp<Self::Qp>> {
        let srq = parents.srq.map(|srq| srq.get());
        // The device would take a missing CQ for CQ 0, which may be another process's.
        if parents.recv_cq.is_none() && init.kind != QpType::XrcInitiator {
            return Err(EINVAL);
        }
        if init.kind == QpType::XrcInitiator && !self.hca.has_xrc() {
            return Err(EOPNOTSUPP);
        }
        self.new_qp(init, |command| {
            command.pd = parents.pd.number();
            command.send_cq = parents.send_cq.number;
            command.recv_cq = parents.recv_cq.map(|cq| cq.number).unwrap_or_default();
            command.srq = srq.map(|srq| srq.number).unwrap_or_default();
            match owner {
                QpOwner::User(context, udata) => {
                    let request: QpRequest = udata.request()?;
                    udata.respond(&())?;
                    if !request.shape.is_valid() || !self.is_within_limits(&init.capacity) {
                        return Err(EINVAL);
                    }
                    let _uar = self.find_uar(&context, request.page)?;
                    let _buffer = self.pin_queue(udata, request.buffer, request.shape.bytes())?;
                    command.pages = _buffer.translation;
                    command.page = request.page;
                    command.send_tag = request.send_tag;
                    command.recv_tag = request.recv_tag;
                    command.shape = request.shape;
                    Ok(Queues::User { _buffer, _uar })
                }
                QpOwner::Kernel(token) => {
                    let parents = KernelQpParents {
                        send_cq: parents.send_cq.kernel()?,
                        recv_cq: parents.recv_cq.ok_or(EOPNOTSUPP)?.kernel()?,
                        srq: srq.map(|srq| srq.kernel()).transpose()?,
                    };
                    KernelQp::new(&self.hca, command, parents, token, &init).map(Queues::Kernel)
                }
            }
        })
    }

    fn create_xrc_target(&self, xrcd: XrcdRef<'_, Self>, init: QpInit) -> Result<NewQp<Self::Qp>> {
        self.new_qp(init, |command| {
            command.xrc_domain = xrcd.number();
            Ok(Queues::None)
        })
    }

    fn attach_mcast(&self, qp: &Self::Qp, gid: [u8; 16], lid: u16) -> Result {
        self.hca.commands.run(&qp.attachment(gid, lid))
    }

    fn detach_mcast(&self, qp: &Self::Qp, gid: [u8; 16], lid: u16) -> Result {
        let attachment = qp.attachment(gid, lid);
        self.hca
            .commands
            .run_if_alive(&Detach { attachment })
            .map(drop)
    }

    fn modify_qp(&self, qp: &Self::Qp, change: &QpAttr, udata: Option<&Udata<'_, Self>>) -> Result {
        rdma::no_udata_io(udata)?;
        let state = QpState(change.state.0);
        // `ib_core` gives an SMI or a GSI QP its port at creation, and the device wants it in INIT.
        let own_port = qp.number.special_port().filter(|_| state == QpState::INIT);
        let wants_event = change.en_sqd_async_notify.is_some_and(|wanted| wanted != 0);
        let mut mask = QpMask::DRAIN_EVENT.when(wants_event);
        // Adds a bit to the mask if there is a value, and gives that value converted, or zero.
        macro_rules! select {
            ($bit:ident, $value:expr $(, $convert:expr)?) => {{
                mask = mask | QpMask::$bit.when($value.is_some());
                $value$(.map($convert))?.unwrap_or_default()
            }};
        }
        let attributes = QpAttributes {
            state,
            access: select!(ACCESS, change.access, Into::into),
            pkey_index: select!(PKEY_INDEX, change.pkey_index),
            port: select!(PORT, change.port_num.or(own_port)),
            qkey: select!(QKEY, change.qkey, QKey),
            path: select!(PATH, change.ah_attr, Into::into),
            mtu: select!(MTU, change.path_mtu),
            remote_qp: select!(REMOTE_QP, change.dest_qp_num, QpNumber),
            recv_psn: select!(RECV_PSN, change.rq_psn, Psn),
            send_psn: select!(SEND_PSN, change.sq_psn, Psn),
            responder_reads: select!(RESPONDER_READS, change.max_dest_rd_atomic),
            requester_reads: select!(REQUESTER_READS, change.max_rd_atomic),
            rnr_timer: select!(RNR_TIMER, change.min_rnr_timer),
            timeout: select!(TIMEOUT, change.timeout),
            retry: select!(RETRY, change.retry_cnt),
            rnr_retry: select!(RNR_RETRY, change.rnr_retry),
            migration: select!(MIGRATION, change.path_mig_state, Migration),
            alternate_path: select!(ALTERNATE, change.alt_ah_attr, Into::into),
            alternate_port: change.alt_port_num.unwrap_or_default(),
            alternate_pkey_index: change.alt_pkey_index.unwrap_or_default(),
            alternate_timeout: change.alt_timeout.unwrap_or_default(),
            ..Default::default()
        };
        let command = ModifyQp {
            qp: qp.number,
            mask,
            attributes,
        };
        // `iw_cm` and the QP's destruction would wait for ever for a connection that does not end.
        let answer = if self.hca.is_iwarp() && state == QpState::ERROR {
            self.hca.commands.insist(&ModifyQp {
                mask: QpMask::NONE,
                ..command
            })
        } else {
            self.hca.commands.run_if_alive(&command)?
        };
        // Clients of a dead device must still be able to drain their queues.
        let is_disconnect = self.hca.is_iwarp() && state == QpState::SQD;
        if answer.is_none() && !(is_disconnect || matches!(state, QpState::ERROR | QpState::RESET))
        {
            return Err(EIO);
        }
        if let Queues::Kernel(queues) = &qp.queues {
            queues.enter(state);
        }
        Ok(())
    }

    fn query_qp(&self, qp: &Self::Qp) -> Result<QpAttr> {
        let answer = self.hca.commands.run_if_alive(&QueryQp {
            qp: qp.number,
            reserved: 0,
        })?;
        let current = answer.unwrap_or(QpAttributes {
            state: QpState::ERROR,
            ..Default::default()
        });
        Ok(QpAttr {
            state: rdma::QpState(current.state.0),
            draining: current.draining != 0,
            access: Some(current.access.into()),
            ah_attr: Some(current.path.into()),
            pkey_index: Some(current.pkey_index),
            port_num: Some(current.port),
            qkey: Some(current.qkey.0),
            path_mtu: Some(current.mtu),
            dest_qp_num: Some(current.remote_qp.0),
            rq_psn: Some(current.recv_psn.0),
            sq_psn: Some(current.send_psn.0),
            max_dest_rd_atomic: Some(current.responder_reads),
            max_rd_atomic: Some(current.requester_reads),
            min_rnr_timer: Some(current.rnr_timer),
            timeout: Some(current.timeout),
            retry_cnt: Some(current.retry),
            rnr_retry: Some(current.rnr_retry),
            en_sqd_async_notify: None,
            path_mig_state: Some(current.migration.0),
            alt_ah_attr: Some(current.alternate_path.into()),
            alt_port_num: Some(current.alternate_port),
            alt_pkey_index: Some(current.alternate_pkey_index),
            alt_timeout: Some(current.alternate_timeout),
        })
    }
}

impl Drop for Qp<'_> {
    fn drop(&mut self) {
        self.entry.hca.commands.release(&DestroyQp {
            qp: self.number,
            reserved: 0,
        });
    }
}
