//! The command queue: reading entries, choosing a handler, and answering.

mod connection;
mod cq;
mod explain;
mod mkey;
mod odp;
mod ports;
mod qp;
mod query;
mod resources;
mod srq;

use vhca_abi::command::{
    BODY_BYTES, Command, CommandHeader, ENTRIES, Opcode, Status, entry_offset,
};
use vhca_faults::Purpose;
use zerocopy::IntoBytes;

pub use self::explain::describe_command;
use self::explain::explain;
use crate::{
    device::Device,
    env::Env,
    fatal::{CommandError, Fatal},
    observe::{Event, Object, StrictRule},
    time::Time,
};

/// The device, while it runs one command. Each handler is a method.
struct Executor<'a> {
    device: &'a mut Device,
    env: &'a Env,
    now: Time,
}

type Body = [u8; BODY_BYTES];

impl Device {
    /// Runs the commands up to the count `submitted`.
    pub(crate) fn run_commands(
        &mut self,
        env: &Env,
        now: Time,
        submitted: u32,
    ) -> Result<(), Fatal> {
        if submitted.wrapping_sub(self.commands_run) > ENTRIES {
            let text = format!(
                "the command doorbell says {submitted} when {} commands have run, and the queue holds {ENTRIES}",
                self.commands_run
            );
            env.breach(StrictRule::DoorbellOverrun, Object::Device, &text);
            return Err(Fatal::CommandQueue);
        }
        // On PCIe a write never passes an earlier one. An old doorbell must not reach a QP that a
        // later command has reset.
        self.poll_doorbells(env, now)?;
        while self.commands_run != submitted && !self.is_hung {
            self.land(env, now)?;
            self.run_command(env, now)?;
            self.commands_run = self.commands_run.wrapping_add(1);
        }
        Ok(())
    }

    fn run_command(&mut self, env: &Env, now: Time) -> Result<(), Fatal> {
        let entry = self.command_queue.plus(entry_offset(self.commands_run) as u64);
        let body_address = entry.plus(size_of::<CommandHeader>() as u64);
        let header: CommandHeader = env.read_value(Purpose::Command, entry)?;
        let mut body: Body = env.read_value(Purpose::Command, body_address)?;

        let opcode = header.opcode;
        let command = body;
        let object = Object::Command(opcode.name().unwrap_or("of no known kind"));
        env.emit(Event::Command { opcode, body: &command });
        let injected = env.fault_rules.borrow_mut().fails_command(opcode, &command);
        let is_injected = injected.is_some();
        let (status, cause) = match injected {
            Some((rule, status)) => (status, Some(format!("the rule `{rule}` fired"))),
            None => Executor { device: self, env, now }.execute(&header, &mut body, object)?,
        };
        self.land(env, now)?;
        // Observers go first: once the driver sees the status, it may free the object's memory.
        env.emit(Event::CommandDone { opcode, body: &command, status, is_injected });

        if status == Status::OK {
            env.write(Purpose::Command, body_address, &body)?;
        } else {
            env.error(object, &explain(opcode, &command, status, cause));
        }
        self.is_hung = status == Status::PENDING;
        env.publish(Purpose::Command, entry, CommandHeader { status, ..header }.as_bytes())
    }
}

