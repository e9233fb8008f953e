//! Receive credits: a side has only so many sends on their way to the other's shared receives.
//!
//! Every send spends one credit, and returns in its immediate word all that are owed. The last
//! credit is kept for a send that only returns credits, so two starved sides cannot deadlock.

/// The least window at which a send that only returns credits does not prompt another.
pub(super) const LEAST_WINDOW: u32 = 4;

#[derive(Debug, Default)]
pub(super) struct Credits {
    /// How many sends the peer will take.
    held: u32,
    /// How many the peer may make, counting those on their way here.
    granted: u32,
    /// How many sends the peer is allowed at once. Never less than `granted`.
    pub window: u32,
    /// The last of the inbox's periods in which the peer used up half its window.
    pub busy_in: u64,
    has_heard: bool,
}

impl Credits {
    pub fn new(window: u32) -> Credits {
        Credits {
            window,
            ..Credits::default()
        }
    }

    pub fn granted(&self) -> u32 {
        self.granted
    }

    /// Whether any send has arrived.
    #[inline]
    pub fn has_heard(&self) -> bool {
        self.has_heard
    }

    /// Grants all that is owed, and returns how many that is.
    #[inline]
    pub fn grant(&mut self) -> u32 {
        self.window - std::mem::replace(&mut self.granted, self.window)
    }

    /// The peer has granted `credits`.
    #[inline]
    pub fn gain(&mut self, credits: u32) {
        self.held = self.held.saturating_add(credits);
    }

    /// One of the peer's sends has arrived.
    #[inline]
    pub fn arrived(&mut self, credits: u32) {
        (self.granted, self.has_heard) = (self.granted.saturating_sub(1), true);
        self.gain(credits);
    }

    #[inline]
    pub fn allow_frames(&self) -> bool {
        self.held > 1
    }

    /// Notes can wait, and must leave a peer that is not polling enough for a goodbye.
    #[inline]
    pub fn allow_notes(&self) -> bool {
        self.held > LEAST_WINDOW
    }

    /// Whether the peer has used half its window, so that credits should not wait for a frame.
    #[inline]
    pub fn are_due(&self) -> bool {
        self.granted <= self.window / 2 && self.held > 0
    }

    /// Pays for one send, and returns its immediate word.
    #[inline]
    pub fn spend(&mut self) -> u32 {
        self.held -= 1;
        self.grant()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    #[derive(Default)]
    struct Side {
        credits: Credits,
        frames: u32,
        /// The immediate words of the sends that fill this side's receives.
        inbox: VecDeque<u32>,
    }

    fn send(from: &mut Side, to: &mut Side, window: u32) -> bool {
        // As in a lane, the window moves first. A send that was due under a wider one might grant nothing.
        from.credits.window = window.max(from.credits.granted());
        let frame = from.frames > 0 && from.credits.allow_frames();
        if !frame && !from.credits.are_due() {
            return false;
        }
        from.frames -= u32::from(frame);
        to.inbox.push_back(from.credits.spend());
        assert!(
            to.inbox.len() <= to.credits.window as usize,
            "receiver not ready"
        );
        true
    }

    fn receive(side: &mut Side) -> bool {
        side.inbox
            .pop_front()
            .map(|credits| side.credits.arrived(credits))
            .is_some()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_schedule_overruns_stalls_or_chatters(
            frames in [0..200u32, 0..200u32],
            steps in prop::collection::vec((0..4, LEAST_WINDOW..12), 0..600),
        ) {
            let [mut a, mut b] = frames.map(|frames| Side {
                credits: Credits::new(LEAST_WINDOW),
                frames,
                ..Side::default()
            });
            a.credits.gain(b.credits.grant());
            for (step, window) in steps {
                match step {
                    0 => send(&mut a, &mut b, window),
                    1 => send(&mut b, &mut a, window),
                    2 => receive(&mut a),
                    _ => receive(&mut b),
                };
            }
            let quiet = (0..2000).any(|_| {
                let sent = send(&mut a, &mut b, LEAST_WINDOW) | send(&mut b, &mut a, LEAST_WINDOW);
                !(sent | receive(&mut a) | receive(&mut b))
            });
            prop_assert!(quiet && a.frames + b.frames == 0);
        }
    }
}
