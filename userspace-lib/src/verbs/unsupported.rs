//! The verbs for objects that the device does not have. libibverbs would refuse them in silence.

use std::ffi::c_int;

use super::verb::Verb;
use crate::sys::ffi::{c, Errno};

macro_rules! refuse {
    ($($name:ident($first:ident: $($type:ident),+) -> $result:ty = $finish:ident($context:expr, $lacks:literal);)+) => {$(
        refuse!(@one $name, $first, [$($type),+], $result, $finish, $context, $lacks);
    )+};
    (@one $name:ident, $first:ident, [$type:ident $(, $other:ident)*], $result:ty, $finish:ident, $context:expr, $lacks:literal) => {
        pub(crate) unsafe extern "C" fn $name($first: *mut c::$type $(, _: *mut c::$other)*) -> $result {
            // SAFETY: libibverbs found this verb through its first argument, whose context is open.
            let verb = unsafe { Verb::new($context, concat!("ibv_", stringify!($name))) };
            verb.$finish(Err(Errno::UNSUPPORTED.because(concat!("the device has no ", $lacks))))
        }
    };
}

refuse! {
    alloc_null_mr(pd: ibv_pd) -> *mut c::ibv_mr = pointer((*pd).context, "null MR");
    create_counters(context: ibv_context, ibv_counters_init_attr) -> *mut c::ibv_counters = pointer(context, "flow counters");
    create_flow(qp: ibv_qp, ibv_flow_attr) -> *mut c::ibv_flow = pointer((*qp).context, "flow steering");
    create_wq(context: ibv_context, ibv_wq_init_attr) -> *mut c::ibv_wq = pointer(context, "WQs for RSS");
    modify_qp_rate_limit(qp: ibv_qp, ibv_qp_rate_limit_attr) -> c_int = status((*qp).context, "packet pacing");
}
