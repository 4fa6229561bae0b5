//! The command queue: reading entries, choosing a handler, and answering.

mod cq;
mod mkey;
mod odp;
mod ports;
mod qp;
mod query;
mod resources;
mod srq;

use vhca_abi::command::ENTRIES; // keep
use vhca_abi::command::{BODY_BYTES, Command, CommandHeader, Opcode, Status, entry_offset};
use vhca_faults::Purpose;
use zerocopy::IntoBytes;

use crate::{
    bus::Bus,
    device::Device,
    fatal::Fatal,
    observe::{error_log::Object, trace::Step},
    strict::StrictRule,
    time::Time,
};

/// Why a command did not succeed.
enum Failure {
    Refused(Status),
    /// It is refused, since a reserved field is not zero.
    Reserved,
    Fatal(Fatal),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Refused(status)
    }
}

impl From<Fatal> for Failure {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

/// The device, while it runs one command. Each handler is a method.
struct Executor<'a> {
    device: &'a mut Device,
    bus: &'a Bus,
    now: Time,
}

type Body = [u8; BODY_BYTES];

impl Device {
    /// Runs the commands up to the count `submitted`.
    pub(crate) fn run_commands(
        &mut self,
        bus: &Bus,
        now: Time,
        submitted: u32,
    ) -> Result<(), Fatal> {
        if submitted.wrapping_sub(self.commands_run) > ENTRIES {
            bus.breach(StrictRule::DoorbellOverrun, Object::Device, || {
                format!("the command doorbell says {submitted} when {} commands have run, and the queue holds {ENTRIES}", self.commands_run)
            });
            return Err(Fatal::CommandQueue);
        }
        // On PCIe a write never passes an earlier one. An old doorbell must not reach a QP that a
        // later command has reset.
        self.poll_doorbells(bus, now)?;
        while self.commands_run != submitted && !self.is_hung {
            self.run_command(bus, now)?;
            self.commands_run = self.commands_run.wrapping_add(1);
        }
        Ok(())
    }

    fn run_command(&mut self, bus: &Bus, now: Time) -> Result<(), Fatal> {
        let entry = self.command_queue.plus(entry_offset(self.commands_run) as u64);
        let body_address = entry.plus(size_of::<CommandHeader>() as u64);
        let mut header: CommandHeader = bus.read_value(Purpose::Command, entry)?;
        let mut body: Body = bus.read_value(Purpose::Command, body_address)?;
        bus.counters.commands.count();

        let (opcode, command) = (header.opcode, body);
        let object = Object::Command(opcode.name().unwrap_or("of no known kind"));
        bus.trace(|| Step::Command(describe(opcode, &command)));

        let injected = bus.injection.borrow_mut().fails_command(opcode, &command);
        header.status = match &injected {
            Some((_, status)) => *status,
            None => Executor { device: self, bus, now }.execute(&header, &mut body, object)?,
        };
        bus.with_strict(|strict| match injected {
            Some(_) => strict.follow_injected(opcode, &command, header.status),
            None => strict.follow_command(bus, opcode, &command, header.status),
        });

        if header.status == Status::OK {
            bus.write(Purpose::Command, body_address, &body)?;
        } else {
            bus.counters.errors.commands.count();
            let cause = injected.map_or_else(
                || describe(opcode, &command),
                |(rule, _)| format!("the rule `{rule}` struck"),
            );
            bus.journal.error(object, format!("{}: {cause}", outcome(header.status)));
        }
        self.is_hung = header.status == Status::PENDING;
        bus.publish(Purpose::Command, entry, header.as_bytes())?;
        bus.trace(|| Step::CommandEnded(header.status));
        Ok(())
    }
}

fn describe(opcode: Opcode, body: &Body) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    opcode.describe(body, &mut text).ok();
    text
}

fn outcome(status: Status) -> String {
    match (status, status.errno()) {
        (Status::PENDING, _) => "it hangs".into(),
        (_, Some(errno)) => format!("it failed with errno {errno}"),
        _ => format!("it failed with {}", status.name().unwrap_or_default()),
    }
}

