//! The network devices on the fabric's Ethernet switches: QEMU's, and a TAP device of the host.

use std::{
    io::{self, BufReader, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    sync::{Arc, mpsc},
    thread,
};

use vhca_fabric::{Datagrams, Lan, MAX_FRAME_BYTES};

use crate::{Engine, Server};

const BUFFER_BYTES: usize = 256 << 10;
/// QEMU puts its length before each frame.
const PREFIX_BYTES: usize = size_of::<u32>();

/// Something that carries frames. One thread reads, and another writes.
trait Cable: Send + Sync + 'static {
    /// Hands `take` the frames that have come together, until there will be no more.
    fn read(&self, take: impl FnMut(&[&[u8]])) -> io::Result<()>;
    fn write(&self, frames: Datagrams<'_>) -> io::Result<()>;
}

impl Server {
    /// Plugs each of QEMU's `stream` network devices that connects to `listener` into a LAN.
    pub fn serve_ethernet(&self, lan: Lan, listener: UnixListener) -> io::Result<()> {
        let engine = Arc::clone(&self.engine);
        let accept = move || {
            if let Err(error) =
                listener.incoming().try_for_each(|stream| plug(&engine, lan, stream?))
            {
                tracing::error!("the Ethernet switch takes no more devices: {error}");
            }
        };
        thread::Builder::new().name("vhca-switch".into()).spawn(accept).map(drop)
    }

    /// Joins the LAN that RoCE runs on to a network of the host's.
    pub fn plug_tap(&self, tap: TapDevice) -> io::Result<()> {
        plug(&self.engine, Lan::Data, tap)
    }
}

/// Keeps a cable plugged in for as long as it can be read.
fn plug(engine: &Arc<Engine>, lan: Lan, cable: impl Cable) -> io::Result<()> {
    let (wake, wakes) = mpsc::sync_channel(1);
    let plug = engine.inspect(|fabric| fabric.plug(lan, Box::new(move || _ = wake.try_send(()))));
    let reading = (Arc::clone(engine), Arc::new(cable));
    let (engine, cable) = reading.clone();
    let write = move || {
        let (mut bytes, mut lengths) = (Vec::new(), Vec::new());
        for () in wakes {
            bytes.clear();
            lengths.clear();
            // The cable may block, which it must not do under the fabric's lock.
            let copy =
                |batch: Datagrams<'_>| (bytes.extend(batch.bytes), lengths.extend(batch.lengths)).0;
            engine.feed(|fabric, now| fabric.give_frames(now, plug, copy));
            // A cable that has failed for good ends its reader.
            cable.write(Datagrams { bytes: &bytes, lengths: &lengths }).ok();
        }
    };
    let read = move || {
        let (engine, cable) = reading;
        let outcome = cable.read(|frames| {
            engine.feed(|fabric, now| {
                frames.iter().for_each(|frame| fabric.take_frame(now, plug, frame))
            });
        });
        if let Some(error) =
            outcome.err().filter(|error| error.kind() != io::ErrorKind::ConnectionReset)
        {
            tracing::warn!("a network device has been unplugged: {error}");
        }
        engine.feed(|fabric, _| fabric.unplug(plug));
    };
    thread::Builder::new().name("vhca-net-out".into()).spawn(write)?;
    thread::Builder::new().name("vhca-net-in".into()).spawn(read).map(drop)
}

impl Cable for UnixStream {
    fn read(&self, mut take: impl FnMut(&[&[u8]])) -> io::Result<()> {
        let mut stream = BufReader::with_capacity(BUFFER_BYTES, self);
        let mut frames = Vec::new();
        loop {
            let mut prefix = [0; PREFIX_BYTES];
            match stream.read_exact(&mut prefix) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                outcome => outcome?,
            }
            // Of a frame that is too long, enough is kept for the switch to see that.
            let length = u64::from(u32::from_be_bytes(prefix));
            let mut frame = Vec::new();
            let kept = (&mut stream)
                .take(length.min(MAX_FRAME_BYTES as u64 + 1))
                .read_to_end(&mut frame)? as u64;
            if kept + io::copy(&mut (&mut stream).take(length - kept), &mut io::sink())? < length {
                frame.clear();
            }
            frames.push(frame);
            let next = stream.buffer().split_first_chunk();
            if next.is_none_or(|(&prefix, rest)| rest.len() < u32::from_be_bytes(prefix) as usize) {
                take(&frames.iter().map(Vec::as_slice).collect::<Vec<_>>());
                frames.clear();
            }
        }
    }

    fn write(&self, frames: Datagrams<'_>) -> io::Result<()> {
        let mut bytes =
            Vec::with_capacity(frames.bytes.len() + PREFIX_BYTES * frames.lengths.len());
        for frame in frames.iter() {
            bytes.extend((frame.len() as u32).to_be_bytes());
            bytes.extend(frame);
        }
        { self }.write_all(&bytes)
    }
}

/// A TAP device of the host.
pub struct TapDevice(tun_rs::SyncDevice);

impl TapDevice {
    /// Opens one that exists, and changes none of its settings.
    pub fn open(name: &str) -> io::Result<Self> {
        nix::net::if_::if_nametoindex(name)?;
        let builder = tun_rs::DeviceBuilder::new().name(name).layer(tun_rs::Layer::L2);
        builder.inherit_enable_state().build_sync().map(Self)
    }
}

impl Cable for TapDevice {
    fn read(&self, mut take: impl FnMut(&[&[u8]])) -> io::Result<()> {
        let mut frame = vec![0; MAX_FRAME_BYTES + 1];
        loop {
            let length = self.0.recv(&mut frame)?;
            take(&[&frame[..length.min(frame.len())]]);
        }
    }

    fn write(&self, frames: Datagrams<'_>) -> io::Result<()> {
        frames.iter().try_for_each(|frame| self.0.send(frame).map(drop))
    }
}
