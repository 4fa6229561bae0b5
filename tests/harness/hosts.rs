//! A fabric on three hosts, whose datagrams the test carries. The switch is on the middle one.

use std::{
    collections::{HashSet, VecDeque},
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use vhca_abi::{command::PortState, qp::Transport};
use vhca_fabric::{Addressing, Cipher, Datagrams, Dropped, Key, Lan, Phase, Topology, Uplink};
use vhca_hca::Config;
use vhca_sim::{Sim, Terms};

use crate::{pair::*, rnic::iwarp, roce::roce};

const FILE: &str = "version = 1
    host = [{ name = 'a', address = '192.0.2.0:1' }, { name = 'b', address = '192.0.2.1:1' }, { name = 'c', address = '192.0.2.2:1' }]
    hca = [{ name = 'n0', node = 0 }, { name = 'n1', node = 1, host = 'b' }, { name = 'n2', node = 2, host = 'c' }]
    switch = [{ name = 's', ports = 3, host = 'b' }]
    link = [{ from = 'n0', to = 's' }, { from = 'n1', to = 's' }, { from = 'n2', to = 's' }]";
/// What Linux gives an ordinary user.
const BUFFER_BYTES: usize = 416 << 10;
const TICK: Duration = Duration::from_millis(1);

/// What waits in each host's socket, with its sender.
type Sockets = Arc<Mutex<[VecDeque<(usize, Vec<u8>)>; 3]>>;

struct Hosts {
    sims: Vec<Sim>,
    sockets: Sockets,
    runs: u8,
    /// The byte that the key of the next process is made of.
    secret: u8,
    /// Every datagram that has been read, with its sender and receiver.
    recorded: Vec<(usize, usize, Vec<u8>)>,
    /// The datagrams that each host reads in a tick.
    paces: [usize; 3],
    /// The most that one sender has had in a receiver's socket.
    fullest: usize,
}

fn address(host: usize) -> SocketAddr {
    ([192, 0, 2, host as u8], 1).into()
}

fn key(secret: u8) -> Key {
    Key::new(&[secret; Key::BYTES], "the key file".into())
}

impl Hosts {
    fn new(config: Config) -> Self {
        let mut hosts = Self::of(FILE, config);
        assert_eq!(hosts.ports(), [PortState::DOWN, PortState::ACTIVE, PortState::DOWN]);
        hosts.run(10);
        assert_eq!(hosts.ports(), [PortState::ACTIVE; 3]);
        hosts
    }

    fn of(file: &str, config: Config) -> Self {
        let mut hosts = Self {
            sims: Vec::new(),
            sockets: Sockets::default(),
            runs: 0,
            secret: 1,
            recorded: Vec::new(),
            paces: [usize::MAX; 3],
            fullest: 0,
        };
        hosts.sims = (0..3).map(|host| hosts.start(host, file, config)).collect();
        hosts
    }

    fn start(&mut self, host: usize, file: &str, config: Config) -> Sim {
        let mut topology = Topology::parse(file.as_bytes()).unwrap();
        topology.set_own_host(host);
        let mut sim = Sim::with_topology(&topology, Addressing::Preset, config).unwrap();
        let sockets = Arc::clone(&self.sockets);
        let send = move |to, batch: Datagrams<'_>| {
            let to = (0..3).position(|host| address(host) == to).unwrap();
            sockets.lock().unwrap()[to]
                .extend(batch.iter().map(|datagram| (host, datagram.into())));
        };
        self.runs += 1;
        sim.fabric.join_hosts(Uplink {
            key: key(self.secret),
            run: [self.runs; 16],
            buffer_bytes: BUFFER_BYTES,
            send: Box::new(send),
        });
        sim
    }

    fn run(&mut self, ticks: usize) {
        self.run_with(ticks, |_, _| true);
    }

    /// `passes` sees each datagram's sender and receiver.
    fn run_with(&mut self, ticks: usize, mut passes: impl FnMut(usize, usize) -> bool) {
        for host in (0..3).cycle().take(3 * ticks) {
            let arrived: Vec<_> = {
                let socket = &mut self.sockets.lock().unwrap()[host];
                for sender in 0..3 {
                    let own = socket.iter().filter(|waiting| waiting.0 == sender);
                    self.fullest = self.fullest.max(own.map(|it| 2 * it.1.len() + 1024).sum());
                }
                socket.drain(..socket.len().min(self.paces[host])).collect()
            };
            for (sender, datagram) in arrived {
                if passes(sender, host) {
                    self.deliver(sender, host, &datagram);
                }
                self.recorded.push((sender, host, datagram));
            }
            self.sims[host].run_for(TICK);
        }
    }

    fn deliver(&mut self, sender: usize, host: usize, datagram: &[u8]) {
        let now = self.sims[host].now();
        self.sims[host].fabric.take_datagram(now, address(sender), &mut datagram.to_vec());
    }

    fn dropped(&self, host: usize) -> Dropped {
        self.sims[host].fabric.stats().dropped
    }

    /// The next hello from the first host to the second, which does not get it.
    fn intercept_hello(&mut self) -> Vec<u8> {
        self.run(2);
        self.sims[0].run_for(100 * TICK);
        self.sockets.lock().unwrap()[1].pop_back().unwrap().1
    }

    /// Delivers what the first host has sent the second. Each must be counted, and change nothing.
    fn assert_ignores(&mut self, recording: &[(usize, usize, Vec<u8>)]) {
        let state = |hosts: &Self| {
            let stats = hosts.sims[1].fabric.stats();
            (stats.hosts[0].phase, stats.hosts[0].datagrams_received, stats.switches[0].forwarded)
        };
        let before = state(self);
        for (_, _, datagram) in recording.iter().filter(|entry| (entry.0, entry.1) == (0, 1)) {
            let replayed = self.dropped(1).replayed;
            self.deliver(0, 1, datagram);
            assert_eq!((state(self), self.dropped(1).replayed), (before, replayed + 1));
        }
        self.assert_carries(1, |hosts| hosts.run(100));
    }

    fn ports(&mut self) -> [PortState; 3] {
        [0, 1, 2].map(|host| self.sims[host].fabric.slot(0).0.node().port(1).state)
    }

    /// Streams from the first host to the last, while `run` runs.
    fn assert_carries(&mut self, writes: u64, run: impl FnOnce(&mut Self)) {
        let [mut a, c] = [0, 2].map(|host| End::new(&mut self.sims[host], 0));
        a.connect_to(&mut self.sims[0], 3, c.qp.number);
        c.connect_to(&mut self.sims[2], 1, a.qp.number);
        a.stream_to(&mut self.sims[0], &c, writes);
        run(self);
        a.assert_streamed(&c, writes);
    }
}

