// SPDX-License-Identifier: GPL-2.0

//! iWARP: the commands for listeners and connections, and passing on their events.

use core::net::SocketAddr;

use kernel::prelude::*;
use rdma::{ConnectRequest, Connections, Depths, IwarpOps, Route};

use crate::{
    abi::{
        command::{
            Accept, CmEvent, CmEventKind, Connect, Listen, Offer, ReadDepths, Reject, TakeCmEvent,
            Unlisten,
        },
        ids::{ConnectionNumber, ListenerNumber, Mac},
        ring::WORD_BYTES,
    },
    hw::DmaMemory,
    verbs::{Vhca, MAILBOX_BYTES},
};

const MAILBOX_WORDS: usize = MAILBOX_BYTES / WORD_BYTES;

impl From<ReadDepths> for Depths {
    fn from(ReadDepths { ird, ord }: ReadDepths) -> Self {
        Self { ird, ord }
    }
}

impl Vhca<'_> {
    /// Passes on the device's CM events until none is left.
    pub(crate) fn serve_cm_events(&self) {
        let mailbox = self.cm_mailbox.lock();
        let command = TakeCmEvent {
            private_data: mailbox.address(),
        };
        // `iw_cm` would wait for ever for an event that is lost, so a failure stops the device.
        let take = || self.hca.commands.insist(&command);
        while let Some(event) = take().filter(|event| event.kind != CmEventKind::NONE) {
            let words = mailbox.read::<MAILBOX_WORDS>();
            self.report(&event, &words.as_bytes()[..event.private_length.into()]);
        }
    }

    fn report(&self, event: &CmEvent, private_data: &[u8]) {
        let (connections, number) = (&self.connections, event.connection.0);
        let depths = event.depths.into();
        match event.kind {
            CmEventKind::REQUEST => {
                let request = ConnectRequest {
                    number,
                    local: event.local.into(),
                    remote: event.remote.into(),
                    depths,
                    private_data,
                };
                if connections.request(event.listener.0, request).is_err() {
                    self.reject(number, &[]).ok();
                }
            }
            CmEventKind::ESTABLISHED => connections.established(number, depths, private_data),
            CmEventKind::REFUSED => connections.failed(number, ECONNREFUSED, private_data),
            CmEventKind::TIMED_OUT => connections.failed(number, ETIMEDOUT, &[]),
            CmEventKind::FAILED => connections.failed(number, ECONNABORTED, &[]),
            CmEventKind::CLOSED => connections.closed(number),
            // A later device may have more kinds of event.
            _ => {}
        }
    }

    /// Calls `run` with an offer, whose private data stays mapped until that returns.
    fn with_offer<T>(
        &self,
        Depths { ird, ord }: Depths,
        private_data: &[u8],
        run: impl FnOnce(Offer) -> Result<T>,
    ) -> Result<T> {
        let private_length = private_data.len().try_into()?;
        let mut words = [0u64; MAILBOX_WORDS];
        private_data
            .write_to_prefix(words.as_mut_bytes())
            .map_err(|_| EINVAL)?;
        let mailbox = DmaMemory::new(self.hca.function, MAILBOX_BYTES)?;
        mailbox.write(words);
        run(Offer {
            private_data: mailbox.address(),
            private_length,
            depths: ReadDepths { ird, ord },
            reserved: [0; 5],
        })
    }
}

impl IwarpOps for Vhca<'_> {
    fn connections(&self) -> &Connections {
        &self.connections
    }

    fn create_listen(&self, local: SocketAddr, is_v6_only: bool, backlog: u32) -> Result<u32> {
        let listening = self.hca.commands.run(&Listen {
            local: local.into(),
            backlog: backlog.try_into().unwrap_or(u16::MAX).max(1),
            is_v6_only: is_v6_only.into(),
            reserved: [0; 3],
        })?;
        Ok(listening.listener.0)
    }

    /// A device that refuses would go on taking the segments for a port that the kernel has back.
    fn destroy_listen(&self, listener: u32) {
        self.hca.commands.insist(&Unlisten {
            listener: ListenerNumber(listener),
            reserved: 0,
        });
    }

    fn connect(
        &self,
        qp: &Self::Qp,
        route: &Route,
        depths: Depths,
        private_data: &[u8],
    ) -> Result<u32> {
        let connecting = self.with_offer(depths, private_data, |offer| {
            self.hca.commands.run(&Connect {
                offer,
                qp: qp.number,
                port: route.port,
                local: route.local.into(),
                remote: route.remote.into(),
                next_hop: Mac(route.next_hop),
                vlan: route.vlan,
                reserved: 0,
            })
        })?;
        Ok(connecting.connection.0)
    }

    fn accept(
        &self,
        request: u32,
        qp: &Self::Qp,
        depths: Depths,
        private_data: &[u8],
    ) -> Result<Depths> {
        let accepted = self.with_offer(depths, private_data, |offer| {
            self.hca.commands.run(&Accept {
                offer,
                qp: qp.number,
                connection: ConnectionNumber(request),
            })
        })?;
        Ok(accepted.depths.into())
    }

    fn reject(&self, request: u32, private_data: &[u8]) -> Result {
        self.with_offer(Depths::default(), private_data, |offer| {
            self.hca.commands.run(&Reject {
                offer,
                connection: ConnectionNumber(request),
                reserved: 0,
            })
        })
    }
}
