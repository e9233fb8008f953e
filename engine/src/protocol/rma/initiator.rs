//! Starting puts, gets and atomics.

use crate::memory::{Mapping, SegmentName};
use crate::operation::flag;
use crate::protocol::Core;
use crate::protocol::frame::{Frame, Place};
use crate::protocol::link::REQUEST_WINDOW;
use crate::protocol::ops::{State, mark};
use crate::protocol::peers::PeerState;
use crate::protocol::transmit::{emit, emit_with};
use crate::wire::{LaneId, Wire};
use crate::{Kind, Level, OpId, Operation, Transport};

impl PeerState {
    /// Does a put or get as a copy to or from a mapped region, if it can.
    #[inline(always)]
    pub(in crate::protocol) fn access_mapped(&mut self, operation: &mut Operation) -> bool {
        let Some(Some(window)) = self.link.windows.get(&operation.tag) else {
            return false;
        };
        let done = match operation.kind {
            Kind::Put => {
                !operation.has(flag::DATA) && window.put(operation.mask, &operation.memory)
            }
            Kind::Get => window.get(operation.mask, &mut operation.memory),
            _ => false,
        };
        if operation.kind == Kind::Put && operation.level > Level::Reusable {
            Mapping::settle();
        }
        self.traffic.rma_started += u64::from(done);
        self.traffic.rma_mapped += u64::from(done);
        done
    }
}

impl Core {
    pub(in crate::protocol) fn start_access(
        &mut self,
        wire: &mut impl Wire,
        index: u32,
        link: LaneId,
        id: OpId,
    ) -> bool {
        let (peer, request) = (&mut self.peers[index], &mut self.ops[id.slot()].request);
        if request.has(flag::MAPPABLE) && link.transport == Transport::Shm {
            if peer.access_mapped(request) {
                self.complete(id.slot());
                return true;
            }
            let key = request.tag;
            if !peer.link.windows.contains_key(&key) && emit(wire, link, Frame::Resolve { key }) {
                peer.link
                    .windows
                    .retain(|_, window| window.as_ref().is_none_or(Mapping::is_open));
                peer.link.windows.insert(key, None);
                self.steps += 1;
            }
        }
        let len = request.memory.len();
        let whole = match request.kind {
            Kind::Put => len <= peer.link.limits.copied,
            kind => kind == Kind::Atomic,
        };
        let started = if whole {
            self.write_whole(wire, index, link, id)
        } else {
            self.request(wire, index, link, id)
        };
        if started {
            let traffic = &mut self.peers[index].traffic;
            traffic.rma_started += 1;
            traffic.rma_bytes += len as u64;
        }
        started
    }

    /// A put or atomic that is one frame, and needs no reply but the count.
    fn write_whole(&mut self, wire: &mut impl Wire, index: u32, link: LaneId, id: OpId) -> bool {
        let request = &self.ops[id.slot()].request;
        let (place, ack) = (
            Place {
                key: request.tag,
                offset: request.mask,
            },
            request.level > Level::Reusable,
        );
        let (memory, len) = (&request.memory, request.memory.len());
        let sent = match request.kind {
            Kind::Put => emit_with(
                wire,
                link,
                Frame::Put {
                    place,
                    data: request.side_data(),
                    ack,
                },
                memory,
                0,
                len,
            ),
            _ => {
                let frame = Frame::Atomic {
                    place,
                    arithmetic: request.arithmetic,
                    fetch: None,
                    ack,
                };
                emit_with(wire, link, frame, memory, 0, len)
            }
        };
        if sent {
            self.number(index, id, ack);
        }
        sent
    }

    /// A get, a fetching atomic or a large put, for which the target keeps state.
    fn request(&mut self, wire: &mut impl Wire, index: u32, link: LaneId, id: OpId) -> bool {
        if self.peers[index].link.ledger.requests() >= REQUEST_WINDOW {
            return false;
        }
        self.copy_if_injected(id.slot());
        let (state, op) = (&mut self.peers[index].link, &mut self.ops[id.slot()]);
        let request = &op.request;
        let (place, len) = (
            Place {
                key: request.tag,
                offset: request.mask,
            },
            op.len as u64,
        );
        let (kind, large) = (request.kind, op.len > state.limits.copied);
        let (frame, payload) = match kind {
            Kind::Put => (
                Frame::PutOffer {
                    place,
                    id: id.0,
                    len,
                    data: request.side_data(),
                },
                0,
            ),
            Kind::Get => (
                Frame::Get {
                    place,
                    id: id.0,
                    len,
                    direct: large,
                },
                0,
            ),
            _ => (
                Frame::Atomic {
                    place,
                    arithmetic: request.arithmetic,
                    fetch: Some(id.0),
                    ack: false,
                },
                op.len,
            ),
        };
        if !emit_with(wire, link, frame, &request.memory, 0, payload) {
            return false;
        }
        let ledger = &mut state.ledger;
        if kind != Kind::Get {
            ledger.sent += 1;
            ledger.last_write = ledger.sent;
        }
        if kind == Kind::Put {
            ledger.large_puts.push_back((ledger.sent, id));
            self.begin_transfer(id, State::Waiting);
            return true;
        }
        if kind == Kind::FetchAtomic {
            op.len = request
                .arithmetic
                .0
                .target_len(request.arithmetic.1, op.len)
                .unwrap_or(0);
        }
        ledger.reads += 1;
        state.expects_data |= large;
        op.marks |= mark::REQUEST;
        self.begin_transfer(id, State::Receiving);
        true
    }

    pub(in crate::protocol) fn on_window(
        &mut self,
        index: u32,
        key: u64,
        name: Option<SegmentName>,
    ) {
        let windows = &mut self.peers[index].link.windows;
        match (windows.get_mut(&key), name) {
            (Some(window), Some(name)) => *window = Mapping::open(name),
            // The region is gone, and so keeping its key would only grow the map.
            (Some(_), None) => drop(windows.remove(&key)),
            (None, _) => {}
        }
    }
}
