//! Sends and receives, tagged and untagged.

use std::ffi::c_void;

use spinwire::{Operation, Tag};

use super::State;
use super::post::{Call, Context, Descriptor, Descriptors, Local, calls};
use super::state::RX;
use crate::boundary::required;
use crate::error::{Errno, Result};
use crate::sys::*;

/// A tag and the bits of it that a receive ignores, or `None` for an untagged message.
type Pattern = Option<(u64, u64)>;

#[inline(always)]
fn kind(tagged: bool, side: u64) -> u64 {
    side | if tagged { FI_TAGGED } else { FI_MSG }
}

#[inline(always)]
fn matching(operation: Operation, pattern: Pattern) -> Operation {
    match pattern {
        Some((_, ignored)) => operation.ignore(ignored),
        None => operation.untagged(),
    }
}

impl State {
    #[inline(always)]
    fn send(&mut self, local: Local, tag: Option<u64>, call: Call) -> Result {
        self.transmit(
            kind(tag.is_some(), FI_SEND),
            call,
            local.len,
            #[inline(always)]
            |peer| match tag {
                Some(tag) => Operation::send(peer, Tag(tag), local.memory()),
                None => Operation::send(peer, Tag(0), local.memory()).untagged(),
            },
        )
    }

    #[inline(always)]
    fn receive(&mut self, local: Local, pattern: Pattern, call: Call) -> Result {
        let flags = self.flags(RX, call.flags)?;
        let kind = kind(pattern.is_some(), FI_RECV) | flags & FI_COMPLETION;
        let special = match pattern {
            Some(_) => FI_PEEK | FI_CLAIM | FI_DISCARD,
            None => FI_MULTI_RECV,
        };
        self.make_room();
        if flags & special != 0 {
            std::hint::cold_path();
            return self.receive_specially(
                local,
                pattern,
                call,
                kind,
                flags & (special | NO_CONNECT),
            );
        }
        let (from, tag) = (
            self.wanted_source(call.address)?,
            pattern.unwrap_or_default().0,
        );
        let operation = matching(Operation::receive(from, Tag(tag), local.memory()), pattern);
        self.post(operation, call.context, kind, flags, local.start.addr())
    }

    /// Peeks, claims, discards, and buffers for many messages.
    #[inline(never)]
    fn receive_specially(
        &mut self,
        local: Local,
        pattern: Pattern,
        call: Call,
        mut kind: u64,
        flags: u64,
    ) -> Result {
        let tag = Tag(pattern.unwrap_or_default().0);
        let uses_claim = flags & (FI_PEEK | FI_MULTI_RECV) == 0;
        let operation = if uses_claim {
            // Only the context names a claimed message: callers give any address and tag.
            let claim = self
                .claims
                .get(&call.context)
                .filter(|_| flags & FI_CLAIM != 0);
            let claim = *claim.ok_or(Errno::INVALID)?;
            if flags & FI_DISCARD == 0 {
                Operation::receive_claimed(claim, local.memory())
            } else {
                kind |= FI_PEEK;
                Operation::discard(claim)
            }
        } else {
            let from = self.wanted_source(call.address)?;
            kind |= flags & (FI_PEEK | FI_DISCARD | FI_MULTI_RECV);
            let operation = match flags & !NO_CONNECT {
                FI_MULTI_RECV => {
                    Operation::receive_many(from, tag, local.memory(), self.options.least_room)
                }
                FI_PEEK => Operation::peek(from, tag),
                _ => Operation::claim(from, tag),
            };
            matching(operation, pattern)
        };
        // A peek places no data, which a null buffer in its entry says.
        let buffer = if kind & FI_PEEK != 0 {
            0
        } else {
            local.start.addr()
        };
        self.post(operation, call.context, kind, flags, buffer)?;
        if uses_claim {
            self.claims.remove(&call.context);
        } else if flags & FI_PEEK != 0 {
            // The claim is recorded, or the message dropped, before the application can ask.
            self.reap();
        }
        Ok(())
    }
}

pub(super) static UNTAGGED: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    senddata: Some(senddata),
    injectdata: Some(injectdata),
};