#[test]
fn a_slow_host_behind_another_loses_nothing_and_nothing_is_sent_twice() {
    for config in [Config::default(), roce()] {
        let mut hosts = Hosts::new(config);
        hosts.paces[2] = 10;
        hosts.assert_carries(20, |hosts| hosts.run(1000));
        assert!(hosts.fullest <= BUFFER_BYTES, "{}", hosts.fullest);
        assert_eq!(hosts.sims[0].counters(0).transport.resent_packets.get(), 0);
        assert!(hosts.sims[1].fabric.stats().switches[0].forwarded > 20 * 256);
    }
}

#[test]
fn an_iwarp_connection_crosses_two_tunnels_that_lose_datagrams() {
    let mut hosts = Hosts::new(iwarp());
    let [mut a, c] = [0, 2].map(|host| End::of(Transport::IWARP, &mut hosts.sims[host], 0));
    let (_, destination) = hosts.sims[2].listen(0, 4420).unwrap();
    hosts.sims[0].request_connection(&a.qp, destination, Terms::default()).unwrap();
    hosts.run(10);
    let (request, _) = hosts.sims[2].take_cm_event(0).unwrap();
    hosts.sims[2].accept(&c.qp, request.connection, Terms::default()).unwrap();
    hosts.run(10);
    a.stream_to(&mut hosts.sims[0], &c, 4);
    let mut random = fastrand::Rng::with_seed(1);
    hosts.run_with(3000, |_, _| random.u8(..100) > 0);
    a.assert_streamed(&c, 4);
    assert!(hosts.sims[0].counters(0).transport.resent_packets.get() > 0);
}

