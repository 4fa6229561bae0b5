//! Which QPs take each multicast group's packets. The table is on chip.

use std::collections::{BTreeMap, BTreeSet};

use vhca_abi::{
    command::{Attach, Status},
    ids::{Lid, QpNumber},
};

pub(crate) const MAX_GROUPS: usize = 1024;
pub(crate) const MAX_GROUP_QPS: usize = 256;

/// Privileged QPs can go this many times beyond both limits, so that processes which have filled
/// the table or a group do not keep IPoIB from joining.
const PRIVILEGED_FACTOR: usize = 2;

/// A group's GID and LID.
type Group = ([u8; 16], u16);

#[derive(Default)]
pub(crate) struct MulticastGroups {
    members: BTreeMap<Group, Vec<QpNumber>>,
    /// The memberships by QP, so that destroying a QP does not search every group.
    joined: BTreeSet<(u32, Group)>,
}

impl MulticastGroups {
    pub(crate) fn attach(
        &mut self,
        attachment: &Attach,
        is_privileged: bool,
    ) -> Result<(), Status> {
        let qp = attachment.qp;
        let group = (attachment.gid, attachment.lid.0);
        let factor = if is_privileged { PRIVILEGED_FACTOR } else { 1 };
        match self.members.get(&group) {
            _ if self.joined.contains(&(qp.0, group)) => return Ok(()),
            Some(members) if members.len() >= factor * MAX_GROUP_QPS => return Err(Status::FULL),
            None if self.members.len() >= factor * MAX_GROUPS => return Err(Status::FULL),
            _ => self.members.entry(group).or_default().push(qp),
        }
        self.joined.insert((qp.0, group));
        Ok(())
    }

    pub(crate) fn detach(&mut self, &Attach { gid, lid, qp, .. }: &Attach) -> Result<(), Status> {
        self.leave(qp, (gid, lid.0)).then_some(()).ok_or(Status::NO_SUCH_OBJECT)
    }

    /// Detaches a QP from every group.
    pub(crate) fn forget(&mut self, qp: QpNumber) {
        while let Some(&(member, group)) = self.joined.range((qp.0, Group::default())..).next()
            && member == qp.0
        {
            self.leave(qp, group);
        }
    }

    /// Returns whether the QP was in the group.
    fn leave(&mut self, qp: QpNumber, group: Group) -> bool {
        if let Some(members) = self.members.get_mut(&group) {
            members.retain(|&member| member != qp);
            if members.is_empty() {
                self.members.remove(&group);
            }
        }
        self.joined.remove(&(qp.0, group))
    }

    /// The QP at this place in a group.
    pub(crate) fn member(&self, gid: [u8; 16], lid: Lid, place: usize) -> Option<QpNumber> {
        self.members.get(&(gid, lid.0))?.get(place).copied()
    }
}
