//! TCP alone, between two ends whose segments have plausible but wrong headers.

use std::time::Duration;

use arbitrary::{Result, Unstructured};
use smoltcp::wire::{Ipv4Packet, TcpPacket};
use vhca_iwarp::{Frames, Route, Tcp, TcpFrame};

const ETHERNET_BYTES: usize = 14;
const TCP_HEADER_BYTES: usize = 20;

/// smoltcp runs within the device's thread, so no peer may make it panic or send without end.
pub fn tcp(input: &[u8]) {
    // The run is over when the input is.
    _ = play(&mut Unstructured::new(input));
}

fn play(input: &mut Unstructured<'_>) -> Result<()> {
    let route = |[own, peer]: [u8; 2]| Route {
        local: ([10, 0, 0, own], 1).into(),
        remote: ([10, 0, 0, peer], 1).into(),
        own_mac: [2; 6],
        next_hop: [2; 6],
        vlan: None,
    };
    let mut ends = [Tcp::connect(route([1, 2]), 9000, 1), Tcp::accept(route([2, 1]), 9000, 2)]
        .map(Option::unwrap);
    let mut outboxes = [Frames::default(), Frames::default()];
    let mut now = Duration::ZERO;
    while !input.is_empty() {
        let [own, peer] = &mut ends;
        let [outbox, peers_outbox] = &mut outboxes;
        match input.int_in_range(0..=63)? {
            0 => own.close(),
            1..=15 => _ = own.write(&vec![1; 1 << input.int_in_range(0..=16)?]),
            16..=31 => while own.read(|bytes| *bytes = &[]).is_some() {},
            32..=39 => now += Duration::from_millis(1 << input.int_in_range(0..=10)?),
            40 => own.expect_data(input.arbitrary()?),
            _ => {}
        }
        own.check_silence(now);
        own.transmit(now, outbox, ());
        own.next_deadline(now);
        own.end();
        for (frame, ()) in outbox.iter() {
            let forgery = input.ratio(1, 4)?.then(|| forge(frame, input)).transpose()?;
            let original = (!input.ratio(1, 8)?).then_some(frame);
            for frame in forgery.as_deref().into_iter().chain(original).filter_map(TcpFrame::parse)
            {
                peer.take(now, &frame, peers_outbox, ());
            }
        }
        outbox.clear();
        ends.reverse();
        outboxes.reverse();
    }
    Ok(())
}

fn forge(frame: &[u8], input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let mut frame = frame.to_vec();
    let mut ip = Ipv4Packet::new_unchecked(&mut frame[ETHERNET_BYTES..]);
    let [from, to] = [ip.src_addr(), ip.dst_addr()].map(Into::into);
    let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
    for _ in 0..input.int_in_range(1..=3)? {
        let step = i32::from(input.arbitrary::<i8>()?) << *input.choose(&[0, 0, 4, 8, 10, 24])?;
        let (mut sequence, mut ack) = (tcp.seq_number(), tcp.ack_number());
        match input.int_in_range(0..=12)? {
            0..=2 => sequence.0 = sequence.0.wrapping_add(step),
            3..=5 => ack.0 = ack.0.wrapping_add(step),
            6..=8 => tcp.set_window_len(step as u16),
            9 => tcp.set_fin(!tcp.fin()),
            10 => tcp.set_syn(!tcp.syn()),
            11 => tcp.set_rst(!tcp.rst()),
            _ if usize::from(tcp.header_len()) == TCP_HEADER_BYTES => tcp.set_ack(!tcp.ack()),
            _ => {
                let options = tcp.options_mut();
                options[input.choose_index(options.len())?] = step as u8;
            }
        }
        tcp.set_seq_number(sequence);
        tcp.set_ack_number(ack);
    }
    tcp.fill_checksum(&from, &to);
    Ok(frame)
}
