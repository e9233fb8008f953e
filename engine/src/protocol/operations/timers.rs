//! Operations' deadlines, and the ends of their grace.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use super::Operations;
use crate::OpId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alarm {
    Deadline,
    /// Most of the grace has passed. The rest is left for a reset to drain.
    Grace,
    /// A matched receive is cancelled if its session's count of data still has this value.
    Stall(u64),
    /// A receive was importing its bytes when it was stopped, and was left to finish.
    Importing {
        timed_out: bool,
    },
}

#[derive(Debug, Default)]
pub struct Timers {
    /// An ended operation's entry stays until it reaches the top, or the heap is swept.
    heap: BinaryHeap<Reverse<(Instant, OpId, Alarm)>>,
    /// When the other parts of the protocol next need a turn.
    other: Option<Instant>,
    /// The earliest of all, kept because every poll asks.
    due: Option<Instant>,
}

impl Timers {
    #[inline(always)]
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn has_alarms(&self) -> bool {
        !self.heap.is_empty()
    }

    pub fn set(&mut self, id: OpId, at: Instant, alarm: Alarm) {
        self.heap.push(Reverse((at, id, alarm)));
        self.refresh();
    }

    pub fn set_other(&mut self, at: Option<Instant>) {
        self.other = at;
        self.refresh();
    }

    /// The earliest alarm, if its time has come.
    pub fn pop(&mut self, now: Instant) -> Option<(OpId, Alarm)> {
        self.heap.peek().filter(|Reverse((at, ..))| *at <= now)?;
        let Reverse((_, id, alarm)) = self.heap.pop()?;
        self.refresh();
        Some((id, alarm))
    }

    /// Drops the alarms of ended operations, at a constant cost for each.
    pub fn prune(&mut self, ops: &Operations) {
        let is_live = |Reverse((_, id, _)): &Reverse<(_, OpId, _)>| ops.pending(*id).is_some();
        if self.heap.len() > 4 * ops.live() + 64 {
            self.heap.retain(is_live);
        }
        while self.heap.peek().is_some_and(|top| !is_live(top)) {
            self.heap.pop();
        }
        self.refresh();
    }

    fn refresh(&mut self) {
        let alarm = self.heap.peek().map(|Reverse((at, ..))| *at);
        self.due = alarm.into_iter().chain(self.other).min();
    }
}