#[test]
fn hosts_that_forward_for_each_other_do_not_wait_in_a_circle() {
    // Each HCA's switch is on the other's host.
    let (start, _) = FILE.split_once("switch =").unwrap();
    let file = format!(
        "{start}switch = [{{ name = 's', ports = 2, host = 'c' }}, {{ name = 't', ports = 3 }}]
        link = [{{ from = 'n0', to = 's' }}, {{ from = 's', to = 't' }}, {{ from = 'n1', to = 't' }}, {{ from = 'n2', to = 't' }}]"
    );
    let mut hosts = Hosts::of(&file, Config::default());
    hosts.run(10);
    hosts.assert_carries(20, |hosts| hosts.run(400));
    assert_eq!(hosts.sims[0].counters(0).transport.timeouts.get(), 0);
}

#[test]
fn a_host_that_has_finished_is_remembered_until_it_starts_again() {
    let mut hosts = Hosts::new(Config::default());
    hosts.sims[0].fabric.set_phase(Phase::Finished);
    hosts.run(2);
    hosts.run_with(3500, |from, _| from != 0);
    assert_eq!(hosts.sims[1].fabric.hosts()[0].phase, Some(Phase::Finished));
    hosts.sims[0] = hosts.start(0, FILE, Config::default());
    hosts.run(10);
    assert_eq!(hosts.sims[1].fabric.hosts()[0].phase, Some(Phase::Booting));
}

#[test]
fn lost_datagrams_cost_no_credit_for_good() {
    let (mut hosts, mut random) = (Hosts::new(Config::default()), fastrand::Rng::with_seed(1));
    hosts.assert_carries(2, |hosts| hosts.run_with(5000, |_, _| random.u8(..100) > 0));
    assert!(hosts.sims[0].counters(0).transport.resent_packets.get() > 0);
}

#[test]
fn a_lost_host_takes_its_link_down_and_brings_it_back() {
    let mut hosts = Hosts::new(Config::default());
    hosts.run_with(3500, |from, to| from != 2 && to != 2);
    assert_eq!(hosts.ports(), [PortState::ACTIVE, PortState::ACTIVE, PortState::DOWN]);
    assert_eq!(
        hosts.sims[0].fabric.hosts().iter().map(|host| host.phase).collect::<Vec<_>>(),
        [Some(Phase::Booting), None]
    );
    hosts.run(200);
    hosts.assert_carries(1, |hosts| hosts.run(100));

    // A new process counts from zero, and the others have had no time to miss the old one.
    for host in [2, 1, 0] {
        hosts.sims[host] = hosts.start(host, FILE, Config::default());
        hosts.run(200);
        hosts.assert_carries(1, |hosts| hosts.run(100));
    }
}

#[test]
fn a_rule_at_one_end_takes_the_link_down_at_both() {
    let mut hosts = Hosts::new(Config::default());
    let now = hosts.sims[1].now();
    hosts.sims[1].fabric.add_rule(now, "link-down=n2,for=20ms".parse().unwrap()).unwrap();
    hosts.run(10);
    assert_eq!(hosts.ports()[2], PortState::DOWN);
    hosts.run(20);
    hosts.assert_carries(1, |hosts| hosts.run(100));
    let refusal = hosts.sims[0].fabric.check_rule(&"link-down=n2".parse().unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("it is on another host"));
    let is_elsewhere =
        |rule: &str| hosts.sims[0].fabric.is_for_another_host(&rule.parse().unwrap());
    assert_eq!(
        ["fatal,hca=n2", "drop,from=n1", "drop,to=n2", "fatal,hca=n9"].map(is_elsewhere),
        [true, true, false, false]
    );
}

#[test]
fn hosts_that_differ_refuse_each_other_until_they_agree() {
    let other_file = FILE.replace("ports = 3", "ports = 4");
    for (file, config, cause) in [
        (&*other_file, Config::default(), "another topology file"),
        (FILE, roce(), "another --link"),
    ] {
        let mut hosts = Hosts::new(Config::default());
        hosts.sims[2] = hosts.start(2, file, config);
        hosts.run(10);
        for (host, other) in [(1, 1), (2, 1)] {
            assert!(
                hosts.sims[host].fabric.hosts()[other].refusal.as_ref().unwrap().contains(cause)
            );
        }
        assert_eq!(hosts.ports()[2], PortState::DOWN);

        hosts.sims[2] = hosts.start(2, &format!("# The same.\r\n{FILE}"), Config::default());
        hosts.run(10);
        assert_eq!(
            (hosts.ports()[2], &hosts.sims[1].fabric.hosts()[1].refusal),
            (PortState::ACTIVE, &None)
        );
    }
}

