//! The objects that commands have made, and the MTT that each relies on.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use vhca_abi::{
    command::*, ids::DmaAddress, limits::PAGE_BYTES, memory::Translation, srq::SrqMask,
};
use zerocopy::FromBytes;

use crate::observe::{Object, StrictRule, View};

/// The most objects that one report names.
const NAMED: usize = 8;

/// What a command does to an object.
enum Effect {
    /// The command creates the object, or gives it another MTT.
    Sets(Object, Option<Translation>),
    Destroys(Object),
}

/// For each object, the top page of its MTT with a digest of that, if it has an MTT.
#[derive(Default)]
pub(super) struct Objects(BTreeMap<Object, Option<(DmaAddress, Option<u64>)>>);

pub(super) fn parse<C: FromBytes>(body: &[u8]) -> C {
    C::read_from_prefix(body).map_or_else(|_| C::new_zeroed(), |(command, _)| command)
}

fn effect(opcode: Opcode, body: &[u8]) -> Option<Effect> {
    use Effect::{Destroys, Sets};
    let chunk =
        |ReclaimChunk { table, chunk }| Object::IcmChunk(table.name().unwrap_or_default(), chunk);
    // A command that has pages begins with them.
    let with = |object, pages| Sets(object, Some(pages));
    Some(match opcode {
        Opcode::LEND_CHUNK => Sets(chunk(parse(body)), None),
        Opcode::OPEN_PAGE => Sets(Object::Uar(parse::<OpenPage>(body).page.0), None),
        Opcode::CREATE_WINDOW => Sets(Object::Mkey(parse::<CreateWindow>(body).key.index()), None),
        Opcode::CREATE_KEY | Opcode::REPLACE_KEY => {
            with(Object::Mkey(parse::<CreateKey>(body).key.index()), parse(body))
        }
        Opcode::CREATE_CQ => with(Object::Cq(parse::<CreateCq>(body).cq.0), parse(body)),
        Opcode::RESIZE_CQ => with(Object::Cq(parse::<ResizeCq>(body).cq.0), parse(body)),
        Opcode::CREATE_QP => with(Object::Qp(parse::<CreateQp>(body).qp.0), parse(body)),
        Opcode::CREATE_SRQ => with(Object::Srq(parse::<CreateSrq>(body).srq.0), parse(body)),
        Opcode::MODIFY_SRQ if parse::<ModifySrq>(body).mask.contains(SrqMask::BUFFER) => {
            with(Object::Srq(parse::<ModifySrq>(body).srq.0), parse(body))
        }
        Opcode::RECLAIM_CHUNK => Destroys(chunk(parse(body))),
        Opcode::CLOSE_PAGE => Destroys(Object::Uar(parse::<ClosePage>(body).page.0)),
        Opcode::DESTROY_KEY => Destroys(Object::Mkey(parse::<DestroyKey>(body).key.index())),
        Opcode::DESTROY_CQ => Destroys(Object::Cq(parse::<DestroyCq>(body).cq.0)),
        Opcode::DESTROY_QP => Destroys(Object::Qp(parse::<DestroyQp>(body).qp.0)),
        Opcode::DESTROY_SRQ => Destroys(Object::Srq(parse::<DestroySrq>(body).srq.0)),
        _ => return None,
    })
}

pub(super) fn destroys_object(opcode: Opcode, body: &[u8]) -> bool {
    matches!(effect(opcode, body), Some(Effect::Destroys(_)))
}

impl Objects {
    /// Follows a command that the device has answered with `status`.
    pub(super) fn follow_command(
        &mut self,
        view: &View<'_>,
        opcode: Opcode,
        body: &[u8],
        status: Status,
    ) {
        match (effect(opcode, body), status) {
            (Some(Effect::Sets(object, pages)), Status::OK) => {
                self.remove(view, object);
                let table = pages
                    .filter(|pages| pages.levels > 0 && pages.paged == 0)
                    .map(|pages| (pages.root, digest(view, pages.root)));
                self.0.insert(object, table);
            }
            (Some(Effect::Destroys(object)), Status::OK) => self.remove(view, object),
            // Only the device knows which MWs are bound to an MR, so a driver may find out like this.
            (Some(Effect::Destroys(Object::Mkey(_))), _) => {}
            (Some(Effect::Destroys(object)), Status::IN_USE) => {
                let name = opcode.name().unwrap_or_default();
                let text = format!("{name} came while other objects still use this one");
                view.log.add_breach(StrictRule::DestroyedInUse, object, text);
            }
            _ => {}
        }
    }

    pub(super) fn check_mtts(&mut self, view: &View<'_>) {
        for (&object, table) in &mut self.0 {
            table.iter_mut().for_each(|table| check_mtt(view, object, table));
        }
    }

    pub(super) fn report_left(&self, view: &View<'_>, how: &str) {
        let Some(&last) = self.0.keys().next_back() else { return };
        let mut names: Vec<_> = self.0.keys().rev().take(NAMED).map(Object::to_string).collect();
        names.extend((self.0.len() > NAMED).then(|| format!("and {} more", self.0.len() - NAMED)));
        let text = format!("the driver {how} without destroying {}", names.join(", "));
        view.log.add_breach(StrictRule::ObjectsLeft, last, text);
    }

    fn remove(&mut self, view: &View<'_>, object: Object) {
        if let Some(Some(mut table)) = self.0.remove(&object) {
            check_mtt(view, object, &mut table);
        }
    }
}

fn check_mtt(view: &View<'_>, object: Object, (table, known): &mut (DmaAddress, Option<u64>)) {
    let found = digest(view, *table);
    let (rule, problem) = match (std::mem::replace(known, found), found) {
        (Some(_), None) => (StrictRule::StaleDma, "was unmapped before the object was destroyed"),
        (Some(before), Some(now)) if before != now => (
            StrictRule::TableChanged,
            "has changed; was that page freed before the object was destroyed?",
        ),
        _ => return,
    };
    view.log.add_breach(rule, object, format!("the MTT at {:#x} {problem}", table.0));
}

fn digest(view: &View<'_>, table: DmaAddress) -> Option<u64> {
    view.memory
        .peek::<[u8; PAGE_BYTES]>(table)
        .map(|page| BuildHasherDefault::<DefaultHasher>::default().hash_one(page))
}
