//! The PMA, which reports and resets the ports' counters.

use crate::{
    Node, PortCounters,
    mad::{Field, Refusal, Request, valid_if},
    port_info::RESPONSE_EXPONENT,
};

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const RECEIVE_ERROR_DETAILS: u16 = 0x15;
const DISCARD_DETAILS: u16 = 0x16;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

const PORT_SELECT: Field = Field(8, 8);
const COUNTER_SELECT: Field = Field(16, 16);
/// In the extended attribute, this selects the counters of errors.
const COUNTER_SELECT_2: Field = Field(32, 32);

/// A counter: its bit of `COUNTER_SELECT` or, from 16 up, of `COUNTER_SELECT_2`; its field; and where it is kept.
type Counter = (u8, Field, fn(&mut PortCounters) -> &mut u64);

/// The other counters of each attribute are always zero.
const BASIC: [Counter; 8] = [
    (2, Field(56, 8), |port| &mut port.link_downs),
    (3, Field(64, 16), |port| &mut port.receive_errors),
    (5, Field(96, 16), |port| &mut port.relay_errors),
    (6, Field(112, 16), |port| &mut port.discards),
    (12, Field(192, 32), |port| &mut port.sent_words),
    (13, Field(224, 32), |port| &mut port.received_words),
    (14, Field(256, 32), |port| &mut port.sent_packets),
    (15, Field(288, 32), |port| &mut port.received_packets),
];
const EXTENDED: [Counter; 10] = [
    (0, Field(64, 64), |port| &mut port.sent_words),
    (1, Field(128, 64), |port| &mut port.received_words),
    (2, Field(192, 64), |port| &mut port.sent_packets),
    (3, Field(256, 64), |port| &mut port.received_packets),
    (6, Field(448, 64), |port| &mut port.sent_multicast),
    (7, Field(512, 64), |port| &mut port.received_multicast),
    (18, Field(704, 64), |port| &mut port.link_downs),
    (19, Field(768, 64), |port| &mut port.receive_errors),
    (21, Field(896, 64), |port| &mut port.relay_errors),
    (22, Field(960, 64), |port| &mut port.discards),
];
/// A wrong CRC is a local physical error, and a missing route a DLID mapping error.
const RECEIVE_ERRORS: [Counter; 2] = [
    (0, Field(32, 16), |port| &mut port.receive_errors),
    (3, Field(80, 16), |port| &mut port.relay_errors),
];
/// On InfiniBand a port discards only while it is inactive.
const DISCARDS: [Counter; 1] = [(0, Field(32, 16), |port| &mut port.discards)];
const SENT_UNICAST: Field = Field(320, 64);
const RECEIVED_UNICAST: Field = Field(384, 64);

impl Node {
    pub(crate) fn run_pma(&mut self, request: Request, data: &mut [u8]) -> Result<(), Refusal> {
        let counters = match request.attribute {
            CLASS_PORT_INFO if !request.is_set => {
                describe_class(data);
                return Ok(());
            }
            PORT_COUNTERS => &BASIC[..],
            RECEIVE_ERROR_DETAILS => &RECEIVE_ERRORS[..],
            DISCARD_DETAILS => &DISCARDS[..],
            PORT_COUNTERS_EXTENDED => &EXTENDED[..],
            _ => return Err(Refusal::Unsupported),
        };
        let number = PORT_SELECT.get(data) as u8;
        let selected = COUNTER_SELECT.get(data) | (COUNTER_SELECT_2.get(data) << 16);
        valid_if(self.has_port(number.into()))?;
        let port = &mut self.port_mut(number).counters;
        data[4..].fill(0);
        for &(bit, field, counter) in counters {
            if request.is_set && (selected >> bit) & 1 == 1 {
                *counter(port) = 0;
            }
            field.saturate(data, *counter(port));
        }
        if request.attribute == PORT_COUNTERS_EXTENDED {
            SENT_UNICAST.set(data, port.sent_packets.saturating_sub(port.sent_multicast));
            RECEIVED_UNICAST
                .set(data, port.received_packets.saturating_sub(port.received_multicast));
        }
        Ok(())
    }
}

fn describe_class(data: &mut [u8]) {
    const EXTENDED_WIDTH: u16 = 1 << 9;
    const TRANSMIT_WAIT: u16 = 1 << 12;
    const EXTENDED_ERRORS: u32 = 1 << 1;
    data.fill(0);
    data[..2].fill(1);
    Field(16, 16).set(data, EXTENDED_WIDTH | TRANSMIT_WAIT);
    Field(32, 27).set(data, EXTENDED_ERRORS);
    Field(59, 5).set(data, RESPONSE_EXPONENT);
}
