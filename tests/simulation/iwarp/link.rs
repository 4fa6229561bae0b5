//! What the network does to TCP segments.

use fastrand::Rng;
use vhca_abi::ids::Lid;
use vhca_sim::{Relay, Sim, TcpSegment};

use crate::{random::Draw, tally::Tally};

/// A place in the byte stream to a node.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub receiver: usize,
    pub offset: u32,
}

#[derive(Clone, Copy)]
pub enum Weather {
    /// Segments are split anywhere. One in this many is lost, as many are doubled, and as many are late.
    Bad(u32),
    /// Only the segment with this place in it is split. There is one connection.
    Calm(Option<Cut>),
}

pub struct Link {
    relay: Relay,
    weather: Weather,
    rng: Rng,
    late: Vec<TcpSegment>,
    /// The sequence number of the first byte to each node.
    starts: [u32; 2],
    /// The bytes that have gone to each node, if there is one connection.
    pub lengths: [u32; 2],
    pub tally: Tally,
}

impl Link {
    pub fn new(sim: &mut Sim, weather: Weather, rng: Rng) -> Self {
        let (relay, tally) = (Relay::new(sim), Tally::default());
        Self { relay, weather, rng, late: Vec::new(), starts: [0; 2], lengths: [0; 2], tally }
    }

    /// Carries what has been sent. If nothing has, the time moves on to the next timer.
    pub fn run(&mut self, sim: &mut Sim) {
        sim.settle();
        let mut segments = self.relay.take(sim);
        segments.append(&mut self.late);
        if segments.is_empty() {
            sim.sleep(std::time::Duration::from_millis(10));
        }
        for mut segment in segments {
            while let Some(offset) = self.place_to_split(&segment) {
                let rest = segment.split_off(offset);
                self.tally.add("split segments", 1);
                self.deliver(sim, std::mem::replace(&mut segment, rest));
                // The RNIC must have read the first part before the second comes.
                sim.step();
            }
            self.deliver(sim, segment);
        }
    }

    fn place_to_split(&mut self, segment: &TcpSegment) -> Option<usize> {
        let (node, length) = (node_of(segment.receiver()), segment.payload.len());
        let offset = match self.weather {
            Weather::Bad(_) => self.rng.length(32, 2 * length),
            Weather::Calm(cut) => {
                let cut = cut.filter(|cut| cut.receiver == node)?;
                self.starts[node].wrapping_add(cut.offset).wrapping_sub(segment.sequence()) as usize
            }
        };
        (1..length).contains(&offset).then_some(offset)
    }

    fn deliver(&mut self, sim: &mut Sim, segment: TcpSegment) {
        let node = node_of(segment.receiver());
        if segment.has_syn() {
            self.starts[node] = segment.sequence().wrapping_add(1);
        }
        self.lengths[node] += segment.payload.len() as u32;
        if let Weather::Bad(rarity) = self.weather {
            match self.rng.u32(..rarity) {
                0 => return self.tally.add("lost segments", 1),
                1 => return self.late.push(segment),
                2 => self.late.push(segment.clone()),
                _ => {}
            }
        }
        self.relay.forward(sim, &segment);
    }
}

fn node_of(nickname: Lid) -> usize {
    usize::from(nickname.0) - 1
}
