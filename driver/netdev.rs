// SPDX-License-Identifier: GPL-2.0

//! Telling the device about each Ethernet port's netdev, and on RoCE its GID table.

use kernel::{prelude::*, sync::atomic::Relaxed};
use rdma::{GidEntry, NetdevAttr};

use crate::{
    abi::{
        command::{SetGid, SetNetdev},
        ids::Mac,
    },
    verbs::{Vhca, MAX_MTU},
};

/// A port without a netdev is down. The address zero gives it back its permanent one.
const NO_NETDEV: NetdevAttr = NetdevAttr {
    is_up: false,
    mac: [0; 6],
    mtu: MAX_MTU,
    ip_mtu: 0,
};

impl rdma::NetdevOps for Vhca<'_> {
    fn permanent_mac(&self, port: u32) -> Result<[u8; 6]> {
        Ok(self.port_info(port)?.mac.0)
    }

    fn set_netdev(&self, port: u32, netdev: Option<NetdevAttr>) {
        let NetdevAttr {
            is_up,
            mac,
            mtu,
            ip_mtu,
        } = netdev.unwrap_or(NO_NETDEV);
        // A device that refuses would go on sending through a port that should be down.
        self.hca.commands.insist(&SetNetdev {
            port,
            mac: Mac(mac),
            up: is_up.into(),
            mtu,
            ip_mtu: ip_mtu.try_into().unwrap_or(u16::MAX),
            reserved: 0,
        });
    }

    /// The recovery unregisters the device, and its new probe waits for the netdev.
    fn lose_netdev(&self, port: u32) {
        dev_info!(self.hca.function, "the netdev of port {port} is gone\n");
        self.has_lost_netdev.store(true, Relaxed);
    }
}

impl rdma::RoceOps for Vhca<'_> {
    fn set_gid(&self, port: u32, index: u16, entry: Option<GidEntry>) -> Result {
        let GidEntry {
            gid,
            vlan,
            mac,
            is_v1,
        } = entry.unwrap_or_default();
        let command = SetGid {
            gid,
            port,
            index,
            vlan,
            mac: Mac(mac),
            is_v1: is_v1.into(),
            reserved: 0,
        };
        self.hca.commands.run_if_alive(&command).map(drop)
    }
}
