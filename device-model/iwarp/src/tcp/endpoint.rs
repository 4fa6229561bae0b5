//! One end of one TCP connection.
//!
//! smoltcp searches its sockets in turn, so each connection has an interface of its own.

use std::time::Duration;

use smoltcp::{
    iface::{Config, Interface, PollResult, SocketHandle, SocketSet},
    phy::ChecksumCapabilities,
    socket::tcp::{RecvError, Socket, SocketBuffer, State},
    time::Instant,
    wire::{HardwareAddress, IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpCidr, TCP_HEADER_LEN, TcpRepr},
};

use super::{
    frame::{Frames, Route, TcpFrame},
    phy::{Egress, Phy},
};

/// The size of each buffer. With a power of two, smoltcp would choose the next window scale, and
/// would then accept more after its SYN than the buffer holds.
const BUFFER_BYTES: usize = (128 << 10) - 1;
/// smoltcp's shortest retransmission timeout is 1 s. Its clock runs this much faster than the
/// device's, which makes that 20 ms.
const CLOCK_RATE: u32 = 50;
/// A peer that owes an answer, and is silent for this long, is gone.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);
/// A silent peer that has acknowledged everything gets a keep-alive this often.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The MSS of a peer that states none (RFC 9293).
const DEFAULT_MSS: u16 = 536;
/// Every IPv4 host takes packets of this size.
const LEAST_MTU: u16 = 576;

/// How the peer's bytes have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcpEnd {
    /// The peer has sent a FIN.
    Closed,
    /// The peer has answered the SYN with a RST.
    Refused,
    /// The peer has sent a RST later.
    Reset,
    /// The peer has not answered for 15 s.
    TimedOut,
}

/// A TCP connection. Times count from any fixed start.
pub struct Tcp {
    route: Route,
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    egress: Egress,
    mss: u16,
    expects_data: bool,
    is_closing: bool,
    /// The last frame was a SYN, so the peer may have forgotten this open connection.
    is_in_doubt: bool,
    /// Since when the peer has owed an answer, and has sent nothing.
    waits_since: Option<Duration>,
    /// What it would mean if the socket were found closed.
    failure: TcpEnd,
}

fn instant(now: Duration) -> Instant {
    Instant::from_micros(i64::try_from((now * CLOCK_RATE).as_micros()).unwrap_or(i64::MAX))
}

impl Tcp {
    /// Returns the end that sends the SYN, unless the route is not valid. `seed` chooses its first
    /// sequence number.
    pub fn connect(route: Route, mtu: u16, seed: u64) -> Option<Self> {
        let mut tcp = Self::new(route, mtu, seed)?;
        let socket: &mut Socket<'_> = tcp.sockets.get_mut(tcp.handle);
        socket.connect(tcp.interface.context(), route.remote, route.local).ok()?;
        Some(tcp)
    }

    /// Returns the end that is about to [`Tcp::take`] a SYN, unless the route is not valid.
    pub fn accept(route: Route, mtu: u16, seed: u64) -> Option<Self> {
        let mut tcp = Self::new(route, mtu, seed)?;
        tcp.socket_mut().listen(route.local).ok()?;
        Some(tcp)
    }

