//! Which of a peer's addresses a busy link uses: its trunk the fastest, and a rail each of the others.

use std::net::SocketAddr;
use std::time::Duration;

use super::Connector;
use super::reconnect::may_call;
use crate::protocol::context::Context;
use crate::protocol::link::Charter;
use crate::protocol::rails::{self, MOST_RAILS, rate_of};
use crate::protocol::session::SessionId;
use crate::wire::{TOO_SLOW, Wire};

/// The time from one review to the next. It doubles, and starts over when the trunk has a new lane.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(10)];
/// A review also waits until the link has carried this part of what it may keep, which is 4 MiB. So a
/// link that carries little has one socket.
const BUSY: usize = 16;
/// How many times faster a rail must be for the trunk to take its path.
const WORTH_MOVING: f64 = 3.0;

impl Charter {
    /// The peer's addresses that may be paths of their own. One of the other family mostly shares a wire,
    /// so that family counts only if it has more addresses.
    pub fn paths(&self) -> impl Iterator<Item = SocketAddr> {
        let remote = || (self.sockets.iter().copied()).filter(|it| !it.ip().is_loopback());
        let kin = move |of: SocketAddr| remote().filter(|it| it.is_ipv4() == of.is_ipv4()).count();
        let used = self.witness.filter(|it| !it.ip().is_loopback());
        remote().filter(move |&it| {
            used.is_some_and(|used| used.is_ipv4() == it.is_ipv4() || kin(it) > kin(used))
        })
    }
}

impl Connector {
    /// Opens and moves a link's rails, and moves its trunk, if it is time to look at them.
    pub fn review_paths(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId) {
        let session = &cx.sessions[id];
        let carried = session.replay.kept().end + cx.reader(id).map_or(0, |it| it.received());
        let review = &session.link.review;
        if carried < review.carried + (cx.setup.replay_bytes / BUSY) as u64
            || session.link.trunk.is_some()
            || !session.limits().attaches
        {
            return;
        }
        let now = wire.now();
        if review.due.is_some_and(|due| now < due) || !may_call(cx, id) || cx.is_closing() {
            return;
        }
        let pause = (2 * review.pause).clamp(PAUSES[0], PAUSES[1]);
        let review = &mut cx.sessions[id].link.review;
        (review.carried, review.due, review.pause) = (carried, Some(now + pause), pause);
        if cx.sessions[id].link.charter.is_dialler {
            self.spread_rails(cx, wire, id);
        }
        let rated = rails::paths(cx, id).filter_map(|it| Some((it, rate_of(&cx.sessions[it])?)));
        let rated = Vec::from_iter(rated);
        let Some(&(fastest, best)) = rated.iter().max_by(|a, b| a.1.total_cmp(&b.1)) else {
            return;
        };
        let witness = |id: SessionId| cx.sessions[id].link.charter.witness;
        if rate_of(&cx.sessions[id]).is_some_and(|rate| rate * WORTH_MOVING < best)
            && let Some(to) = witness(fastest).filter(|&to| Some(to) != witness(id))
        {
            self.move_link(cx, wire, id, to);
        }
        // A path that gets no stripes would never show that it has become faster.
        for (path, rate) in rated {
            if rate * TOO_SLOW <= best && pause == PAUSES[1] {
                cx.sessions[path].link.gauge = Default::default();
                cx.sessions.mark_dirty(path);
            }
        }
    }

    /// Gives each unused address a rail: one that shares its path with another, or else a new one.
    fn spread_rails(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId) {
        let (mut used, mut spare) = (Vec::new(), Vec::new());
        for path in rails::paths(cx, id) {
            match cx.sessions[path].link.charter.witness {
                // Where it will end up is not known yet.
                _ if self.outages.contains_key(&path) => return,
                at if used.contains(&at) => spare.push(path),
                at => used.push(at),
            }
        }
        let unused = cx.sessions[id].link.charter.paths();
        for to in Vec::from_iter(unused.filter(|&it| !used.contains(&Some(it)))) {
            let link = &cx.sessions[id].link;
            let number = (link.last_rail.checked_add(1)).filter(|_| link.rails.len() < MOST_RAILS);
            if let Some(rail) = spare.pop().or_else(|| Some(rails::add(cx, id, number?))) {
                self.move_link(cx, wire, rail, to);
            }
        }
    }
}
