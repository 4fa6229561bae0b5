// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The PCI function: its identity, its BARs and its registers.

use super::{ids::DmaAddress, limits::PAGE_BYTES};

/// The vendor whose range QEMU lends for experimental devices.
pub const VENDOR_ID: u16 = 0x1af4;
/// The device's id within that range.
pub const DEVICE_ID: u16 = 0x10f7;
/// Network controller, InfiniBand.
pub const CLASS_CODE: u32 = 0x02_07_00;
/// What [`Register::ABI_VERSION`] reads. It changes only if old drivers would stop working.
pub const DEVICE_ABI_VERSION: u32 = 1;

/// The BAR whose every access traps.
pub const REGISTER_BAR: u32 = 0;
/// The size of [`REGISTER_BAR`].
pub const REGISTER_BAR_BYTES: usize = 4 * PAGE_BYTES;
/// The BAR that is memory: the UARs, which the device polls, and then device memory.
pub const DOORBELL_BAR: u32 = 2;
/// The UARs in [`DOORBELL_BAR`].
pub const UARS: u32 = 1024;
/// Where device memory begins in [`DOORBELL_BAR`].
pub const DEVICE_MEMORY_OFFSET: usize = UARS as usize * PAGE_BYTES;
/// The size of device memory.
pub const DEVICE_MEMORY_BYTES: usize = 4 << 20;
/// The address by which an MR's MTT names device memory. It is on no bus.
pub const DEVICE_MEMORY: DmaAddress = DmaAddress(0xffff_ffff_0000_0000);
/// The size of [`DOORBELL_BAR`].
pub const DOORBELL_BAR_BYTES: usize = DEVICE_MEMORY_OFFSET + DEVICE_MEMORY_BYTES;
/// The MSI-X vectors. Event queue N raises vector N.
pub const VECTORS: u32 = 16;
/// Set in a write to [`Register::WAKE`] by software that kicks the device when its UAR is napping.
pub const WAKE_KICKS: u32 = 1 << 31;

/// The function in the HCA's slot that takes kicks, if there is one.
pub const KICK_FUNCTION: u8 = 1;
/// That function's vendor and device ids, which are those of QEMU's ivshmem.
pub const KICK_IDS: (u16, u16) = (0x1af4, 0x1110);
/// The BAR of that function that has the kick register.
pub const KICK_BAR: u32 = 0;
/// A 32-bit store of zero at this offset in [`KICK_BAR`] is a kick.
pub const KICK_OFFSET: usize = 12;

codes! {
    /// Offsets in the register BAR. Registers have 32 bits.
    enum Register: usize {
        /// Read: the version of this interface, 1.
        ABI_VERSION = 0x00,
        /// Read: a `DeviceState`.
        STATE = 0x04,
        /// Read: a `FaultCode`, when the state is `FAILED`.
        FAULT = 0x08,
        /// Write 1: forget every object and stop all DMA.
        RESET = 0x0c,
        /// Read, write: bits 31:0 of the command queue's address, a multiple of 4096.
        COMMAND_ADDRESS_LOW = 0x10,
        /// Read, write: bits 63:32 of that address.
        COMMAND_ADDRESS_HIGH = 0x14,
        /// Write 1, in state `READY`: take the command queue and start.
        START = 0x18,
        /// Write: the count of commands submitted since the start.
        COMMAND_DOORBELL = 0x1c,
        /// Write 1: the same as `RESET`, for a machine that is going down and so may leave objects.
        SHUTDOWN = 0x20,
        /// Write, 32 or 64 bits: the number of a parked UAR, and maybe `WAKE_KICKS`. The register has a page to itself,
        /// so that processes can map it.
        WAKE = 0x1000,
        /// The MSI-X table.
        MSIX_TABLE = 0x2000,
        /// The MSI-X pending bits.
        MSIX_PENDING = 0x3000,
    }

    /// What [`Register::STATE`] reads.
    enum DeviceState: u32 {
        /// Reset, and waiting for `START`.
        READY = 1,
        /// Taking commands.
        RUNNING = 2,
        /// Stopped by a fatal error, until it is reset.
        FAILED = 3,
    }

    /// The cause of a fatal error, which [`Register::FAULT`] reads.
    enum FaultCode: u32 {
        /// There has been no fatal error.
        NONE = 0,
        /// The driver gave an address with no usable memory behind it.
        DMA = 1,
        /// ICM did not hold what the device put there.
        CONTEXT = 2,
        /// The command queue is misaligned, or its doorbell is more than a queue ahead.
        COMMAND_QUEUE = 3,
        /// The device has failed through no mistake of the driver's.
        INTERNAL = 4,
        /// Bus mastering or memory space was turned off while the device ran.
        DISABLED = 5,
    }
}
