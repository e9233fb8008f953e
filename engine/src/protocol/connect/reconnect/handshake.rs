//! The handshake that ends an outage, as its caller makes it, and going on over the new lane.

use std::time::{Duration, Instant};

use super::{GRACE, is_resumable, keeps_lane};
use crate::Cause;
use crate::protocol::connect::hello::{self, Greeting, Terms, verdict};
use crate::protocol::connect::{Connector, Report, Resumption, Step, comeback, say};
use crate::protocol::context::Context;
use crate::protocol::session::SessionId;
use crate::protocol::{drain, resume};
use crate::wire::{LaneId, Wire};

/// How long a move waits for the old lane to empty. The peer waits longer than that for the proof.
const DRAINING: Duration = Duration::from_secs(4);

impl Connector {
    /// Whether this side's own call should make the lane, if the peer's crosses it and is outranked. A
    /// verdict that is long in coming may have been lost.
    pub(in crate::protocol::connect) fn awaits_verdict(&self, id: SessionId, now: Instant) -> bool {
        (self.outages.get(&id).and_then(|it| it.proved)).is_some_and(|at| now < at + GRACE)
    }

    pub(in crate::protocol::connect) fn redialler_heard(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        slot: u32,
        id: SessionId,
        body: &[u8],
    ) -> Result<Step, Cause> {
        let handshake = self.handshakes.get_mut(&slot).expect("it has just spoken");
        if body.is_empty() {
            return Err(Cause::Full);
        } else if handshake.instance.is_some() {
            return self.redialler_judged(cx, wire, slot, id, body);
        }
        let (challenge, lane) = (Greeting::decode(body)?, handshake.lane);
        if cx.sessions[cx.sessions.trunk_of(id)].name.instance() != Some(challenge.instance) {
            return Err(Cause::WrongEndpoint);
        } else if !is_resumable(cx, id) {
            return Ok(Step::Drop);
        }
        let outage = self.outages.get_mut(&id).expect("a call has its outage");
        let (is_lost, is_move) = (outage.is_lost, outage.is_move);
        // Nothing on a rail completes before its receipt has come.
        if is_move && !is_lost && cx.sessions[id].link.trunk.is_none() && !drain::is_done(cx, id) {
            if drain::begin(cx, id) {
                outage.deadline = wire.now() + DRAINING;
            }
            return Ok(Step::Wait(body.to_vec()));
        }
        handshake.instance = Some(challenge.instance);
        handshake.greetings.extend(body);
        self.hang_up(cx, wire, id, |other, _| other.lane.slot != slot);
        if !is_lost {
            self.break_lane(cx, wire, id, Cause::Silent, cx.setup.peer_timeout)
                .is_move = is_move;
        }
        let outage = self.outages.get_mut(&id).expect("a call has its outage");
        (outage.proved, outage.limit) = (Some(wire.now()), None);
        let code = outage.credential();
        self.proofs += 1;
        let offer = match keeps_lane(cx, id) || cx.sessions[id].link.trunk.is_some() {
            true => Vec::new(),
            false => wire.offer(lane, challenge.abilities),
        };
        let terms = self.terms_for(cx, id, code, &offer);
        let (secret, greetings) = (
            &cx.sessions[id].link.charter.secret,
            &self.handshakes[&slot].greetings,
        );
        say(wire, lane, &terms.encode(secret, greetings));
        Ok(Step::Continue)
    }

