//! Why the kernel refuses a port or an address vector.

use std::net::Ipv6Addr;

use super::out_of_range;
use crate::sys::{
    device::{gid_bytes, Device},
    ffi::{c, Errno},
};

pub(crate) fn port(device: Device<'_>, field: &str, number: u8) -> Option<String> {
    out_of_range(field, number, 1..=device.limits()?.orig_attr.phys_port_cnt.into())
}

/// `prefix` comes before the name of each field.
pub(crate) fn vector(
    device: Device<'_>,
    prefix: &str,
    attr: &c::ibv_ah_attr,
    errno: Errno,
) -> Option<String> {
    let field = |name| format!("{prefix}{name}");
    let Some(port_attr) = device.port(attr.port_num) else {
        return port(device, &field("port_num"), attr.port_num);
    };
    let is_roce = u32::from(port_attr.link_layer) == c::IBV_LINK_LAYER_ETHERNET;
    let service_level = || out_of_range(&field("sl"), attr.sl, 0..=15);
    if attr.is_global == 0 {
        let lacks_grh =
            is_roce.then(|| format!("{} is 0, and RoCE needs a GRH", field("is_global")));
        return lacks_grh.or_else(service_level);
    }
    let index = attr.grh.sgid_index;
    let Some(source) = device.gid(attr.port_num, index) else {
        let entries = (0..=u8::MAX).take(port_attr.gid_tbl_len as usize);
        let used = entries.filter(|&index| device.gid(attr.port_num, index).is_some());
        let used: Vec<_> = used.map(|index| index.to_string()).collect();
        let has = if used.is_empty() {
            "no GID".into()
        } else {
            format!("a GID only at {}", used.join(", "))
        };
        return Some(format!(
            "{} is {index}, and port {} has {has}",
            field("grh.sgid_index"),
            attr.port_num
        ));
    };
    let [from, to] =
        [source, gid_bytes(attr.grh.dgid)].map(|gid| Ipv6Addr::from(gid).to_canonical());
    let unreachable = match errno.0 as u32 {
        _ if !is_roce => None,
        _ if to.is_unspecified() => Some("which is no address".into()),
        _ if from.is_ipv4() != to.is_ipv4() => {
            Some(format!("and the GID at sgid_index {index}, {from}, is of the other IP version"))
        }
        c::ETIMEDOUT | c::EHOSTUNREACH => Some("and no host has answered for that address".into()),
        c::ENETUNREACH | c::ENODEV | c::ENXIO | c::EADDRNOTAVAIL => {
            Some(format!("and there is no route to it from {from}"))
        }
        _ => None,
    };
    unreachable
        .map(|cause: String| format!("{} is {to}, {cause}", field("grh.dgid")))
        .or_else(service_level)
        .or_else(|| out_of_range(&field("grh.flow_label"), attr.grh.flow_label, 0..=0xf_ffff))
}

pub(crate) fn multicast(
    device: Device<'_>,
    qp_type: u32,
    gid: [u8; 16],
    lid: u16,
) -> Option<String> {
    let address = Ipv6Addr::from(gid).to_canonical();
    let is_roce = u32::from(device.port(1)?.link_layer) == c::IBV_LINK_LAYER_ETHERNET;
    if qp_type != c::IBV_QPT_UD {
        Some("only a UD QP can be attached to a multicast group".into())
    } else if !address.is_multicast() {
        Some(format!("gid is {address}, which is not a multicast address"))
    } else {
        let is_wrong = !is_roce && !(0xc000..0xffff).contains(&lid);
        is_wrong.then(|| format!("lid is {lid:#x}, and 0xc000 to 0xfffe are allowed"))
    }
}
