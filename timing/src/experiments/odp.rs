//! What it costs to send from memory that is pinned, or that uses ODP.

use vhca_abi::{
    qp::Transport,
    queue::{QpCapacity, SendRequest},
    wqe::{SendFlags, SendOpcode},
};
use vhca_profile::Profile;

use super::{Experiment, Outcome, Setting, Settings, Sweep, variants};
use crate::{
    Error,
    model::{Card, Data, Duty, Model},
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
    run: |profile, settings| variants(WAYS, |way| time(profile, settings, way)),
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

/// The time from the wish to send a buffer, which is new to the card, until it is free again.
fn time(profile: &Profile, settings: &Settings, way: Way) -> Result<Outcome, Error> {
    let mut model = Model::new(&[Card::real(profile); 2])?;
    let length = settings.get("size");
    let wake_ns = 1e3 * f64::from(settings.get("wake"));
    let capacity = QpCapacity { send_wqes: 4, ..QpCapacity::default() };
    let mut core = model.core(0, 8, Duty::Polls)?;
    let mut idle = model.core(1, 8, Duty::Polls)?;
    let mut qp = model.qp(Transport::RC, capacity, &mut core)?;
    let peer = model.qp(Transport::RC, capacity, &mut idle)?;
    model.pair(&qp, &peer)?;
    let target = model.scratch(1, length)?;
    let write = SendRequest::new(SendOpcode::WRITE, target.key, target.address);
    let write = SendRequest { flags: SendFlags::SIGNALLED, ..write };
    model.finish(async move {
        let mut start = 0.0;
        // The first time warms the caches.
        for _ in 0..2 {
            // An ODP MR is registered once, for all the buffers that there will be.
            let odp = core.register_odp(length).await?;
            if way == Way::Present {
                core.prefetch(&odp);
            }
            core.pay().await;
            start = core.now();
            let mut source = odp.mr.sge(0, length as usize);
            match way {
                Way::Pin => source = core.register(length).await?,
                Way::Prefetch => core.prefetch(&odp),
                Way::PageFault | Way::Present => {}
            }
            core.post(&mut qp.send, &write, Data::At(source))?;
            core.ring(&mut qp.send).await?;
            while core.notice().await.is_page_fault {
                core.serve_page_fault(&odp, wake_ns).await?;
            }
            core.completion()?;
            core.pay().await;
            if way == Way::Pin {
                core.deregister(source.key).await?;
            }
        }
        Ok(Outcome::new(&[("us", (core.now() - start) / 1e3)]))
    })
}