    fn redialler_judged(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        slot: u32,
        id: SessionId,
        body: &[u8],
    ) -> Result<Step, Cause> {
        let (terms, handshake) = (Terms::decode(body)?, &self.handshakes[&slot]);
        let session = &mut cx.sessions[id];
        let is_proven = hello::is_proven(&session.link.charter.secret, &handshake.greetings, body);
        match terms.code {
            verdict::CROSSED if is_proven => {}
            // The answer to the goodbye is on its way along the trunk.
            verdict::PARTED if is_proven && session.link.trunk.is_some() => {}
            verdict::TRIAL if is_proven => {
                let outage = self.outages.get_mut(&id).expect("a call has its outage");
                outage.proved = Some(wire.now());
                let Some(offer) = wire.offer_again(handshake.lane, terms.transports) else {
                    return Ok(Step::Wait(body.to_vec()));
                };
                let code = outage.credential();
                let proof = self.terms_for(cx, id, code, &offer);
                let secret = &cx.sessions[id].link.charter.secret;
                say(
                    wire,
                    handshake.lane,
                    &proof.encode(secret, &handshake.greetings),
                );
                return Ok(Step::Continue);
            }
            verdict::NO_TRANSPORT if is_proven => return Err(Cause::NoTransport),
            verdict::PARTED if is_proven && session.has_said_goodbye() => {
                session.hear_goodbye();
                self.give_up(id);
            }
            verdict::ACCEPTED if is_proven && session.replay.can_rewind_to(terms.received) => {
                session.link.charter.witness = Some(self.outages[&id].attempt(slot).to);
                let trunk = cx.sessions.trunk_of(id);
                (cx.sessions[trunk].name).note_terms(terms.dials, terms.address.firewalled);
                let lane = match keeps_lane(cx, id) {
                    true => Some(handshake.lane),
                    false if trunk != id => Some(handshake.lane).inspect(|&it| wire.keep_tcp(it)),
                    false => wire.confirm(handshake.lane, terms.transports),
                };
                let lane = lane
                    .filter(|it| it.can_lose_bytes())
                    .ok_or(Cause::NoTransport)?;
                let (count, is_move) = (Some(terms.received), self.outages[&id].is_move);
                return Ok(Step::Resumed(id, lane, Resumption { count, is_move }));
            }
            _ => self.give_up(id),
        }
        Ok(Step::Drop)
    }

    /// A handshake has given a link a new `lane`, or its shared memory a new socket.
    pub(in crate::protocol::connect) fn resume(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        (id, lane): (SessionId, LaneId),
        Resumption { count, is_move }: Resumption,
    ) {
        let link = &cx.sessions[id].link;
        // A rail with no rate has held nothing up, and may be on a path that fails again and again.
        let is_move = is_move || link.trunk.is_some() && link.gauge.rate().is_none();
        if let Some(kept) = cx.sessions[id].lane().filter(|_| keeps_lane(cx, id)) {
            self.forget_news_of(kept);
            wire.replace_socket(kept, lane);
            // The new socket may have ended already, which the wire will find again.
            self.forget_news_of(lane);
        } else {
            self.suspend(cx, wire, id);
            let moving = self.outages.get(&id).filter(|_| is_move);
            comeback::plan(cx, wire.now(), id, moving.map(|it| it.since));
            resume::resume(cx, wire, id, lane, count.unwrap_or(0));
        }
        let transport = cx.sessions[id].lane().unwrap_or(lane).transport;
        let (trunk, at) = (
            cx.sessions.trunk_of(id),
            cx.sessions[id].link.charter.witness,
        );
        let session = &mut cx.sessions[trunk];
        if trunk == id {
            session.link.review = Default::default();
        }
        if is_move {
            let what = if trunk == id { "its link" } else { "a rail" };
            let at = at.map_or("another address".into(), |at| at.ip().to_string());
            crate::log::info!("{session}: {what} now leads to {at} over {transport}");
        } else {
            session.counts.reconnects += 1;
            let pause = (self.outages.get(&id)).map_or(0, |it| (wire.now() - it.since).as_millis());
            crate::log::warn!(
                "the link to {session} broke, and goes on over {transport} after {pause} ms; nothing was lost"
            );
        }
        cx.sessions.mark_dirty(trunk);
        self.end_outage(cx, wire, id);
        let barren = cx.sessions[id].link.barren;
        if barren.is_some_and(|it| it.is_silence() && it.lasted >= cx.setup.peer_timeout) {
            (self.reports).push_back(Report::Unreachable(id, Cause::Silent));
        }
    }
}
