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
/// The selection goes on in these fields of the basic and of the extended attribute.
const BASIC_SELECT_2: Field = Field(144, 8);
const EXTENDED_SELECT_2: Field = Field(32, 32);

/// A counter: its bit of `COUNTER_SELECT` or, from 16 up, of the second selection; its field; and where it is kept.
type Counter = (u8, Field, fn(&mut PortCounters) -> &mut u64);

/// The other counters of each attribute are always zero.
const BASIC: [Counter; 14] = [
    (0, Field(32, 16), |port| &mut port.symbol_errors),
    (1, Field(48, 8), |port| &mut port.link_recoveries),
    (2, Field(56, 8), |port| &mut port.link_downs),
    (3, Field(64, 16), |port| &mut port.receive_errors),
    (5, Field(96, 16), |port| &mut port.relay_errors),
    (6, Field(112, 16), |port| &mut port.discards),
    (7, Field(128, 8), |port| &mut port.send_constraint_errors),
    (8, Field(136, 8), |port| &mut port.receive_constraint_errors),
    (9, Field(152, 4), |port| &mut port.integrity_errors),
    (12, Field(192, 32), |port| &mut port.sent_words),
    (13, Field(224, 32), |port| &mut port.received_words),
    (14, Field(256, 32), |port| &mut port.sent_packets),
    (15, Field(288, 32), |port| &mut port.received_packets),
    (16, Field(320, 32), |port| &mut port.wait_ticks),
];
const EXTENDED: [Counter; 16] = [
    (0, Field(64, 64), |port| &mut port.sent_words),
    (1, Field(128, 64), |port| &mut port.received_words),
    (2, Field(192, 64), |port| &mut port.sent_packets),
    (3, Field(256, 64), |port| &mut port.received_packets),
    (6, Field(448, 64), |port| &mut port.sent_multicast),
    (7, Field(512, 64), |port| &mut port.received_multicast),
    (16, Field(576, 64), |port| &mut port.symbol_errors),
    (17, Field(640, 64), |port| &mut port.link_recoveries),
    (18, Field(704, 64), |port| &mut port.link_downs),
    (19, Field(768, 64), |port| &mut port.receive_errors),
    (21, Field(896, 64), |port| &mut port.relay_errors),
    (22, Field(960, 64), |port| &mut port.discards),
    (23, Field(1024, 64), |port| &mut port.send_constraint_errors),
    (24, Field(1088, 64), |port| &mut port.receive_constraint_errors),
    (25, Field(1152, 64), |port| &mut port.integrity_errors),
    (28, Field(1344, 64), |port| &mut port.wait_ticks),
];
const RECEIVE_ERRORS: [Counter; 2] = [
    (0, Field(32, 16), |port| &mut port.details.physical_errors),
    (3, Field(80, 16), |port| &mut port.details.lid_mapping_errors),
];
const DISCARDS: [Counter; 2] = [
    (0, Field(32, 16), |port| &mut port.details.inactive_discards),
    (3, Field(80, 16), |port| &mut port.details.lifetime_discards),
];
/// The bits and fields of the unicast packets sent and received. The fast path does not count those.
const UNICAST: [(u8, Field); 2] = [(4, Field(320, 64)), (5, Field(384, 64))];

impl Node {
    pub(crate) fn run_pma(&mut self, request: Request, data: &mut [u8]) -> Result<(), Refusal> {
        let (counters, second_select) = match request.attribute {
            CLASS_PORT_INFO if !request.is_set => {
                describe_class(data);
                return Ok(());
            }
            PORT_COUNTERS => (&BASIC[..], BASIC_SELECT_2.get(data)),
            RECEIVE_ERROR_DETAILS => (&RECEIVE_ERRORS[..], 0),
            DISCARD_DETAILS => (&DISCARDS[..], 0),
            PORT_COUNTERS_EXTENDED => (&EXTENDED[..], EXTENDED_SELECT_2.get(data)),
            _ => return Err(Refusal::Unsupported),
        };
        // Only a switch has a port 0. perfquery asks for that if it is given a LID alone.
        let number = match PORT_SELECT.get(data) as u8 {
            0 => self.addressed_port(request.port),
            number => number,
        };
        let selected = COUNTER_SELECT.get(data) | (second_select << 16);
        let is_reset = |bit: u8| request.is_set && (selected >> bit) & 1 == 1;
        valid_if(self.has_port(number.into()))?;
        let port = &mut self.port_mut(number).counters;
        let mut unicast = port.unicast();
        data[4..].fill(0);
        for &(bit, field, counter) in counters {
            if is_reset(bit) {
                *counter(port) = 0;
            }
            field.saturate(data, *counter(port));
        }
        if request.attribute == PORT_COUNTERS_EXTENDED {
            for (count, (bit, field)) in unicast.iter_mut().zip(UNICAST) {
                *count *= u64::from(!is_reset(bit));
                field.set(data, *count);
            }
        }
        port.set_unicast(unicast);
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
