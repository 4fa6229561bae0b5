//! One connection, from its SYN through MPA's set-up to its FIN.

use std::time::Duration;

use vhca_abi::{
    command::{CmEvent, CmEventKind, ReadDepths},
    ids::{ConnectionNumber, ListenerNumber, QpNumber},
    limits::MAX_READS,
    qp::QpState,
};
use vhca_iwarp::{Depths, Frames, Receiver, Role, Startup, StartupError, Tcp, TcpEnd};

use super::{
    FrameSource, Host,
    cm::{CmEvents, Terms},
    stream::{Stream, terminate},
};
use crate::{
    fatal::Fatal,
    observe::{Event, Object},
    time::Time,
};

/// The longest that a set-up or a close may take. `rdma_destroy_id` waits for a connect to end.
const PATIENCE: Duration = Duration::from_secs(15);
/// A request waits this long for the driver's answer, unless its peer gives up before.
const LONGEST_REQUEST: Duration = Duration::from_secs(120);

pub(super) enum Phase {
    /// The passive side has had no whole MPA request yet.
    AwaitsRequest(ListenerNumber),
    /// The passive side waits for the driver's answer.
    Requested(ListenerNumber, Startup),
    /// The active side waits for the MPA reply. It keeps its request until TCP can take that.
    Connects { qp: QpNumber, depths: Depths, request: Option<Startup> },
    /// The QP is in RTS.
    Streams(Stream),
    /// TCP delivers what is left. The driver and the QP have done with the connection.
    Closes,
}

impl Phase {
    pub(super) fn connecting(qp: QpNumber, Terms { depths, private_data }: Terms) -> Self {
        let depths = widen(depths);
        Self::Connects { qp, depths, request: Some(Startup::request(depths, private_data)) }
    }
}

fn widen(ReadDepths { ird, ord }: ReadDepths) -> Depths {
    Depths { ird: ird.into(), ord: ord.into() }
}

fn narrow(Depths { ird, ord }: Depths) -> ReadDepths {
    let [ird, ord] = [ird, ord].map(|depth| depth.try_into().unwrap_or(u8::MAX));
    ReadDepths { ird, ord }
}

/// Why a set-up ends without a connection.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Mpa(#[from] StartupError),
    #[error("the peer has sent {0} bytes of private data, and rdma_cm takes 255")]
    PrivateData(usize),
    #[error("the TCP connection ended before MPA's set-up")]
    Tcp(TcpEnd),
    #[error("its QP has entered the error state")]
    QpFailed,
    #[error("MPA's set-up was not over after {PATIENCE:?}")]
    Late,
}

pub(super) struct Connection {
    pub(super) number: ConnectionNumber,
    pub(super) port: u8,
    pub(super) tcp: Tcp,
    pub(super) phase: Phase,
    receiver: Receiver,
    /// When the phase is given up, unless it is `Streams`.
    deadline: Time,
}

impl Connection {
    pub(super) fn new(
        number: ConnectionNumber,
        port: u8,
        tcp: Tcp,
        phase: Phase,
        now: Time,
    ) -> Self {
        Self { number, port, tcp, phase, receiver: Receiver::default(), deadline: now + PATIENCE }
    }

    pub(super) fn qp(&self) -> Option<QpNumber> {
        match &self.phase {
            Phase::Connects { qp, .. } | Phase::Streams(Stream { qp, .. }) => Some(*qp),
            _ => None,
        }
    }

    /// Returns the listener in whose backlog the connection counts.
    pub(super) fn listener(&self) -> Option<ListenerNumber> {
        match self.phase {
            Phase::AwaitsRequest(listener) | Phase::Requested(listener, _) => Some(listener),
            _ => None,
        }
    }

