// SPDX-License-Identifier: GPL-2.0

//! A queue pair: it owns a number and rings, which are a process's or the kernel's.
//! Its state is the device's.

use kernel::{prelude::*, sync::Arc};

use crate::{
    abi::{
        command::{Attach, CreateQp, DestroyQp, Detach, ModifyQp, QueryQp},
        ids::{Lid, Psn, QKey, QpNumber},
        qp::{Migration, QpAttributes, QpMask, QpState, Transport},
        user::QpRequest,
    },
    domains::Xrcd,
    hca::Hca,
    kverbs::KernelQp,
    memory::UserBuffer,
    page::Page,
    rdma::{self, QpAttr, QpCapacity, QpInit, QpParents, QpType, QpUser, RecvWr, SendWr},
    tables::Entry,
};

pub(crate) struct QueuePair<'bound> {
    number: QpNumber,
    init: QpInit,
    /// It goes before the number does, which tags its completions.
    queues: Queues<'bound>,
    entry: Entry<'bound>,
}

enum Queues<'bound> {
    /// An XRC target has none.
    None,
    Process {
        _buffer: UserBuffer,
        _page: Page<'bound>,
    },
    Kernel(KernelQp),
}

impl<'bound> QueuePair<'bound> {
    /// Creates a QP, once `prepare` has made its queues and completed the command.
    fn new(
        hca: &Arc<Hca<'bound>>,
        init: QpInit,
        prepare: impl FnOnce(&mut CreateQp) -> Result<Queues<'bound>>,
    ) -> Result<Self> {
        let entry = match init.kind {
            QpType::Subnet => Entry::special_qp(hca, QpNumber::special(init.port, 0)),
            QpType::General => Entry::special_qp(hca, QpNumber::special(init.port, 1)),
            _ => Entry::new(hca, |hca| &hca.qps),
        }?;
        let transport = match init.kind {
            QpType::Rc => Transport::RC,
            QpType::Uc => Transport::UC,
            QpType::Ud | QpType::Subnet | QpType::General => Transport::UD,
            QpType::XrcInitiator => Transport::XRC_INITIATOR,
            QpType::XrcTarget => Transport::XRC_TARGET,
        };
        let mut command = CreateQp {
            qp: QpNumber(entry.number),
            transport,
            ..Default::default()
        };
        let queues = prepare(&mut command)?;
        hca.commands.run(&command)?;
        Ok(Self {
            number: command.qp,
            init,
            queues,
            entry,
        })
    }

    fn of_kernel(&self) -> Result<&KernelQp> {
        match &self.queues {
            Queues::Kernel(queues) => Ok(queues),
            _ => Err(EINVAL),
        }
    }
}

