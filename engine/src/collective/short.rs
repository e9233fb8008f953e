//! The short path: a barrier, or an allreduce that fits in a line, among a few ranks of one host.
//!
//! It is the first row of each in the table, spelled out. It does on the board just what that plan
//! would, so a runner can take over once it has posted.

use super::board::{Board, LONGEST_SHORT};
use super::call::Call;
use super::patience::Patience;
use super::plan::MOST_EXCHANGING;
use crate::CollectiveKind::{Allreduce, Barrier};
use crate::memory::Kernel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It has done nothing.
    Nowhere,
    /// It has posted, and has not seen all the other posts.
    Posted,
    Done,
}

/// `board` is of the whole group.
///
/// # Safety
/// The call's memory is valid.
#[inline(always)]
pub unsafe fn exchange(
    board: &mut Board,
    call: &Call,
    number: u64,
    mut patience: Patience,
) -> Reach {
    let (shape, me, seats) = (&call.shape, board.seat(), board.seats());
    let len = match shape.kind {
        Allreduce if (1..=LONGEST_SHORT).contains(&shape.len) && shape.lists.is_none() => shape.len,
        Barrier => 0,
        _ => return Reach::Nowhere,
    };
    if seats > MOST_EXCHANGING || !board.has_a_free_line() {
        return Reach::Nowhere;
    }
    let signature = call.signature(number);
    board.begin_round(len, true);
    // SAFETY: the caller's promise, and the line is free.
    unsafe { board.put(call.input, 0, len) };
    board.publish(signature);

    // Whatever is done here, while the posts travel, costs nothing. A runner explains any error.
    let Some(kernel) = Kernel::of(call.reduction.0, call.reduction.1) else {
        return Reach::Posted;
    };
    board.let_others_post();
    for seat in (0..seats).filter(|&seat| seat != me) {
        if !matches!(board.has_posted(seat, signature, &mut patience), Ok(true)) {
            return Reach::Posted;
        }
    }
    board.note_all_posted();
    if len > 0 {
        let vector = |seat| {
            if seat == me {
                call.input
            } else {
                board.post(seat, 0, len)
            }
        };
        // SAFETY: the caller's promise, and the posts stay until this seat ends the round.
        unsafe { kernel.fold(seats, vector, call.output, len) };
    }
    Reach::Done
}
