// SPDX-License-Identifier: GPL-2.0

//! The way to a peer, as ib_core and as the device describe it.

use crate::{
    abi::{
        ids::{Lid, Mac},
        qp::Path,
    },
    rdma::{GlobalRoute, PathAttr},
};

impl From<PathAttr> for Path {
    fn from(attr: PathAttr) -> Self {
        let mut path = Self {
            lid: Lid(attr.lid),
            service_level: attr.service_level,
            static_rate: attr.static_rate,
            source_bits: attr.source_bits,
            ..Self::default()
        };
        if let Some(route) = attr.global {
            path = Self {
                global: 1,
                gid: route.gid,
                gid_index: route.gid_index,
                flow_label: route.flow_label,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
                ..path
            };
        }
        attr.mac.map_or(path, |mac| path.through(Mac(mac)))
    }
}

impl From<Path> for PathAttr {
    fn from(path: Path) -> Self {
        Self {
            lid: path.lid.0,
            source_bits: path.source_bits,
            service_level: path.service_level,
            static_rate: path.static_rate,
            global: (path.global != 0).then_some(GlobalRoute {
                gid: path.gid,
                gid_index: path.gid_index,
                flow_label: path.flow_label,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            }),
            mac: path.mac().map(|mac| mac.0),
        }
    }
}
