//! Waiting for a post on a board, for a moment, with no turn of the endpoint.

use std::hint;

use super::link::Link;
use crate::transport::Transports;

/// How often a patient caller looks for a post before it turns to its endpoint. That is 1 to 2 µs.
const LOOKS: u32 = 24;

pub struct Patience<'a> {
    looks: u32,
    wire: &'a Transports,
}

impl<'a> Patience<'a> {
    #[inline(always)]
    pub fn new(link: &'a Link, is_patient: bool) -> Patience<'a> {
        Patience {
            looks: if is_patient { LOOKS } else { 0 },
            wire: link.wire,
        }
    }

    /// Waits for the next look, if one is left. None is once a frame has come, since its sender may
    /// need an answer before it can post, as for the flush that a fence begins with.
    #[inline(always)]
    pub fn pause(&mut self) -> bool {
        if self.looks == 0 || self.wire.has_input_on(self.looks as usize) {
            self.looks = 0;
            return false;
        }
        pause();
        self.looks -= 1;
        true
    }
}

/// Looks in quick succession keep a line from its writer, which makes a post a third slower.
#[inline(always)]
pub fn pause() {
    hint::spin_loop();
    hint::spin_loop();
}
