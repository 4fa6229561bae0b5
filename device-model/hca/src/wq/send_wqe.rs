//! The device's private copies of send WQEs. Their checks hold whatever the guest then does to the
//! queue.

use vhca_abi::{
    cqe::CqeStatus,
    limits::{LINE_BYTES, MAX_INLINE, MAX_MESSAGE_BYTES, MAX_SGE, MAX_WQE_LINES},
    qp::{LinkLayer, Path, Transport},
    wqe::{FlushScope, INLINE_GAP, SendFlags, SendHeader, SendOpcode, Sge},
};
use vhca_wire::{Mtu, Span};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::queues::Line;

/// The commonest WQE of an RC QP, which takes the fast path: a SEND, a WRITE or a READ of one line
/// and one SGE.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub(crate) struct SimpleWqe {
    pub(crate) header: SendHeader,
    pub(crate) sges: [Sge; 1],
}

impl SimpleWqe {
    /// Returns the WQE in `line` if it is simple, well formed, and at most `longest` bytes long.
    #[inline(always)]
    pub(crate) fn parse(line: &Line, longest: u32) -> Option<Self> {
        const OPTIONS: SendFlags =
            SendFlags(SendFlags::SIGNALLED.0 | SendFlags::SOLICITED.0 | SendFlags::FENCE.0);
        let wqe: Self = prefix(line);
        // The first word has `flags`, `lines`, `sge_count` and `reserved`. The last has `length`,
        // and `target` above that. So two comparisons recognize the WQE.
        let [first, _, _, last]: [u64; 4] = prefix(line);
        let shape = first & u64::from_le_bytes([0, !OPTIONS.0, !0, !0, 0, 0, !0, !0]);
        let is_simple = (SendOpcode::SEND.0..=SendOpcode::READ.0).contains(&wqe.header.opcode.0)
            && shape == u64::from_le_bytes([0, 0, 1, 1, 0, 0, 0, 0])
            && last <= longest.into();
        // With those fields spelled out, the compiler drops the checks that they decide.
        let flags = wqe.header.flags & OPTIONS;
        let header =
            SendHeader { flags, lines: 1, sge_count: 1, reserved: 0, target: 0, ..wqe.header };
        (is_simple && check(&header, &[], &wqe.sges, Transport::RC, 1).is_ok()).then_some(wqe)
    }
}

/// A copy of any send WQE.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SendWqe {
    /// The header, which is unchecked until [`SendWqe::check`] has passed.
    pub header: SendHeader,
    rest: [u8; MAX_WQE_LINES * LINE_BYTES - size_of::<SendHeader>()],
}

impl SendWqe {
    #[inline]
    pub(crate) fn starting_with(line: &Line) -> Self {
        let mut wqe = Self::new_zeroed();
        wqe.set_line(0, line);
        wqe
    }

    #[inline(always)]
    pub(super) fn set_line(&mut self, index: u32, line: &Line) {
        self.as_mut_bytes().as_chunks_mut().0[index as usize] = *line;
    }

    /// Returns the gather list, or the scatter list of a READ or an atomic.
    #[inline(always)]
    pub fn sges(&self) -> &[Sge] {
        let bytes = &self.as_bytes()[self.header.data_offset()..];
        <[Sge]>::ref_from_prefix_with_elems(bytes, self.header.sge_count.into())
            .map_or(&[], |(sges, _)| sges)
    }

    /// Returns a part of the inline data.
    #[inline]
    pub fn inline(&self, span: Span) -> &[u8] {
        self.as_bytes()
            .get(self.header.data_offset() + INLINE_GAP + span.offset as usize..)
            .and_then(|rest| rest.get(..span.length as usize))
            .unwrap_or_default()
    }

    /// Returns the segment between the header and the data.
    #[inline]
    pub fn segment<T: FromBytes + Default>(&self) -> T {
        prefix(&self.rest)
    }

    /// Returns the bytes that the WQE moves or acts on, even if it has no SGE.
    pub fn extent(&self) -> u32 {
        match self.header.opcode {
            SendOpcode::FLUSH => self.segment::<FlushScope>().length,
            SendOpcode::ATOMIC_WRITE => size_of::<u64>() as u32,
            _ => self.header.length,
        }
    }

    /// Checks that the WQE is well formed, when `announced` lines are left in its queue.
    #[inline]
    pub fn check(&self, transport: Transport, announced: u32) -> Result<(), WqeError> {
        check(&self.header, &self.rest, self.sges(), transport, announced)
    }

