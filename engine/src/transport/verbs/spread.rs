//! Spreading a large transfer or access over a link's trunk and rails.
//!
//! Each of those lanes runs the operation as if it were alone, with its own keys and flags, but moves only
//! the stripes that it is dealt. If any fails, the others stop, and the protocol moves the bytes another way.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::Verbs;
use super::nic::Nic;
use super::notes::{Grant, RailNote};
use super::rails::{Rails, Way};
use super::share::Share;
use crate::wire::{Access, Direction, Gauge, Hold, Import, Progress, Release, Rkey};
use crate::{Memory, OpId};

/// A smaller part of a transfer saves less time than its keys, note and flag cost.
pub(super) const LEAST_PART: usize = 64 << 10;
/// A rail with no rate is given this part of a fragment at a time, in case it is slow.
const PROBES_PER_FRAGMENT: usize = 4;

/// How fast a trunk or rail moves stripes.
#[derive(Default)]
pub(super) struct Meter {
    gauge: Gauge,
    dealt: u64,
    finished: u64,
    /// How much had been dealt by the last review.
    dealt_before: u64,
}

/// One lane's part in an operation.
struct Part {
    nic: usize,
    /// As its share had it when last seen.
    unfinished: usize,
}

struct Spread {
    len: usize,
    dealt: usize,
    /// Those that have not ended. The trunk's is first, and none ends well before all is dealt.
    parts: Vec<Part>,
    has_failed: bool,
}

#[derive(Default)]
pub(super) struct Spreads {
    by_op: HashMap<OpId, Spread>,
    /// When they were last looked at, and how much of the time until then does not count.
    last_look: Option<Instant>,
    unwatched: Duration,
}

impl Spreads {
    pub fn fail_those_on(&mut self, nic: usize) {
        for spread in self.by_op.values_mut() {
            spread.has_failed |= spread.parts.iter().any(|it| it.nic == nic);
        }
    }

    pub fn forget_parts_on(&mut self, nic: usize) {
        (self.by_op.values_mut()).for_each(|spread| spread.parts.retain(|it| it.nic != nic));
    }

    pub fn len(&self) -> usize {
        self.by_op.len()
    }
}

fn way_on(ways: &mut [Way], nic: usize) -> &mut Way {
    let way = ways.iter_mut().find(|it| it.nic == nic);
    way.expect("a part goes with its rail")
}

impl Rails {
    fn best_rate(&self) -> f64 {
        let rates = self.ways.iter().filter_map(|it| it.meter.gauge.rate());
        rates.fold(0.0, f64::max)
    }

    /// A way that gets no stripes would never show that it has become faster.
    pub fn measure_afresh(&mut self) {
        for Way { meter, .. } in &mut self.ways {
            if std::mem::replace(&mut meter.dealt_before, meter.dealt) == meter.dealt {
                meter.gauge = Gauge::default();
            }
        }
    }

    /// Whether a rail would take enough of `len` bytes off the trunk. Until both have been measured,
    /// the rates count that this side's ports claim.
    fn is_worth_it(&self, at: usize, len: usize) -> bool {
        let (trunk, rail) = (&self.ways[0], &self.ways[at]);
        let claimed = (f64::from(trunk.rate_mbps), f64::from(rail.rate_mbps));
        let measured = trunk.meter.gauge.rate().zip(rail.meter.gauge.rate());
        let (trunk, rail) = measured.unwrap_or(claimed);
        len as f64 * rail >= LEAST_PART as f64 * (trunk + rail)
    }

    /// The time for the gauges. It leaves out a pause between polls, beyond what `bytes` take at the
    /// best rate: by then the devices have run out of work, and whichever had any would seem slow.
    fn look(&mut self, bytes: usize) -> Instant {
        let longest = Duration::try_from_secs_f64(bytes as f64 / self.best_rate());
        let (spreads, now) = (&mut self.spreads, Instant::now());
        if let (Some(last), Ok(longest)) = (spreads.last_look.replace(now), longest) {
            spreads.unwatched += (now - last).saturating_sub(longest);
        }
        now - spreads.unwatched
    }
}

