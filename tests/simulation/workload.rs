//! Random requests that a correct program could post. Each goes to the device and to the model.

use vhca_abi::{
    ids::Mkey,
    memory::{Access, WindowType},
    qp::Transport,
    queue::{Segment, SendRequest},
    wqe::{AtomicOperands, Binding, FlushScope, SendFlags, SendOpcode as Op},
};
use vhca_sim::Settings;

use crate::{
    heap::Span,
    model::{Envelope, Message, Work},
    random::Draw,
    tally::work_name,
    world::{Inbox, Queue, World},
};

/// With the smallest MTU, this has more packets than a requester may have in flight.
const HUGE: usize = 300_000;
const WORD: usize = size_of::<u64>();

/// A request in the making.
struct Draft {
    sender: usize,
    route: usize,
    request: SendRequest,
    local: Vec<Span>,
    remote: Option<Span>,
    /// Other memory that is free once it is done.
    frees: Option<Span>,
}

impl World {
    /// Posts up to `count` requests with one doorbell.
    pub fn post_batch(&mut self, sender: usize, count: usize) {
        let depth = self.senders[sender].qp.plan.capacity.send_wqes as usize;
        // Runs of one opcode reach the limits that a mixture does not.
        let favourite = self.rng.one_in(4).then(|| self.any_opcode(sender));
        for _ in 0..count {
            if self.senders[sender].quota > 0 && self.model.senders[sender].len() < depth {
                let opcode = favourite.unwrap_or_else(|| self.any_opcode(sender));
                if let Some(draft) = self.draft(sender, opcode) {
                    self.post(draft);
                }
            }
        }
        self.sim.ring(&mut self.senders[sender].qp).unwrap();
    }

    /// Posts a receive, unless the queue is full.
    pub fn post_receive(&mut self, inbox: usize) {
        let Inbox { queue, owner, depth, entries, longest, header, credit, .. } =
            &mut self.inboxes[inbox];
        let (heap, posted) = (&mut self.model.heap, &mut self.model.inboxes[inbox].posted);
        if posted.len() == *depth {
            return;
        }
        let length = *header + *longest + self.rng.pick(&[0, 0, 1, 100]);
        let list = heap.take_list(&mut self.sim, owner, length, *entries);
        self.last_id += 1;
        match queue {
            Queue::Own(sender) => {
                self.sim.post_recv(&mut self.senders[*sender].qp, self.last_id, &heap.sges(&list))
            }
            Queue::Shared(srq) | Queue::Xrc(srq) => srq.post(self.last_id, &heap.sges(&list)),
        }
        .unwrap();
        posted.insert(self.last_id, list);
        *credit += 1;
    }

    fn any_opcode(&mut self, sender: usize) -> Op {
        let transport = self.senders[sender].qp.plan.transport;
        let opcodes =
            (Op::SEND.0..=Op::INVALIDATE.0).map(Op).chain([Op::SEND, Op::WRITE, Op::READ]);
        self.rng.pick(&opcodes.filter(|&opcode| transport.allows(opcode)).collect::<Vec<_>>())
    }

    /// Returns nothing if `opcode` cannot be posted now.
    fn draft(&mut self, sender: usize, opcode: Op) -> Option<Draft> {
        let route = self.rng.pick(&self.senders[sender].routes);
        if uses_receive(opcode) {
            self.ready_receive(self.model.channels[route].inbox)?;
        }
        self.last_id += 1;
        let request = SendRequest {
            id: self.last_id,
            opcode,
            flags: SendFlags::SIGNALLED.when(self.rng.bool())
                | SendFlags::SOLICITED.when(uses_receive(opcode) && self.rng.one_in(4))
                | SendFlags::FENCE.when(self.rng.one_in(16)),
            immediate: self.rng.u32(..).to_le_bytes(),
            target: self.routes[route].target,
            ..SendRequest::default()
        };
        let mut draft = Draft { sender, route, request, local: vec![], remote: None, frees: None };
        match opcode {
            Op::BIND => self.draft_bind(&mut draft)?,
            Op::INVALIDATE => self.draft_invalidation(&mut draft, sender)?,
            Op::SEND | Op::SEND_IMMEDIATE => self.draft_send(&mut draft),
            Op::SEND_INVALIDATE => {
                self.draft_invalidation(&mut draft, self.senders[sender].peer?)?;
                self.draft_send(&mut draft);
            }
            Op::FLUSH => self.draft_flush(&mut draft),
            _ => self.draft_access(&mut draft),
        }
        Some(draft)
    }

    fn ready_receive(&mut self, inbox: usize) -> Option<()> {
        let lacks_one = |inbox: &Inbox| inbox.is_prompt && inbox.credit <= 0;
        if lacks_one(&self.inboxes[inbox]) {
            self.post_receive(inbox);
        }
        (!lacks_one(&self.inboxes[inbox])).then_some(())
    }