    /// Puts what [`SendWqe::check`] has found into words.
    pub fn explain(&self, error: WqeError, transport: Transport, announced: u32) -> String {
        let SendHeader { opcode, flags, lines, sge_count, reserved, length, target, .. } =
            self.header;
        let name = transport.name().unwrap_or_default();
        let flags = flags.0;
        match error {
            WqeError::Opcode => format!("{name} has no opcode {}", opcode.0),
            WqeError::Reserved => format!(
                "reserved bits are set: the WQE's flags are {flags:#x}, and its reserved field is {reserved:#x}"
            ),
            WqeError::Datagram => {
                format!(
                    "the WQE's flags are {flags:#x}, and DATAGRAM must be set on UD and only there"
                )
            }
            WqeError::Target => format!("{name} cannot have the target {target:#x}"),
            WqeError::Lines => format!(
                "the WQE claims {lines} lines, of the {announced} announced and the {MAX_WQE_LINES} allowed"
            ),
            WqeError::Sges => format!("the WQE has {sge_count} SGEs, of the {MAX_SGE} allowed"),
            WqeError::Size => {
                format!("the WQE's {} bytes do not fit its {lines} lines", wqe_bytes(&self.header))
            }
            WqeError::Inline => format!(
                "only a SEND or a WRITE of up to {MAX_INLINE} bytes, with no SGE, can be inline"
            ),
            WqeError::Data => "this opcode takes no SGE and no inline data".into(),
            WqeError::Scope => {
                let FlushScope { placement, whole, .. } = self.segment();
                format!(
                    "the FLUSH has the placement type {placement} and the level {whole}, and 1 to 3 and 0 to 1 are allowed, with zero in its reserved field"
                )
            }
            WqeError::Path => "a field of the datagram's address vector is out of range".into(),
            WqeError::TooLong => format!("{name} takes at most {} bytes", longest(transport)),
            WqeError::Sum => {
                format!(
                    "the SGEs have {} bytes, and the header says {length}",
                    total_length(self.sges())
                )
            }
            WqeError::AtomicLength => "an atomic's SGEs must have 8 bytes".into(),
        }
    }
}

/// Every check of a send WQE's form, for the fast path and the slow path alike.
#[inline(always)]
fn check(
    header: &SendHeader,
    segment: &[u8],
    sges: &[Sge],
    transport: Transport,
    announced: u32,
) -> Result<(), WqeError> {
    let require = |condition: bool, error| if condition { Ok(()) } else { Err(error) };
    let SendHeader { opcode, flags, lines, sge_count, length, .. } = *header;
    let is_inline = flags.contains(SendFlags::INLINE);
    let is_datagram = transport == Transport::UD;
    let has_target = is_datagram || transport == Transport::XRC_INITIATOR;
    require(transport.allows(opcode), WqeError::Opcode)?;
    let has_sink = transport == Transport::IWARP && opcode == SendOpcode::READ;
    let is_sink_sound = has_sink || !flags.contains(SendFlags::INVALIDATE_SINK);
    require(
        SendFlags::ALL.contains(flags) && is_sink_sound && header.reserved == 0,
        WqeError::Reserved,
    )?;
    require(flags.contains(SendFlags::DATAGRAM) == is_datagram, WqeError::Datagram)?;
    require(header.target < if has_target { 1 << 24 } else { 1 }, WqeError::Target)?;
    require(u32::from(lines) == lines_of(header, announced), WqeError::Lines)?;
    require(u32::from(sge_count) <= MAX_SGE, WqeError::Sges)?;
    require(wqe_bytes(header) <= usize::from(lines) * LINE_BYTES, WqeError::Size)?;
    let may_be_inline = !opcode.is_rd_atomic() && sge_count == 0 && length <= MAX_INLINE;
    require(!is_inline || may_be_inline, WqeError::Inline)?;
    require(opcode.has_data() || !(is_inline || sge_count != 0), WqeError::Data)?;
    let is_sound = |scope: FlushScope| {
        (1..=3).contains(&scope.placement) && scope.whole <= 1 && scope.reserved == [0; 10]
    };
    require(opcode != SendOpcode::FLUSH || is_sound(prefix(segment)), WqeError::Scope)?;
    let suits = |link| prefix::<Path>(segment).is_valid(link);
    require(
        !is_datagram || suits(LinkLayer::INFINIBAND) || suits(LinkLayer::ETHERNET),
        WqeError::Path,
    )?;
    require(length <= longest(transport), WqeError::TooLong)?;
    require(is_inline || total_length(sges) == u64::from(length), WqeError::Sum)?;
    require(!opcode.is_atomic() || length as usize == size_of::<u64>(), WqeError::AtomicLength)
}

#[inline(always)]
fn wqe_bytes(header: &SendHeader) -> usize {
    header.data_offset()
        + if header.flags.contains(SendFlags::INLINE) {
            INLINE_GAP + header.length as usize
        } else {
            usize::from(header.sge_count) * size_of::<Sge>()
        }
}

#[inline(always)]
pub(crate) fn total_length(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.length)).sum()
}

/// The check that a WQE fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "`SendWqe::explain` describes each")]
pub enum WqeError {
    Opcode,
    Reserved,
    Datagram,
    Target,
    Lines,
    Sges,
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
    fn a_simple_wqe_is_well_formed_whichever_byte_is_changed() {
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
        assert!(SimpleWqe::parse(&good, MAX_MESSAGE_BYTES).is_some());
        for (place, value) in
            (0..LINE_BYTES).flat_map(|place| (0..=255).map(move |value| (place, value)))
        {
            let mut line = good;
            line[place] = value;
            let wqe = SendWqe::starting_with(&line);
            if let Some(simple) = SimpleWqe::parse(&line, MAX_MESSAGE_BYTES) {
                assert_eq!(wqe.check(Transport::RC, 1), Ok(()), "byte {place} = {value}");
                assert_eq!(wqe.sges(), simple.sges, "byte {place} = {value}");
            }
        }
    }
}