impl Executor<'_> {
    fn execute(
        &mut self,
        header: &CommandHeader,
        body: &mut Body,
        object: Object,
    ) -> Result<Status, Fatal> {
        match require_zero(&header.reserved).and_then(|()| self.dispatch(header.opcode, body)) {
            Ok(()) => Ok(Status::OK),
            Err(Failure::Refused(status)) => Ok(status),
            Err(Failure::Fatal(fatal)) => Err(fatal),
            Err(Failure::Reserved) => {
                self.bus.breach(StrictRule::ReservedBits, object, || {
                    let command = describe(header.opcode, body);
                    format!("a reserved field of its header, of itself, or after its end is not zero: {command}")
                });
                Ok(Status::BAD_PARAMETER)
            }
        }
    }

    fn dispatch(&mut self, opcode: Opcode, body: &mut Body) -> Result<(), Failure> {
        let objects = &self.bus.counters.objects;
        let created = |()| objects.created.count();
        let destroyed = |()| objects.destroyed.count();
        match opcode {
            Opcode::QUERY_DEVICE => self.call(body, Self::query_device),
            Opcode::QUERY_PORT => self.call(body, Self::query_port),
            Opcode::QUERY_CLOCK => self.call(body, Self::query_clock),
            Opcode::QUERY_COUNTERS => self.call(body, Self::query_counters),
            Opcode::MODIFY_PORT => self.call(body, Self::modify_port),
            Opcode::PROCESS_MAD => self.call(body, Self::process_mad),
            Opcode::SET_GID => self.call(body, Self::set_gid),
            Opcode::SET_NETDEV => self.call(body, Self::set_netdev),
            Opcode::LEND_CHUNK => self.call(body, Self::lend_chunk).map(created),
            Opcode::RECLAIM_CHUNK => self.call(body, Self::reclaim_chunk).map(destroyed),
            Opcode::CREATE_EQ => self.call(body, Self::create_eq),
            Opcode::OPEN_PAGE => self.call(body, Self::open_page).map(created),
            Opcode::CLOSE_PAGE => self.call(body, Self::close_page).map(destroyed),
            Opcode::CREATE_KEY => self.call(body, Self::create_key).map(created),
            Opcode::DESTROY_KEY => self.call(body, Self::destroy_key).map(destroyed),
            Opcode::REPLACE_KEY => self.call(body, Self::replace_key),
            Opcode::CREATE_WINDOW => self.call(body, Self::create_window).map(created),
            Opcode::TAKE_FAULT => self.call(body, Self::take_fault),
            Opcode::RESOLVE_FAULT => self.call(body, Self::resolve_fault),
            Opcode::INVALIDATE_PAGES => self.call(body, Self::invalidate_pages),
            Opcode::CLEAR_MEMORY => self.call(body, Self::clear_memory),
            Opcode::CREATE_CQ => self.call(body, Self::create_cq).map(created),
            Opcode::DESTROY_CQ => self.call(body, Self::destroy_cq).map(destroyed),
            Opcode::RESIZE_CQ => self.call(body, Self::resize_cq),
            Opcode::MODERATE_CQ => self.call(body, Self::moderate_cq),
            Opcode::CREATE_QP => self.call(body, Self::create_qp).map(created),
            Opcode::MODIFY_QP => self.call(body, Self::modify_qp),
            Opcode::QUERY_QP => self.call(body, Self::query_qp),
            Opcode::DESTROY_QP => self.call(body, Self::destroy_qp).map(destroyed),
            Opcode::ATTACH => self.call(body, Self::attach),
            Opcode::DETACH => self.call(body, Self::detach),
            Opcode::CREATE_SRQ => self.call(body, Self::create_srq).map(created),
            Opcode::MODIFY_SRQ => self.call(body, Self::modify_srq),
            Opcode::QUERY_SRQ => self.call(body, Self::query_srq),
            Opcode::DESTROY_SRQ => self.call(body, Self::destroy_srq).map(destroyed),
            _ => Err(Status::BAD_OPCODE.into()),
        }
    }

    /// Runs `handler` on the command in `body`, and leaves its reply there.
    fn call<C: Command>(
        &mut self,
        body: &mut Body,
        handler: impl FnOnce(&mut Self, &C) -> Result<C::Reply, Failure>,
    ) -> Result<(), Failure> {
        let (command, rest) = C::read_from_prefix(body).map_err(|_| Status::BAD_PARAMETER)?;
        require_zero(rest)?;
        let reply = handler(self, &command)?;
        body.fill(0);
        body[..size_of::<C::Reply>()].copy_from_slice(reply.as_bytes());
        Ok(())
    }
}

fn require(condition: bool, otherwise: Status) -> Result<(), Failure> {
    if condition { Ok(()) } else { Err(otherwise.into()) }
}

/// Reserved bytes are checked, so that a later device can give them a meaning.
fn require_zero<T: IntoBytes + zerocopy::Immutable + ?Sized>(reserved: &T) -> Result<(), Failure> {
    if reserved.as_bytes().iter().all(|&byte| byte == 0) { Ok(()) } else { Err(Failure::Reserved) }
}
