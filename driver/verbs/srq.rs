// SPDX-License-Identifier: GPL-2.0

//! The verbs for SRQs. An SRQ's buffer is a process's or the driver's.

use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex},
};
use rdma::{NewSrq, RecvWr, SrqAttr, SrqType, Udata};

use super::{pd::Pd, require_unused, umem::UserBuffer, Vhca};
use crate::{
    abi::{
        command::{CreateSrq, DestroySrq, ModifySrq, QuerySrq},
        ids::SrqNumber,
        srq::{SrqMask, SrqShape},
        user::{SrqRequest, SrqResponse},
    },
    hw::{IcmEntry, Uar},
    kverbs::KernelSrq,
};

pub(crate) struct Srq<'bound> {
    pub(super) number: SrqNumber,
    entry: IcmEntry<'bound>,
    owner: Owner<'bound>,
    /// The UAR that takes the doorbells of a tag list.
    _uar: Option<Uar<'bound>>,
}

enum Owner<'bound> {
    User(Pin<KBox<Mutex<UserBuffer<'bound>>>>),
    Kernel(KernelSrq),
}

impl Srq<'_> {
    pub(super) fn kernel(&self) -> Result<&KernelSrq> {
        match &self.owner {
            Owner::Kernel(srq) => Ok(srq),
            Owner::User(_) => Err(EINVAL),
        }
    }
}

impl Drop for Srq<'_> {
    fn drop(&mut self) {
        self.entry.hca.commands.release(&DestroySrq {
            srq: self.number,
            reserved: 0,
        });
    }
}

fn require_no_tag_list(request: &SrqRequest) -> Result {
    require_unused((request.tags, request.page, request.list_tag))
}

impl<'bound> Vhca<'bound> {
    /// Pins an SRQ's buffer, whose shape must hold at least `wqes` WQEs of `sges` SGEs.
    fn pin_srq(
        &self,
        udata: &Udata<'_, Self>,
        request: &SrqRequest,
        wqes: u32,
        sges: u32,
    ) -> Result<UserBuffer<'bound>> {
        let SrqRequest { shape, tags, .. } = *request;
        require_unused((request.reserved, request.reserved_end))?;
        let fits = shape.is_valid()
            && tags.is_valid()
            && (wqes..=self.hca.info.max_queue_wqes).contains(&shape.wqes())
            && (sges..=self.hca.info.max_sge).contains(&shape.sges.into());
        if !fits {
            return Err(EINVAL);
        }
        self.pin_queue(udata, request.buffer, tags.bytes(shape))
    }
}

#[vtable]
impl<'bound> rdma::SrqOps for Vhca<'bound> {
    type Srq = Srq<'bound>;

    fn create_srq(
        &self,
        pd: &Pd,
        kind: SrqType<'_, Self>,
        attr: SrqAttr,
        udata: Option<&Udata<'_, Self>>,
    ) -> Result<NewSrq<Self::Srq>> {
        if !self.hca.has_srqs() || !(self.hca.has_xrc() || matches!(kind, SrqType::Basic)) {
            return Err(EOPNOTSUPP);
        }
        let mut request = SrqRequest::default();
        let (owner, pages) = match (udata, &kind) {
            (Some(udata), _) => {
                request = udata.request()?;
                let buffer = self.pin_srq(udata, &request, attr.max_wr, attr.max_sge)?;
                let pages = buffer.translation;
                let buffer = KBox::pin_init(new_mutex!(buffer), GFP_KERNEL)?;
                (Owner::User(buffer), pages)
            }
            (None, SrqType::Basic) => {
                request.shape = SrqShape::holding(attr.max_wr, attr.max_sge).ok_or(EINVAL)?;
                let (srq, pages) = KernelSrq::new(&self.hca, request.shape)?;
                (Owner::Kernel(srq), pages)
            }
            (None, _) => return Err(EOPNOTSUPP),
        };
        let entry = IcmEntry::new(&self.hca, |hca| &hca.srqs)?;
        let number = SrqNumber(entry.number);
        let mut command = CreateSrq {
            pages,
            srq: number,
            pd: pd.number(),
            tag: request.tag,
            shape: request.shape,
            ..Default::default()
        };
        let mut _uar = None;
        match kind {
            SrqType::TagMatching(context, cq, tags) if tags.max(1) <= request.tags.tags.into() => {
                _uar = Some(self.find_uar(&context, request.page)?);
                command.cq = cq.number;
                command.tags = request.tags;
                command.page = request.page;
                command.list_tag = request.list_tag;
            }
            SrqType::TagMatching(..) => return Err(EINVAL),
            SrqType::Xrc(xrcd, cq) => {
                require_no_tag_list(&request)?;
                command.xrc_domain = xrcd.number();
                command.cq = cq.number;
            }
            SrqType::Basic => {
                require_unused(request.tag)?;
                require_no_tag_list(&request)?;
            }
        }
        if let Some(udata) = udata {
            udata.respond(&SrqResponse {
                srq: number,
                reserved: 0,
            })?;
        }
        self.hca.commands.run(&command)?;
        let srq = Srq {
            number,
            entry,
            owner,
            _uar,
        };
        Ok(NewSrq {
            attr: self.query_srq(&srq)?,
            srq,
            srqn: number.0,
        })
    }

    fn modify_srq(
        &self,
        srq: &Self::Srq,
        max_wr: Option<u32>,
        limit: Option<u32>,
        udata: Option<&Udata<'_, Self>>,
    ) -> Result {
        let mut command = ModifySrq {
            srq: srq.number,
            limit: limit.unwrap_or_default(),
            mask: SrqMask::BUFFER.when(max_wr.is_some()) | SrqMask::LIMIT.when(limit.is_some()),
            ..Default::default()
        };
        let Some(max_wr) = max_wr else {
            rdma::no_udata_io(udata)?;
            return self.hca.commands.run(&command);
        };
        if self.hca.is_connectx() {
            return Err(EINVAL);
        }
        let (Some(udata), Owner::User(buffer)) = (udata, &srq.owner) else {
            return Err(EOPNOTSUPP);
        };
        let request = udata.request()?;
        let new = self.pin_srq(udata, &request, max_wr, 1)?;
        require_unused(request.tag)?;
        require_no_tag_list(&request)?;
        udata.respond(&())?;
        command.pages = new.translation;
        command.shape = request.shape;
        let mut buffer = buffer.lock();
        self.hca.commands.run(&command)?;
        *buffer = new;
        Ok(())
    }

    fn query_srq(&self, srq: &Self::Srq) -> Result<SrqAttr> {
        let info = self.hca.commands.run(&QuerySrq {
            srq: srq.number,
            reserved: 0,
        })?;
        if !info.shape.is_valid() {
            return Err(EIO);
        }
        Ok(SrqAttr {
            max_wr: info.shape.wqes(),
            max_sge: info.shape.sges.into(),
            srq_limit: info.limit,
        })
    }

    fn post_srq_recv<'a>(&self, srq: &Self::Srq, wrs: impl Iterator<Item = RecvWr<'a>>) -> Result {
        srq.kernel()?.post(&self.hca.kernel_uar, wrs)
    }
}
