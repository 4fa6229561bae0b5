// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Sizing a QP's memory from what its user asks for.

use super::{
    super::{
        cqe::CqeOpcode,
        limits::{LINE_BYTES, MAX_DATAGRAM_INLINE, MAX_INLINE, MAX_QUEUE_WQES, MAX_SGE},
        qp::{Path, Transport},
        words::Words,
        wqe::{AtomicOperands, LogShape, QpShape, SendHeader, Sge, INLINE_GAP},
    },
    WorkLog,
};

/// What a QP can hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpCapacity {
    /// The send WRs in progress.
    pub send_wqes: u32,
    /// The receive WRs posted.
    pub recv_wqes: u32,
    /// The SGEs in a send WR.
    pub send_sges: u32,
    /// The SGEs in a receive WR.
    pub recv_sges: u32,
    /// The inline bytes in a send WR.
    pub inline: u32,
}

/// The memory of a QP: the buffer that the device sees, then a [`WorkLog`] for each queue.
#[derive(Clone, Copy, Debug)]
pub struct QpPlan {
    /// The QP's transport.
    pub transport: Transport,
    /// What the QP really holds, which is at least what was asked for.
    pub capacity: QpCapacity,
    /// The part that the device sees.
    pub shape: QpShape,
}

impl QpPlan {
    /// The smallest plan that holds `wanted`, unless that is past a limit.
    pub fn holding(transport: Transport, wanted: QpCapacity) -> Option<Self> {
        if wanted.send_wqes.max(wanted.recv_wqes) > MAX_QUEUE_WQES
            || wanted.send_sges.max(wanted.recv_sges) > MAX_SGE
            || wanted.inline > Self::max_inline(transport)
        {
            return None;
        }
        let send_sges = wanted.send_sges.max(1);
        let (list_segment, inline_segment) = match transport {
            Transport::UD => (size_of::<Path>(), size_of::<Path>()),
            _ => (size_of::<AtomicOperands>(), 0),
        };
        let inline_offset = size_of::<SendHeader>() + inline_segment + INLINE_GAP;
        let gather = size_of::<SendHeader>() + list_segment + send_sges as usize * size_of::<Sge>();
        let wqe_lines = gather
            .max(inline_offset + wanted.inline as usize)
            .div_ceil(LINE_BYTES);
        let capacity = QpCapacity {
            send_wqes: wanted.send_wqes.next_power_of_two(),
            recv_wqes: wanted.recv_wqes.next_power_of_two(),
            send_sges,
            recv_sges: wanted.recv_sges.next_power_of_two(),
            inline: (wqe_lines * LINE_BYTES - inline_offset) as u32,
        };
        let send_lines = (capacity.send_wqes as usize * wqe_lines).next_power_of_two();
        let shape = QpShape {
            log_send_lines: send_lines.ilog2() as u8,
            log_recv_wqes: capacity.recv_wqes.ilog2() as u8,
            log_recv_sges: capacity.recv_sges.ilog2() as u8,
            send_ids: 0,
        };
        Some(Self {
            transport,
            capacity,
            shape,
        })
    }

    /// The most inline bytes that a WQE of this transport holds.
    pub fn max_inline(transport: Transport) -> u32 {
        match transport {
            Transport::UD => MAX_DATAGRAM_INLINE,
            _ => MAX_INLINE,
        }
    }

    /// The same plan, with its work logs in the buffer, so that the device can name each `wr_id`.
    pub fn with_visible_logs(mut self) -> Self {
        self.shape.send_ids = self.logs()[0].ids.ilog2() as u8 + 1;
        self
    }

    /// The same plan, with no more capacity than the `wanted` that it was made for.
    pub fn without_slack(self, wanted: QpCapacity) -> Self {
        Self {
            capacity: wanted,
            ..self
        }
    }

    /// The size of the whole memory.
    pub fn bytes(&self) -> usize {
        self.logs()[1].end()
    }

    /// The send queue's log in `memory`.
    pub fn send_log<M: Words>(&self, memory: M) -> WorkLog<M> {
        WorkLog::new(
            memory,
            self.logs()[0],
            self.capacity.send_wqes,
            CqeOpcode::SEND,
        )
    }

    /// The receive queue's log in `memory`.
    pub fn recv_log<M: Words>(&self, memory: M) -> WorkLog<M> {
        WorkLog::new(
            memory,
            self.logs()[1],
            self.capacity.recv_wqes,
            CqeOpcode::RECV,
        )
    }

    fn logs(&self) -> [LogShape; 2] {
        self.shape.logs_for(self.capacity.send_wqes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGEST: QpCapacity = QpCapacity {
        send_wqes: MAX_QUEUE_WQES,
        recv_wqes: MAX_QUEUE_WQES,
        send_sges: MAX_SGE,
        recv_sges: MAX_SGE,
        inline: MAX_INLINE,
    };

    #[test]
    fn the_largest_capacity_has_a_valid_shape() {
        for transport in [Transport::RC, Transport::UD] {
            let largest = QpCapacity {
                inline: QpPlan::max_inline(transport),
                ..LARGEST
            };
            let plan = QpPlan::holding(transport, largest).unwrap();
            assert_eq!(plan.capacity, largest);
            assert!(plan.shape.is_valid());
        }
    }

    #[test]
    fn one_past_any_limit_is_refused() {
        for wanted in [
            QpCapacity {
                send_wqes: MAX_QUEUE_WQES + 1,
                ..LARGEST
            },
            QpCapacity {
                recv_wqes: MAX_QUEUE_WQES + 1,
                ..LARGEST
            },
            QpCapacity {
                send_sges: MAX_SGE + 1,
                ..LARGEST
            },
            QpCapacity {
                recv_sges: MAX_SGE + 1,
                ..LARGEST
            },
            QpCapacity {
                inline: MAX_INLINE + 1,
                ..LARGEST
            },
        ] {
            assert!(
                QpPlan::holding(Transport::RC, wanted).is_none(),
                "{wanted:?}"
            );
        }
    }
}
