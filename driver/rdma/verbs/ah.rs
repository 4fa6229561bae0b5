// SPDX-License-Identifier: GPL-2.0

//! Address handles.

use kernel::prelude::*;

use crate::{
    bindings as c,
    callback::{Callback, In, Out},
    object::{kind, Dying, New, Slot},
    Ops, PdOps, Ref, Udata,
};

/// The verbs for address handles. A kernel client may create and destroy one in atomic context.
pub trait AhOps: PdOps {
    /// An address handle.
    type Ah: Send + Sync;

    /// Creates an AH for a process, or without `udata` for a kernel client.
    fn create_ah(&self, attr: AhAttr, udata: Option<&Udata<'_, Self>>) -> Result<Self::Ah>;
}

/// An address vector (`struct rdma_ah_attr`), without its port.
#[allow(missing_docs)]
#[derive(Clone, Copy)]
pub struct AhAttr {
    pub dlid: u16,
    pub sl: u8,
    pub static_rate: u8,
    pub src_path_bits: u8,
    pub grh: Option<GlobalRoute>,
    /// On RoCE this is the next hop, and replaces the DLID and the path bits.
    pub dmac: Option<[u8; 6]>,
}

/// The fields of a GRH (`struct ib_global_route`).
#[allow(missing_docs)]
#[derive(Clone, Copy)]
pub struct GlobalRoute {
    pub dgid: [u8; 16],
    pub sgid_index: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

impl AhAttr {
    pub(super) fn from_c(attr: &c::rdma_ah_attr) -> Self {
        let grh = (u32::from(attr.ah_flags) & c::IB_AH_GRH != 0).then_some(GlobalRoute {
            // SAFETY: Every member of the union is 16 plain bytes.
            dgid: unsafe { attr.grh.dgid.raw },
            sgid_index: attr.grh.sgid_index,
            flow_label: attr.grh.flow_label,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
        });
        // SAFETY: The union's members are plain bytes, and the type says which has been filled in.
        let (dlid, src_path_bits, dmac) = unsafe {
            match (attr.type_, &attr.__bindgen_anon_1) {
                (c::RDMA_AH_ATTR_TYPE_ROCE, link) => (0, 0, Some(link.roce.dmac)),
                (_, link) => (link.ib.dlid, link.ib.src_path_bits, None),
            }
        };
        Self {
            dlid,
            src_path_bits,
            sl: attr.sl,
            static_rate: attr.static_rate,
            grh,
            dmac,
        }
    }

    pub(super) fn to_c(self, port: u8) -> c::rdma_ah_attr {
        let mut attr = c::rdma_ah_attr {
            type_: c::RDMA_AH_ATTR_TYPE_IB,
            sl: self.sl,
            static_rate: self.static_rate,
            port_num: port.into(),
            ..Default::default()
        };
        attr.__bindgen_anon_1.ib.dlid = self.dlid;
        attr.__bindgen_anon_1.ib.src_path_bits = self.src_path_bits;
        if let Some(dmac) = self.dmac {
            attr.type_ = c::RDMA_AH_ATTR_TYPE_ROCE;
            attr.__bindgen_anon_1.roce.dmac = dmac;
        }
        if let Some(route) = self.grh {
            attr.ah_flags = c::IB_AH_GRH as u8;
            attr.grh.dgid.raw = route.dgid;
            attr.grh.sgid_index = route.sgid_index;
            attr.grh.flow_label = route.flow_label;
            attr.grh.hop_limit = route.hop_limit;
            attr.grh.traffic_class = route.traffic_class;
        }
        attr
    }
}

// The state is the address vector and its port, with which `query_ah` answers.
kind!(ib_ah, AhOps::Ah, (AhAttr, u8));

impl<D: AhOps> Ops<D> {
    /// Adds [`AhOps`].
    pub fn ah(&mut self) -> &mut Self {
        self.table.size_ib_ah = size_of::<Slot<D, c::ib_ah>>();
        // SAFETY: `ib_core` passes a new AH to the create verbs and a live one to the others, with
        // its caller's attributes. It does not use an AH that it has destroyed.
        unsafe {
            self.table.create_ah = Self::create_ah.to_c();
            self.table.create_user_ah = Self::create_ah.to_c();
            self.table.query_ah = Self::query_ah.to_c();
            self.table.destroy_ah = Self::destroy_ah.to_c();
        }
        self
    }

    fn create_ah(
        ah: New<'_, D, c::ib_ah>,
        init: In<'_, c::rdma_ah_init_attr>,
        udata: Option<Udata<'_, D>>,
    ) -> Result {
        // SAFETY: Only `ib_core` makes these attributes, and always with an address vector.
        let raw = unsafe { &*init.ah_attr };
        let attr = AhAttr::from_c(raw);
        let data = ah.shared().device.create_ah(attr, udata.as_ref())?;
        ah.init((attr, raw.port_num as u8), data);
        Ok(())
    }

    fn query_ah(ah: Ref<'_, D, c::ib_ah>, out: Out<'_, c::rdma_ah_attr>) -> Result {
        let &(attr, port) = ah.state();
        out.write(attr.to_c(port));
        Ok(())
    }

    fn destroy_ah(_: Dying<'_, D, c::ib_ah>, _flags: u32) -> Result {
        Ok(())
    }
}