impl Executor<'_> {
    /// Returns the command's status, and the cause of a failure if the status does not show it.
    fn execute(
        &mut self,
        header: &CommandHeader,
        body: &mut Body,
        object: Object,
    ) -> Result<(Status, Option<String>), Fatal> {
        match require_zero(&header.reserved).and_then(|()| self.dispatch(header.opcode, body)) {
            Ok(()) => Ok((Status::OK, None)),
            Err(CommandError::Refused(status)) => Ok((status, None)),
            Err(CommandError::Explained(status, cause)) => Ok((status, Some(cause))),
            Err(CommandError::Fatal(fatal)) => Err(fatal),
            Err(CommandError::Reserved) => {
                let text =
                    "a reserved field of the header, of the command, or after its end is not zero";
                self.env.breach(StrictRule::ReservedBits, object, text);
                Ok((Status::BAD_PARAMETER, Some(text.into())))
            }
        }
    }

    fn dispatch(&mut self, opcode: Opcode, body: &mut Body) -> Result<(), CommandError> {
        match opcode {
            Opcode::QUERY_DEVICE => self.call(body, Self::query_device),
            Opcode::QUERY_PORT => self.call(body, Self::query_port),
            Opcode::QUERY_CLOCK => self.call(body, Self::query_clock),
            Opcode::QUERY_COUNTERS => self.call(body, Self::query_counters),
            Opcode::QUERY_QUEUE_COUNTERS => self.call(body, Self::query_queue_counters),
            Opcode::MODIFY_PORT => self.call(body, Self::modify_port),
            Opcode::PROCESS_MAD => self.call(body, Self::process_mad),
            Opcode::SET_GID => self.call(body, Self::set_gid),
            Opcode::SET_NETDEV => self.call(body, Self::set_netdev),
            Opcode::LEND_CHUNK => self.call(body, Self::lend_chunk),
            Opcode::RECLAIM_CHUNK => self.call(body, Self::reclaim_chunk),
            Opcode::CREATE_EQ => self.call(body, Self::create_eq),
            Opcode::OPEN_PAGE => self.call(body, Self::open_page),
            Opcode::CLOSE_PAGE => self.call(body, Self::close_page),
            Opcode::CREATE_KEY => self.call(body, Self::create_key),
            Opcode::DESTROY_KEY => self.call(body, Self::destroy_key),
            Opcode::REPLACE_KEY => self.call(body, Self::replace_key),
            Opcode::CREATE_WINDOW => self.call(body, Self::create_window),
            Opcode::TAKE_FAULT => self.call(body, Self::take_fault),
            Opcode::RESOLVE_FAULT => self.call(body, Self::resolve_fault),
            Opcode::INVALIDATE_PAGES => self.call(body, Self::invalidate_pages),
            Opcode::CLEAR_MEMORY => self.call(body, Self::clear_memory),
            Opcode::CREATE_CQ => self.call(body, Self::create_cq),
            Opcode::DESTROY_CQ => self.call(body, Self::destroy_cq),
            Opcode::RESIZE_CQ => self.call(body, Self::resize_cq),
            Opcode::MODERATE_CQ => self.call(body, Self::moderate_cq),
            Opcode::CREATE_QP => self.call(body, Self::create_qp),
            Opcode::MODIFY_QP => self.call(body, Self::modify_qp),
            Opcode::QUERY_QP => self.call(body, Self::query_qp),
            Opcode::DESTROY_QP => self.call(body, Self::destroy_qp),
            Opcode::ATTACH => self.call(body, Self::attach),
            Opcode::DETACH => self.call(body, Self::detach),
            Opcode::CREATE_SRQ => self.call(body, Self::create_srq),
            Opcode::MODIFY_SRQ => self.call(body, Self::modify_srq),
            Opcode::QUERY_SRQ => self.call(body, Self::query_srq),
            Opcode::DESTROY_SRQ => self.call(body, Self::destroy_srq),
            Opcode::LISTEN => self.call(body, Self::listen),
            Opcode::UNLISTEN => self.call(body, Self::unlisten),
            Opcode::CONNECT => self.call(body, Self::connect),
            Opcode::ACCEPT => self.call(body, Self::accept),
            Opcode::REJECT => self.call(body, Self::reject),
            Opcode::TAKE_CM_EVENT => self.call(body, Self::take_cm_event),
            _ => Err(Status::BAD_OPCODE.into()),
        }
    }

    /// Runs `handler` on the command in `body`, and leaves its reply there.
    fn call<C: Command>(
        &mut self,
        body: &mut Body,
        handler: impl FnOnce(&mut Self, &C) -> Result<C::Reply, CommandError>,
    ) -> Result<(), CommandError> {
        let (command, rest) = C::read_from_prefix(body).map_err(|_| Status::BAD_PARAMETER)?;
        require_zero(rest)?;
        let reply = handler(self, &command)?;
        body.fill(0);
        body[..size_of::<C::Reply>()].copy_from_slice(reply.as_bytes());
        Ok(())
    }
}

fn require(condition: bool, otherwise: Status) -> Result<(), CommandError> {
    if condition { Ok(()) } else { Err(otherwise.into()) }
}

/// Reserved bytes are checked, so that a later device can give them a meaning.
fn require_zero<T: IntoBytes + zerocopy::Immutable + ?Sized>(
    reserved: &T,
) -> Result<(), CommandError> {
    if reserved.as_bytes().iter().all(|&byte| byte == 0) {
        Ok(())
    } else {
        Err(CommandError::Reserved)
    }
}