calls! { state;
    fn recv(start: *mut c_void, len: usize, _: Descriptor, from: fi_addr_t, context: Context) {
        state.receive(Local::one(start, len), None, Call::plain(from, context))
    }
    fn recvv(parts: *const iovec, _: Descriptors, count: usize, from: fi_addr_t, context: Context) {
        state.receive(Local::many(parts, count)?, None, Call::plain(from, context))
    }
    fn recvmsg(message: *const fi_msg, flags: u64) {
        let it = required(message)?;
        Errno::BAD_FLAGS.unless(flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) == 0)?;
        Errno::INVALID.unless(flags & FI_MULTI_RECV == 0 || it.iov_count == 1)?;
        let call = Call::given(it.addr, it.context, 0, flags);
        state.receive(Local::many(it.msg_iov, it.iov_count)?, None, call)
    }
    fn send(start: *const c_void, len: usize, _: Descriptor, to: fi_addr_t, context: Context) {
        state.send(Local::one(start, len), None, Call::plain(to, context))
    }
    fn sendv(parts: *const iovec, _: Descriptors, count: usize, to: fi_addr_t, context: Context) {
        state.send(Local::many(parts, count)?, None, Call::plain(to, context))
    }
    fn sendmsg(message: *const fi_msg, flags: u64) {
        let it = required(message)?;
        let call = Call::given(it.addr, it.context, it.data, flags);
        state.send(Local::many(it.msg_iov, it.iov_count)?, None, call)
    }
    fn inject(start: *const c_void, len: usize, to: fi_addr_t) {
        state.send(Local::one(start, len), None, Call::inject(to))
    }
    fn senddata(
        start: *const c_void, len: usize, _: Descriptor, data: u64, to: fi_addr_t, context: Context,
    ) {
        state.send(Local::one(start, len), None, Call::plain(to, context).data(data))
    }
    fn injectdata(start: *const c_void, len: usize, data: u64, to: fi_addr_t) {
        state.send(Local::one(start, len), None, Call::inject(to).data(data))
    }
}

pub(super) static TAGGED: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(trecv),
    recvv: Some(trecvv),
    recvmsg: Some(trecvmsg),
    send: Some(tsend),
    sendv: Some(tsendv),
    sendmsg: Some(tsendmsg),
    inject: Some(tinject),
    senddata: Some(tsenddata),
    injectdata: Some(tinjectdata),
};

calls! { state;
    fn trecv(
        start: *mut c_void, len: usize, _: Descriptor, from: fi_addr_t, tag: u64, ignored: u64,
        context: Context,
    ) {
        state.receive(Local::one(start, len), Some((tag, ignored)), Call::plain(from, context))
    }
    fn trecvv(
        parts: *const iovec, _: Descriptors, count: usize, from: fi_addr_t, tag: u64, ignored: u64,
        context: Context,
    ) {
        state.receive(Local::many(parts, count)?, Some((tag, ignored)), Call::plain(from, context))
    }
    fn trecvmsg(message: *const fi_msg_tagged, flags: u64) {
        let it = required(message)?;
        Errno::BAD_FLAGS.unless(flags & FI_MULTI_RECV == 0)?;
        // With a peek or a discard the buffer fields are not read, so they need not be set.
        let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { it.iov_count } else { 0 };
        let call = Call::given(it.addr, it.context, 0, flags);
        state.receive(Local::many(it.msg_iov, count)?, Some((it.tag, it.ignore)), call)
    }
    fn tsend(
        start: *const c_void, len: usize, _: Descriptor, to: fi_addr_t, tag: u64, context: Context,
    ) {
        state.send(Local::one(start, len), Some(tag), Call::plain(to, context))
    }
    fn tsendv(
        parts: *const iovec, _: Descriptors, count: usize, to: fi_addr_t, tag: u64, context: Context,
    ) {
        state.send(Local::many(parts, count)?, Some(tag), Call::plain(to, context))
    }
    fn tsendmsg(message: *const fi_msg_tagged, flags: u64) {
        let it = required(message)?;
        let call = Call::given(it.addr, it.context, it.data, flags);
        state.send(Local::many(it.msg_iov, it.iov_count)?, Some(it.tag), call)
    }
    fn tinject(start: *const c_void, len: usize, to: fi_addr_t, tag: u64) {
        state.send(Local::one(start, len), Some(tag), Call::inject(to))
    }
    fn tsenddata(
        start: *const c_void, len: usize, _: Descriptor, data: u64, to: fi_addr_t, tag: u64,
        context: Context,
    ) {
        state.send(Local::one(start, len), Some(tag), Call::plain(to, context).data(data))
    }
    fn tinjectdata(start: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64) {
        state.send(Local::one(start, len), Some(tag), Call::inject(to).data(data))
    }
}
