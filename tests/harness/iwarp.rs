//! MPA, DDP and RDMAP, against siw's bytes and against themselves.

use vhca_iwarp::{
    Agreement, Cause, Depths, Message, ReadRequest, Receiver, Role, Rtr, Sender, Startup,
    StartupError, TaggedBuffer,
};

const SIW_MSS: u16 = 248;
const SIW_CLIENT: &[u8] = include_bytes!("../streams/rping-client.bin");
const SIW_SERVERS: [(&[u8], Cause); 3] = [
    (include_bytes!("../streams/rping-server-stag.bin"), Cause::SINK_INVALID_STAG),
    (include_bytes!("../streams/rping-server-read.bin"), Cause::INVALID_STAG),
    (include_bytes!("../streams/rping-server-crc.bin"), Cause::BAD_CRC),
];
const SEND: Message = Message::Send { is_solicited: false, invalidate: None };
const SINK: TaggedBuffer = TaggedBuffer { stag: 0x100, offset: 0x1000 };
const READ: Message = Message::ReadRequest(ReadRequest {
    sink: SINK,
    source: TaggedBuffer { stag: 0x200, offset: 0x2000 },
    length: 301,
});

type Messages = Vec<(Message, Vec<u8>)>;

fn depths(ird: u16, ord: u16) -> Depths {
    Depths { ird, ord }
}

fn encode(mss: u16, messages: &[(Message, Vec<u8>)]) -> Vec<u8> {
    let (mut sender, mut stream) = (Sender::new(mss), Vec::new());
    for (message, data) in messages {
        let mut unsent = 0..data.len() as u32;
        let fill =
            |at: u32, part: &mut [u8]| part.copy_from_slice(&data[at as usize..][..part.len()]);
        let mut is_last = false;
        while !is_last {
            let start = stream.len();
            is_last = sender.append(message, &mut unsent, &mut stream, fill);
            assert!(stream.len() - start <= mss.into());
        }
    }
    stream
}

/// Reads a whole stream, which arrives in these parts.
fn decode<'a>(sender: Role, parts: impl IntoIterator<Item = &'a [u8]>) -> (Startup, Messages) {
    let (mut receiver, mut startup) = (Receiver::default(), None);
    let (mut messages, mut is_new) = (Messages::new(), true);
    for mut part in parts {
        startup = startup.or_else(|| receiver.startup(sender, &mut part).unwrap());
        while startup.is_some()
            && let Some(segment) = receiver.segment(&mut part).unwrap()
        {
            if std::mem::replace(&mut is_new, segment.is_last) {
                messages.push((segment.message, Vec::new()));
            }
            let (first, data) = messages.last_mut().unwrap();
            match (*first, segment.message) {
                (Message::Write(first), Message::Write(this))
                | (Message::ReadResponse(first), Message::ReadResponse(this)) => {
                    assert_eq!(this.offset - first.offset, data.len() as u64)
                }
                both => assert_eq!((both.0, segment.offset as usize), (both.1, data.len())),
            }
            data.extend(segment.payload);
        }
        assert!(part.is_empty());
    }
    assert!(receiver.is_between_messages());
    (startup.unwrap(), messages)
}

/// Returns the FPDU of a one-segment message, with its segment changed and its CRC made right.
fn edited(message: Message, length: usize, edit: impl Fn(&mut Vec<u8>)) -> Vec<u8> {
    let fpdu = encode(1460, &[(message, vec![7; length])]);
    let mut segment = fpdu[2..][..u16::from_be_bytes([fpdu[0], fpdu[1]]).into()].to_vec();
    edit(&mut segment);
    let mut fpdu = [&(segment.len() as u16).to_be_bytes(), &segment[..]].concat();
    fpdu.resize(fpdu.len().next_multiple_of(4), 0);
    [&fpdu[..], &crc32c::crc32c(&fpdu).to_le_bytes()].concat()
}

#[test]
fn siws_messages_are_read_and_then_written_as_siw_wrote_them() {
    let (request, messages) = decode(Role::Initiator, [SIW_CLIENT]);
    assert_eq!(request, Startup::request(depths(1, 1), Vec::new()));
    let shape: Vec<_> = messages.iter().map(|(message, data)| (*message, data.len())).collect();
    assert_eq!(shape, [(SEND, 16), (Message::ReadResponse(SINK), 301), (SEND, 16)]);
    assert!(messages[1].1.starts_with(b"rdma-ping-0: ABC"));
    assert_eq!(encode(SIW_MSS, &messages), SIW_CLIENT[24..]);

    for (stream, cause) in SIW_SERVERS {
        let (reply, mut messages) = decode(Role::Responder, [stream]);
        assert_eq!(reply, request.accept(depths(1, 1), Vec::new()).unwrap().0);
        let Some((Message::Terminate(given), _)) = messages.pop() else { panic!("{messages:?}") };
        assert_eq!((given.as_meant_by_siw(), messages.len()), (cause, 4));
        assert!(
            stream.starts_with(&[reply.encode().unwrap(), encode(SIW_MSS, &messages)].concat())
        );
    }
}

