// SPDX-License-Identifier: GPL-2.0

//! The verbs that lead to [`kverbs`](crate::kverbs), and those for the AHs that its WRs name.

use kernel::prelude::*;
use rdma::{Access, AhAttr, Completion, CqInit, Keyed, NewCq, RecvWr, SendWr, Udata};

use super::{pd::Pd, Vhca};
use crate::{
    abi::{qp::Path, user::AhResponse},
    kverbs::{Ah, KernelMr},
};

impl rdma::AhOps for Vhca<'_> {
    type Ah = Ah;

    fn create_ah(&self, attr: AhAttr, udata: Option<&Udata<'_, Self>>) -> Result<Ah> {
        udata.map_or(Ok(()), Udata::request::<()>)?;
        if self.hca.is_iwarp() {
            return Err(EOPNOTSUPP);
        }
        let path = Path::from(attr);
        if !path.is_valid(self.hca.info.link_layer) {
            return Err(EINVAL);
        }
        udata.map_or(Ok(()), |udata| udata.respond(&AhResponse { path }))?;
        Ok(Ah::new(path))
    }
}

#[vtable]
impl<'bound> rdma::KverbsOps for Vhca<'bound> {
    type KernelMr = KernelMr<'bound>;

    fn create_cq(&self, init: CqInit) -> Result<NewCq<Self::Cq>> {
        self.create_kernel_cq(init)
    }

    fn poll_cq(&self, cq: &Self::Cq, most: usize, report: impl FnMut(Completion<'_>)) -> Result {
        cq.kernel()?.poll(&self.hca.kernel_uar, most, report);
        Ok(())
    }

    fn req_notify_cq(&self, cq: &Self::Cq, solicited_only: bool) -> Result<bool> {
        Ok(cq.kernel()?.arm(&self.hca.kernel_uar, solicited_only))
    }

    fn post_send<'a>(
        &'a self,
        qp: &Self::Qp,
        wrs: impl Iterator<Item = Result<SendWr<'a, Ah, Self::KernelMr>>>,
    ) -> Result {
        qp.kernel()?.post_send(&self.hca.kernel_uar, wrs)
    }

    fn post_recv<'a>(&self, qp: &Self::Qp, wrs: impl Iterator<Item = RecvWr<'a>>) -> Result {
        qp.kernel()?.post_recv(&self.hca.kernel_uar, wrs)
    }

    fn get_dma_mr(&self, pd: &Pd, access: Access) -> Result<Keyed<Self::KernelMr>> {
        KernelMr::dma(&self.hca, pd.number(), access)
    }

    fn alloc_mr(&self, pd: &Pd, pages: u32) -> Result<Keyed<Self::KernelMr>> {
        KernelMr::fast(&self.hca, pd.number(), pages)
    }

    fn set_page(mr: &Self::KernelMr, index: usize, address: u64) -> Result {
        mr.set_page(index, address)
    }
}
