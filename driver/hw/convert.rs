// SPDX-License-Identifier: GPL-2.0

//! Conversions between the address vectors and access flags of `ib_core` and those of the device.

use rdma::{AhAttr, GlobalRoute};

use crate::abi::{
    ids::{Lid, Mac},
    memory::Access,
    qp::Path,
};

impl From<AhAttr> for Path {
    fn from(attr: AhAttr) -> Self {
        let mut path = Self {
            lid: Lid(attr.dlid),
            service_level: attr.sl,
            static_rate: attr.static_rate,
            source_bits: attr.src_path_bits,
            ..Self::default()
        };
        if let Some(route) = attr.grh {
            path = Self {
                global: 1,
                gid: route.dgid,
                gid_index: route.sgid_index,
                flow_label: route.flow_label,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
                ..path
            };
        }
        attr.dmac.map_or(path, |mac| path.through(Mac(mac)))
    }
}

impl From<Path> for AhAttr {
    fn from(path: Path) -> Self {
        Self {
            dlid: path.lid.0,
            src_path_bits: path.source_bits,
            sl: path.service_level,
            static_rate: path.static_rate,
            grh: (path.global != 0).then_some(GlobalRoute {
                dgid: path.gid,
                sgid_index: path.gid_index,
                flow_label: path.flow_label,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            }),
            dmac: path.mac().map(|mac| mac.0),
        }
    }
}

impl From<rdma::Access> for Access {
    fn from(access: rdma::Access) -> Self {
        Self::LOCAL_WRITE.when(access.local_write)
            | Self::REMOTE_WRITE.when(access.remote_write)
            | Self::REMOTE_READ.when(access.remote_read)
            | Self::REMOTE_ATOMIC.when(access.remote_atomic)
            | Self::BIND.when(access.mw_bind)
            | Self::FLUSH.when(access.flush)
    }
}

impl From<Access> for rdma::Access {
    fn from(access: Access) -> Self {
        Self {
            local_write: access.contains(Access::LOCAL_WRITE),
            remote_write: access.contains(Access::REMOTE_WRITE),
            remote_read: access.contains(Access::REMOTE_READ),
            remote_atomic: access.contains(Access::REMOTE_ATOMIC),
            mw_bind: access.contains(Access::BIND),
            flush: access.contains(Access::FLUSH),
            ..Self::default()
        }
    }
}
