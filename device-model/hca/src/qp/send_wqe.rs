//! The device's private copies of send WQEs. Their checks hold whatever the guest then does to the
//! queue.

use vhca_abi::{
    command::LinkLayer,
    cqe::CqeStatus,
    limits::{LINE_BYTES, MAX_INLINE, MAX_MESSAGE_BYTES, MAX_SGE, MAX_WQE_LINES},
    qp::{Path, Transport},
    wqe::{FlushScope, INLINE_GAP, SendFlags, SendHeader, SendOpcode, Sge},
};
use vhca_wire::Mtu;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::queues::wqe_cache::Line;

/// The commonest WQE of an RC QP, which has a quicker way through the device: a SEND, a WRITE or a
/// READ with one entry in its list.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub(super) struct ShortWqe {
    pub(super) header: SendHeader,
    pub(super) list: [Sge; 1],
}

impl ShortWqe {
    /// Takes one of up to `most` bytes. Whatever it takes would pass [`SendWqe::check`].
    #[inline(always)]
    pub(super) fn parse(line: &Line, most: u32) -> Option<Self> {
        let wqe: Self = prefix(line);
        // The header's first word has the flags, the lines, the entries and the reserved field.
        const FLAGS: u8 = SendFlags::SIGNALLED.0 | SendFlags::SOLICITED.0 | SendFlags::FENCE.0;
        const FIXED: u64 = u64::from_le_bytes([0, !FLAGS, !0, !0, 0, 0, !0, !0]);
        const USUAL: u64 = u64::from_le_bytes([0, 0, 1, 1, 0, 0, 0, 0]);
        // Its last has the length, and above that the target, which must be zero.
        let [first, _, _, last]: [u64; 4] = prefix(line);
        let is_short = (SendOpcode::SEND.0..=SendOpcode::READ.0).contains(&wqe.header.opcode.0)
            && first & FIXED == USUAL
            && last <= most.into()
            && wqe.header.length == wqe.list[0].length;
        is_short.then_some(wqe)
    }
}

/// Any WQE.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct SendWqe {
    pub(super) header: SendHeader,
    rest: [u8; MAX_WQE_LINES * LINE_BYTES - size_of::<SendHeader>()],
}

impl SendWqe {
    #[inline]
    pub(super) fn empty() -> Self {
        Self::new_zeroed()
    }

    #[inline(always)]
    pub(super) fn set_line(&mut self, index: u32, line: &Line) {
        self.as_mut_bytes().as_chunks_mut().0[index as usize] = *line;
    }

    #[inline(always)]
    pub(super) fn list(&self) -> &[Sge] {
        let bytes = &self.as_bytes()[self.header.data_offset()..];
        <[Sge]>::ref_from_prefix_with_elems(bytes, self.header.sge_count.into())
            .map_or(&[], |(list, _)| list)
    }

    /// Part of the inline data.
    #[inline]
    pub(super) fn inline(&self, (offset, length): (u32, u32)) -> &[u8] {
        self.as_bytes()
            .get(self.header.data_offset() + INLINE_GAP + offset as usize..)
            .and_then(|rest| rest.get(..length as usize))
            .unwrap_or_default()
    }

    /// What lies between the header and the data.
    #[inline]
    pub(super) fn segment<T: FromBytes + Default>(&self) -> T {
        prefix(&self.rest)
    }

    /// The bytes that it moves or acts on, also if it has no list.
    pub(super) fn extent(&self) -> u32 {
        match self.header.opcode {
            SendOpcode::FLUSH => self.segment::<FlushScope>().length,
            SendOpcode::ATOMIC_WRITE => size_of::<u64>() as u32,
            _ => self.header.length,
        }
    }

    /// Checks a WQE of which `announced` lines may be in the queue.
    #[inline]
    pub(super) fn check(&self, transport: Transport, announced: u32) -> Result<(), WqeError> {
        let require = |condition: bool, flaw| if condition { Ok(()) } else { Err(flaw) };
        let header = &self.header;
        let (inline, is_datagram) =
            (header.flags.contains(SendFlags::INLINE), transport == Transport::UD);
        let has_target = is_datagram || transport == Transport::XRC_INITIATOR;
        require(transport.allows(header.opcode), WqeError::Opcode)?;
        require(SendFlags::ALL.contains(header.flags) && header.reserved == 0, WqeError::Reserved)?;
        require(header.flags.contains(SendFlags::DATAGRAM) == is_datagram, WqeError::Datagram)?;
        require(header.target < if has_target { 1 << 24 } else { 1 }, WqeError::Target)?;
        require(u32::from(header.lines) == lines_of(header, announced), WqeError::Lines)?;
        require(u32::from(header.sge_count) <= MAX_SGE, WqeError::Entries)?;
        require(self.bytes() <= usize::from(header.lines) * LINE_BYTES, WqeError::Size)?;
        require(
            !inline
                || !(header.opcode.is_rd_atomic()
                    || header.sge_count != 0
                    || header.length > MAX_INLINE),
            WqeError::Inline,
        )?;
        require(header.opcode.has_data() || !(inline || header.sge_count != 0), WqeError::Data)?;
        let is_sound = |scope: FlushScope| {
            (1..=3).contains(&scope.placement) && scope.whole <= 1 && scope.reserved == [0; 10]
        };
        require(header.opcode != SendOpcode::FLUSH || is_sound(self.segment()), WqeError::Scope)?;
        let suits = |link| self.segment::<Path>().is_valid(link);
        require(
            !is_datagram || suits(LinkLayer::INFINIBAND) || suits(LinkLayer::ETHERNET),
            WqeError::Path,
        )?;
        require(header.length <= longest(transport), WqeError::TooLong)?;
        require(inline || self.listed() == u64::from(header.length), WqeError::Sum)?;
        require(
            !header.opcode.is_atomic() || header.length as usize == size_of::<u64>(),
            WqeError::AtomicLength,
        )
    }