/// The lanes of one link at one moment, for one operation.
struct Dealer<'a> {
    nics: &'a mut [Nic],
    ways: &'a mut [Way],
    slot: u32,
    op: OpId,
    now: Instant,
    fragment: usize,
    window: usize,
}

impl Dealer<'_> {
    /// Tells a part's gauge that only `left` of its bytes are unfinished.
    fn note_left(&mut self, part: &mut Part, left: usize) {
        let meter = &mut way_on(self.ways, part.nic).meter;
        meter.finished += (std::mem::replace(&mut part.unfinished, left) - left) as u64;
        (meter.gauge).note_receipt(meter.finished, self.now, 2 * self.fragment);
    }

    /// Which part takes the next stripe, and its length.
    fn choose(&self, spread: &Spread) -> Option<(usize, usize)> {
        let gauges = || {
            let way_of = |part: &Part| self.ways.iter().find(|it| it.nic == part.nic);
            let ways = spread.parts.iter().filter_map(way_of);
            ways.map(|it| &it.meter.gauge).enumerate()
        };
        let is_untried = |it: &(usize, &Gauge)| it.1.rate().is_none() && it.1.backlog() == 0;
        if let Some((at, _)) = gauges().skip(1).find(is_untried) {
            return Some((at, self.fragment / PROBES_PER_FRAGMENT));
        }
        // The trunk is measured by its first transfers.
        let soonest = (self.ways[0].meter.gauge.rate()).and(Gauge::soonest(gauges));
        let (at, share) = soonest.unwrap_or((0, 1.0));
        let longest = self.fragment.min(spread.len.div_ceil(spread.parts.len()));
        let stripe = (longest as f64 * share).ceil() as usize;
        (spread.parts[at].unfinished / stripe < self.window).then_some((at, stripe))
    }

    fn deal(&mut self, spread: &mut Spread) {
        while spread.dealt < spread.len
            && let Some((at, len)) = self.choose(spread)
        {
            let (from, part) = (spread.dealt, &mut spread.parts[at]);
            let (len, nic) = (len.min(spread.len - from), &mut self.nics[part.nic]);
            (spread.dealt, part.unfinished) = (from + len, part.unfinished + len);
            nic.with_share(self.slot, self.op, |it| it.add(from..from + len));
            nic.bell.stats.rail_bytes += if at > 0 { len as u64 } else { 0 };
            let meter = &mut way_on(self.ways, part.nic).meter;
            (meter.gauge).note_sent(meter.dealt, meter.dealt + len as u64, self.now);
            meter.dealt += len as u64;
            for part in spread.parts.iter().filter(|_| spread.dealt == spread.len) {
                self.nics[part.nic].with_share(self.slot, self.op, |it| it.is_sealed = true);
            }
        }
    }

    fn drive(&mut self, spread: &mut Spread) {
        for part in &mut spread.parts {
            let left = self.nics[part.nic].with_share(self.slot, self.op, |it| it.unfinished);
            self.note_left(part, left.unwrap_or(part.unfinished));
        }
        self.deal(spread);
        spread.parts.retain_mut(|part| {
            let nic = &mut self.nics[part.nic];
            let progress = nic.advance(self.slot, self.op);
            // Its caller may sleep next.
            nic.post_staged();
            if progress != Progress::Pending {
                spread.has_failed |= progress != Progress::Done;
                self.note_left(part, 0);
            }
            progress == Progress::Pending
        });
    }

    /// A failed rail's write could still land, over whatever is sent next, until the peer has ended it too.
    fn stop(&mut self, spread: &mut Spread) {
        let why = Release {
            hurry: true,
            returned: false,
        };
        spread.parts.retain_mut(|part| {
            let nic = &mut self.nics[part.nic];
            let is_over = nic.release(self.slot, self.op, why) == Hold::Nobody
                && nic.lanes.open(self.slot).is_some();
            if is_over {
                self.note_left(part, 0);
            }
            !is_over
        });
    }
}

