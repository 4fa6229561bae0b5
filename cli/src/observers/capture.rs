//! `--capture`: pcapng, with an interface for each port that sends.

use std::{
    collections::HashMap,
    io::{self, Write},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
            opt_common::CommonOption,
        },
    },
};
use vhca_abi::command::LinkLayer;
use vhca_hca::{Event, WirePacket};
use vhca_server::Server;

use super::{Observer, Output, Sink, Writer, begin};

/// Writes every packet of `server`'s fabric to `output`.
pub(crate) fn capture(server: &Server, output: Output, link_layer: LinkLayer) -> Result<Observer> {
    let name = output.path().to_owned();
    let mut sink = Capture {
        file: PcapNgWriter::new(begin(output)?)?,
        ports: HashMap::new(),
        is_ethernet: link_layer.is_ethernet(),
    };
    // Wireshark refuses a file with no interface.
    sink.interface(format!("{}:1", server.stats().hcas.first().map_or("", |hca| &hca.name)))?;
    let (observer, sender) = Observer::start(sink, name)?;
    let send = move |event: Event<'_>| {
        if let Event::OnWire(packet) = event {
            _ = sender
                .send(Some((SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), packet.clone())));
        }
    };
    server.inspect(|fabric| fabric.capture(send));
    Ok(observer)
}

struct Capture {
    file: PcapNgWriter<Writer>,
    ports: HashMap<String, u32>,
    is_ethernet: bool,
}

impl Capture {
    fn interface(&mut self, port: String) -> io::Result<u32> {
        if let Some(&known) = self.ports.get(&port) {
            return Ok(known);
        }
        let options = vec![InterfaceDescriptionOption::IfName(port.as_str().into())];
        let linktype = if self.is_ethernet { DataLink::ETHERNET } else { DataLink::ERF };
        let block = InterfaceDescriptionBlock { linktype, snaplen: 0, options };
        self.file.write_pcapng_block(block).map_err(io::Error::other)?;
        let id = self.ports.len() as u32;
        self.ports.insert(port, id);
        Ok(id)
    }
}

impl Sink for Capture {
    type Item = (Duration, WirePacket);

    fn write(
        &mut self,
        (timestamp, WirePacket { port, bytes, note }): Self::Item,
    ) -> io::Result<()> {
        let comment =
            note.map(|note| EnhancedPacketOption::Common(CommonOption::Comment(note.into())));
        let record = if self.is_ethernet { bytes } else { erf_record(timestamp, &bytes) };
        let block = EnhancedPacketBlock {
            interface_id: self.interface(port)?,
            timestamp,
            original_len: record.len() as u32,
            data: record.into(),
            options: comment.into_iter().collect(),
        };
        self.file.write_pcapng_block(block).map(drop).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.get_mut().flush()
    }
}

/// Wireshark takes InfiniBand only within a record of Endace's format, as ibdump writes it.
fn erf_record(time: Duration, packet: &[u8]) -> Vec<u8> {
    const HEADER_BYTES: usize = 16;
    const INFINIBAND: u8 = 21;
    const VARYING_LENGTH: u8 = 1 << 2;
    let fixed_point =
        (time.as_secs() << 32) | ((u64::from(time.subsec_nanos()) << 32) / 1_000_000_000);
    let [whole, lost, on_wire] =
        [HEADER_BYTES + packet.len(), 0, packet.len()].map(|count| (count as u16).to_be_bytes());
    [&fixed_point.to_le_bytes()[..], &[INFINIBAND, VARYING_LENGTH], &whole, &lost, &on_wire, packet]
        .concat()
}