#[test]
fn a_stream_reads_the_same_wherever_tcp_splits_it() {
    for seed in 0..20 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut messages = Messages::new();
        for _ in 0..8 {
            let invalidate = random.bool().then_some(random.u32(..));
            let send = Message::Send { is_solicited: random.bool(), invalidate };
            let choices = [send, send, Message::Write(SINK), Message::ReadResponse(SINK), READ];
            let message = random.choice(choices).unwrap();
            let length = if message == READ { 0 } else { random.usize(..400) >> random.u8(..8) };
            messages.push((message, (0..length).map(|_| random.u8(..)).collect()));
        }
        messages.push((Message::Terminate(Cause::NO_BUFFER), Vec::new()));
        let request = Startup::request(depths(3, 4), vec![9; random.usize(..=508)]);
        let stream = [request.encode().unwrap(), encode(random.u16(136..300), &messages)].concat();
        let sent = (request, messages);
        for offset in 0..=stream.len() {
            assert_eq!(decode(Role::Initiator, [&stream[..offset], &stream[offset..]]), sent);
        }
        for size in 1..40 {
            assert_eq!(decode(Role::Initiator, stream.chunks(size)), sent);
        }
    }
}

#[test]
fn the_largest_mss_carries_a_long_message() {
    let sent = vec![(SEND, (0..200_000).map(|index| (index % 251) as u8).collect())];
    let request = Startup::request(depths(0, 0), Vec::new()).encode().unwrap();
    assert_eq!(decode(Role::Initiator, [&request[..], &encode(u16::MAX, &sent)]).1, sent);
}

#[test]
fn a_stream_that_is_cut_short_is_no_orderly_close() {
    let stream = encode(136, &[(SEND, vec![1; 200])]);
    for length in 0..=stream.len() {
        let (mut receiver, mut input) = (Receiver::default(), &stream[..length]);
        while receiver.segment(&mut input).unwrap().is_some() {}
        assert_eq!(receiver.is_between_messages(), length == 0 || length == stream.len());
    }
}

#[test]
fn no_flipped_bit_is_delivered() {
    let stream = encode(1460, &[(SEND, vec![1; 5])]);
    for bit in 0..stream.len() * 8 {
        let mut damaged = [&stream[..], &[0; 1 << 16]].concat();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(Receiver::default().segment(&mut &damaged[..]), Err(Cause::BAD_CRC));
    }
}

#[test]
fn a_bad_segment_has_its_cause_and_ends_the_stream() {
    let write = Message::Write(SINK);
    let cases = [
        (edited(SEND, 4, |it| it[0] ^= 3), Cause::UNTAGGED_VERSION),
        (edited(write, 4, |it| it[0] ^= 3), Cause::TAGGED_VERSION),
        (edited(SEND, 4, |it| it[1] ^= 0xc0), Cause::RDMAP_VERSION),
        (edited(SEND, 4, |it| it[1] = 0x48), Cause::UNEXPECTED_OPCODE),
        (edited(SEND, 4, |it| it[1] = 0x40), Cause::UNEXPECTED_OPCODE),
        (edited(write, 4, |it| it[1] = 0x43), Cause::UNEXPECTED_OPCODE),
        (edited(SEND, 4, |it| it[9] = 1), Cause::INVALID_QUEUE),
        (edited(SEND, 4, |it| it[13] = 2), Cause::INVALID_MSN),
        (edited(SEND, 4, |it| it[17] = 4), Cause::INVALID_OFFSET),
        (edited(SEND, 4, |it| it.truncate(17)), Cause::UNSPECIFIED),
        (edited(SEND, 4, Vec::clear), Cause::UNSPECIFIED),
        (edited(write, 4, |it| it[6..14].fill(0xff)), Cause::SINK_OFFSET_WRAPS),
        (edited(READ, 0, |it| it[38..46].fill(0xff)), Cause::OFFSET_WRAPS),
        (edited(READ, 0, |it| it.push(0)), Cause::TOO_LONG),
        (edited(READ, 0, |it| it[0] ^= 0x40), Cause::TOO_LONG),
    ];
    let with_reserved_bits = edited(SEND, 4, |it| [it[0], it[1]] = [it[0] | 0x3c, it[1] | 0x30]);
    assert!(matches!(Receiver::default().segment(&mut &with_reserved_bits[..]), Ok(Some(_))));
    for (fpdu, cause) in cases {
        let mut receiver = Receiver::default();
        assert_eq!(receiver.segment(&mut &fpdu[..]), Err(cause));
        assert_eq!(receiver.segment(&mut &with_reserved_bits[..]), Err(cause));
    }
    assert_eq!(Cause(0x3456).to_string(), "layer 3 gave error type 4 with code 86");
}

