//! A fabric whose time and interrupts are its caller's business.

use std::{ffi::c_int, sync::Mutex, time::Duration};

use rustix::io::Errno;
use vhca_fabric::{Addressing, Fabric, Topology};
use vhca_hca::{Env, Hca, Time};
use vhca_profile::Profile;

use crate::failure::{Failure, Result, guard};

pub(crate) struct Model {
    pub(crate) fabric: Fabric,
    now: Time,
    /// For each HCA, a bit for each vector that has been raised and not taken.
    interrupts: Vec<u32>,
}

impl Model {
    pub(crate) fn new(
        hcas: u32,
        topology: Option<&[u8]>,
        profile: Option<&[u8]>,
        addressing: Addressing,
    ) -> Result<Self> {
        let wrong =
            |what, cause: &dyn std::fmt::Display| Failure::invalid(format!("the {what}: {cause}"));
        let profile = profile.unwrap_or(b"default");
        let profile = match str::from_utf8(profile).ok().and_then(Profile::named) {
            Some(shipped) => shipped,
            None => Profile::parse(profile).map_err(|error| {
                wrong(
                    "profile is not the name of a built-in one, and as the text of a file",
                    &error,
                )
            })?,
        };
        let topology = match topology {
            Some(text) => Topology::parse(text),
            None => Topology::star(hcas as usize).map(|mut star| {
                star.set_links(profile.link.reported());
                star
            }),
        };
        let mut topology =
            topology.map_err(|error| wrong("topology's text or count of HCAs", &error))?;
        if topology.nodes() == 0 {
            let count = hcas.try_into().unwrap_or(u8::MAX);
            topology.place_by_count(count).map_err(|problem| wrong("count of HCAs", &problem))?;
        }
        if !topology.hosts().is_empty() {
            return Err(wrong("topology", &"it spans hosts, which only the vhca command can do"));
        }
        let count = topology.local_hcas().count();
        if count != hcas as usize {
            return Err(wrong(
                "topology",
                &format!("its HCAs with a node are {count}, not {hcas}"),
            ));
        }
        let fabric = Fabric::new(&topology, addressing, profile.config(), vhca_server::new_env)
            .map_err(|error| {
                let errno = Errno::from_io_error(&error).unwrap_or(Errno::NOMEM);
                Failure(errno, format!("cannot make a doorbell BAR: {error}"))
            })?;
        Ok(Self { fabric, now: Time::default(), interrupts: vec![0; count] })
    }

    pub(crate) fn slot(&mut self, hca: u32) -> Result<(&mut Hca, &mut Env)> {
        self.interrupts(hca)?;
        Ok(self.fabric.slot(hca as usize))
    }

    pub(crate) fn interrupts(&mut self, hca: u32) -> Result<&mut u32> {
        let count = self.interrupts.len();
        let missing = || Failure(Errno::NODEV, format!("there is no HCA {hca} among {count}"));
        self.interrupts.get_mut(hca as usize).ok_or_else(missing)
    }

    /// Threads that read one clock can still arrive out of order, so the time never goes back.
    pub(crate) fn advance(&mut self, now_ns: u64) -> Result<Time> {
        // At the end of time, whatever repeats would always be due.
        if i64::try_from(now_ns).is_err() {
            return Err(Failure::invalid(format!("the time {now_ns} is above INT64_MAX")));
        }
        self.now = self.now.max(Time::default() + Duration::from_nanos(now_ns));
        Ok(self.now)
    }

    pub(crate) fn poll(&mut self, now: Time) -> bool {
        self.fabric.poll(now, |hca, vectors| self.interrupts[hca] |= vectors)
    }
}

/// Runs `body` on the model. After a panic it may be in any state, so it is never used again.
pub(crate) fn enter(
    model: Option<&Mutex<Model>>,
    body: impl FnOnce(&mut Model) -> Result<c_int>,
) -> c_int {
    guard(|| {
        let model = model.ok_or_else(|| Failure::invalid("the fabric is NULL"))?;
        body(&mut *model.lock().map_err(|_| Failure::broken())?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_of_this_call_and_of_all_later_ones() {
        let model = Mutex::new(Model::new(1, None, None, Addressing::Preset).ok().unwrap());
        let broken = -Errno::NOTRECOVERABLE.raw_os_error();
        assert_eq!(enter(Some(&model), |_| Ok(7)), 7);
        assert_eq!(enter(Some(&model), |_| panic!("a bug")), broken);
        assert_eq!(enter(Some(&model), |_| Ok(7)), broken);
    }
}
