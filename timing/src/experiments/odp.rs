//! What it costs to send from memory that is pinned, or that uses ODP.

use vhca_abi::{
    qp::Transport,
    queue::{QpCapacity, SendRequest},
    wqe::{SendFlags, SendOpcode, Sge},
};
use vhca_profile::Profile;
use vhca_sim::OdpMr;

use super::{Experiment, Outcome, Setting, Settings, Sweep};
use crate::{
    Error,
    model::{Card, Core, Data, Duty, Model, Sender, workload::SMALL_PAGE_SHIFT},
};

pub(super) const EXPERIMENT: Experiment = Experiment {
    name: "paging",
    summary: "A WRITE from a buffer that is pinned for it, or is in an ODP MR and faults, is prefetched or is present",
    settings: &[
        Setting::new("size", "the bytes of the message", 1..=1 << 26),
        Setting::new(
            "wake",
            "the microseconds from an interrupt to the driver's thread",
            0..=10_000,
        ),
    ],
    sweeps: |_| {
        let sizes: Vec<_> = (6..=12).map(|power| 1 << (2 * power)).collect();
        vec![Sweep::new("size", &sizes, &[("wake", 10)])]
    },
    run: |profile, settings| {
        WAYS.iter()
            .map(|&(variant, way)| {
                Ok(Outcome::new(variant, &[("us", time(profile, settings, way)? / 1e3)]))
            })
            .collect()
    },
};

const WAYS: [(&str, Way); 4] = [
    ("pin", Way::Pin),
    ("fault", Way::PageFault),
    ("prefetch", Way::Prefetch),
    ("present", Way::Present),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Pin,
    PageFault,
    Prefetch,
    Present,
}

struct Writer {
    core: Core,
    sender: Sender,
    target: Sge,
    wake_ns: f64,
}

/// The nanoseconds from the wish to send a buffer, which is new to the card, until it is free again.
fn time(profile: &Profile, settings: &Settings, way: Way) -> Result<f64, Error> {
    let mut model = Model::new(&[Card::real(profile); 2])?;
    let length = settings.get("size");
    let capacity = QpCapacity { send_wqes: 4, ..QpCapacity::default() };
    let mut core = model.core(0, 8, Duty::Polls)?;
    let mut idle = model.core(1, 8, Duty::Polls)?;
    let end = model.qp(Transport::RC, capacity, &mut core, None)?;
    let peer = model.qp(Transport::RC, capacity, &mut idle, None)?;
    model.pair(end.handle, peer.handle)?;
    let target = Sge { length, ..model.scratch(1, length.into(), SMALL_PAGE_SHIFT)? };
    let mut writer =
        Writer { core, sender: end.sender, target, wake_ns: 1e3 * f64::from(settings.get("wake")) };
    model.finish(async move {
        // The first time warms the caches.
        writer.time(way).await?;
        writer.time(way).await
    })
}

impl Writer {
    async fn time(&mut self, way: Way) -> Result<f64, Error> {
        let length = self.target.length;
        // An ODP MR is registered once, for all the buffers that there will be.
        let odp = self.core.register_odp(length).await?;
        if way == Way::Present {
            self.core.prefetch(&odp);
        }
        self.core.pay().await;
        let start = self.core.now();
        if way == Way::Pin {
            let source = self.core.register(length).await?;
            self.write(source, &odp).await?;
            self.core.deregister(source.key).await?;
        } else {
            if way == Way::Prefetch {
                self.core.prefetch(&odp);
            }
            self.write(odp.mr.sge(0, length as usize), &odp).await?;
        }
        Ok(self.core.now() - start)
    }

    async fn write(&mut self, source: Sge, odp: &OdpMr) -> Result<(), Error> {
        let write = SendRequest::new(SendOpcode::WRITE, self.target.key, self.target.address);
        let request = SendRequest { flags: SendFlags::SIGNALLED, ..write };
        self.core.post(&mut self.sender, &request, Data::At(source))?;
        self.core.ring(&mut self.sender).await?;
        while self.core.notice().await.is_page_fault {
            self.core.serve_page_fault(odp, self.wake_ns).await?;
        }
        self.core.completion()?;
        self.core.pay().await;
        Ok(())
    }
}
