//! Naming a WR as its program knows it, from the work logs in its QP's buffer.

use super::{context::WqContext, send_wqe::SendWqe};
use crate::env::Env;

/// Returns `wr_id N`, in hexadecimal if the id looks like a pointer.
pub fn describe_wr_id(id: u64) -> String {
    if id > u32::MAX.into() { format!("wr_id {id:#x}") } else { format!("wr_id {id}") }
}

impl WqContext {
    /// Returns the `wr_id` of the send WR with this running index, if the buffer has the logs.
    pub fn peek_send_id(&self, env: &Env, index: u32) -> Option<u64> {
        let [send, _] = self.shape.logs()?;
        self.buffer.peek(env, send.id_offset(index))
    }

    /// Returns the `wr_id` of the WR with this running index in the QP's own receive queue.
    pub fn peek_recv_id(&self, env: &Env, index: u32) -> Option<u64> {
        let [_, recv] = self.shape.logs().filter(|_| self.has_recv_queue())?;
        self.buffer.peek(env, recv.id_offset(index))
    }

    /// Returns how many send WRs have completed, and still take up room since no poll has freed them.
    pub fn unpolled_sends(&self, env: &Env) -> Option<u32> {
        let [send, _] = self.shape.logs().filter(|_| !self.matches_tags())?;
        Some(self.sq.completed.wrapping_sub(self.buffer.peek(env, send.offset)?))
    }

    /// Names the send WR with this running index, whose WQE is `wqe`.
    pub fn describe_send(&self, env: &Env, index: u32, wqe: &SendWqe) -> String {
        let opcode = wqe.header.opcode.name().unwrap_or("no known opcode");
        let id = self.peek_send_id(env, index).filter(|_| !self.matches_tags());
        let id = id.map(|id| format!(", {}", describe_wr_id(id))).unwrap_or_default();
        format!("request {index} ({opcode}, {} bytes{id})", wqe.extent())
    }

    /// Returns the running index of the receive that the QP is using, in its queue or its SRQ.
    #[inline(always)]
    pub(crate) fn recv_index(&self) -> u32 {
        if self.uses_srq() { self.srq_wqe.index } else { self.rq_consumer }
    }

    /// Returns the `wr_id` of that receive, unless it is a kernel client's.
    pub(crate) fn oldest_recv_id(&self, env: &Env) -> Option<u64> {
        let from_srq = self.holds_srq_wqe() && !self.is_privileged();
        from_srq.then(|| self.srq_wqe.id()).or_else(|| self.peek_recv_id(env, self.rq_consumer))
    }
}
