// SPDX-License-Identifier: GPL-2.0

//! The operations that `iw_cm` asks of a driver.

use core::{net::SocketAddr, ptr};

use kernel::prelude::*;

use super::{
    connections::Connections,
    id::{CmId, Depths, Route},
};
use crate::{
    bindings as c,
    callback::{Callback, In},
    registration::Dev,
    verbs::QpHold,
    NetdevOps, Ops, QpOps,
};

/// The operations of a device whose [`Protocol`](crate::Protocol) is iWARP.
///
/// A connection moves its QP to RTS. [`QpOps::modify_qp`] ends it with SQD, RESET or the error state,
/// and must not fail for the last: the QP cannot be destroyed until the end has been reported.
pub trait IwarpOps: QpOps + NetdevOps {
    /// Returns the table to which the driver reports the events of this device.
    fn connections(&self) -> &Connections;

    /// Begins to take requests at `local`, and returns a number for the listener.
    fn create_listen(&self, local: SocketAddr, is_v6_only: bool, backlog: u32) -> Result<u32>;

    /// Ends a listener.
    fn destroy_listen(&self, listener: u32);

    /// Begins to connect, and returns a number for the connection. Its outcome must be reported soon.
    fn connect(
        &self,
        qp: &Self::Qp,
        route: &Route,
        depths: Depths,
        private_data: &[u8],
    ) -> Result<u32>;

    /// Accepts a request, whose number becomes the connection's. Returns the QP's depths.
    fn accept(
        &self,
        request: u32,
        qp: &Self::Qp,
        depths: Depths,
        private_data: &[u8],
    ) -> Result<Depths>;

    /// Rejects a request. This also follows an accept that has failed.
    fn reject(&self, request: u32, private_data: &[u8]) -> Result;
}

/// # Safety
///
/// `start` must be null, or have `length` bytes that do not change during `'a`.
unsafe fn private_data<'a>(start: *const c_void, length: usize) -> &'a [u8] {
    // SAFETY: The caller guarantees the bytes of a pointer that is not null.
    unsafe { ptr::slice_from_raw_parts(start.cast(), length).as_ref() }.unwrap_or_default()
}

/// # Safety
///
/// `parameters` must be those of a running connect or accept.
unsafe fn offer(parameters: &c::iw_cm_conn_param) -> Result<(Depths, &[u8])> {
    let depths = Depths {
        ird: parameters.ird.try_into()?,
        ord: parameters.ord.try_into()?,
    };
    let length = parameters.private_data_len.into();
    // SAFETY: The operation's caller keeps the private data until it returns.
    Ok((depths, unsafe {
        private_data(parameters.private_data, length)
    }))
}

impl<D: IwarpOps> Ops<D> {
    /// Adds [`IwarpOps`]. They are used only on iWARP.
    pub fn iwarp(&mut self) -> &mut Self {
        // SAFETY: `iw_cm` passes these a device of `D`, or the id and the parameters of that operation.
        unsafe {
            self.table.iw_get_qp = Self::iw_get_qp.to_c();
            self.table.iw_create_listen = Self::iw_create_listen.to_c();
            self.table.iw_destroy_listen = Self::iw_destroy_listen.to_c();
            self.table.iw_connect = Self::iw_connect.to_c();
            self.table.iw_accept = Self::iw_accept.to_c();
            self.table.iw_reject = Self::iw_reject.to_c();
        }
        self.table.iw_add_ref = Some(Self::iw_add_ref);
        self.table.iw_rem_ref = Some(Self::iw_rem_ref);
        self.netdevs()
    }

    /// This takes the hold that `iw_cm` is about to ask for, or the QP could be freed in between.
    fn iw_get_qp(Dev(ib): Dev<'_, D>, qpn: c_int) -> *mut c::ib_qp {
        QpHold::find(ib, qpn as u32).map_or(ptr::null_mut(), QpHold::into_raw)
    }

    extern "C" fn iw_add_ref(_: *mut c::ib_qp) {}

    /// # Safety
    ///
    /// `qp` must be a result of [`Ops::iw_get_qp`], for which this has not been called.
    unsafe extern "C" fn iw_rem_ref(qp: *mut c::ib_qp) {
        // SAFETY: `qp` has come from `into_raw`, and is used only this once.
        drop(unsafe { QpHold::<D>::from_raw(qp) });
    }

    fn iw_create_listen(id: CmId<'_, D>, backlog: c_int) -> Result {
        let (device, local) = (&id.ib.device, id.local());
        let (port, _) = id.reserve_port(local.port())?;
        let listen = || device.create_listen(local, id.is_v6_only(), backlog.try_into()?);
        // SAFETY: This is `iw_create_listen`, and returns the result.
        unsafe { device.connections().listen(&id, port, listen) }
    }

    fn iw_destroy_listen(id: CmId<'_, D>) -> Result {
        let (device, number) = (&id.ib.device, id.number());
        device
            .connections()
            .unlisten(number, || device.destroy_listen(number));
        Ok(())
    }

    fn iw_connect(id: CmId<'_, D>, parameters: In<'_, c::iw_cm_conn_param>) -> Result {
        let device = &id.ib.device;
        // SAFETY: These are the parameters of this operation.
        let (depths, data) = unsafe { offer(&parameters) }?;
        let qp = QpHold::find(id.ib, parameters.qpn).ok_or(EINVAL)?;
        // `rdma_cm` has chosen the port without regard to the kernel's own TCP.
        let (port, number) = id
            .reserve_port(id.local().port())
            .or_else(|_| id.reserve_port(0))?;
        let route = id.route(number)?;
        let connect = || device.connect(qp.get(), &route, depths, data);
        // SAFETY: This is `iw_connect`, and returns the result.
        unsafe { device.connections().connect(&id, port, connect) }
    }

    fn iw_accept(id: CmId<'_, D>, parameters: In<'_, c::iw_cm_conn_param>) -> Result {
        let (device, number) = (&id.ib.device, id.number());
        let accept = || {
            // SAFETY: These are the parameters of this operation.
            let (depths, data) = unsafe { offer(&parameters) }?;
            let qp = QpHold::find(id.ib, parameters.qpn).ok_or(EINVAL)?;
            device.accept(number, qp.get(), depths, data)
        };
        // SAFETY: This is `iw_accept`, and returns the result.
        let outcome = unsafe { device.connections().accept(&id, accept) };
        outcome.inspect_err(|_| _ = device.reject(number, &[]))
    }

    fn iw_reject(id: CmId<'_, D>, start: *const c_void, length: u8) -> Result {
        // SAFETY: The operation's caller keeps the private data until it returns.
        let data = unsafe { private_data(start, length.into()) };
        id.ib.device.reject(id.number(), data)
    }
}