    fn draft_send(&mut self, draft: &mut Draft) {
        let (mtu, channel) = (self.senders[draft.sender].mtu, &self.model.channels[draft.route]);
        let mut longest = self.inboxes[channel.inbox].longest;
        if channel.transport == Transport::UD {
            longest = longest.min(mtu);
            draft.request.remote_key = Mkey(Settings::default().0.qkey.0);
            draft.request.segment = Segment::Datagram(self.routes[draft.route].path);
        }
        let length = self.rng.length(mtu, longest);
        self.take_local(draft, length);
    }

    fn draft_flush(&mut self, draft: &mut Draft) {
        let sge = self.model.heap.sge(self.routes[draft.route].scratch);
        (draft.request.remote_address, draft.request.remote_key) = (sge.address, sge.key);
        let (length, whole) = (sge.length, self.rng.bool().into());
        draft.request.segment =
            Segment::Flush(FlushScope { length, placement: 1, whole, reserved: [0; 10] });
    }

    /// A WRITE, a READ or an atomic.
    fn draft_access(&mut self, draft: &mut Draft) {
        let opcode = draft.request.opcode;
        let remote = self.choose_remote(draft);
        if opcode.has_data() {
            self.take_local(draft, remote.length);
        }
        draft.remote = Some(remote);
        if opcode != Op::READ {
            self.fence_reads(draft, remote);
        }
        if is_on_a_word(opcode) {
            let present =
                u64::from_le_bytes(self.model.heap.expected(&[remote]).try_into().unwrap());
            let (swap_or_add, compare) =
                (self.rng.u64(..), present ^ self.rng.pick(&[0, 0, 1 << 40]));
            draft.request.segment = Segment::Atomic(AtomicOperands { swap_or_add, compare });
        }
    }

    /// Aims at the peer's MW, at the route's scratch memory, or at a span of its own.
    fn choose_remote(&mut self, draft: &mut Draft) -> Span {
        let (sender, channel) = (&self.senders[draft.sender], &self.model.channels[draft.route]);
        let (mtu, is_atomic) = (sender.mtu, is_on_a_word(draft.request.opcode));
        let mw = sender.peer.filter(|&peer| self.is_mw_settled(peer)).and_then(|peer| {
            let mw = &self.senders[peer].mw;
            mw.bound.map(|(span, address)| (span, address, mw.key))
        });
        let with_mr_key = |world: &Self, span| {
            let sge = world.model.heap.sge(span);
            (span, sge.address, sge.key)
        };
        let (area, address, key) = match mw {
            Some(mw) if self.rng.bool() => {
                self.tally.add("accesses through MWs", 1);
                mw
            }
            _ if channel.transport.is_reliable() && self.rng.bool() => {
                with_mr_key(self, self.routes[draft.route].scratch)
            }
            _ => {
                let longest = match self.rng.u32(..1000) {
                    0 => HUGE,
                    1..50 => 20_000,
                    _ => 4 * mtu,
                };
                let (length, alignment) = if is_atomic {
                    (WORD, WORD as u64)
                } else {
                    (self.rng.length(mtu, longest), 1)
                };
                let owner = &self.inboxes[channel.inbox].owner;
                draft.frees = Some(self.model.heap.take(&mut self.sim, owner, length, alignment));
                with_mr_key(self, draft.frees.unwrap())
            }
        };
        let (offset, length) = if draft.frees.is_some() {
            (0, area.length)
        } else if is_atomic {
            (WORD * self.rng.usize(..area.length / WORD), WORD)
        } else {
            let length = self.rng.length(mtu, area.length);
            (self.rng.usize(..=area.length - length), length)
        };
        (draft.request.remote_address, draft.request.remote_key) = (address + offset as u64, key);
        area.part(offset, length)
    }

    /// Without a fence, a READ may see what a later request does to its memory or its key.
    fn fence_reads(&mut self, draft: &mut Draft, span: Span) {
        if self.model.users(draft.sender, span).any(|work| work.opcode == Op::READ) {
            draft.request.flags = draft.request.flags | SendFlags::FENCE;
            self.tally.add("needed fences", 1);
        }
    }

    fn take_local(&mut self, draft: &mut Draft, length: usize) {
        let qp = &self.senders[draft.sender].qp;
        let entries = qp.plan.capacity.send_sges;
        draft.local = self.model.heap.take_list(&mut self.sim, &qp.context, length, entries);
    }