    /// Says what [`SendWqe::check`] has found.
    pub(super) fn explain(&self, flaw: WqeError, transport: Transport, announced: u32) -> String {
        let SendHeader { opcode, flags, lines, sge_count, reserved, length, target, .. } =
            self.header;
        let name = transport.name().unwrap_or_default();
        match flaw {
            WqeError::Opcode => format!("{name} has no opcode {}", opcode.0),
            WqeError::Reserved => format!(
                "reserved bits are set: its flags are {:#x}, and its reserved field is {reserved:#x}",
                flags.0
            ),
            WqeError::Datagram => format!(
                "its flags are {:#x}, and DATAGRAM must be set on UD and only there",
                flags.0
            ),
            WqeError::Target => format!("{name} cannot have the target {target:#x}"),
            WqeError::Lines => format!(
                "it says that it has {lines} lines, of the {announced} announced and the {MAX_WQE_LINES} allowed"
            ),
            WqeError::Entries => {
                format!("its list has {sge_count} entries, of the {MAX_SGE} allowed")
            }
            WqeError::Size => format!("its {} bytes do not fit its {lines} lines", self.bytes()),
            WqeError::Inline => format!(
                "only a SEND or a WRITE of up to {MAX_INLINE} bytes, with no list, can be inline"
            ),
            WqeError::Data => "its kind may have no list and no inline data".into(),
            WqeError::Scope => {
                format!("a value is out of range in {:?}", self.segment::<FlushScope>())
            }
            WqeError::Path => format!("a value is out of range in {:?}", self.segment::<Path>()),
            WqeError::TooLong => format!("{name} takes at most {} bytes", longest(transport)),
            WqeError::Sum => {
                format!("its list has {} bytes, and its header says {length}", self.listed())
            }
            WqeError::AtomicLength => "an atomic's list must have 8 bytes".into(),
        }
    }

    #[inline]
    fn bytes(&self) -> usize {
        let header = &self.header;
        header.data_offset()
            + if header.flags.contains(SendFlags::INLINE) {
                INLINE_GAP + header.length as usize
            } else {
                usize::from(header.sge_count) * size_of::<Sge>()
            }
    }

    #[inline]
    fn listed(&self) -> u64 {
        self.list().iter().map(|sge| u64::from(sge.length)).sum()
    }
}

/// The check that a WQE fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WqeError {
    Opcode,
    Reserved,
    Datagram,
    Target,
    Lines,
    Entries,
    Size,
    Inline,
    Data,
    Scope,
    Path,
    TooLong,
    Sum,
    AtomicLength,
}

impl WqeError {
    pub(super) fn status(self) -> CqeStatus {
        match self {
            Self::TooLong | Self::Sum | Self::AtomicLength => CqeStatus::LOCAL_LENGTH,
            _ => CqeStatus::LOCAL_QP_OPERATION,
        }
    }
}

#[inline]
fn longest(transport: Transport) -> u32 {
    if transport == Transport::UD { Mtu::MAX.bytes() } else { MAX_MESSAGE_BYTES }
}

#[inline]
pub(super) fn prefix<T: FromBytes + Default>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).map(|(value, _)| value).unwrap_or_default()
}

/// The lines to step over for a WQE, even a malformed one: at least 1, and at most `available`.
#[inline]
pub(super) fn lines_of(header: &SendHeader, available: u32) -> u32 {
    u32::from(header.lines).min(MAX_WQE_LINES as u32).min(available).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_wqe_is_well_formed_whichever_byte_is_changed() {
        let header = SendHeader {
            opcode: SendOpcode::WRITE,
            lines: 1,
            sge_count: 1,
            length: 8,
            ..Default::default()
        };
        let mut good = [0; LINE_BYTES];
        header.write_to_prefix(&mut good).unwrap();
        Sge { length: 8, ..Default::default() }
            .write_to_prefix(&mut good[size_of_val(&header)..])
            .unwrap();
        assert!(ShortWqe::parse(&good, MAX_MESSAGE_BYTES).is_some());
        for (place, value) in
            (0..LINE_BYTES).flat_map(|place| (0..=255).map(move |value| (place, value)))
        {
            let (mut line, mut wqe) = (good, SendWqe::empty());
            line[place] = value;
            wqe.set_line(0, &line);
            if let Some(short) = ShortWqe::parse(&line, MAX_MESSAGE_BYTES) {
                assert_eq!(wqe.check(Transport::RC, 1), Ok(()), "byte {place} = {value}");
                assert_eq!(wqe.list(), short.list, "byte {place} = {value}");
            }
        }
    }
}
