//! A message whose tag is the last in the receiver's list, which the card or a core searches.

use vhca_abi::{
    cqe::CqeFlags,
    limits::{LINE_BYTES, MAX_TAGS},
    qp::Transport,
    queue::{QpCapacity, SendRequest},
    tags::{TagOpcode, TagOperation, TagShape},
    wqe::SendOpcode,
};
use vhca_profile::Profile;
use vhca_wire::{TagHeader, TagKind};

use super::{Experiment, Outcome, Setting, Settings, Sweep, variants};
use crate::{
    Error,
    model::{Card, Data, Duty, Model},
};

pub(super) const EXPERIMENT: Experiment = Experiment {
    name: "matching",
    summary: "A message for the last of the posted tags, which the card matches or a core does",
    settings: &[
        Setting::new("posted", "the tags in the list", 1..=MAX_TAGS),
        Setting::new("size", "the bytes of the message", 1..=4080),
        Setting::new("compare", "the card's nanoseconds for each tag", 0..=10_000),
    ],
    sweeps: |_| {
        vec![Sweep::new("posted", &[1, 4, 16, 64, 256, 1024], &[("size", 1024), ("compare", 8)])]
    },
    run: |profile, settings| {
        let matchers = [("software", false), ("device", true)];
        variants(matchers, |is_offloaded| measure(profile, settings, is_offloaded))
    },
};

fn measure(profile: &Profile, settings: &Settings, is_offloaded: bool) -> Result<Outcome, Error> {
    if !profile.limits.shared_queues {
        return Err(Error::Lacks("SRQs"));
    }
    let [posted, size, compare_ns] = ["posted", "size", "compare"].map(|name| settings.get(name));
    let mut model = Model::new(&[Card { compare_ns, ..Card::real(profile) }; 2])?;
    let mut sender = model.core(0, 8, Duty::Polls)?;
    let mut receiver = model.core(1, 8, Duty::Polls)?;
    let capacity = QpCapacity { send_wqes: 4, recv_wqes: 4, ..QpCapacity::default() };
    let mut near = model.qp(Transport::RC, capacity, &mut sender)?;
    let (mut far, mut tags) = if is_offloaded {
        let shape = TagShape::holding(posted, 1).ok_or(Error::TooLarge("a list has 1,024 tags"))?;
        model.matching_qp(shape, &mut receiver).map(|(end, tags)| (end, Some(tags)))?
    } else {
        (model.qp(Transport::RC, capacity, &mut receiver)?, None)
    };
    model.pair(&near, &far)?;
    let length = TagHeader::BYTES + size as usize;
    let message = model.mr(0, length)?;
    let buffer = model.mr(1, length)?.sge(0, length);
    message.memory.write(0, &TagHeader { kind: TagKind::Eager, context: [0; 4], tag: 0 }.encode());
    let addition = move |tag: u32| TagOperation {
        opcode: TagOpcode::ADD,
        tag: tag.into(),
        mask: u64::MAX,
        buffer,
        ..TagOperation::default()
    };
    if let Some(tags) = &mut tags {
        (1..posted).try_for_each(|tag| receiver.add_tag(tags, addition(tag)))?;
    }
    let [latency, busy] = model.finish(async move {
        let mut figures = [0.0; 2];
        // The first time warms the caches.
        for _ in 0..2 {
            match &mut tags {
                Some(tags) => receiver.add_tag(tags, addition(0))?,
                None => receiver.post_recv(&mut far.recv, 0, buffer)?,
            }
            receiver.pay().await;
            let start = sender.now();
            let request = SendRequest { opcode: SendOpcode::SEND, ..Default::default() };
            sender.post(&mut near.send, &request, Data::At(message.sge(0, length)))?;
            sender.ring(&mut near.send).await?;
            receiver.notice().await;
            let arrival = receiver.now();
            if receiver.completion()?.cqe.flags.contains(CqeFlags::DATA_VALID) != is_offloaded {
                return Err(Error::WrongAnswer("a message has not found its tag"));
            }
            // A core reads a line for each tag, and then copies the message to that tag's buffer.
            if !is_offloaded {
                receiver.touch(posted as usize + length.div_ceil(LINE_BYTES));
            }
            receiver.pay().await;
            figures = [receiver.now() - start, receiver.now() - arrival];
        }
        Ok(figures)
    })?;
    Ok(Outcome::new(&[("us", latency / 1e3), ("core_us", busy / 1e3)]))
}
