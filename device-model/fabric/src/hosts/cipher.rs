//! Encrypts and authenticates the datagrams between hosts, in place, with AES-256-GCM.
//!
//! A datagram is an [`Envelope`] in the clear, the encrypted message, and a tag that covers both.
//!
//! The AES key comes from the hosts' shared key by HKDF-SHA256, over the sender's address, the
//! receiver's address, the sender's [`Run`] and the high bits of the datagram's number. The nonce
//! is that number, which a process counts up for each receiver. So no nonce repeats under a key,
//! and a datagram that is reflected to its sender, or redirected to a third host, does not open.

use std::net::SocketAddr;

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, Tag},
    hkdf::{HKDF_SHA256, Prk, Salt},
};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, network_endian::U64};

const MAGIC: [u8; 4] = *b"vhca";
pub(crate) const VERSION: u8 = 2;
pub(crate) const ENVELOPE_BYTES: usize = size_of::<Envelope>();
const TAG_BYTES: usize = 16;
/// GCM's margin shrinks with the data under one key, so a key serves only 2^24 datagrams.
const REKEY_SHIFT: u32 = 24;

/// Names one process of a host. The bytes must come from the system's random source.
pub type Run = [u8; 16];

/// The secret that all hosts of a fabric share.
#[derive(Clone)]
pub struct Key {
    secret: Prk,
    pub(crate) origin: String,
}

impl Key {
    /// The length of the secret.
    pub const BYTES: usize = 32;

    /// `origin` tells the user where the secret is kept.
    pub fn new(secret: &[u8; Self::BYTES], origin: String) -> Self {
        Self { secret: Salt::new(HKDF_SHA256, b"vhca link 2").extract(secret), origin }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Envelope {
    magic: [u8; 4],
    version: u8,
    sender: Run,
    number: U64,
}

/// An authentic datagram, which may still be a replay.
pub struct Opened<'a> {
    /// The process that has sealed it.
    pub sender: Run,
    /// The datagram's place among those of that process for this host.
    pub number: u64,
    /// The plaintext.
    pub message: &'a [u8],
}

/// Why a datagram did not open. Anyone may have sent it, so this proves nothing about the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// The datagram is too short, or is not vhca's.
    Damaged,
    /// The datagram claims to be of this other version of the protocol.
    Version(u8),
    /// The datagram has been changed, or was sealed with another key or for another route.
    Unauthenticated,
}

/// Seals or opens what one host sends to one other.
pub struct Cipher {
    secret: Prk,
    route: String,
    /// The AES key that was last used, with the run and the high bits that it is for.
    latest: Option<((Run, u64), LessSafeKey)>,
}

impl Cipher {
    /// For the datagrams that go `from` one address `to` another.
    pub fn new(key: &Key, from: SocketAddr, to: SocketAddr) -> Self {
        // An IPv6 scope is left out, since each machine has its own number for it.
        let route = format!("{} {} {} {} ", from.ip(), from.port(), to.ip(), to.port());
        Self { secret: key.secret.clone(), route, latest: None }
    }

    /// Appends a datagram that is still to be sealed, with the message that `write` appends.
    pub fn frame(bytes: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        bytes.extend([0; ENVELOPE_BYTES]);
        write(bytes);
        bytes.extend([0; TAG_BYTES]);
    }

    /// Seals what [`Cipher::frame`] has made. `sender` must never use `number` again on this route.
    pub fn seal(&mut self, sender: Run, number: u64, datagram: &mut [u8]) {
        let mut seal = || {
            let (envelope, rest) = Envelope::mut_from_prefix(datagram).ok()?;
            let (message, room) = rest.split_last_chunk_mut::<TAG_BYTES>()?;
            *envelope = Envelope { magic: MAGIC, version: VERSION, sender, number: number.into() };
            let covered = Aad::from(envelope.as_bytes());
            let key = self.key(sender, number)?;
            let tag = key.seal_in_place_separate_tag(nonce(number), covered, message).ok()?;
            room.copy_from_slice(tag.as_ref());
            Some(())
        };
        if seal().is_none() {
            // Plaintext must not leave, whatever has gone wrong.
            datagram.fill(0);
        }
    }

    /// Checks and decrypts a datagram, which may be anything.
    pub fn open<'a>(&mut self, datagram: &'a mut [u8]) -> Result<Opened<'a>, Unreadable> {
        match datagram.strip_prefix(&MAGIC) {
            Some([VERSION, ..]) => {}
            Some(&[other, ..]) => return Err(Unreadable::Version(other)),
            _ => return Err(Unreadable::Damaged),
        }
        let (envelope, rest) =
            Envelope::mut_from_prefix(datagram).map_err(|_| Unreadable::Damaged)?;
        let (message, tag) = rest.split_last_chunk_mut::<TAG_BYTES>().ok_or(Unreadable::Damaged)?;
        let sender = envelope.sender;
        let number = envelope.number.get();
        let covered = Aad::from(envelope.as_bytes());
        let key = self.key(sender, number).ok_or(Unreadable::Unauthenticated)?;
        let message = key
            .open_in_place_separate_tag(nonce(number), covered, Tag::from(*tag), message, 0..)
            .map_err(|_| Unreadable::Unauthenticated)?;
        Ok(Opened { sender, number, message })
    }

    fn key(&mut self, sender: Run, number: u64) -> Option<&LessSafeKey> {
        let purpose = (sender, number >> REKEY_SHIFT);
        if self.latest.as_ref().is_none_or(|latest| latest.0 != purpose) {
            let info = [self.route.as_bytes(), &sender, &purpose.1.to_be_bytes()];
            let key = self.secret.expand(&info, &AES_256_GCM).ok()?;
            self.latest = Some((purpose, LessSafeKey::new(key.into())));
        }
        self.latest.as_ref().map(|latest| &latest.1)
    }
}

fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

/// Tells a host of another version which one this is. Version 1 believes it only with the CRC-32.
pub(crate) fn version_notice() -> Vec<u8> {
    let mut notice = [&MAGIC[..], &[VERSION]].concat();
    notice.extend(crc32fast::hash(&notice).to_be_bytes());
    notice
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn datagrams_open_in_any_order_across_a_change_of_key() {
        let key = Key::new(&[7; Key::BYTES], String::new());
        let cipher = || Cipher::new(&key, ([192, 0, 2, 1], 1).into(), ([192, 0, 2, 2], 1).into());
        let (mut sender, mut receiver) = (cipher(), cipher());
        let numbers = [(1 << REKEY_SHIFT) - 1, 1 << REKEY_SHIFT, u64::MAX];
        let mut datagrams = numbers.map(|number| {
            let mut datagram = Vec::new();
            Cipher::frame(&mut datagram, |bytes| bytes.extend(b"message"));
            sender.seal([1; 16], number, &mut datagram);
            datagram
        });
        for (datagram, number) in datagrams.iter_mut().zip(numbers).rev() {
            let opened = receiver.open(datagram).unwrap();
            assert_eq!((opened.number, opened.message), (number, &b"message"[..]));
        }
    }
}
