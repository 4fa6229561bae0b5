// SPDX-License-Identifier: GPL-2.0

//! A sample RDMA driver: a faux device with one InfiniBand port, which is down.
//!
//! The driver needs no PCI function, interrupt or DMA, and has only the verbs for ucontexts and
//! PDs.

#![forbid(unsafe_code)]

use kernel::{faux, prelude::*, sync::Arc};
use rdma::{DeviceAttr, Events, Ops, PortAttr, Registration, Udata};

module! {
    type: SampleModule,
    name: "rust_rdma",
    description: "Rust RDMA sample driver",
    license: "GPL v2",
}

const GUID: u64 = 0x0200_0000_0000_0001;
const DEFAULT_SUBNET_PREFIX: u128 = 0xfe80 << 112;
const DEFAULT_PKEY: u16 = 0xffff;

// These are the codes of InfiniBand's PortInfo.
const STATE_DOWN: u8 = 1;
const PHYSICAL_STATE_DISABLED: u8 = 3;
const MTU_4096: u8 = 5;
const WIDTH_1X: u8 = 1;
const SPEED_SDR: u16 = 1;

struct Sample;

#[vtable]
impl rdma::Device for Sample {
    const NAME: &'static CStr = c"sample%d";

    fn add_ops(ops: &mut Ops<Self>) {
        ops.ucontext().pd();
    }

    fn attributes(&self) -> DeviceAttr {
        DeviceAttr {
            node_guid: GUID,
            sys_image_guid: GUID,
            phys_port_cnt: 1,
            num_comp_vectors: 1,
            gid_tbl_len: 1,
            max_pkeys: 1,
            max_pd: i32::MAX as u32,
            ..Default::default()
        }
    }

    fn query_port(&self, _port: u32) -> Result<PortAttr> {
        Ok(PortAttr {
            state: STATE_DOWN,
            phys_state: PHYSICAL_STATE_DISABLED,
            max_mtu: MTU_4096,
            active_mtu: MTU_4096,
            active_width: WIDTH_1X,
            active_speed: SPEED_SDR,
            ..Default::default()
        })
    }

    fn query_gid(&self, _port: u32, _index: u16) -> Result<[u8; 16]> {
        Ok((DEFAULT_SUBNET_PREFIX | u128::from(GUID)).to_be_bytes())
    }

    fn query_pkey(&self, _port: u32, _index: u16) -> Result<u16> {
        Ok(DEFAULT_PKEY)
    }
}

#[vtable]
impl rdma::UcontextOps for Sample {
    type Ucontext = ();
    type MmapEntry = ();

    fn alloc_ucontext(&self, udata: &Udata<'_, Self>) -> Result {
        rdma::no_udata_io(Some(udata))
    }
}

impl rdma::PdOps for Sample {
    type Pd = ();

    fn alloc_pd(&self, udata: Option<&Udata<'_, Self>>) -> Result {
        rdma::no_udata_io(udata)
    }
}

/// The fields are dropped in this order, so the device is unregistered before its parent goes.
struct SampleModule {
    _registration: Registration<Sample>,
    _parent: faux::Registration,
}

impl kernel::Module for SampleModule {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let parent = faux::Registration::new(c"rust-rdma-sample", None)?;
        let faux: &faux::Device<_> = parent.as_ref();
        let device = Arc::new(Sample, GFP_KERNEL)?;
        Ok(Self {
            _registration: Registration::new_virtual(faux.as_ref(), device, Events::new()?)?,
            _parent: parent,
        })
    }
}