#[test]
fn strangers_and_changed_datagrams_are_counted_and_take_no_link_down() {
    let mut hosts = Hosts::new(Config::default());
    let hello = hosts.intercept_hello();
    let (now, fabric) = (hosts.sims[1].now(), &mut hosts.sims[1].fabric);
    fabric.take_datagram(now, address(9), &mut hello.clone());
    fabric.take_datagram(now, SocketAddr::new(address(0).ip(), 2), &mut hello.clone());
    for place in 0..hello.len() {
        let mut flipped = hello.clone();
        flipped[place] ^= 1;
        hosts.deliver(0, 1, &hello[..place]);
        hosts.deliver(0, 1, &flipped);
    }
    hosts.deliver(0, 1, &released_datagram());
    let dropped = hosts.dropped(1);
    assert_eq!((dropped.misaddressed, dropped.replayed), (2, 0));
    assert_eq!(dropped.damaged + dropped.unauthenticated, 2 * hello.len() as u64 + 1);
    let status = hosts.sims[1].fabric.hosts().remove(0);
    assert_eq!((status.phase, status.refusal, status.hint), (Some(Phase::Booting), None, None));

    // The forgeries have not used up the number of the real one.
    hosts.deliver(0, 1, &hello);
    assert_eq!(hosts.sims[1].fabric.hosts()[0].datagrams_received, status.datagrams_received + 1);
}

/// A datagram as version 1 of the protocol frames it.
fn released_datagram() -> Vec<u8> {
    let mut datagram = [&b"vhca\x01\x01"[..], &[0; 57]].concat();
    datagram.extend(crc32fast::hash(&datagram).to_be_bytes());
    datagram
}

#[test]
fn another_release_with_the_key_is_refused() {
    let mut hosts = Hosts::new(Config::default());
    let mut hello = hosts.intercept_hello();
    let mut cipher = Cipher::new(&key(1), address(0), address(1));
    let opened = cipher.open(&mut hello).unwrap();
    let release = &env!("CARGO_PKG_VERSION").as_bytes()[..5];
    let mut message = opened.message.to_vec();
    let place = message.windows(5).position(|bytes| bytes == release).unwrap();
    message[place] = b'9';
    let mut other = Vec::new();
    Cipher::frame(&mut other, |bytes| bytes.extend(message));
    cipher.seal(opened.sender, opened.number, &mut other);
    hosts.deliver(0, 1, &other);
    let refusal = hosts.sims[1].fabric.hosts().remove(0).refusal;
    assert!(refusal.unwrap().contains("it runs version 9."));
}

#[test]
fn another_key_or_protocol_is_hinted_at_until_the_host_is_heard() {
    let mut hosts = Hosts::new(Config::default());
    hosts.secret = 2;
    hosts.sims[0] = hosts.start(0, FILE, Config::default());
    hosts.run(3500);
    for host in [0, 1] {
        let status = hosts.sims[host].fabric.hosts().remove(0);
        assert_eq!((status.phase, status.refusal), (None, None));
        assert!(status.hint.unwrap().contains("another key"));
        assert!(hosts.dropped(host).unauthenticated >= 30);
    }
    hosts.deliver(0, 1, &released_datagram());
    let status = hosts.sims[1].fabric.hosts().remove(0);
    assert!(status.refusal.is_none() && status.hint.unwrap().contains("protocol 1, not 2"));

    hosts.secret = 1;
    hosts.sims[0] = hosts.start(0, FILE, Config::default());
    hosts.run(200);
    assert_eq!(hosts.sims[1].fabric.hosts()[0].hint, None);
    hosts.assert_carries(1, |hosts| hosts.run(100));
}

#[test]
fn a_recording_is_ignored_also_after_either_host_has_restarted() {
    for restarted in [&[][..], &[0], &[1], &[0, 1]] {
        let mut hosts = Hosts::new(Config::default());
        hosts.assert_carries(1, |hosts| hosts.run(100));
        hosts.sims[0].fabric.set_phase(Phase::Finished);
        hosts.run(2);
        assert_eq!([0, 1, 2].map(|host| hosts.dropped(host).replayed), [0; 3]);
        let recording = std::mem::take(&mut hosts.recorded);
        for &host in restarted {
            hosts.sims[host] = hosts.start(host, FILE, Config::default());
        }
        hosts.run(200);
        hosts.assert_ignores(&recording);
    }
}