    fn draft_bind(&mut self, draft: &mut Draft) -> Option<()> {
        let mw = &self.senders[draft.sender].mw;
        let window_type = mw.window_type;
        let is_free = window_type == WindowType::ONE || mw.bound.is_none();
        (is_free && self.may_change_mw(draft.sender, draft.sender)).then_some(())?;
        let sender = &mut self.senders[draft.sender];
        let length = self.rng.usize(WORD..3000);
        let span = self.model.heap.take(&mut self.sim, &sender.qp.context, length, WORD as u64);
        let (sge, mw) = (self.model.heap.sge(span), &mut sender.mw);
        let zero_based = window_type == WindowType::TWO && self.rng.bool();
        let old = mw.bound.replace((span, if zero_based { 0 } else { sge.address }));
        (mw.key, mw.change) = (mw.key.next(), Some((draft.sender, draft.request.id)));
        draft.frees = old.map(|(span, _)| span);
        (draft.request.remote_key, draft.request.remote_address) = (mw.key, sge.address);
        draft.request.segment = Segment::Bind(Binding {
            length: length as u64,
            region: sge.key,
            access: Access::REMOTE,
            window_type,
            zero_based: zero_based.into(),
            reserved: 0,
        });
        Some(())
    }

    /// Invalidates the MW of the sender `owner`.
    fn draft_invalidation(&mut self, draft: &mut Draft, owner: usize) -> Option<()> {
        let is_type_two = self.senders[owner].mw.window_type == WindowType::TWO;
        (is_type_two && self.may_change_mw(draft.sender, owner)).then_some(())?;
        let mw = &mut self.senders[owner].mw;
        let (span, _) = mw.bound.take()?;
        mw.change = Some((draft.sender, draft.request.id));
        (draft.request.remote_key, draft.frees) = (mw.key, Some(span));
        self.fence_reads(draft, span);
        Some(())
    }

    /// A send queue keeps its own requests in order, but must wait for those of the other end.
    fn may_change_mw(&self, sender: usize, owner: usize) -> bool {
        let mw = &self.senders[owner].mw;
        let user = self.senders[owner].peer.filter(|&user| user != sender);
        let is_in_use = user
            .zip(mw.bound)
            .is_some_and(|(user, (span, _))| self.model.users(user, span).next().is_some());
        !is_in_use && (self.is_mw_settled(owner) || mw.change.unwrap().0 == sender)
    }

    fn is_mw_settled(&self, owner: usize) -> bool {
        self.senders[owner].mw.change.is_none_or(|(sender, id)| {
            self.model.senders[sender].front().is_none_or(|oldest| oldest.id > id)
        })
    }

    fn post(&mut self, mut draft: Draft) {
        let (sender, queue) = (&mut self.senders[draft.sender], &self.model.senders[draft.sender]);
        let (capacity, request) = (sender.qp.plan.capacity, &mut draft.request);
        sender.quota -= 1;
        // Only a CQE frees places in the queue, or shows that the last request is done.
        let is_needed = sender.quota == 0 || queue.len() + 1 == capacity.send_wqes as usize;
        request.flags = request.flags | SendFlags::SIGNALLED.when(is_needed);
        let bytes = self.model.heap.expected(&draft.local);
        let is_inline = !request.opcode.is_rd_atomic()
            && !request.opcode.is_local()
            && bytes.len() <= capacity.inline as usize
            && self.rng.bool();
        if is_inline {
            sender.qp.send.post_inline(request, bytes.chunks(self.rng.usize(1..500))).unwrap();
        } else {
            sender.qp.send.post(request, &self.model.heap.sges(&draft.local)).unwrap();
        }
        self.tally.add("inline WQEs", is_inline.into());
        self.tally.add(&work_name(sender.qp.plan.transport, request.opcode), 1);
        self.tell_model(draft, bytes);
    }

    fn tell_model(&mut self, draft: Draft, bytes: Vec<u8>) {
        let Draft { sender, route, request, mut local, mut remote, mut frees } = draft;
        let SendRequest { id, opcode, flags, .. } = request;
        let (model, length) = (&mut self.model, bytes.len());
        let target = remote.take_if(|_| !model.channels[route].transport.is_reliable());
        if let Some(target) = target {
            model.unreliable_writes.push((target, bytes.clone()));
            frees = None;
        } else if let Some(remote) = remote {
            let operands = match request.segment {
                Segment::Atomic(operands) => operands,
                _ => AtomicOperands::default(),
            };
            model.access(opcode, &local, remote, operands);
        }
        if uses_receive(opcode) {
            let channel = &mut model.channels[route];
            let envelope = Envelope::of(&request, length, channel);
            channel.messages.push(Message { id, envelope, bytes, target, arrivals: 0 });
            self.inboxes[channel.inbox].credit -= 1;
        }
        local.extend(frees);
        let signalled = flags.contains(SendFlags::SIGNALLED);
        model.senders[sender].push_back(Work {
            id,
            opcode,
            signalled,
            length,
            remote,
            buffers: local,
        });
    }
}

fn uses_receive(opcode: Op) -> bool {
    matches!(opcode, Op::SEND | Op::SEND_IMMEDIATE | Op::SEND_INVALIDATE | Op::WRITE_IMMEDIATE)
}

fn is_on_a_word(opcode: Op) -> bool {
    opcode.is_atomic() || opcode == Op::ATOMIC_WRITE
}
