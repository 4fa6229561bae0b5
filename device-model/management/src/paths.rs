//! The SA's PathRecords, for an HCA that has no guest to ask for them.

use vhca_abi::{ids::QpNumber, mad::MAD_BYTES};
use vhca_wire::{DEFAULT_PKEY, Gid, Headers};

use crate::{Mad, Port, mad::Field, routing::GSI_QKEY};

/// The base version, the SA's class and its version.
const SA: [u8; 3] = [1, 0x03, 2];
const GET: u8 = 0x01;
const GET_RESPONSE: u8 = 0x81;
const BUSY: u64 = 1;
const PATH_RECORD: u16 = 0x35;
const COMPONENTS: Field = Field(384, 64);
const BOTH_GIDS: u8 = 0b1100;
/// The record begins at this byte of the MAD, and the other places are within it.
const RECORD: usize = 56;
const DESTINATION_GID: usize = 8;
const SOURCE_GID: usize = 24;
const PKEY: Field = Field(400, 16);
const SERVICE_LEVEL: Field = Field(428, 4);

/// What a sender needs of a PathRecord.
#[derive(Clone, Copy, Debug)]
pub struct PathRecord {
    /// The P_Key.
    pub pkey: u16,
    /// The SL, by which some routing engines avoid credit loops.
    pub service_level: u8,
}

impl Port {
    /// Returns the request for the path to `destination`, if the port has a manager.
    pub fn path_query(&self, destination: Gid, transaction: u64) -> Option<(Headers, Mad)> {
        let mut mad = Mad([0; MAD_BYTES]);
        mad.0[..3].copy_from_slice(&SA);
        mad.0[3] = GET;
        Mad::TRANSACTION.set(&mut mad.0, transaction);
        Mad::ATTRIBUTE.set(&mut mad.0, PATH_RECORD);
        COMPONENTS.set(&mut mad.0, BOTH_GIDS);
        for (place, gid) in [(DESTINATION_GID, destination), (SOURCE_GID, self.gid())] {
            mad.0[RECORD + place..][..gid.0.len()].copy_from_slice(&gid.0);
        }
        let pkey = self.pkey(self.find_pkey(DEFAULT_PKEY)?);
        self.has_manager().then(|| (self.headers_to_manager(QpNumber(1), GSI_QKEY, pkey), mad))
    }
}

impl Mad {
    /// If this answers [`Port::path_query`], returns the transaction, and the record if there is a path.
    pub fn path_answer(&self) -> Option<(u64, Option<PathRecord>)> {
        let status = Self::STATUS.get(&self.0);
        let is_answer = self.0[..3] == SA
            && self.0[3] == GET_RESPONSE
            && Self::ATTRIBUTE.get(&self.0) == PATH_RECORD.into();
        let record = &self.0[RECORD..];
        let record = PathRecord {
            pkey: PKEY.get(record) as u16,
            service_level: SERVICE_LEVEL.get(record) as u8,
        };
        (is_answer && status != BUSY)
            .then(|| (Self::TRANSACTION.get(&self.0), (status == 0).then_some(record)))
    }
}