impl Verbs {
    /// Exports on each rail what the trunk has exported. The notes leave before the frame with its rkey.
    pub(super) fn export_on_rails(
        &mut self,
        (slot, op): (u32, OpId),
        (memory, direction): (&Memory, Direction),
        rkey: Rkey,
    ) {
        let token = Grant::from_words(rkey.0).token;
        for at in 1..self.rails[&slot].ways.len() {
            let Way { nic, id, .. } = self.rails[&slot].ways[at];
            if self.rails[&slot].is_worth_it(at, memory.len())
                && let Some(rkey) = self.nics[nic].export(slot, op, memory, direction)
            {
                self.tell(slot, RailNote::Grant(id, token, Grant::from_words(rkey.0)));
            }
        }
    }

    pub(super) fn spread_import(&mut self, slot: u32, import: Import<'_>) {
        let token = Grant::from_words(import.rkey.0).token;
        self.spread(slot, import.op, import.len, |nic, way| {
            let rkey = (way.grants.remove(&token)).map(|it| Rkey(it.to_words()));
            rkey.is_some_and(|rkey| nic.import(slot, Import { rkey, ..import }).is_some())
        });
    }

    pub(super) fn spread_access(&mut self, slot: u32, access: Access<'_>) {
        self.spread(slot, access.op, access.memory.len(), |nic, _| {
            nic.access(slot, access)
        });
    }

    /// The trunk has taken an operation, and posted none of it. Those rails share it that can `join`.
    fn spread(
        &mut self,
        slot: u32,
        op: OpId,
        len: usize,
        mut join: impl FnMut(&mut Nic, &mut Way) -> bool,
    ) {
        let rails = self.rails.get_mut(&slot).expect("it has been weighed");
        let mut parts = Vec::with_capacity(rails.ways.len());
        for at in 0..rails.ways.len() {
            let (nic, unfinished) = (rails.ways[at].nic, 0);
            if at == 0
                || rails.is_worth_it(at, len) && join(&mut self.nics[nic], &mut rails.ways[at])
            {
                parts.push(Part { nic, unfinished });
            }
        }
        if parts.len() == 1 {
            return;
        }
        for part in &parts {
            self.nics[part.nic].with_share(slot, op, |it| *it = Share::default());
        }
        let spread = Spread {
            len,
            dealt: 0,
            parts,
            has_failed: false,
        };
        rails.spreads.by_op.insert(op, spread);
        // One that is behind others may not be looked at for a while, which would spoil the gauges.
        if rails.spreads.len() == 1 {
            self.with_spread(slot, op, |dealer, spread| dealer.deal(spread));
        }
    }

    /// Works on an operation, if it is spread, and says how it then stands.
    fn with_spread(
        &mut self,
        slot: u32,
        op: OpId,
        work: impl FnOnce(&mut Dealer, &mut Spread),
    ) -> Option<Progress> {
        let rails = (self.rails.get_mut(&slot)).filter(|it| it.spreads.by_op.contains_key(&op))?;
        let pipeline = &self.nics[rails.ways[0].nic].pipeline;
        let (fragment, window) = (pipeline.fragment, pipeline.window);
        let mut dealer = Dealer {
            now: rails.look(fragment.saturating_mul(window)),
            nics: &mut self.nics,
            ways: &mut rails.ways,
            slot,
            op,
            fragment,
            window,
        };
        let spread = rails.spreads.by_op.get_mut(&op)?;
        work(&mut dealer, spread);
        if spread.has_failed {
            dealer.stop(spread);
        }
        if !spread.parts.is_empty() {
            return Some(Progress::Pending);
        }
        Some(match rails.spreads.by_op.remove(&op)?.has_failed {
            true => Progress::Failed,
            false => Progress::Done,
        })
    }

    pub(super) fn advance_spread(&mut self, slot: u32, op: OpId) -> Option<Progress> {
        self.with_spread(slot, op, |dealer, spread| {
            if !spread.has_failed {
                dealer.drive(spread);
            }
        })
    }

    /// Stops an operation, if it is spread. Returns whether a device may still work on it.
    pub(super) fn stop_spread(&mut self, slot: u32, op: OpId) -> bool {
        self.with_spread(slot, op, |_, spread| spread.has_failed = true) == Some(Progress::Pending)
    }
}
