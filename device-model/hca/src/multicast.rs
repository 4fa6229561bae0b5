//! Which QPs take each multicast group's packets. The table is on chip.

use std::collections::BTreeMap;

use vhca_abi::{
    command::{Attach, Status},
    ids::{Lid, QpNumber},
};

pub(crate) const MAX_GROUPS: usize = 1024;
pub(crate) const MAX_GROUP_QPS: usize = 256;

#[derive(Default)]
pub(crate) struct Groups(BTreeMap<([u8; 16], u16), Vec<QpNumber>>);

impl Groups {
    pub(crate) fn attach(&mut self, &Attach { gid, lid, qp, .. }: &Attach) -> Result<(), Status> {
        match self.0.get(&(gid, lid.0)) {
            Some(members) if members.contains(&qp) => return Ok(()),
            Some(members) if members.len() >= MAX_GROUP_QPS => return Err(Status::FULL),
            None if self.0.len() >= MAX_GROUPS => return Err(Status::FULL),
            _ => self.0.entry((gid, lid.0)).or_default().push(qp),
        }
        Ok(())
    }

    pub(crate) fn detach(&mut self, &Attach { gid, lid, qp, .. }: &Attach) -> Result<(), Status> {
        let members = self.0.get_mut(&(gid, lid.0)).filter(|members| members.contains(&qp));
        let members = members.ok_or(Status::NO_SUCH_OBJECT)?;
        members.retain(|&member| member != qp);
        if members.is_empty() {
            self.0.remove(&(gid, lid.0));
        }
        Ok(())
    }

    /// Detaches a QP from every group.
    pub(crate) fn forget(&mut self, qp: QpNumber) {
        self.0.retain(|_, members| {
            members.retain(|&member| member != qp);
            !members.is_empty()
        });
    }

    /// The QP at this place in a group.
    pub(crate) fn member(&self, gid: [u8; 16], lid: Lid, place: usize) -> Option<QpNumber> {
        self.0.get(&(gid, lid.0))?.get(place).copied()
    }
}
