//! A session's one-sided puts and gets, and the flushes that wait for them, in the order begun.

use std::collections::VecDeque;

use crate::OpId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The device is moving it.
    Moving,
    /// The device could not, so it must go through the target after all.
    Returned,
    /// A put that has gone that way, and waits for its FIN.
    Requested,
    /// A flush, and whether every other write that it covers is settled.
    Flush { is_settled: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct Flight {
    pub op: OpId,
    pub is_put: bool,
    pub stage: Stage,
}

#[derive(Debug, Default)]
pub struct Flights(VecDeque<Flight>);

impl Flights {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_puts(&self) -> bool {
        self.0.iter().any(|it| it.is_put)
    }

    pub fn has(&self, op: OpId) -> bool {
        self.0.iter().any(|it| it.op == op)
    }

    pub fn add(&mut self, op: OpId, is_put: bool, stage: Stage) {
        self.0.push_back(Flight { op, is_put, stage });
    }

    pub fn at(&mut self, at: usize) -> Option<&mut Flight> {
        self.0.get_mut(at)
    }

    pub fn remove(&mut self, at: usize) {
        self.0.remove(at);
    }

    /// The lane has gone that was moving `op`. Returns whether that was a one-sided access.
    pub fn give_up(&mut self, op: OpId) -> bool {
        let flight = (self.0.iter_mut()).find(|it| it.op == op && it.stage != Stage::Requested);
        flight.map(|it| it.stage = Stage::Returned).is_some()
    }

    /// Has a flush wait for the puts here, if there are any.
    pub fn add_flush(&mut self, op: OpId) {
        if self.has_puts() {
            self.add(op, false, Stage::Flush { is_settled: false });
        }
    }

    /// A flush has nothing else to wait for. Returns whether it must still wait here.
    pub fn keeps_flush(&mut self, op: OpId) -> bool {
        let flush = self.0.iter_mut().rev().find(|it| it.op == op);
        (flush.map(|it| it.stage = Stage::Flush { is_settled: true })).is_some()
    }

    /// The target has ended a put. If it was here, returns the flushes that waited for it.
    pub fn end_put(&mut self, op: OpId) -> Vec<OpId> {
        let Some(at) = self.0.iter().position(|it| it.op == op) else {
            return Vec::new();
        };
        self.0.remove(at);
        let flushes = (self.0.range(at..)).filter(|it| matches!(it.stage, Stage::Flush { .. }));
        flushes.map(|it| it.op).collect()
    }
}