#[test]
fn a_recording_brings_no_link_up() {
    let mut hosts = Hosts::new(Config::default());
    hosts.assert_carries(1, |hosts| hosts.run(100));
    hosts.sims[1] = hosts.start(1, FILE, Config::default());
    hosts.sims[1].run_for(1000 * TICK);
    for (sender, host, datagram) in std::mem::take(&mut hosts.recorded) {
        hosts.deliver(sender, host, &datagram);
    }
    let statuses = hosts.sims[1].fabric.hosts();
    assert!(statuses.iter().all(|host| host.phase.is_none() && host.datagrams_received == 0));
}

#[test]
fn what_was_held_back_from_a_process_that_has_ended_does_not_displace_the_present_one() {
    let mut hosts = Hosts::of(FILE, Config::default());
    hosts.run_with(300, |from, _| from != 0);
    let held_back = std::mem::take(&mut hosts.recorded);
    hosts.sims[0] = hosts.start(0, FILE, Config::default());
    hosts.run(200);
    hosts.assert_ignores(&held_back);
}

#[test]
fn a_hello_that_has_been_overtaken_is_dropped_and_packets_are_not() {
    let mut hosts = Hosts::new(Config::default());
    let hello = hosts.intercept_hello();
    hosts.assert_carries(1, |hosts| {
        hosts.sims[0].run_for(TICK);
        hosts.sockets.lock().unwrap()[1].make_contiguous().reverse();
        hosts.run(1000);
    });
    assert_eq!(hosts.dropped(1).replayed, 0);
    hosts.assert_ignores(&[(0, 1, hello)]);
}

#[test]
fn a_datagram_opens_only_on_its_own_route() {
    let mut hosts = Hosts::new(Config::default());
    let hello = hosts.intercept_hello();
    for (sender, host) in [(1, 0), (0, 2), (2, 1), (1, 2)] {
        let before = hosts.dropped(host).unauthenticated;
        hosts.deliver(sender, host, &hello);
        assert_eq!(hosts.dropped(host).unauthenticated, before + 1);
    }
}

#[test]
fn nothing_crosses_in_the_clear_and_no_nonce_repeats() {
    let (mut hosts, secret) = (Hosts::new(Config::default()), b"a password that a guest sends");
    for restarted in [1, 0, 1] {
        let (now, fabric) = (hosts.sims[0].now(), &mut hosts.sims[0].fabric);
        let plug = fabric.plug(Lan::Management, Box::new(|| {}));
        fabric.take_frame(now, plug, &[&[0xff; 6][..], &[2; 8], secret].concat());
        hosts.run(10);
        hosts.sims[restarted] = hosts.start(restarted, FILE, Config::default());
        hosts.run(200);
    }
    let has_secret = |bytes: &[u8]| bytes.windows(secret.len()).any(|part| part == secret);
    let (mut nonces, mut carried) = (HashSet::new(), 0);
    for (sender, host, mut datagram) in hosts.recorded {
        assert!(!has_secret(&datagram));
        let mut cipher = Cipher::new(&key(1), address(sender), address(host));
        let opened = cipher.open(&mut datagram).unwrap();
        assert!(nonces.insert((opened.sender, host, opened.number)));
        carried += usize::from(has_secret(opened.message));
    }
    assert!(carried >= 3);
}

#[test]
fn a_broadcast_reaches_the_devices_of_each_host_once() {
    let mut hosts = Hosts::new(Config::default());
    let plugs =
        [0, 1, 2].map(|host| hosts.sims[host].fabric.plug(Lan::Management, Box::new(|| {})));
    let now = hosts.sims[0].now();
    hosts.sims[0].fabric.take_frame(now, plugs[0], [[0xff; 6], [2; 6], [0; 6]].as_flattened());
    hosts.run(10);
    let mut copies = [0; 3];
    for (host, sim) in hosts.sims.iter_mut().enumerate() {
        sim.fabric.give_frames(now, plugs[host], |batch| copies[host] = batch.lengths.len());
    }
    assert_eq!(copies, [0, 1, 1]);
}
