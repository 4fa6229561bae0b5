//! The vhost-user back end, which takes FUSE requests from the guest's virtqueues.

use std::{
    io::{self, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixListener},
    path::PathBuf,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use fuse_abi::linux::{fuse_opcode, fuse_out_header};
use rustix::io::Errno;
use vhost::vhost_user::{self, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{Error, VhostUserBackendMut, VhostUserDaemon, VringMutex, VringT};
use virtio_bindings::{
    virtio_config::VIRTIO_F_VERSION_1,
    virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC},
};
use virtio_queue::{DescriptorChain, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::{epoll::EventSet, timerfd::TimerFd};
use zerocopy::IntoBytes;

use crate::{
    fuse::{FileSystem, MAX_DATA_BYTES, Reply, Request},
    interrupts::{Interrupts, Waiter},
};

/// The queue for FORGETs, and the one for all other requests.
const QUEUES: usize = 2;
/// As `queue-size` in `qemu-config/node.args`.
const QUEUE_SIZE: usize = 1024;
/// The daemon keeps the event after the queues' for itself.
const TIMER_EVENT: u16 = QUEUES as u16 + 1;
const MAX_REQUEST_BYTES: u64 = MAX_DATA_BYTES as u64 + 4096;
/// A waiting request keeps its descriptor, and the request that unlocks needs one too.
const MAX_WAITING: usize = QUEUE_SIZE / 2 - 8;
/// Nothing tells a server that another has unlocked, so it tries again after a pause that grows.
const SHORTEST_RETRY: Duration = Duration::from_micros(200);
const LONGEST_RETRY: Duration = Duration::from_millis(10);

type Memory = GuestMemoryAtomic<GuestMemoryMmap>;

/// A request that has been copied out of the guest's memory.
struct Message {
    queue: usize,
    chain: DescriptorChain<Arc<GuestMemoryMmap>>,
    bytes: Vec<u8>,
}

struct Backend<F> {
    files: F,
    memory: Memory,
    /// The SETLKW requests whose locks are taken, oldest first.
    waiting: Vec<Message>,
    interrupts: Interrupts,
    timer: TimerFd,
    retry: Duration,
    /// Makes [`serve`] return. The daemon would let a failed worker thread end unnoticed.
    end: mpsc::Sender<io::Result<()>>,
}

/// Serves `files` to the QEMU that connects to `listener`, until it disconnects. `interrupts` is that
/// QEMU's socket for the serial port on which the guest names its lock waiters that have had a signal.
pub fn serve(
    files: impl FileSystem,
    listener: UnixListener,
    interrupts: PathBuf,
) -> io::Result<()> {
    let (end, ended) = mpsc::channel();
    let failure = |error: Error| io::Error::other(error.to_string());
    let memory = Memory::new(GuestMemoryMmap::new());
    let timer = TimerFd::new()?;
    let timer_fd = timer.as_raw_fd();
    let backend = Backend {
        files,
        memory: memory.clone(),
        waiting: Vec::new(),
        interrupts: Interrupts::new(interrupts),
        timer,
        retry: SHORTEST_RETRY,
        end: end.clone(),
    };
    let backend = Arc::new(Mutex::new(backend));
    let mut daemon = VhostUserDaemon::new("vhca-files".into(), backend, memory).map_err(failure)?;
    for handler in daemon.get_epoll_handlers() {
        handler.register_listener(timer_fd, EventSet::IN, TIMER_EVENT.into())?;
    }
    daemon.start(&mut listener.into()).map_err(failure)?;
    let wait = move || {
        end.send(match daemon.wait() {
            Err(Error::HandleRequest(vhost_user::Error::Disconnected)) => Ok(()),
            outcome => outcome.map_err(failure),
        })
    };
    thread::Builder::new().spawn(wait)?;
    ended.recv().map_err(io::Error::other)?
}

impl Message {
    fn request(&self) -> Option<Request<'_>> {
        Request::parse(&self.bytes)
    }

    /// Gives the guest its buffers back. A FORGET has none for a reply.
    fn complete(self, reply: Reply, vrings: &[VringMutex]) -> io::Result<()> {
        let (error, body) = match reply {
            Ok(body) => (0, body),
            Err(errno) => (-errno.raw_os_error(), Vec::new()),
        };
        let header = fuse_out_header {
            len: (size_of::<fuse_out_header>() + body.len()) as u32,
            error,
            unique: self.request().map_or(0, |request| request.header.unique),
        };
        let written = self.chain.clone().writer(self.chain.memory()).map_or(0, |mut writer| {
            writer.write_all(header.as_bytes()).and_then(|()| writer.write_all(&body)).ok();
            writer.bytes_written() as u32
        });
        let mut vring = vrings[self.queue].get_mut();
        vring.add_used(self.chain.head_index(), written).map_err(io::Error::other)?;
        if vring.needs_notification().map_err(io::Error::other)? {
            vring.signal_used_queue()?;
        }
        Ok(())
    }
}

impl<F: FileSystem> Backend<F> {
    fn handle(&mut self, event: u16, vrings: &[VringMutex]) -> io::Result<()> {
        if event == TIMER_EVENT {
            self.timer.clear()?;
            self.retry_waiting(vrings)?;
        } else {
            self.drain_queue(event.into(), vrings)?;
        }
        if !self.waiting.is_empty() && !self.timer.is_armed()? {
            self.timer.reset(self.retry, None)?;
        }
        Ok(())
    }

    fn drain_queue(&mut self, queue: usize, vrings: &[VringMutex]) -> io::Result<()> {
        let memory = self.memory.memory().into_inner();
        let vring = &vrings[queue];
        loop {
            let chain = vring.get_mut().get_queue_mut().pop_descriptor_chain(Arc::clone(&memory));
            let Some(chain) = chain else {
                // A request may have come while the guest was told not to notify.
                if vring.enable_notification().map_err(io::Error::other)? {
                    continue;
                }
                return Ok(());
            };
            let mut bytes = Vec::new();
            if let Ok(reader) = chain.clone().reader(&*memory) {
                reader.take(MAX_REQUEST_BYTES).read_to_end(&mut bytes)?;
            }
            let were_waiting = self.waiting.len();
            self.execute(Message { queue, chain, bytes }, vrings)?;
            if self.waiting.len() > were_waiting {
                self.retry = SHORTEST_RETRY;
                if were_waiting == 0 {
                    self.interrupts.postpone();
                }
            }
        }
    }

    /// Completes a request, or adds it to those that wait.
    fn execute(&mut self, message: Message, vrings: &[VringMutex]) -> io::Result<()> {
        let Some(request) = message.request() else {
            return message.complete(Err(Errno::INVAL), vrings);
        };
        let may_wait = request.opcode() == Ok(fuse_opcode::FUSE_SETLKW);
        match self.files.execute(request) {
            Err(Errno::AGAIN) if may_wait && self.waiting.len() < MAX_WAITING => {
                self.waiting.push(message);
                Ok(())
            }
            Err(Errno::AGAIN) if may_wait => self.abandon(message, Errno::NOLCK, vrings),
            reply => message.complete(reply, vrings),
        }
    }

    fn abandon(&mut self, message: Message, errno: Errno, vrings: &[VringMutex]) -> io::Result<()> {
        message.request().into_iter().for_each(|request| self.files.abandon(request));
        message.complete(Err(errno), vrings)
    }

    fn retry_waiting(&mut self, vrings: &[VringMutex]) -> io::Result<()> {
        let headers = self.waiting.iter().filter_map(|message| Some(message.request()?.header));
        let waiters = headers.map(|header| Waiter { unique: header.unique, thread: header.pid });
        let interrupted = self.interrupts.poll(waiters);
        for message in std::mem::take(&mut self.waiting) {
            if message.request().is_some_and(|it| interrupted.contains(&it.header.unique)) {
                self.abandon(message, Errno::INTR, vrings)?;
            } else {
                self.execute(message, vrings)?;
            }
        }
        self.retry = LONGEST_RETRY.min(self.retry + self.retry / 8);
        Ok(())
    }
}

impl<F: FileSystem> VhostUserBackendMut for Backend<F> {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        QUEUES
    }

    fn max_queue_size(&self) -> usize {
        QUEUE_SIZE
    }

    fn features(&self) -> u64 {
        (1 << VIRTIO_F_VERSION_1)
            | (1 << VIRTIO_RING_F_INDIRECT_DESC)
            | (1 << VIRTIO_RING_F_EVENT_IDX)
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::MQ | VhostUserProtocolFeatures::REPLY_ACK
    }

    fn set_event_idx(&mut self, _enabled: bool) {}

    fn update_memory(&mut self, memory: Memory) -> io::Result<()> {
        self.memory = memory;
        Ok(())
    }

    /// The buffers of a waiting request are no longer the server's to write.
    fn stop_vring(&mut self, queue: u32) -> io::Result<()> {
        self.waiting.retain(|message| message.queue != queue as usize);
        Ok(())
    }

    fn handle_event(
        &mut self,
        event: u16,
        _: EventSet,
        vrings: &[VringMutex],
        _thread: usize,
    ) -> io::Result<()> {
        if let Err(error) = self.handle(event, vrings) {
            self.end.send(Err(error)).ok();
        }
        Ok(())
    }
}
