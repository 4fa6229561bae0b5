// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about a port.

use super::super::{
    ids::{DmaAddress, Lid, Mac},
    limits::PKEYS,
};

codes! {
    /// A port's logical state. The values are InfiniBand's.
    enum PortState: u8 {
        /// The port has no link.
        DOWN = 1,
        /// The port carries only subnet management packets.
        INIT = 2,
        /// The port also takes data, but sends none.
        ARMED = 3,
        /// The port carries data.
        ACTIVE = 4,
    }
}

layout! {
    /// Asks for a port's state and addresses.
    struct QueryPort[8] {
        /// The port, from 1.
        port: u32,
        /// Zero.
        reserved: u32,
    }

    /// A port's state and addresses.
    struct PortInfo[112] {
        /// On InfiniBand the port's only GID, in network order.
        gid: [u8; 16],
        /// The P_Key table.
        pkeys: [u16; PKEYS],
        /// The capability mask.
        capabilities: u32,
        /// The base LID.
        lid: Lid,
        /// The subnet manager's LID.
        sm_lid: Lid,
        /// The packets dropped for a wrong P_Key.
        pkey_violations: u16,
        /// The datagrams dropped for a wrong Q_Key.
        qkey_violations: u16,
        /// The port has 2 to this power LIDs.
        lmc: u8,
        /// The service level of the path to the subnet manager.
        sm_service_level: u8,
        /// The subnet's timeout, encoded as in `QpAttributes`.
        subnet_timeout: u8,
        /// The physical state, in InfiniBand's encoding.
        physical_state: u8,
        /// A `PortState`.
        state: PortState,
        /// The largest MTU, encoded as in `QpAttributes`.
        mtu: u8,
        /// The nominal link width, in InfiniBand's encoding.
        width: u8,
        /// The nominal lane speed, as in `enum ib_port_speed`, but at most NDR.
        speed: u8,
        /// On Ethernet the port's permanent address, which its netdev has too.
        mac: Mac,
        /// The nominal lane speed, with room for XDR. If this is zero, `speed` holds.
        extended_speed: u16,
        /// The data VLs, as the VLCap of InfiniBand's PortInfo encodes them. Zero stands for one.
        vl_cap: u8,
        /// Zero.
        reserved: [u8; 3],
    }

    /// Writes an entry of an Ethernet port's GID table. A reset empties the table.
    struct SetGid[32] {
        /// An IPv6 address, or an IPv4 address mapped to one. Zero empties the entry.
        gid: [u8; 16],
        /// The port, from 1.
        port: u32,
        /// The entry, below `gids`.
        index: u16,
        /// The entry's VLAN id. From 4095 up, its frames have no VLAN tag.
        vlan: u16,
        /// The unicast address with which the entry sends and receives, as a macvlan has. Zero stands for the port's.
        mac: Mac,
        /// 1 for RoCEv1, and 0 for RoCEv2.
        is_v1: u8,
        /// Zero.
        reserved: u8,
    }

    /// Tells an Ethernet port the state of its netdev. After a reset that counts as up, with the
    /// permanent address and the largest MTU.
    struct SetNetdev[16] {
        /// The port, from 1.
        port: u32,
        /// The unicast address with which the port sends and receives. Zero stands for the permanent one.
        mac: Mac,
        /// 1 if the netdev is up, and 0 if it is down or missing.
        up: u8,
        /// The largest MTU whose packets fit the netdev's frames, encoded as in `QpAttributes`.
        mtu: u8,
        /// The netdev's own MTU, from which an RNIC takes the MSS of new connections. Zero stands for 1500.
        ip_mtu: u16,
        /// Zero.
        reserved: u16,
    }

    /// Changes the capabilities that a port reports for software, such as IsSM.
    struct ModifyPort[16] {
        /// The port, from 1.
        port: u32,
        /// The bits of the capability mask to set.
        set: u32,
        /// The bits to clear.
        clear: u32,
        /// Zero.
        reserved: u32,
    }

    /// Hands a MAD to the device's SMA or PMA. The command fails if the MAD is not for them, or has a wrong M_Key.
    struct ProcessMad[16] {
        /// The 256 bytes of the request, which the response replaces.
        address: DmaAddress,
        /// The port, from 1.
        port: u32,
        /// Zero.
        reserved: u32,
    }
}
