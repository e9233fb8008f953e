//! The watches on sockets, and how often to ask about them when no ring says.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::Timespec;

use super::driver::{Interest, Notice, Token};

const EVENTS: usize = 64;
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
    /// Watches that could not be set. They end at once, so that the socket is simply tried again.
    failed: Vec<Notice>,
    /// The turns since the last collection, and how many of the latest were [`Load::WaitingOnAll`].
    turns: u32,
    waited: u32,
}

impl Epoll {
    pub fn new() -> io::Result<Epoll> {
        Ok(Epoll {
            set: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            watched: Vec::new(),
            failed: Vec::new(),
            turns: 0,
            waited: 0,
        })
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

    #[inline(always)]
    pub fn has_failed_watches(&self) -> bool {
        !self.failed.is_empty()
    }

    pub fn collect(&mut self, notices: &mut Vec<Notice>) {
        (self.turns, self.waited) = (0, 0);
        notices.append(&mut self.failed);
        // All of them, or a deadline could pass over a dial that has long been answered.
        while self.collect_batch(notices) == EVENTS {}
    }

    /// Returns how many sockets were ready.
    fn collect_batch(&mut self, notices: &mut Vec<Notice>) -> usize {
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

    pub fn watch(&mut self, token: Token, fd: BorrowedFd<'_>, interest: Interest) {
        self.watched.resize(
            self.watched.len().max(token.slot as usize + 1),
            EventFlags::empty(),
        );
        let watched = &mut self.watched[token.slot as usize];
        let wanted = *watched
            | if interest == Interest::Read {
                EventFlags::IN
            } else {
                EventFlags::OUT
            };
        let (data, flags) = (
            EventData::new_u64(u64::from(token.generation) << 32 | u64::from(token.slot)),
            wanted | EventFlags::ONESHOT,
        );
        match epoll::modify(&self.set, fd, data, flags)
            .or_else(|_| epoll::add(&self.set, fd, data, flags))
        {
            Ok(()) => *watched = wanted,
            Err(_) => self.failed.push(Notice(token, interest)),
        }
    }

    pub fn forget(&mut self, token: Token, fd: BorrowedFd<'_>) {
        if let Some(watched) = self.watched.get_mut(token.slot as usize) {
            *watched = EventFlags::empty();
            // It fails only if the socket was never watched.
            let _ = epoll::delete(&self.set, fd);
        }
    }
}