    pub(super) fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closes)
    }

    /// Returns whether the last serving stopped only to let other connections have a turn.
    pub(super) fn has_more(&self) -> bool {
        matches!(&self.phase, Phase::Streams(stream) if stream.has_more)
    }

    pub(super) fn source(&self) -> FrameSource {
        FrameSource { port: self.port, qp: self.qp().unwrap_or_default() }
    }

    pub(super) fn event(&self, kind: CmEventKind) -> CmEvent {
        let route = self.tcp.route();
        let (local, remote) = (route.local.into(), route.remote.into());
        CmEvent { connection: self.number, local, remote, kind, ..CmEvent::default() }
    }

    /// Lets TCP deliver what it has been given, and then a FIN.
    pub(super) fn close(&mut self, now: Time) {
        self.tcp.expect_data(false);
        self.tcp.close();
        self.phase = Phase::Closes;
        self.deadline = now + PATIENCE;
    }

    pub(super) fn reset(&mut self, now: Time) {
        self.close(now);
        self.tcp.reset();
    }

    /// Answers the request, and moves the idle `qp` to RTS. Returns `None` if there is no request.
    pub(super) fn accept(
        &mut self,
        host: &mut Host<'_>,
        qp: QpNumber,
        Terms { depths, private_data }: Terms,
    ) -> Result<Option<ReadDepths>, Fatal> {
        let Phase::Requested(_, request) = &self.phase else { return Ok(None) };
        let Ok((reply, agreement)) = request.accept(widen(depths), private_data) else {
            return Ok(None);
        };
        if !self.send(&reply) {
            return Ok(None);
        }
        self.begin_stream(host, qp, Role::Responder, agreement.depths, agreement.has_rtr).map(Some)
    }

    /// Returns false if there is no request.
    pub(super) fn reject(&mut self, now: Time, private_data: Vec<u8>) -> bool {
        let Phase::Requested(_, request) = &self.phase else { return false };
        self.send(&request.reject(private_data));
        self.close(now);
        true
    }

    fn send(&mut self, frame: &Startup) -> bool {
        frame.encode().is_ok_and(|bytes| self.tcp.write(&bytes))
    }

    fn begin_stream(
        &mut self,
        host: &mut Host<'_>,
        number: QpNumber,
        role: Role,
        depths: Depths,
        has_rtr: bool,
    ) -> Result<ReadDepths, Fatal> {
        let depths = narrow(depths);
        let mut qp = host.qp(number)?.ok_or(Fatal::Icm)?;
        qp.connect(self.port, self.tcp.route(), depths)?;
        if role == Role::Initiator {
            qp.allow_fpdus();
        }
        self.phase = Phase::Streams(Stream::new(number, self.tcp.mss(), depths, has_rtr));
        Ok(depths)
    }

    /// Does all that is due. Returns when the connection next needs serving, if no frame comes.
    pub(super) fn serve(
        &mut self,
        host: &mut Host<'_>,
        events: &mut CmEvents,
        outbox: &mut Frames<FrameSource>,
    ) -> Result<Option<Time>, Fatal> {
        let (now, source) = (host.tcp_time(), self.source());
        self.tcp.check_silence(now);
        self.set_up(host, events)?;
        self.stream(host, events)?;
        if self.is_closing() {
            while self.tcp.read(|bytes| *bytes = &[]).is_some() {}
            if host.now >= self.deadline {
                self.tcp.reset();
            }
        }
        for _ in 0..self.tcp.transmit(now, outbox, source) {
            host.env.emit(Event::PacketResent);
        }
        let own = match &self.phase {
            Phase::Streams(stream) => stream.deadline(),
            _ => Some(self.deadline),
        };
        let of_tcp = self.tcp.next_deadline(now).map(|due| Time::default() + due);
        Ok(own.into_iter().chain(of_tcp).min())
    }

    fn set_up(&mut self, host: &mut Host<'_>, events: &mut CmEvents) -> Result<(), Fatal> {
        let frame = match &mut self.phase {
            &mut Phase::Connects { qp, .. } if !host.qp(qp)?.is_some_and(|qp| qp.is_idle()) => {
                Err(Failure::QpFailed)
            }
            Phase::Streams(_) | Phase::Closes => return Ok(()),
            Phase::AwaitsRequest(_) => self.read_startup(Role::Initiator, host.now),
            Phase::Requested(..) => self.check_progress(host.now).map(|()| None),
            Phase::Connects { request, .. } => {
                if let Some(request) = request.take_if(|_| self.tcp.room() > 0) {
                    self.send(&request);
                }
                self.read_startup(Role::Responder, host.now)
            }
        };
        match (frame, &self.phase) {
            (Ok(Some(request)), &Phase::AwaitsRequest(listener)) => {
                self.take_request(host, events, listener, request)
            }
            (Ok(Some(reply)), &Phase::Connects { qp, depths, .. }) => {
                return self.take_reply(host, events, qp, depths, reply);
            }
            (Err(failure), _) => self.fail(host, events, &failure, Vec::new()),
            _ => {}
        }
        Ok(())
    }

    fn read_startup(&mut self, sender: Role, now: Time) -> Result<Option<Startup>, Failure> {
        while let Some(frame) = self.tcp.read(|bytes| self.receiver.startup(sender, bytes)) {
            match frame? {
                Some(frame) if frame.private_data.len() > u8::MAX.into() => {
                    return Err(Failure::PrivateData(frame.private_data.len()));
                }
                Some(frame) => return Ok(Some(frame)),
                None => {}
            }
        }
        self.check_progress(now).map(|()| None)
    }

    fn check_progress(&mut self, now: Time) -> Result<(), Failure> {
        match self.tcp.end() {
            Some(end) => Err(Failure::Tcp(end)),
            None if now >= self.deadline => Err(Failure::Late),
            None => Ok(()),
        }
    }

    fn take_request(
        &mut self,
        host: &mut Host<'_>,
        events: &mut CmEvents,
        listener: ListenerNumber,
        mut request: Startup,
    ) {
        if request.wants_markers {
            self.send(&request.reject(Vec::new()));
            return self.fail(host, events, &StartupError::Markers.into(), Vec::new());
        }
        // Revision 1 of MPA states no depths.
        let depths = request.depths.map_or(ReadDepths { ird: MAX_READS, ord: MAX_READS }, narrow);
        let event = CmEvent { listener, depths, ..self.event(CmEventKind::REQUEST) };
        events.push(host, event, std::mem::take(&mut request.private_data));
        self.phase = Phase::Requested(listener, request);
        self.deadline = host.now + LONGEST_REQUEST;
    }

    fn take_reply(
        &mut self,
        host: &mut Host<'_>,
        events: &mut CmEvents,
        qp: QpNumber,
        asked: Depths,
        reply: Startup,
    ) -> Result<(), Fatal> {
        match reply.settle(asked, host.chip.transport.limits.reads.into()) {
            Ok(agreement) => {
                let depths =
                    self.begin_stream(host, qp, Role::Initiator, agreement.depths, false)?;
                let event = CmEvent { depths, ..self.event(CmEventKind::ESTABLISHED) };
                events.push(host, event, reply.private_data);
            }
            Err(error) => {
                if let StartupError::Unmet(cause) = error {
                    terminate(host.env, &mut self.tcp, cause);
                }
                self.fail(host, events, &error.into(), reply.private_data);
            }
        }
        Ok(())
    }

    /// Ends a set-up. A refusal, and a peer that only goes away, are ordinary and get no explanation.
    fn fail(
        &mut self,
        host: &mut Host<'_>,
        events: &mut CmEvents,
        failure: &Failure,
        data: Vec<u8>,
    ) {
        let kind = match failure {
            Failure::Tcp(TcpEnd::TimedOut) | Failure::Late => CmEventKind::TIMED_OUT,
            Failure::Mpa(StartupError::Rejected) | Failure::Tcp(_) => CmEventKind::REFUSED,
            _ => CmEventKind::FAILED,
        };
        let remote = self.tcp.route().remote;
        if let Some(qp) = self.qp() {
            let cause = match kind {
                CmEventKind::TIMED_OUT => Some(format!("no MPA reply has come in {PATIENCE:?}")),
                CmEventKind::FAILED => Some(failure.to_string()),
                _ => None,
            };
            if let Some(cause) = cause {
                host.env.report_loss(qp, &format!("the connection to {remote} failed: {cause}"));
            }
            events.push(host, self.event(kind), data);
        } else {
            events.withdraw(self.number);
            if kind == CmEventKind::FAILED {
                host.env.error(
                    Object::Device,
                    &format!("a connection from {remote} failed: {failure}"),
                );
            }
        }
        if kind == CmEventKind::TIMED_OUT { self.reset(host.now) } else { self.close(host.now) }
    }

    fn stream(&mut self, host: &mut Host<'_>, events: &mut CmEvents) -> Result<(), Fatal> {
        let Phase::Streams(stream) = &mut self.phase else { return Ok(()) };
        host.env.emit(Event::QpLookup);
        let mut qp = host.qp(stream.qp)?.ok_or(Fatal::Icm)?;
        qp.env.emit(Event::QpFound(stream.qp));
        if qp.state() == QpState::RTS {
            stream.serve(&mut qp, &mut self.tcp, &mut self.receiver)?;
        }
        qp.env.emit(Event::QpDone);
        if qp.state() != QpState::RTS {
            events.push(host, self.event(CmEventKind::CLOSED), Vec::new());
            self.close(host.now);
        }
        Ok(())
    }
}
