// SPDX-License-Identifier: GPL-2.0

//! A queue pair: it owns a number and the process's pinned rings. Its state is the device's.

use kernel::prelude::*;

use crate::{
    abi::{
        command::{CreateQp, DestroyQp, ModifyQp, QueryQp},
        ids::{Lid, Psn, QpNumber},
        qp::{Path, QpAttributes, QpMask, QpState, Transport},
        user::QpRequest,
    },
    context::UserContext,
    cq::CompletionQueue,
    hca::Hca,
    memory::UserBuffer,
    pd::Domain,
    rdma::{self, Caller, GlobalRoute, PathAttr, QpAttr, QpCapacity, QpInit},
    tables::Entry,
};

pub(crate) struct QueuePair<'bound> {
    number: QpNumber,
    init: QpInit,
    entry: Entry<'bound>,
    _buffer: UserBuffer,
}

impl<'bound> rdma::Qp<Hca<'bound>> for QueuePair<'bound> {
    fn create(
        context: &UserContext<'bound>,
        caller: &Caller<'_>,
        pd: &Domain<'bound>,
        send_cq: &CompletionQueue<'bound>,
        recv_cq: &CompletionQueue<'bound>,
        init: QpInit,
    ) -> Result<Self> {
        let hca = &context.hca;
        let QpRequest {
            buffer,
            send_tag,
            recv_tag,
            shape,
            reserved,
        } = caller.request()?;
        if reserved != 0 {
            return Err(EOPNOTSUPP);
        }
        if !shape.is_valid() || !is_within_limits(hca, &init.capacity) {
            return Err(EINVAL);
        }
        let buffer = UserBuffer::pin_queue(hca.function, caller, buffer, shape.bytes())?;
        let entry = Entry::new(hca, |hca| &hca.qps)?;
        let number = QpNumber(entry.number);
        hca.commands.run(&CreateQp {
            pages: buffer.translation,
            qp: number,
            pd: pd.number,
            page: context.page,
            send_cq: send_cq.number,
            recv_cq: recv_cq.number,
            send_tag,
            recv_tag,
            shape,
            transport: Transport::RC,
            ..Default::default()
        })?;
        Ok(Self {
            number,
            init,
            entry,
            _buffer: buffer,
        })
    }

    fn number(&self) -> u32 {
        self.number.0
    }

    fn modify(&self, change: &QpAttr) -> Result {
        let mut mask =
            QpMask::DRAIN_EVENT.when(change.en_sqd_async_notify.is_some_and(|wanted| wanted != 0));
        let attributes = QpAttributes {
            state: QpState(change.state.0),
            access: select(&mut mask, QpMask::ACCESS, change.access.map(Into::into)),
            pkey_index: select(&mut mask, QpMask::PKEY_INDEX, change.pkey_index),
            port: select(&mut mask, QpMask::PORT, change.port_num),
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
            ..Default::default()
        };
        self.entry.hca.commands.run(&ModifyQp {
            qp: self.number,
            mask,
            attributes,
        })
    }

    fn query(&self) -> Result<(QpAttr, QpInit)> {
        let current = self.entry.hca.commands.run(&QueryQp {
            qp: self.number,
            reserved: 0,
        })?;
        let attr = QpAttr {
            state: rdma::QpState(current.state.0),
            draining: current.draining != 0,
            access: Some(current.access.into()),
            path: Some(current.path.into()),
            pkey_index: Some(current.pkey_index),
            port_num: Some(current.port),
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

impl From<PathAttr> for Path {
    fn from(path: PathAttr) -> Self {
        let local = Self {
            lid: Lid(path.lid),
            service_level: path.service_level,
            static_rate: path.static_rate,
            ..Self::default()
        };
        path.global.map_or(
            local,
            |GlobalRoute {
                 gid,
                 gid_index,
                 flow_label,
                 hop_limit,
                 traffic_class,
             }| Self {
                global: 1,
                gid,
                gid_index,
                flow_label,
                hop_limit,
                traffic_class,
                ..local
            },
        )
    }
}

impl From<Path> for PathAttr {
    fn from(path: Path) -> Self {
        let Path {
            gid,
            gid_index,
            flow_label,
            hop_limit,
            traffic_class,
            service_level,
            static_rate,
            ..
        } = path;
        let global = (path.global != 0).then_some(GlobalRoute {
            gid,
            gid_index,
            flow_label,
            hop_limit,
            traffic_class,
        });
        Self {
            lid: path.lid.0,
            service_level,
            static_rate,
            global,
        }
    }
}
