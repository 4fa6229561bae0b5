//! The causes that a Terminate message gives.

use std::fmt;

/// A Terminate message's layer, error type and error code.
///
/// A peer may send any value, so this is no enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause(pub u16);

macro_rules! causes {
    ($($name:ident = $value:literal, $text:literal;)*) => {
        impl Cause {
            $(#[doc = concat!("Says that ", $text, ".")] pub const $name: Self = Self($value);)*

            fn text(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some($text),)*
                    _ => None,
                }
            }
        }
    };
}

causes! {
    RDMAP_LOCAL = 0x0000, "RDMAP failed for a local cause";
    INVALID_STAG = 0x0100, "the STag is invalid";
    OUT_OF_BOUNDS = 0x0101, "the access is outside the STag's range";
    ACCESS_RIGHTS = 0x0102, "the STag does not allow the access";
    FOREIGN_STAG = 0x0103, "the STag belongs to another PD";
    OFFSET_WRAPS = 0x0104, "the tagged offset wraps around";
    PROTECTED_STAG = 0x0109, "the peer may not invalidate the STag";
    RDMAP_VERSION = 0x0205, "the RDMAP version is not 1";
    UNEXPECTED_OPCODE = 0x0206, "the RDMAP opcode is unexpected";
    STREAM_FAILED = 0x0207, "the RDMAP stream cannot go on";
    RNIC_FAILED = 0x0208, "the RNIC cannot go on";
    CANNOT_INVALIDATE = 0x0209, "the STag cannot be invalidated";
    UNSPECIFIED = 0x02ff, "the RDMAP message is malformed";

    DDP_LOCAL = 0x1000, "DDP failed for a local cause";
    SINK_INVALID_STAG = 0x1100, "the sink's STag is invalid";
    SINK_OUT_OF_BOUNDS = 0x1101, "the segment is outside the range of the sink's STag";
    SINK_FOREIGN_STAG = 0x1102, "the sink's STag belongs to another PD";
    SINK_OFFSET_WRAPS = 0x1103, "the sink's tagged offset wraps around";
    TAGGED_VERSION = 0x1104, "a tagged segment's DDP version is not 1";
    INVALID_QUEUE = 0x1201, "the DDP queue number does not fit the opcode";
    NO_BUFFER = 0x1202, "no buffer was posted for the message, and iWARP has no RNR retry";
    INVALID_MSN = 0x1203, "the MSN is not the next one";
    INVALID_OFFSET = 0x1204, "the message offset is not the next one";
    TOO_LONG = 0x1205, "the message is too long for its buffer";
    UNTAGGED_VERSION = 0x1206, "an untagged segment's DDP version is not 1";

    CONNECTION_LOST = 0x2001, "the TCP connection was closed, reset or lost";
    BAD_CRC = 0x2002, "an FPDU's CRC is wrong";
    BAD_MARKER = 0x2003, "an MPA marker disagrees with the FPDU's length";
    BAD_STARTUP = 0x2004, "the MPA request or reply is invalid";
    MPA_LOCAL = 0x2005, "MPA failed for a local cause";
    INSUFFICIENT_IRD = 0x2006, "the initiator's IRD is less than the responder's ORD";
    NO_MATCHING_RTR = 0x2007, "the ends have no RTR message in common";
}

impl Cause {
    /// Returns the cause that siw means by this one.
    ///
    /// On a little-endian host, siw's bit fields put the layer where RFC 5040 has the error type,
    /// and the reverse.
    pub fn as_meant_by_siw(self) -> Self {
        let [class, code] = self.0.to_be_bytes();
        Self(u16::from_be_bytes([class.rotate_left(4), code]))
    }

    /// Returns what a peer most likely means: siw's reading counts only where the RFC's has no sense.
    pub fn as_meant(self) -> Self {
        let readings = [self, self.as_meant_by_siw()];
        readings.into_iter().find(|cause| cause.text().is_some()).unwrap_or(self)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [class, code] = self.0.to_be_bytes();
        match self.text() {
            Some(text) => f.write_str(text),
            None => {
                write!(f, "layer {} gave error type {} with code {code}", class >> 4, class & 0xf)
            }
        }
    }
}

impl std::error::Error for Cause {}
