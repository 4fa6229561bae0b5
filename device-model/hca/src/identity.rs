//! The cards that an HCA can say it is.
//!
//! The PCI ids are always vhca's own. mlx5's driver and provider choose their devices by those, so
//! neither binds to an HCA with any identity.

use vhca_abi::{
    command::{Identity, RoceVersions},
    pci::{DEVICE_ABI_VERSION, DEVICE_ID, VENDOR_ID},
};

/// The device as itself.
pub const OWN: Identity = Identity {
    firmware: firmware(DEVICE_ABI_VERSION as u64, 0, 0),
    vendor: VENDOR_ID as u32,
    part: DEVICE_ID,
    revision: 1,
    roce: RoceVersions::V2,
    name: text("vhca_"),
    hca_type: text("VHCA"),
    board: text("VHCA_0000000001"),
};

/// Each ConnectX, under the name of its profile.
pub const CARDS: [(&str, Identity); 4] = [
    (
        "cx3",
        Identity {
            revision: 1,
            roce: RoceVersions::V1,
            name: text("mlx4_"),
            ..connectx(4099, "MT4099", firmware(2, 42, 5000), "MT_1090120019")
        },
    ),
    ("cx5", connectx(4119, "MT4119", firmware(16, 35, 3006), "MT_0000000010")),
    ("cx6", connectx(4123, "MT4123", firmware(20, 39, 1002), "MT_0000000223")),
    ("cx7", connectx(4129, "MT4129", firmware(28, 39, 1002), "MT_0000000838")),
];

const fn connectx(part: u16, hca_type: &str, firmware: u64, board: &str) -> Identity {
    const MELLANOX_OUI: u32 = 0x02c9;
    Identity {
        firmware,
        vendor: MELLANOX_OUI,
        part,
        revision: 0,
        roce: RoceVersions::ALL,
        name: text("mlx5_"),
        hca_type: text(hca_type),
        board: text(board),
    }
}

const fn firmware(major: u64, minor: u64, patch: u64) -> u64 {
    (major << 32) | (minor << 16) | patch
}

const fn text(text: &str) -> [u8; 16] {
    let mut bytes = [0; 16];
    bytes.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    bytes
}