impl<'bound> rdma::Qp<Hca<'bound>> for QueuePair<'bound> {
    fn create(
        parents: QpParents<'_, Hca<'bound>>,
        user: QpUser<'_, Hca<'bound>>,
        init: QpInit,
    ) -> Result<Self> {
        let QpParents {
            pd,
            send_cq,
            recv_cq,
            srq,
        } = parents;
        let hca = &pd.hca;
        // The device would take a missing CQ for CQ 0, which may be another process's.
        let has_cqs = recv_cq.is_some() || init.kind == QpType::XrcInitiator;
        if !has_cqs {
            return Err(EINVAL);
        }
        if init.kind == QpType::XrcInitiator && !hca.has_srqs() {
            return Err(EOPNOTSUPP);
        }
        Self::new(hca, init, |command| {
            (command.pd, command.send_cq) = (pd.number(), send_cq.number);
            command.recv_cq = recv_cq.map(|cq| cq.number).unwrap_or_default();
            command.srq = srq.map(|srq| srq.number).unwrap_or_default();
            match user {
                QpUser::Process(context, caller) => {
                    let QpRequest {
                        buffer,
                        send_tag,
                        recv_tag,
                        shape,
                        page,
                    } = caller.request()?;
                    if shape.reserved != Default::default() {
                        return Err(EOPNOTSUPP);
                    }
                    caller.respond(&())?;
                    // Kernel clients are held only to the layouts' bounds: the MAD layer never asks
                    // for a device's limits, and a port is of no use without it.
                    if !shape.is_valid() || !is_within_limits(hca, &init.capacity) {
                        return Err(EINVAL);
                    }
                    let (_page, _buffer) = (
                        context.page(page)?,
                        UserBuffer::pin_queue(hca.function, caller, buffer, shape.bytes())?,
                    );
                    *command = CreateQp {
                        pages: _buffer.translation,
                        page,
                        send_tag,
                        recv_tag,
                        shape,
                        ..*command
                    };
                    Ok(Queues::Process { _buffer, _page })
                }
                QpUser::Kernel(token) => {
                    let cqs = [
                        send_cq.of_kernel()?,
                        recv_cq.ok_or(EOPNOTSUPP)?.of_kernel()?,
                    ];
                    let srq = srq.map(|srq| srq.of_kernel()).transpose()?;
                    KernelQp::new(hca, command, cqs, srq, token, &init).map(Queues::Kernel)
                }
            }
        })
    }

    fn create_xrc_target(domain: &Xrcd<'bound>, init: QpInit) -> Result<Self> {
        Self::new(&domain.hca, init, |command| {
            command.xrc_domain = domain.number();
            Ok(Queues::None)
        })
    }

    fn set_attached(&self, gid: [u8; 16], lid: u16, attached: bool) -> Result {
        let (commands, attachment) = (
            &self.entry.hca.commands,
            Attach {
                gid,
                qp: self.number,
                lid: Lid(lid),
                reserved: 0,
            },
        );
        if attached {
            commands.run(&attachment)
        } else {
            commands.run_if_alive(&Detach { attachment }).map(drop)
        }
    }

    fn post_sends<'a>(
        &self,
        requests: impl Iterator<Item = Result<SendWr<'a, Hca<'bound>>>>,
    ) -> Result
    where
        Hca<'bound>: 'a,
    {
        self.of_kernel()?
            .post_sends(&self.entry.hca.doorbell, requests)
    }

    fn post_recvs<'a>(&self, requests: impl Iterator<Item = RecvWr<'a>>) -> Result {
        self.of_kernel()?
            .post_recvs(&self.entry.hca.doorbell, requests)
    }

    fn number(&self) -> u32 {
        self.number.0
    }

    fn modify(&self, change: &QpAttr) -> Result {
        let mut mask =
            QpMask::DRAIN_EVENT.when(change.en_sqd_async_notify.is_some_and(|wanted| wanted != 0));
        let state = QpState(change.state.0);
        // ib_core gives QP0 and QP1 their port when it creates them, and the device wants it in INIT.
        let port = change.port_num.or(self
            .number
            .special_port()
            .filter(|_| state == QpState::INIT));
        let alternate = select(
            &mut mask,
            QpMask::ALTERNATE,
            change.alternate_path.map(Into::into),
        );
        let attributes = QpAttributes {
            state,
            access: select(&mut mask, QpMask::ACCESS, change.access.map(Into::into)),
            pkey_index: select(&mut mask, QpMask::PKEY_INDEX, change.pkey_index),
            port: select(&mut mask, QpMask::PORT, port),
            qkey: select(&mut mask, QpMask::QKEY, change.qkey.map(QKey)),
            path: select(&mut mask, QpMask::PATH, change.path.map(Into::into)),
            mtu: select(&mut mask, QpMask::MTU, change.path_mtu),
            remote_qp: select(
                &mut mask,
                QpMask::REMOTE_QP,
                change.dest_qp_num.map(QpNumber),
            ),
            recv_psn: select(&mut mask, QpMask::RECV_PSN, change.rq_psn.map(Psn)),
            send_psn: select(&mut mask, QpMask::SEND_PSN, change.sq_psn.map(Psn)),
            responder_reads: select(
                &mut mask,
                QpMask::RESPONDER_READS,
                change.max_dest_rd_atomic,
            ),
            requester_reads: select(&mut mask, QpMask::REQUESTER_READS, change.max_rd_atomic),
            rnr_timer: select(&mut mask, QpMask::RNR_TIMER, change.min_rnr_timer),
            timeout: select(&mut mask, QpMask::TIMEOUT, change.timeout),
            retry: select(&mut mask, QpMask::RETRY, change.retry_cnt),
            rnr_retry: select(&mut mask, QpMask::RNR_RETRY, change.rnr_retry),
            migration: select(
                &mut mask,
                QpMask::MIGRATION,
                change.path_mig_state.map(Migration),
            ),
            alternate_path: alternate,
            alternate_port: change.alt_port_num.unwrap_or_default(),
            alternate_pkey_index: change.alt_pkey_index.unwrap_or_default(),
            alternate_timeout: change.alt_timeout.unwrap_or_default(),
            ..Default::default()
        };
        let answer = self.entry.hca.commands.run_if_alive(&ModifyQp {
            qp: self.number,
            mask,
            attributes,
        })?;
        // Clients of a dead device must still be able to drain their queues.
        if answer.is_none() && !matches!(state, QpState::ERROR | QpState::RESET) {
            return Err(EIO);
        }
        if let Queues::Kernel(queues) = &self.queues {
            queues.enter(state);
        }
        Ok(())
    }

    fn query(&self) -> Result<(QpAttr, QpInit)> {
        let answer = self.entry.hca.commands.run_if_alive(&QueryQp {
            qp: self.number,
            reserved: 0,
        })?;
        let current = answer.unwrap_or(QpAttributes {
            state: QpState::ERROR,
            ..Default::default()
        });
        let attr = QpAttr {
            state: rdma::QpState(current.state.0),
            draining: current.draining != 0,
            access: Some(current.access.into()),
            path: Some(current.path.into()),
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
            alternate_path: Some(current.alternate_path.into()),
            alt_port_num: Some(current.alternate_port),
            alt_pkey_index: Some(current.alternate_pkey_index),
            alt_timeout: Some(current.alternate_timeout),
        };
        Ok((attr, self.init))
    }
}

impl Drop for QueuePair<'_> {
    fn drop(&mut self) {
        self.entry.hca.commands.release(&DestroyQp {
            qp: self.number,
            reserved: 0,
        });
    }
}

fn is_within_limits(hca: &Hca<'_>, capacity: &QpCapacity) -> bool {
    capacity.send_wr.max(capacity.recv_wr) <= hca.info.max_queue_wqes
        && capacity.send_sge.max(capacity.recv_sge) <= hca.info.max_sge
        && capacity.inline_data <= hca.info.max_inline
}

/// Adds `bit` to `mask` if there is a value, and returns that value or zero.
fn select<T: Default>(mask: &mut QpMask, bit: QpMask, value: Option<T>) -> T {
    *mask = *mask | bit.when(value.is_some());
    value.unwrap_or_default()
}
