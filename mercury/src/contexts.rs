//! NA's contexts, each a queue of completions with a descriptor to sleep on.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use slab::Slab;
use spinwire::Bell;

use crate::abi::Status;
use crate::libna::Libna;
use crate::op::{Outcome, Posted};
use crate::reserve::Reserve;
use crate::status::{Result, explain};

struct Context {
    id: u8,
    /// The completions that were queued since its last poll.
    news: u32,
    /// Only ringing ends this, since one thread may poll while another sleeps.
    is_asleep: bool,
    bell: Bell,
    reserve: Reserve,
}

pub struct Contexts {
    libna: Libna,
    all: Slab<Context>,
    sleepers: usize,
}

impl Contexts {
    pub fn new(libna: Libna) -> Contexts {
        Contexts {
            libna,
            all: Slab::new(),
            sleepers: 0,
        }
    }

    pub fn create(&mut self, id: u8) -> Result<usize> {
        let bell = Bell::new().map_err(|error| {
            let reason = format_args!("cannot make a context ({error}): raise ulimit -n");
            explain(Status::IoError, reason)
        })?;
        Ok(self.all.insert(Context {
            id,
            news: 0,
            is_asleep: false,
            bell,
            reserve: Reserve::new(),
        }))
    }

    pub fn destroy(&mut self, key: usize) {
        self.wake(key);
        self.all.remove(key);
    }

    #[inline]
    pub fn id(&self, key: usize) -> u8 {
        self.all[key].id
    }

    #[inline]
    pub fn reserve(&mut self, key: usize) -> &mut Reserve {
        &mut self.all[key].reserve
    }

    /// As [`Reserve::offer`], from any context.
    #[inline]
    pub fn offer(&mut self, is_awaited: bool) -> Option<usize> {
        (self.all.iter_mut()).find_map(|(_, context)| context.reserve.offer(is_awaited))
    }

    pub fn descriptor(&self, key: usize) -> RawFd {
        self.all[key].bell.as_fd().as_raw_fd()
    }

    #[inline]
    pub fn complete(&mut self, posted: Posted, outcome: Outcome) {
        let key = posted.context;
        posted.complete(&self.libna, outcome);
        let news = &mut self.all[key].news;
        *news = news.saturating_add(1);
        self.wake(key);
    }

    #[inline]
    pub fn take_news(&mut self, key: usize) -> u32 {
        std::mem::take(&mut self.all[key].news)
    }

    #[inline]
    pub fn wake(&mut self, key: usize) {
        if self.sleepers > 0 && std::mem::take(&mut self.all[key].is_asleep) {
            self.sleepers -= 1;
            self.all[key].bell.ring();
        }
    }

    /// Quietens its descriptor until the next completion. False if one has come since its last poll.
    pub fn put_to_sleep(&mut self, key: usize) -> bool {
        let context = &mut self.all[key];
        if context.news == 0 && !context.is_asleep {
            context.bell.silence();
            context.is_asleep = true;
            self.sleepers += 1;
        }
        context.news == 0
    }

    #[inline]
    pub fn has_sleepers(&self) -> bool {
        self.sleepers > 0
    }
}
