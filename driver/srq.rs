// SPDX-License-Identifier: GPL-2.0

//! A shared receive queue: it owns a number and a ring, which is a process's or the kernel's.

use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

use crate::{
    abi::{
        command::{CreateSrq, DestroySrq, ModifySrq, QuerySrq},
        ids::SrqNumber,
        srq::{SrqMask, SrqShape},
        user::{SrqRequest, SrqResponse},
    },
    domains::Pd,
    hca::Hca,
    kverbs::KernelSrq,
    memory::UserBuffer,
    page::Page,
    rdma::{self, Caller, RecvWr, SrqAttr, SrqKind},
    tables::Entry,
};

pub(crate) struct SharedQueue<'bound> {
    pub(crate) number: SrqNumber,
    entry: Entry<'bound>,
    owner: Owner,
    /// It rings for the list of tags.
    _page: Option<Page<'bound>>,
}

enum Owner {
    Process(Pin<KBox<Mutex<UserBuffer>>>),
    Kernel(Arc<KernelSrq>),
}

impl SharedQueue<'_> {
    pub(crate) fn of_kernel(&self) -> Result<&Arc<KernelSrq>> {
        match &self.owner {
            Owner::Kernel(srq) => Ok(srq),
            Owner::Process(_) => Err(EINVAL),
        }
    }
}

/// A field that is reserved, or means nothing for this kind of request, must be zero.
fn require_unused<T: Default + PartialEq>(field: T) -> Result {
    (field == T::default()).then_some(()).ok_or(EOPNOTSUPP)
}

fn require_no_list(request: &SrqRequest) -> Result {
    require_unused((request.tags, request.page, request.list_tag))
}

/// Pins the caller's ring, which must have at least `wqes` WQEs of `sges` entries.
fn pin(
    hca: &Hca<'_>,
    caller: &Caller<'_>,
    wqes: u32,
    sges: u32,
) -> Result<(SrqRequest, UserBuffer)> {
    let request @ SrqRequest {
        buffer,
        shape,
        tags,
        reserved,
        reserved_end,
        ..
    } = caller.request()?;
    require_unused((reserved, reserved_end))?;
    let fits = shape.is_valid()
        && tags.is_valid()
        && (wqes..=hca.info.max_queue_wqes).contains(&shape.wqes())
        && (sges..=hca.info.max_sge).contains(&shape.sges.into());
    if !fits {
        return Err(EINVAL);
    }
    Ok((
        request,
        UserBuffer::pin_queue(hca.function, caller, buffer, tags.bytes(shape))?,
    ))
}

impl<'bound> rdma::Srq<Hca<'bound>> for SharedQueue<'bound> {
    fn create(
        pd: &Pd<'bound>,
        caller: Option<&Caller<'_>>,
        kind: SrqKind<'_, Hca<'bound>>,
        wqes: u32,
        sges: u32,
    ) -> Result<Self> {
        let hca = &pd.hca;
        if !hca.has_srqs() {
            return Err(EOPNOTSUPP);
        }
        let (owner, pages, request) = match (caller, &kind) {
            (Some(caller), _) => {
                let (request, buffer) = pin(hca, caller, wqes, sges)?;
                let pages = buffer.translation;
                (
                    Owner::Process(KBox::pin_init(new_mutex!(buffer), GFP_KERNEL)?),
                    pages,
                    request,
                )
            }
            (None, SrqKind::Basic) => {
                let shape = SrqShape::holding(wqes, sges).ok_or(EINVAL)?;
                let (srq, pages) = KernelSrq::new(hca, shape)?;
                (
                    Owner::Kernel(srq),
                    pages,
                    SrqRequest {
                        shape,
                        ..Default::default()
                    },
                )
            }
            (None, _) => return Err(EOPNOTSUPP),
        };
        let entry = Entry::new(hca, |hca| &hca.srqs)?;
        let (
            number,
            SrqRequest {
                tag,
                shape,
                tags,
                page,
                list_tag,
                ..
            },
        ) = (SrqNumber(entry.number), request);
        let mut command = CreateSrq {
            pages,
            srq: number,
            pd: pd.number(),
            tag,
            shape,
            ..Default::default()
        };
        let _page = match kind {
            SrqKind::Matching(context, cq, wanted) if wanted.max(1) <= tags.tags.into() => {
                command = CreateSrq {
                    cq: cq.number,
                    tags,
                    page,
                    list_tag,
                    ..command
                };
                Some(context.page(page)?)
            }
            SrqKind::Xrc(domain, cq) => {
                require_no_list(&request)?;
                (command.xrc_domain, command.cq) = (domain.number(), cq.number);
                None
            }
            SrqKind::Basic => {
                require_unused(tag)?;
                require_no_list(&request)?;
                None
            }
            SrqKind::Matching(..) => return Err(EINVAL),
        };
        caller.map_or(Ok(()), |caller| {
            caller.respond(&SrqResponse {
                srq: number,
                reserved: 0,
            })
        })?;
        hca.commands.run(&command)?;
        Ok(Self {
            number,
            entry,
            owner,
            _page,
        })
    }

    fn number(&self) -> u32 {
        self.number.0
    }

    fn modify(&self, caller: Option<&Caller<'_>>, wqes: Option<u32>, limit: Option<u32>) -> Result {
        let hca = &self.entry.hca;
        let mut command = ModifySrq {
            srq: self.number,
            limit: limit.unwrap_or_default(),
            mask: SrqMask::BUFFER.when(wqes.is_some()) | SrqMask::LIMIT.when(limit.is_some()),
            ..Default::default()
        };
        let Some(wqes) = wqes else {
            caller.map_or(Ok(()), Caller::exchange_nothing)?;
            return hca.commands.run(&command);
        };
        let (Some(caller), Owner::Process(buffer)) = (caller, &self.owner) else {
            return Err(EOPNOTSUPP);
        };
        let (request, new) = pin(hca, caller, wqes, 1)?;
        require_unused(request.tag)?;
        require_no_list(&request)?;
        caller.respond(&())?;
        (command.pages, command.shape) = (new.translation, request.shape);
        let mut buffer = buffer.lock();
        hca.commands.run(&command)?;
        *buffer = new;
        Ok(())
    }

    fn post<'a>(&self, requests: impl Iterator<Item = RecvWr<'a>>) -> Result {
        self.of_kernel()?.post(requests)
    }

    fn query(&self) -> Result<SrqAttr> {
        let info = self.entry.hca.commands.run(&QuerySrq {
            srq: self.number,
            reserved: 0,
        })?;
        if !info.shape.is_valid() {
            return Err(EIO);
        }
        Ok(SrqAttr {
            wqes: info.shape.wqes(),
            sges: info.shape.sges.into(),
            limit: info.limit,
        })
    }
}

impl Drop for SharedQueue<'_> {
    fn drop(&mut self) {
        self.entry.hca.commands.release(&DestroySrq {
            srq: self.number,
            reserved: 0,
        });
    }
}
