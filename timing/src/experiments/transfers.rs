//! The time of one transfer between two real cards that have nothing else to do.

use vhca_abi::{
    cqe::CqeOpcode,
    limits::LINE_BYTES,
    qp::Transport,
    queue::{QpCapacity, SendRequest},
    wqe::{SendFlags, SendOpcode, Sge},
};
use vhca_profile::Profile;

use super::{Experiment, Outcome, Setting, Settings, Sweep};
use crate::{
    Error,
    model::{Card, Core, Data, Duty, Endpoint, Model, workload::SMALL_PAGE_SHIFT},
};

/// The most inline bytes of a WQE that goes by BlueFlame.
const BLUEFLAME_INLINE: u32 = 220;
/// What the sender of a rendezvous tells the receiver: an address, a length and an rkey.
const OFFER_BYTES: u32 = size_of::<Sge>() as u32;

pub(super) const LATENCY: Experiment = Experiment {
    name: "latency",
    summary: "A WRITE until its target sees it, and a READ until it completes",
    settings: &[Setting::new("size", "the bytes of the message", 1..=4096)],
    sweeps: |_| vec![Sweep::new("size", &[2, 8, 32, 128, 256, 1024, 4096], &[])],
    run: |profile, settings| {
        time_each(profile, settings, &[("write", Way::Write), ("read", Way::Read)])
    },
};

pub(super) const REGISTRATION: Experiment = Experiment {
    name: "registration",
    summary: "A message that is copied at both ends, or that is READ from buffers which are registered for it or were before",
    settings: &[Setting::new("size", "the bytes of the message", 1..=1 << 26)],
    sweeps: |_| {
        vec![Sweep::new("size", &(10..=20).map(|power| 1 << power).collect::<Vec<_>>(), &[])]
    },
    run: |profile, settings| {
        time_each(
            profile,
            settings,
            &[("copy", Way::Copy), ("register", Way::Register), ("cached", Way::Cached)],
        )
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Write,
    Read,
    Copy,
    Register,
    Cached,
}

struct Side {
    core: Core,
    end: Endpoint,
    /// The buffer, which is registered before the transfers.
    buffer: Sge,
}

fn time_each(
    profile: &Profile,
    settings: &Settings,
    ways: &[(&'static str, Way)],
) -> Result<Vec<Outcome>, Error> {
    let time = |&(variant, way)| {
        Ok(Outcome::new(variant, &[("us", time(profile, settings.get("size"), way)? / 1e3)]))
    };
    ways.iter().map(time).collect()
}

/// The nanoseconds of a transfer, once the caches are warm.
fn time(profile: &Profile, length: u32, way: Way) -> Result<f64, Error> {
    let mut model = Model::new(&[Card::real(profile); 2])?;
    let inline = BLUEFLAME_INLINE.min(profile.limits.inline_bytes);
    let mut side = |node| {
        let mut core =
            model.core(node, 8, if way == Way::Write { Duty::Watches } else { Duty::Polls })?;
        let capacity = QpCapacity { send_wqes: 4, recv_wqes: 4, inline, ..QpCapacity::default() };
        let end = model.qp(Transport::RC, capacity, &mut core, None)?;
        let start = model.scratch(node, length.max(OFFER_BYTES).into(), SMALL_PAGE_SHIFT)?;
        Ok::<_, Error>(Side { core, end, buffer: Sge { length, ..start } })
    };
    let mut from = side(0)?;
    let mut to = side(1)?;
    model.pair(from.end.handle, to.end.handle)?;
    // The two sides take turns, so one task can play both.
    model.finish(async move {
        let mut start = 0.0;
        for _ in 0..3 {
            start = from.core.now();
            transfer(&mut from, &mut to, way, inline).await?;
        }
        Ok(from.core.now() - start)
    })
}

async fn transfer(from: &mut Side, to: &mut Side, way: Way, inline: u32) -> Result<(), Error> {
    let length = from.buffer.length;
    let lines = (from.buffer.length as usize).div_ceil(LINE_BYTES);
    match way {
        Way::Write => {
            from.post(SendOpcode::WRITE, from.buffer, to.buffer, inline).await?;
            while to.core.notice().await.written.is_none() {}
            to.core.touch(1);
        }
        Way::Read => to.read(to.buffer, from.buffer).await?,
        Way::Copy => {
            from.core.touch(lines);
            from.send(to, length, inline).await?;
            to.core.touch(lines);
        }
        Way::Cached => {
            from.send(to, OFFER_BYTES, inline).await?;
            to.read(to.buffer, from.buffer).await?;
        }
        Way::Register => {
            let source = from.core.register(length).await?;
            from.send(to, OFFER_BYTES, inline).await?;
            let target = to.core.register(length).await?;
            to.read(target, source).await?;
            to.core.deregister(target.key).await?;
            from.core.deregister(source.key).await?;
        }
    }
    to.core.pay().await;
    Ok(())
}

impl Side {
    async fn post(
        &mut self,
        opcode: SendOpcode,
        local: Sge,
        remote: Sge,
        inline: u32,
    ) -> Result<(), Error> {
        let flags = SendFlags::SIGNALLED.when(opcode == SendOpcode::READ);
        let request = SendRequest { flags, ..SendRequest::new(opcode, remote.key, remote.address) };
        let bytes = (local.length <= inline).then(|| vec![0; local.length as usize]);
        self.core.post(
            &mut self.end.sender,
            &request,
            bytes.as_deref().map_or(Data::At(local), Data::Inline),
        )?;
        self.core.ring(&mut self.end.sender).await
    }

    async fn send(&mut self, to: &mut Self, length: u32, inline: u32) -> Result<(), Error> {
        to.core.post_recv(&mut to.end.receiver, 0, Sge { length, ..to.buffer })?;
        self.post(SendOpcode::SEND, Sge { length, ..self.buffer }, Sge::default(), inline).await?;
        to.wait_for(CqeOpcode::RECV).await
    }

    async fn read(&mut self, local: Sge, remote: Sge) -> Result<(), Error> {
        self.post(SendOpcode::READ, local, remote, 0).await?;
        self.wait_for(CqeOpcode::READ).await
    }

    async fn wait_for(&mut self, opcode: CqeOpcode) -> Result<(), Error> {
        self.core.notice().await;
        let is_expected = self.core.completion()?.cqe.opcode == opcode;
        self.core.pay().await;
        is_expected.then_some(()).ok_or(Error::Lost)
    }
}