    fn new(route: Route, mtu: u16, seed: u64) -> Option<Self> {
        route.is_valid().then_some(())?;
        let mtu = mtu.max(LEAST_MTU);
        let (prefix, ip_header) =
            if route.local.is_ipv4() { (32, IPV4_HEADER_LEN) } else { (128, IPV6_HEADER_LEN) };
        let mut egress =
            Egress { header: route.header(), mtu: mtu.into(), frontier: None, resent: 0 };
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = seed;
        let output = &mut Frames::default();
        let mut phy = Phy { input: None, egress: &mut egress, output, label: () };
        let mut interface = Interface::new(config, &mut phy, Instant::ZERO);
        interface.update_ip_addrs(|all| all.extend([IpCidr::new(route.local.ip().into(), prefix)]));
        let buffer = || SocketBuffer::new(vec![0; BUFFER_BYTES]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        let mut sockets = SocketSet::new(Vec::new());
        Some(Self {
            route,
            interface,
            handle: sockets.add(socket),
            sockets,
            egress,
            mss: mtu - (ip_header + TCP_HEADER_LEN) as u16,
            expects_data: false,
            is_closing: false,
            is_in_doubt: false,
            waits_since: None,
            failure: TcpEnd::Refused,
        })
    }

    /// The connection's addresses.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// The most data in a segment, once the connection is open.
    pub fn mss(&self) -> u16 {
        self.mss
    }

    /// Takes a frame of this connection. A reply that cannot wait goes to `output`.
    pub fn take<L: Copy>(
        &mut self,
        now: Duration,
        frame: &TcpFrame<'_>,
        output: &mut Frames<L>,
        label: L,
    ) {
        // smoltcp only drops such a SYN. A keep-alive stands for the challenge ACK of RFC 5961,
        // which a peer that has restarted answers with a RST.
        self.is_in_doubt = frame.is_opening() && self.socket().may_send();
        let probes = self.is_in_doubt.then(|| (PROBE_INTERVAL * CLOCK_RATE).into());
        self.socket_mut().set_keep_alive(probes);
        let expects_syn = matches!(self.socket().state(), State::Listen | State::SynSent);
        let mut phy = Phy { input: Some(frame.packet), egress: &mut self.egress, output, label };
        self.interface.poll_ingress_single(instant(now), &mut phy, &mut self.sockets);
        self.waits_since = None;
        if expects_syn && matches!(self.socket().state(), State::SynReceived | State::Established) {
            let [from, to] = [self.route.remote, self.route.local].map(|end| end.ip().into());
            let syn = TcpRepr::parse(&frame.tcp(), &from, &to, &ChecksumCapabilities::ignored());
            self.mss = self.mss.min(syn.ok().and_then(|it| it.max_seg_size).unwrap_or(DEFAULT_MSS));
            self.failure = TcpEnd::Reset;
        }
    }

    /// Says whether the peer owes data, so that its silence counts even with nothing in flight.
    pub fn expect_data(&mut self, is_expected: bool) {
        self.expects_data = is_expected;
    }

    /// Adds the frames that are due to `output`. Returns how many segments have been sent again
    /// since the last call.
    pub fn transmit<L: Copy>(&mut self, now: Duration, output: &mut Frames<L>, label: L) -> usize {
        if self.is_closing && !self.has_unacknowledged() {
            self.socket_mut().close();
        }
        let socket = self.socket();
        let is_settled = matches!(socket.state(), State::Established | State::CloseWait);
        let is_owed = self.has_unacknowledged() || self.expects_data || self.is_in_doubt;
        let waits = socket.is_active() && (is_owed || !is_settled);
        self.waits_since = self.waits_since.or(Some(now)).filter(|_| waits);
        let mut phy = Phy { input: None, egress: &mut self.egress, output, label };
        while self.interface.poll_egress(instant(now), &mut phy, &mut self.sockets)
            == PollResult::SocketStateChanged
        {}
        std::mem::take(&mut self.egress.resent)
    }

    /// Probes a silent peer, and resets the connection if the silence has lasted too long.
    pub fn check_silence(&mut self, now: Duration) {
        let silence = self.waits_since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
        if silence >= LONGEST_SILENCE {
            self.failure = TcpEnd::TimedOut;
            self.reset();
        } else if silence >= PROBE_INTERVAL {
            self.socket_mut().set_keep_alive(Some((PROBE_INTERVAL * CLOCK_RATE).into()));
        }
    }

    /// Returns when [`Tcp::check_silence`] and [`Tcp::transmit`] are next due.
    pub fn next_deadline(&mut self, now: Duration) -> Option<Duration> {
        let timer = self.interface.poll_at(instant(now), &self.sockets).map(|due| {
            Duration::from_micros(due.total_micros().unsigned_abs().div_ceil(CLOCK_RATE.into()))
        });
        let checks =
            self.waits_since.map(|since| [since + PROBE_INTERVAL, since + LONGEST_SILENCE]);
        checks.into_iter().flatten().filter(|&due| due > now).chain(timer).min()
    }

    /// The bytes that [`Tcp::write`] takes now.
    pub fn room(&self) -> usize {
        let socket = self.socket();
        if socket.may_send() { socket.send_capacity() - socket.send_queue() } else { 0 }
    }

    /// Whether the peer has yet to acknowledge bytes that have been written.
    pub fn has_unacknowledged(&self) -> bool {
        self.socket().is_active() && self.socket().send_queue() > 0
    }

    /// Appends `bytes` to the stream if they fit [`Tcp::room`], and returns whether they did.
    pub fn write(&mut self, bytes: &[u8]) -> bool {
        bytes.len() <= self.room() && self.socket_mut().send_slice(bytes).is_ok()
    }

    /// Shows `take` the next of the peer's bytes, if any have come. What it leaves stays for later.
    pub fn read<T>(&mut self, take: impl FnOnce(&mut &[u8]) -> T) -> Option<T> {
        let socket = Some(self.socket_mut()).filter(|socket| socket.can_recv())?;
        let outcome = socket.recv(|bytes| {
            let mut rest = &*bytes;
            let result = take(&mut rest);
            (bytes.len() - rest.len(), result)
        });
        outcome.ok()
    }

    /// Says how the peer's bytes have ended, once all of them have been read.
    pub fn end(&mut self) -> Option<TcpEnd> {
        let failure = self.failure;
        let socket = self.socket_mut();
        match socket.peek(0).err()? {
            _ if failure == TcpEnd::TimedOut => Some(failure),
            RecvError::Finished => Some(TcpEnd::Closed),
            RecvError::InvalidState => (!socket.is_active()).then_some(failure),
        }
    }

    /// Sends a FIN once all that has been written is acknowledged. siw drops the data that reaches
    /// it together with a FIN.
    pub fn close(&mut self) {
        self.is_closing = true;
    }

    /// Sends a RST, and nothing else.
    pub fn reset(&mut self) {
        self.socket_mut().abort();
    }

    /// Whether the connection is over, once [`Tcp::transmit`] has been called.
    pub fn is_over(&self) -> bool {
        matches!(self.socket().state(), State::Closed | State::Listen)
    }

    fn socket(&self) -> &Socket<'static> {
        self.sockets.get(self.handle)
    }

    fn socket_mut(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }
}