#[test]
fn a_bad_request_is_refused_by_its_header() {
    let request = Startup::request(depths(1, 1), vec![1; 8]);
    let read = |index: usize, value: u8, length: usize| {
        let mut frame = request.encode().unwrap();
        frame[index] = value;
        Receiver::default().startup(Role::Initiator, &mut &frame[..length])
    };
    assert_eq!(read(0, b'G', 20), Err(StartupError::NotMpa));
    assert_eq!(read(9, b'p', 20), Err(StartupError::SameRole));
    assert_eq!(read(17, 3, 20), Err(StartupError::Revision(3)));
    assert_eq!(read(18, 2, 20), Err(StartupError::PrivateData(524)));
    assert_eq!(read(19, 3, 23), Err(StartupError::NoDepths));
    let markers = read(16, 0xd0, 32).unwrap().unwrap();
    assert_eq!(markers.accept(depths(1, 1), Vec::new()), Err(StartupError::Markers));
    let too_long = Startup::request(depths(1, 1), vec![0; 509]);
    assert_eq!(too_long.encode(), Err(StartupError::PrivateData(513)));

    // Revision 1 has no depths, so its private data begins at once and its reply is as plain.
    let plain = read(17, 1, 32).unwrap().unwrap();
    assert_eq!((plain.depths, plain.private_data.len()), (None, 12));
    let reply = plain.accept(depths(2, 3), b"hi".into()).unwrap().0;
    assert_eq!(reply.encode().unwrap(), b"MPA ID Rep Frame\x40\x01\x00\x02hi");
}

#[test]
fn neither_end_may_read_more_than_the_other_serves() {
    let agree = |asked: Depths, offered: Depths| {
        let (reply, responder) = Startup::request(asked, Vec::new()).accept(offered, Vec::new())?;
        let reply = decode(Role::Responder, [&reply.encode()?[..]]).0;
        Ok::<_, StartupError>([reply.settle(asked, 16)?.depths, responder.depths])
    };
    assert_eq!(agree(depths(2, 8), depths(4, 6)), Ok([depths(2, 4), depths(4, 2)]));
    assert_eq!(agree(depths(0, 0), depths(4, 6)), Ok([depths(0, 0), depths(4, 0)]));

    let request = Startup::request(depths(2, 2), Vec::new());
    let reply = request.accept(depths(2, 2), Vec::new()).unwrap().0;
    let settle = |reply: Startup| reply.settle(depths(2, 2), 16).map(|it| it.depths);
    let with = |stated| settle(Startup { depths: Some(stated), ..reply.clone() });
    assert_eq!(with(depths(2, 16)), Ok(depths(16, 2)));
    assert_eq!(with(depths(2, 17)), Err(StartupError::Unmet(Cause::INSUFFICIENT_IRD)));
    assert_eq!(with(depths(Depths::UNSTATED, Depths::UNSTATED)), Ok(depths(2, 2)));
    assert_eq!(
        settle(Startup { rtr: Some(Rtr::default()), ..reply.clone() }),
        Err(StartupError::Unmet(Cause::NO_MATCHING_RTR))
    );
    let rejection =
        decode(Role::Responder, [&request.reject(b"no".into()).encode().unwrap()[..]]).0;
    assert_eq!(rejection.private_data, b"no");
    assert_eq!(settle(rejection), Err(StartupError::Rejected));

    let unstated = Startup::request(depths(Depths::UNSTATED, 1), Vec::new());
    let (reply, agreement) = unstated.accept(depths(5, 6), Vec::new()).unwrap();
    assert_eq!((reply.depths, agreement.depths), (Some(depths(5, Depths::UNSTATED)), depths(5, 6)));
}

#[test]
fn a_peer_to_peer_request_gets_one_rtr_message() {
    let [send, write, read] =
        [0, 1, 2].map(|it| Rtr { send: it == 0, write: it == 1, read: it == 2 });
    for (offered, ird, fields) in [
        (Rtr { read: true, ..write }, 1, [0x80, 1, 0x80, 1]),
        (read, 1, [0x80, 1, 0x40, 1]),
        (read, 0, [0x80, 0, 0x80, 1]),
        (send, 1, [0x80, 1, 0x80, 1]),
    ] {
        let request = Startup { rtr: Some(offered), ..Startup::request(depths(1, 1), Vec::new()) };
        assert_eq!(decode(Role::Initiator, [&request.encode().unwrap()[..]]).0, request);
        let (reply, agreement) = request.accept(depths(ird, 1), Vec::new()).unwrap();
        assert_eq!(agreement, Agreement { depths: depths(ird, 1), has_rtr: true });
        assert_eq!(reply.encode().unwrap()[20..], fields);
    }
}
