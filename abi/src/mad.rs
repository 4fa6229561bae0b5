// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Management datagrams: which of them the device's own SMA and PMA answer.

/// The size of a MAD.
pub const MAD_BYTES: usize = 256;
/// The class of LID-routed subnet management.
pub const CLASS_SUBNET: u8 = 0x01;
/// The class of directed-route subnet management.
pub const CLASS_DIRECTED: u8 = 0x81;
/// The class of performance management.
pub const CLASS_PERFORMANCE: u8 = 0x04;
/// The method that reads an attribute.
pub const METHOD_GET: u8 = 0x01;
/// The method that writes an attribute.
pub const METHOD_SET: u8 = 0x02;

/// Whether `mad` is a request to the SMA or the PMA. All others are for
/// software, and so is SMInfo, which only a subnet manager can answer.
pub fn is_for_sma_or_pma(mad: &[u8; MAD_BYTES]) -> bool {
    const SM_INFO: [u8; 2] = [0x00, 0x20];
    let is_request = matches!(mad[3], METHOD_GET | METHOD_SET);
    match mad[1] {
        CLASS_SUBNET | CLASS_DIRECTED => is_request && mad[16..18] != SM_INFO,
        CLASS_PERFORMANCE => is_request,
        _ => false,
    }
}
