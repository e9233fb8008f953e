//! The watches on sockets, and how often to ask about them when no ring says.
//!
//! A watch usually gives one notice, so that a busy socket does not wake anything for each packet. A
//! *lasting* one gives a notice whenever its socket has input, which spares a crowd of sockets a system
//! call each.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::Timespec;

use super::driver::{Interest, Notice, Token};

const EVENTS: usize = 512;
const LASTING: EventFlags = EventFlags::IN;
/// A wait of this many turns is longer than a round trip over shared memory.
const LONG_WAIT: u32 = 64;

/// What else a turn does, and so what a system call for the quiet sockets would delay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Load {
    None,
    /// It reads busy sockets, which takes system calls anyway.
    Reading,
    /// Nothing moves, and the next message may come over TCP or another transport.
    WaitingOnAll,
    /// It serves transports that need no system call.
    Elsewhere,
}

pub(super) struct Epoll {
    set: OwnedFd,
    /// What each slot is being watched for, since epoll keeps one entry for both directions.
    watched: Vec<EventFlags>,
    /// How many of those watches last, and whether one gave a notice in the latest collection.
    lasting: usize,
    may_repeat: bool,
    /// Watches that could not be set. They end at once, so that the socket is simply tried again.
    failed: Vec<Notice>,
    /// The turns since the last collection, and how many of the latest were [`Load::WaitingOnAll`].
    turns: u32,
    waited: u32,
    calls: u64,
}

impl Epoll {
    pub fn new() -> io::Result<Epoll> {
        Ok(Epoll {
            set: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            watched: Vec::new(),
            lasting: 0,
            may_repeat: false,
            failed: Vec::new(),
            turns: 0,
            waited: 0,
            calls: 0,
        })
    }

    pub fn system_calls(&self) -> u64 {
        self.calls
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }

    #[inline(always)]
    pub fn is_due(&mut self, load: Load) -> bool {
        let (period, waited) = match load {
            Load::None => (1, 0),
            Load::Reading => (4, 0),
            Load::WaitingOnAll => (1024, self.waited + 1),
            Load::Elsewhere => (1024, 0),
        };
        (self.turns, self.waited) = (self.turns + 1, waited);
        self.turns >= period || waited >= LONG_WAIT
    }

    /// Whether there may be notices that nothing has rung for. Input that is left unread, such as the end
    /// of a stream, does not ring twice.
    #[inline(always)]
    pub fn has_silent_notices(&self) -> bool {
        !self.failed.is_empty() | self.may_repeat
    }

    pub fn collect(&mut self, notices: &mut Vec<Notice>) {
        (self.turns, self.waited, self.may_repeat) = (0, 0, false);
        notices.append(&mut self.failed);
        // All of them, or a deadline could pass over a dial that has long been answered. The kernel
        // reports the lasting ones again only after the rest.
        let mut repeats = 0;
        while self.collect_batch(notices, &mut repeats) == EVENTS && repeats <= self.lasting {}
    }

    /// Returns how many sockets were ready.
    fn collect_batch(&mut self, notices: &mut Vec<Notice>, repeats: &mut usize) -> usize {
        self.calls += 1;
        let mut events = [MaybeUninit::uninit(); EVENTS];
        let Ok((events, _)) = epoll::wait(&self.set, &mut events, Some(&Timespec::default()))
        else {
            return 0;
        };
        for event in &*events {
            let data = event.data.u64();
            let token = Token {
                slot: data as u32,
                generation: (data >> 32) as u16,
            };
            if self.is_lasting(token.slot) {
                (*repeats, self.may_repeat) = (*repeats + 1, true);
                notices.push(Notice(token, Interest::Read));
                continue;
            }
            let watched =
                std::mem::replace(&mut self.watched[token.slot as usize], EventFlags::empty());
            for (flag, interest) in [
                (EventFlags::IN, Interest::Read),
                (EventFlags::OUT, Interest::Write),
            ] {
                notices.extend(watched.contains(flag).then_some(Notice(token, interest)));
            }
        }
        events.len()
    }

    #[inline(always)]
    pub fn is_lasting(&self, slot: u32) -> bool {
        self.watched.get(slot as usize) == Some(&LASTING)
    }

    /// A lasting watch is only for reading. It ends with the first notice if another interest joins it.
    pub fn watch(&mut self, token: Token, fd: BorrowedFd<'_>, interest: Interest, lasts: bool) {
        let slot = token.slot as usize;
        (self.watched).resize(self.watched.len().max(slot + 1), EventFlags::empty());
        let wanted = match (interest, self.watched[slot]) {
            (Interest::Read, LASTING) => return,
            (Interest::Read, watched) if lasts && watched.is_empty() => LASTING,
            (Interest::Read, watched) => watched | EventFlags::IN | EventFlags::ONESHOT,
            (Interest::Write, watched) => watched | EventFlags::OUT | EventFlags::ONESHOT,
        };
        self.calls += 1;
        let data = EventData::new_u64(u64::from(token.generation) << 32 | u64::from(token.slot));
        match epoll::modify(&self.set, fd, data, wanted)
            .or_else(|_| epoll::add(&self.set, fd, data, wanted))
        {
            Ok(()) => self.set_watched(token.slot, wanted),
            Err(_) => self.failed.push(Notice(token, interest)),
        }
    }

    pub fn forget(&mut self, token: Token, fd: BorrowedFd<'_>) {
        if (token.slot as usize) < self.watched.len() {
            self.set_watched(token.slot, EventFlags::empty());
            self.calls += 1;
            // It fails only if the socket was never watched.
            let _ = epoll::delete(&self.set, fd);
        }
    }

    fn set_watched(&mut self, slot: u32, flags: EventFlags) {
        self.lasting =
            self.lasting + usize::from(flags == LASTING) - usize::from(self.is_lasting(slot));
        self.watched[slot as usize] = flags;
    }
}
