//! The bytes of an iWARP peer's TCP connection.

use arbitrary::{Result, Unstructured};
use vhca_iwarp::{
    Cause, Depths, Message, ReadRequest, Receiver, Role, Sender, Startup, TaggedBuffer,
};

use crate::outside::damage;

const BUFFER: TaggedBuffer = TaggedBuffer { stag: 1, offset: u64::MAX - 400 };
const DEPTHS: Depths = Depths { ird: 4, ord: 4 };
const MESSAGES: [Message; 6] = [
    Message::Send { is_solicited: false, invalidate: None },
    Message::Send { is_solicited: true, invalidate: Some(1) },
    Message::Write(BUFFER),
    Message::ReadRequest(ReadRequest { sink: BUFFER, source: BUFFER, length: 8 }),
    Message::ReadResponse(BUFFER),
    Message::Terminate(Cause::NO_BUFFER),
];

/// An MPA request and the FPDUs after it. Where TCP splits them must not change what is read.
pub fn fpdus(input: &[u8]) {
    let input = &mut Unstructured::new(input);
    let part_size = input.int_in_range(1..=200).unwrap_or(1);
    let mut stream = Vec::new();
    // What was written before the input ran out is still a stream.
    _ = write(&mut stream, input);
    assert_eq!(read(&stream, part_size), read(&stream, usize::MAX));
}

fn write(stream: &mut Vec<u8>, input: &mut Unstructured<'_>) -> Result<()> {
    *stream = Startup::request(DEPTHS, vec![1; input.int_in_range(0..=8)?]).encode().unwrap();
    if input.ratio(1, 4)? {
        damage(stream, input)?;
    }
    let mut sender = Sender::new(128);
    while !input.is_empty() {
        let (message, mut unsent) = (input.choose(&MESSAGES)?, 0..input.int_in_range(0..=400)?);
        let mut is_last = false;
        while !is_last {
            let mut fpdu = Vec::new();
            is_last = sender.append(message, &mut unsent, &mut fpdu, |_, _| ());
            if input.ratio(1, 4)? {
                damage(&mut fpdu, input)?;
                reseal(&mut fpdu);
            }
            stream.extend(fpdu);
        }
    }
    Ok(())
}

/// Writes the CRC where the length field now puts it, or hardly any damage would get past it.
pub(crate) fn reseal(fpdu: &mut Vec<u8>) {
    let length = fpdu.first_chunk().map_or(0, |field| u16::from_be_bytes(*field));
    fpdu.resize((usize::from(length) + 2).next_multiple_of(4), 0);
    fpdu.extend(crc32c::crc32c(fpdu).to_le_bytes());
}

/// Describes all that a responder finds, up to the first error.
fn read(stream: &[u8], part_size: usize) -> Vec<String> {
    let (mut receiver, mut found) = (Receiver::default(), Vec::new());
    for mut part in stream.chunks(part_size) {
        if found.is_empty() {
            match receiver.startup(Role::Initiator, &mut part) {
                Ok(None) => continue,
                Ok(Some(request)) => {
                    let reply = request.accept(DEPTHS, Vec::new()).map(|it| it.0.encode().unwrap());
                    found.push(format!("{reply:?} {:?}", request.settle(DEPTHS, 16)));
                }
                Err(error) => return vec![error.to_string()],
            }
        }
        while let Some(segment) = receiver.segment(&mut part).transpose() {
            match segment {
                Ok(it) => found.push(format!("{:?}", (it.message, it.offset, it.payload.len()))),
                Err(cause) => return [found, vec![cause.to_string()]].concat(),
            }
        }
    }
    found
}
