//! The objects that commands have made, and the tables that each relies on.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use vhca_abi::{
    command::*, ids::DmaAddress, limits::PAGE_BYTES, memory::Translation, srq::SrqMask,
};
use zerocopy::FromBytes;

use super::{Strict, StrictRule};
use crate::{bus::Bus, observe::error_log::Object};

/// The most objects that one report names.
const NAMED: usize = 8;

/// What a command does to an object.
enum Effect {
    /// It makes it, or gives it other pages.
    Sets(Object, Option<Translation>),
    Destroys(Object),
}

/// For each object, its top table with a digest of that, if it has a table.
#[derive(Default)]
pub(crate) struct Objects(BTreeMap<Object, Option<(DmaAddress, Option<u64>)>>);

fn read<C: FromBytes>(body: &[u8]) -> C {
    C::read_from_prefix(body).map_or_else(|_| C::new_zeroed(), |(command, _)| command)
}

fn effect(opcode: Opcode, body: &[u8]) -> Option<Effect> {
    use Effect::{Destroys, Sets};
    let chunk =
        |ReclaimChunk { table, chunk }| Object::Chunk(table.name().unwrap_or_default(), chunk);
    // A command that has pages begins with them.
    let with = |object, pages| Sets(object, Some(pages));
    Some(match opcode {
        Opcode::LEND_CHUNK => Sets(chunk(read(body)), None),
        Opcode::OPEN_PAGE => Sets(Object::Page(read::<OpenPage>(body).page.0), None),
        Opcode::CREATE_WINDOW => Sets(Object::Key(read::<CreateWindow>(body).key.index()), None),
        Opcode::CREATE_KEY | Opcode::REPLACE_KEY => {
            with(Object::Key(read::<CreateKey>(body).key.index()), read(body))
        }
        Opcode::CREATE_CQ => with(Object::Cq(read::<CreateCq>(body).cq.0), read(body)),
        Opcode::RESIZE_CQ => with(Object::Cq(read::<ResizeCq>(body).cq.0), read(body)),
        Opcode::CREATE_QP => with(Object::Qp(read::<CreateQp>(body).qp.0), read(body)),
        Opcode::CREATE_SRQ => with(Object::Srq(read::<CreateSrq>(body).srq.0), read(body)),
        Opcode::MODIFY_SRQ if read::<ModifySrq>(body).mask.contains(SrqMask::BUFFER) => {
            with(Object::Srq(read::<ModifySrq>(body).srq.0), read(body))
        }
        Opcode::RECLAIM_CHUNK => Destroys(chunk(read(body))),
        Opcode::CLOSE_PAGE => Destroys(Object::Page(read::<ClosePage>(body).page.0)),
        Opcode::DESTROY_KEY => Destroys(Object::Key(read::<DestroyKey>(body).key.index())),
        Opcode::DESTROY_CQ => Destroys(Object::Cq(read::<DestroyCq>(body).cq.0)),
        Opcode::DESTROY_QP => Destroys(Object::Qp(read::<DestroyQp>(body).qp.0)),
        Opcode::DESTROY_SRQ => Destroys(Object::Srq(read::<DestroySrq>(body).srq.0)),
        _ => return None,
    })
}

impl Strict {
    /// Follows a command that the device has answered with `status`.
    pub(crate) fn follow_command(
        &mut self,
        bus: &Bus,
        opcode: Opcode,
        body: &[u8],
        status: Status,
    ) {
        match (effect(opcode, body), status) {
            (Some(Effect::Sets(object, pages)), Status::OK) => {
                self.objects.remove(bus, object);
                let table = pages
                    .filter(|pages| pages.levels > 0 && pages.paged == 0)
                    .map(|pages| (pages.root, digest(bus, pages.root)));
                self.objects.0.insert(object, table);
            }
            (Some(Effect::Destroys(object)), Status::OK) => self.objects.remove(bus, object),
            // Only the device knows which windows are bound, so a driver may ask it in this way.
            (Some(Effect::Destroys(Object::Key(_))), _) => {}
            (Some(Effect::Destroys(object)), Status::IN_USE) => {
                bus.breach(StrictRule::DestroyedInUse, object, || {
                    format!(
                        "{} came while other objects still use it",
                        opcode.name().unwrap_or_default()
                    )
                })
            }
            _ => {}
        }
        match (opcode, status) {
            (Opcode::LEND_CHUNK, Status::OK) => self.shadow.lend(bus, read(body)),
            (Opcode::RECLAIM_CHUNK, Status::OK) => self.shadow.reclaim(bus, read(body)),
            _ => {}
        }
    }

    /// Follows a command that a fault rule has ended with `status`.
    pub(crate) fn follow_injected(&mut self, opcode: Opcode, body: &[u8], status: Status) {
        self.is_excused |=
            status == Status::PENDING || matches!(effect(opcode, body), Some(Effect::Destroys(_)));
    }
}

impl Objects {
    pub(super) fn check_tables(&mut self, bus: &Bus) {
        for (&object, table) in &mut self.0 {
            table.iter_mut().for_each(|table| check_table(bus, object, table));
        }
    }

    pub(super) fn report_left(&self, bus: &Bus, how: &str) {
        let Some(&last) = self.0.keys().next_back() else { return };
        bus.breach(StrictRule::ObjectsLeft, last, || {
            let mut names: Vec<_> =
                self.0.keys().rev().take(NAMED).map(Object::to_string).collect();
            names.extend(
                (self.0.len() > NAMED).then(|| format!("and {} more", self.0.len() - NAMED)),
            );
            format!("the driver {how} without destroying {}", names.join(", "))
        });
    }

    fn remove(&mut self, bus: &Bus, object: Object) {
        if let Some(Some(mut table)) = self.0.remove(&object) {
            check_table(bus, object, &mut table);
        }
    }
}

fn check_table(bus: &Bus, object: Object, (table, known): &mut (DmaAddress, Option<u64>)) {
    let (found, at) = (digest(bus, *table), table.0);
    match (std::mem::replace(known, found), found) {
        (Some(_), None) => bus.breach(StrictRule::StaleDma, object, || format!("its table at {at:#x} was unmapped before it was destroyed")),
        (Some(before), Some(now)) if before != now => bus.breach(StrictRule::TableChanged, object, || {
            format!("its table at {at:#x} has changed; was that page freed before the object was destroyed?")
        }),
        _ => {}
    }
}

fn digest(bus: &Bus, table: DmaAddress) -> Option<u64> {
    bus.peek::<[u8; PAGE_BYTES]>(table)
        .map(|page| BuildHasherDefault::<DefaultHasher>::default().hash_one(page))
}
