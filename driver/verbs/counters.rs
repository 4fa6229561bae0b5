// SPDX-License-Identifier: GPL-2.0

//! The counters in `hw_counters`: the device's own, and those that dashboards know from mlx5.

use kernel::prelude::*;
use rdma::CounterName;

use crate::{
    abi::command::{DeviceCounters, QueryCounters, QueryQueueCounters, QueueCounters},
    hw::Commands,
};

/// Names each field of each structure, in order, as it is named there, and then the rest.
macro_rules! counter_names {
    ($($reply:ident { $($field:ident)+ })+; $($rest:ident)+) => {{
        $(let _each_is_named = |$reply { $($field: _),+ }: $reply| ();)+
        &[
            $($(CounterName::new(kernel::c_str!(stringify!($field))),)+)+
            $(CounterName::new(kernel::c_str!(stringify!($rest))),)+
        ]
    }};
}

/// The last ones are always zero, since the device has no DC transport and no congestion control.
pub(super) const NAMES: &[CounterName] = counter_names!(
    DeviceCounters {
        cache_misses wakes timeouts resent_packets duplicate_requests out_of_sequence naks_sent
        naks_received rnr_naks_sent rnr_naks_received no_receive failed_wqes flushed_wqes cq_overruns
        page_faults page_invalidations
    }
    QueueCounters {
        rx_write_requests rx_read_requests rx_atomic_requests out_of_buffer duplicate_request
        rnr_nak_retry_err packet_seq_err implied_nak_seq_err local_ack_timeout_err
        resp_local_length_error resp_cqe_error req_cqe_error req_remote_invalid_request
        req_remote_access_errors resp_remote_access_errors resp_cqe_flush_error req_cqe_flush_error
        req_transport_retries_exceeded req_rnr_retries_exceeded rx_icrc_encapsulated
    };
    rx_dct_connect np_cnp_sent np_ecn_marked_roce_packets rp_cnp_handled rp_cnp_ignored
    roce_adp_retrans roce_adp_retrans_to roce_slow_restart roce_slow_restart_cnps
    roce_slow_restart_trans
);

/// Fills in a value for each of [`NAMES`].
pub(super) fn read(commands: &Commands<'_>, values: &mut [u64]) -> Result {
    let own = commands.run(&QueryCounters::default())?;
    let queues = commands.run(&QueryQueueCounters::default())?;
    values.fill(0);
    let (first, rest) = values.as_mut_bytes().split_at_mut(size_of_val(&own));
    own.write_to(first).map_err(|_| EINVAL)?;
    queues.write_to_prefix(rest).map_err(|_| EINVAL)
}
