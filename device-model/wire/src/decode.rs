//! Reading a packet's bytes, which may be anything.

use vhca_abi::ids::{Lid, Mkey, Psn, QKey, QpNumber, SrqNumber};

use crate::{
    Aeth, AtomicEth, AtomicOperation, Bth, Deth, Feth, Gid, Grh, Headers, Lrh, Mtu, Nak, Operation,
    Position, Reth, RnrTimer, Service, Syndrome,
    checksums::{self, ICRC_BYTES, VCRC_BYTES},
    encode::{ACK_REQUEST, LOW_24, MIGRATED, NAK, NEXT_IS_BTH, NEXT_IS_GRH, RNR_NAK, SOLICITED},
    opcode::*,
};

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecodeError {
    /// A CRC or a checksum is wrong.
    Checksum,
    /// The bytes are not as many as the headers say, or are more than any MTU allows.
    Length,
    /// A header has a value with no meaning here.
    Value,
}

impl Headers {
    /// The headers and the payload of a whole InfiniBand packet.
    pub fn decode(packet: &[u8]) -> Result<(Self, &[u8]), DecodeError> {
        let (covered, &vcrc) =
            packet.split_last_chunk::<VCRC_BYTES>().ok_or(DecodeError::Length)?;
        if vcrc != checksums::variant(covered) {
            return Err(DecodeError::Checksum);
        }
        Self::decode_invariant(covered)
    }

    /// Decodes a packet that ends with its ICRC, and has no VCRC.
    pub fn decode_invariant(packet: &[u8]) -> Result<(Self, &[u8]), DecodeError> {
        let (body, &icrc) = packet.split_last_chunk::<ICRC_BYTES>().ok_or(DecodeError::Length)?;
        let has_grh = body.get(1).is_some_and(|byte| byte & 3 == NEXT_IS_GRH);
        if icrc != checksums::invariant(body, has_grh) {
            return Err(DecodeError::Checksum);
        }
        Self::decode_unchecked(body)
    }

    /// Decodes a packet that has no CRCs. The lengths in its LRH and its GRH are not read.
    pub fn decode_unchecked(body: &[u8]) -> Result<(Self, &[u8]), DecodeError> {
        let mut rest = Reader(body);
        let [_, level_and_next] = rest.bytes()?;
        let [destination, _, source] = [rest.half()?, rest.half()?, rest.half()?].map(Lid);
        let lrh = Lrh { destination, source, service_level: level_and_next >> 4 };
        let grh = match level_and_next & 3 {
            NEXT_IS_BTH => None,
            NEXT_IS_GRH => Some(rest.grh()?.0),
            _ => return Err(DecodeError::Value),
        };
        rest.transport(lrh, grh)
    }
}

pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    /// Reads all from the BTH up to the ICRC.
    pub(crate) fn transport(
        self,
        lrh: Lrh,
        grh: Option<Grh>,
    ) -> Result<(Headers, &'a [u8]), DecodeError> {
        let mut rest = self;
        let [opcode, flags] = rest.bytes()?;
        let pkey = rest.half()?;
        let destination = rest.word()?;
        let sequence = rest.word()?;
        let bth = Bth {
            destination: QpNumber(destination & LOW_24),
            psn: Psn(sequence & LOW_24),
            pkey,
            migrated: flags & MIGRATED != 0,
            solicited: flags & SOLICITED != 0,
            ack_request: sequence & ACK_REQUEST != 0,
        };
        let operation = opcode & !SERVICE_BITS;
        let service = match opcode & SERVICE_BITS {
            RC => Service::Rc,
            UC => Service::Uc,
            UD => Service::Ud(Deth {
                qkey: QKey(rest.word()?),
                source: QpNumber(rest.word()? & LOW_24),
            }),
            XRC if (READ_RESPONSE..=ATOMIC_ACKNOWLEDGE).contains(&operation) => {
                Service::XrcResponse
            }
            XRC => Service::XrcRequest(SrqNumber(rest.word()? & LOW_24)),
            _ => return Err(DecodeError::Value),
        };
        let headers = Headers { lrh, grh, bth, service, operation: rest.operation(operation)? };

        let length = rest.0.len().checked_sub(usize::from((flags >> 4) & 3));
        let length = length.filter(|&length| length <= Mtu::MAX.bytes() as usize);
        Ok((headers, &rest.0[..length.ok_or(DecodeError::Length)?]))
    }

    pub(crate) fn bytes<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (&first, rest) = self.0.split_first_chunk().ok_or(DecodeError::Length)?;
        self.0 = rest;
        Ok(first)
    }

    pub(crate) fn half(&mut self) -> Result<u16, DecodeError> {
        self.bytes().map(u16::from_be_bytes)
    }

    pub(crate) fn word(&mut self) -> Result<u32, DecodeError> {
        self.bytes().map(u32::from_be_bytes)
    }

    fn long(&mut self) -> Result<u64, DecodeError> {
        self.bytes().map(u64::from_be_bytes)
    }

    /// A GRH or an IPv6 header, and the length of what follows it.
    pub(crate) fn grh(&mut self) -> Result<(Grh, u16), DecodeError> {
        let class = self.word()?;
        let length = self.half()?;
        let [_, hop_limit] = self.bytes()?;
        let grh = Grh {
            source: Gid(self.bytes()?),
            destination: Gid(self.bytes()?),
            flow_label: class & 0xf_ffff,
            traffic_class: (class >> 20) as u8,
            hop_limit,
            ethernet: None,
        };
        Ok((grh, length))
    }

    pub(crate) fn reth(&mut self) -> Result<Reth, DecodeError> {
        Ok(Reth { address: self.long()?, rkey: Mkey(self.word()?), length: self.word()? })
    }

    fn aeth(&mut self) -> Result<Aeth, DecodeError> {
        const NAKS: [Nak; 4] = [
            Nak::SequenceError,
            Nak::InvalidRequest,
            Nak::RemoteAccessError,
            Nak::RemoteOperationalError,
        ];
        let word = self.word()?;
        let kind = (word >> 24) as u8 & 0xe0;
        let code = (word >> 24) as u8 & 0x1f;
        let syndrome = match kind {
            0 => Syndrome::Ack,
            RNR_NAK => Syndrome::ReceiverNotReady(RnrTimer(code)),
            NAK => Syndrome::Nak(*NAKS.get(usize::from(code)).ok_or(DecodeError::Value)?),
            _ => return Err(DecodeError::Value),
        };
        Ok(Aeth { syndrome, msn: word & LOW_24 })
    }

    fn operation(&mut self, code: u8) -> Result<Operation, DecodeError> {
        Ok(match code {
            SEND..READ_REQUEST => {
                let rank = code % WRITE;
                let position = Position { first: matches!(rank, 0 | 4 | 5), last: rank >= 2 };
                let reth = (code >= WRITE && position.first).then(|| self.reth()).transpose()?;
                let immediate = matches!(rank, 3 | 5).then(|| self.bytes()).transpose()?;
                if code < WRITE {
                    Operation::Send { position, immediate, invalidate: None }
                } else {
                    Operation::Write { reth, last: position.last, immediate }
                }
            }
            READ_REQUEST => Operation::ReadRequest(self.reth()?),
            FLUSH => {
                let [.., bits] = self.bytes::<4>()?;
                Operation::Flush(
                    Feth { placement: bits & 0xf, selectivity: (bits >> 4) & 3 },
                    self.reth()?,
                )
            }
            ATOMIC_WRITE => Operation::AtomicWrite(self.reth()?),
            READ_RESPONSE..ACKNOWLEDGE => {
                let rank = code - READ_RESPONSE;
                let msn = if rank == 1 { 0 } else { self.aeth()?.msn };
                Operation::ReadResponse(
                    Position { first: matches!(rank, 0 | 3), last: rank >= 2 },
                    msn,
                )
            }
            ACKNOWLEDGE => Operation::Acknowledge(self.aeth()?),
            ATOMIC_ACKNOWLEDGE => {
                let msn = self.aeth()?.msn;
                Operation::AtomicAcknowledge(self.long()?, msn)
            }
            COMPARE_SWAP | FETCH_ADD => {
                let address = self.long()?;
                let rkey = Mkey(self.word()?);
                let swap = self.long()?;
                let compare = self.long()?;
                let operation = match code {
                    FETCH_ADD => AtomicOperation::FetchAdd(swap),
                    _ => AtomicOperation::CompareSwap { compare, swap },
                };
                Operation::Atomic(AtomicEth { address, rkey, operation })
            }
            SEND_LAST_INVALIDATE | SEND_ONLY_INVALIDATE => Operation::Send {
                position: Position { first: code == SEND_ONLY_INVALIDATE, last: true },
                immediate: None,
                invalidate: Some(Mkey(self.word()?)),
            },
            _ => return Err(DecodeError::Value),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_opcode_comes_back_from_its_bytes_and_no_flipped_bit_passes() {
        let mut known = 0;
        for (opcode, next) in
            (0..=u8::MAX).flat_map(|opcode| [(opcode, NEXT_IS_BTH), (opcode, NEXT_IS_GRH)])
        {
            let mut body = [1; 101];
            (body[1], body[if next == NEXT_IS_GRH { 48 } else { 8 }]) = (next, opcode);
            let Ok((headers, payload)) = Headers::decode_unchecked(&body) else { continue };
            known += 1;
            let mut packet = headers.encode(payload);
            assert_eq!(
                (headers.opcode(), packet.len()),
                (opcode, headers.wire_bytes(payload.len()))
            );
            assert_eq!(Headers::decode(&packet), Ok((headers, payload)));
            let place = usize::from(opcode) % packet.len();
            packet[place] ^= 4;
            assert_eq!(Headers::decode(&packet), Err(DecodeError::Checksum));
        }
        assert_eq!(known, 2 * 4 * 25);
    }
}
