//! Ways to draw from the seed's generator.

use std::time::Duration;

use fastrand::Rng;

pub trait Draw {
    fn one_in(&mut self, times: u32) -> bool;

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T;

    fn bytes(&mut self, length: usize) -> Vec<u8>;

    /// From 1 µs to 8 ms, with short times as likely as long ones.
    fn duration(&mut self) -> Duration;

    /// A length up to `longest`. It is often at the edge of a packet.
    fn length(&mut self, mtu: usize, longest: usize) -> usize;
}

impl Draw for Rng {
    fn one_in(&mut self, times: u32) -> bool {
        self.u32(..times) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())]
    }

    fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.fill(&mut bytes);
        bytes
    }

    fn duration(&mut self) -> Duration {
        let scale = self.u32(..=13);
        Duration::from_micros(self.u64(1..=1 << scale))
    }

    fn length(&mut self, mtu: usize, longest: usize) -> usize {
        let length = match self.u32(..8) {
            0 => self.pick(&[0, 1, longest]),
            1 | 2 => mtu * self.usize(1..=3) + self.usize(..3) - 1,
            3 | 4 => self.usize(..500),
            _ => self.usize(..=longest),
        };
        length.min(longest)
    }
}
