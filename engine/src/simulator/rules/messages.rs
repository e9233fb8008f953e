//! What must hold of arrivals, peeks and receives, judged by the naive model of matching.

use super::{never_started, send_of};
use crate::protocol::inspect::Note;
use crate::simulator::bytes::{BLANK, pattern};
use crate::simulator::matching::{Match, Message, Receive};
use crate::simulator::network::EndId;
use crate::simulator::workload::TAG_BITS;
use crate::simulator::world::{Life, Record, World, pair};
use crate::{Completion, Error, Filter, Kind, Level, Peer, Tag};

impl World {
    /// A receive from a `HOST:PORT` handle follows it to the handle that the endpoint already had.
    pub(super) fn follow_merges(&mut self, node: usize) {
        let state = &mut self.nodes[node];
        for source in state
            .matcher
            .posted
            .iter_mut()
            .flat_map(|it| &mut it.source)
        {
            if let Some(merged) = state
                .protocol
                .canonical(*source)
                .ok()
                .filter(|it| it != source)
            {
                *source = merged;
                self.network.count("merged handles");
            }
        }
        self.pair_up(node);
    }

    /// Has the model take the steps that the protocol has told of, and judges them.
    pub fn follow_notes(&mut self, node: usize) {
        let mut notes = self.nodes[node]
            .protocol
            .take_notes()
            .into_iter()
            .peekable();
        while let Some(note) = notes.next() {
            trace!(self.network, "{node} notes {note:?}");
            let matcher = &mut self.nodes[node].matcher;
            match note {
                Note::Unposted(op) => matcher.posted.retain(|it| it.op != op as usize),
                Note::PutBack(op, tag) => {
                    matcher.put_back(op as usize, send_of(tag));
                    self.network.count("messages put back");
                    // The pieces of one buffer go back together, and giving way is one step.
                    if let Some(&(Note::PutBack(next, _) | Note::GaveWay(next, _))) = notes.peek()
                        && next == op
                    {
                        continue;
                    }
                }
                Note::GaveWay(op, tag) => self.check_giving_way(node, op as usize, tag),
                Note::Gap(peer, failing) => self.check_gap(node, peer, failing),
                Note::ReadAhead(tag) => {
                    let matched = matcher.matches.iter_mut().map(|it| &mut it.message);
                    let mut all = matcher.unexpected.iter_mut().chain(matched);
                    let message = all.find(|it| it.tag == tag).expect("a message to read");
                    assert_eq!(self.records[message.send].level, Level::Reusable);
                    (message.id, message.kept) = (None, Some(message.len));
                    self.network.count("messages read ahead");
                }
                Note::Full(peer) => {
                    let held = matcher.unexpected.iter().filter(|it| it.source == peer);
                    // The request may have come ahead of them.
                    let held = held.count() + matcher.just_withdrawn;
                    let cap = self.nodes[node].setup.unexpected.headers;
                    assert!(
                        held as u64 >= cap,
                        "bounded: {peer} was refused with room left"
                    );
                    self.network.count("full peers");
                }
                Note::Lost(tag) => {
                    let lost = matcher.unexpected.iter_mut().filter(|it| it.tag == tag);
                    lost.for_each(|it| it.kept = None);
                    self.network.count("lost messages that kept their place");
                }
                Note::Failed(tag) => {
                    (matcher.unexpected).retain(|it| it.tag != tag || it.claim.is_some());
                    let send = &self.records[send_of(tag)];
                    let route = pair(self.nodes[node].site, self.nodes[send.node].site);
                    assert!(
                        self.was_stopped(send) || !self.is_calm(route),
                        "cancel: message {} was lost",
                        send_of(tag)
                    );
                }
            }
            if self.nodes[node].life != Life::Running {
                self.nodes[node].matcher.unexpected.clear();
            }
            self.pair_up(node);
        }
    }

    pub(super) fn lose_offers(&mut self, node: usize) {
        let (state, network) = (&self.nodes[node], &self.network);
        let has_ended = |it: &&Message| {
            let id = network.connections[it.connection].id;
            let is_latest = (network.latest_links.get(&id)).is_none_or(|&at| at == it.connection);
            it.id.is_some() && !(is_latest && state.protocol.link_with(it.source) == Some(id))
        };
        let ended = state.matcher.unexpected.iter().filter(has_ended);
        for link in Vec::from_iter(ended.map(|it| it.connection)) {
            self.lose_offers_of(node, link);
        }
    }

    /// A link has ended. Each of its rendezvous messages keeps its place if a whole one is behind it.
    fn lose_offers_of(&mut self, node: usize, connection: usize) {
        let state = &mut self.nodes[node];
        let queue = &mut state.matcher.unexpected;
        for note in state.protocol.notes() {
            let noted = |it: &&mut Message| matches!(*note, Note::Lost(tag) if tag == it.tag);
            queue.iter_mut().filter(noted).for_each(|it| it.id = None);
        }
        let vanishes = |it: &&Message| {
            it.connection == connection && it.id.is_some() && !it.whole && it.claim.is_none()
        };
        let is_kept = |it: &&Message| state.protocol.canonical(it.source).is_ok();
        for offer in queue.iter().filter(vanishes).filter(is_kept) {
            let follows = |it: &Message| it.source == offer.source && it.place > offer.place;
            let behind = queue.iter().find(|it| it.whole && follows(it));
            assert!(behind.is_none(), "no-gap: {offer:?} vanished");
        }
        (state.matcher).abandon(false, |it| it.connection == connection);
    }

    /// The receive takes the oldest such message of its source, and follows no later receive.
    fn check_giving_way(&mut self, node: usize, op: usize, tag: u64) {
        self.network.count("receives that gave way");
        self.records[op].gave_way = true;
        let (matcher, send) = (&mut self.nodes[node].matcher, &self.records[send_of(tag)]);
        let is_like = |it: &Record| {
            (it.kind, it.handle, it.untagged) == (Kind::Send, send.handle, send.untagged)
                && (it.tag ^ tag).trailing_zeros() >= TAG_BITS
        };
        let is_next = |it: &Message| it.claim.is_none() && is_like(&self.records[it.send]);
        let at = matcher
            .unexpected
            .iter()
            .position(|it| it.tag == tag && it.claim.is_none());
        let at = at.expect("ordered: it gave way to nothing");
        let source = matcher.unexpected[at].source;
        let mut older = matcher.unexpected[..at]
            .iter()
            .filter(|it| it.source == source);
        assert!(
            !older.any(is_next),
            "ordered: {op} gave way to a later message"
        );
        assert!(
            self.records[op].handle.is_none(),
            "ordered: {op} named its source"
        );
        matcher.take(op, at, 0, self.records[op].memory.piece.len);
    }

    fn check_gap(&mut self, node: usize, peer: Peer, failing: usize) {
        let troubled = self.pairs_of(node).into_iter().any(|it| !self.is_calm(it));
        assert!(troubled, "no-gap: {peer} has lost nothing");
        self.network.count("gaps");
        let state = &mut self.nodes[node];
        let waits = |it: &Receive| it.source.is_none_or(|source| source == peer);
        state.matcher.posted.retain(|it| !waits(it));
        state.gaps.push((peer, self.records.len()));
        if failing == 0 && state.life == Life::Running {
            let filter = Filter {
                from: Some(peer),
                tag: Tag(u64::MAX),
                ignore: 0,
            };
            let found = self.call(node, |protocol, wire| protocol.probe(wire, filter));
            assert_eq!(
                found,
                Err(Error::MessagesLost),
                "no-gap: nothing tells of it"
            );
        }
    }

    /// If an earlier send succeeded and never came, its receiver must have been told since.
    fn check_no_gap(&self, node: usize, source: Peer, send: usize) {
        let (ours, state) = (&self.records[send], &self.nodes[node]);
        let is_lost = |it: &Record| {
            let mut ends = it
                .connection
                .iter()
                .flat_map(|&at| &self.network.connections[at].ends);
            (it.kind, it.handle, it.result) == (Kind::Send, ours.handle, Some(Ok(())))
                && (!it.arrived || it.unfinished && it.taker.is_none())
                && ends.any(|end| end.host == node)
        };
        let Some(lost) = self.records[..send].iter().rposition(is_lost) else {
            return;
        };
        let told = (state.gaps.iter()).any(|&(peer, since)| peer == source && since > lost);
        let route = pair(state.site, self.nodes[ours.node].site);
        assert!(
            told || self.forgot.contains(&route),
            "no-gap: {send} came, but not {lost}"
        );
    }

    /// An alias leaves no trace if its lane ends in the same turn, but for a receive that it served.
    fn follow_brief_merge(&mut self, node: usize, number: usize, done: &Completion) {
        let Some(handle) = self.records[number].handle.map(|it| &self.handles[it]) else {
            return;
        };
        let from_its_site = |message: &Message| {
            let sender = &self.nodes[self.records[message.send].node];
            Some(message.source) == done.peer && sender.site == handle.site
        };
        if handle.token.is_none() && (self.nodes[node].matcher.unexpected.iter()).any(from_its_site)
        {
            let posted = self.nodes[node].matcher.posted.iter_mut();
            (posted.filter(|it| it.op == number)).for_each(|it| it.source = done.peer);
            self.pair_up(node);
        }
    }

    fn pair_up(&mut self, node: usize) {
        let matcher = &mut self.nodes[node].matcher;
        matcher.pair_up();
        for found in &matcher.matches {
            self.records[found.message.send].taker = Some(found.op);
        }
    }

    pub fn arrive(&mut self, node: usize, end: EndId, tag: u64, id: Option<u64>, whole: bool) {
        let (send, link) = (send_of(tag), self.network.link_of(end));
        let record = &mut self.records[send];
        assert!(!record.arrived, "once: message {send} came twice");
        let handle = &mut self.handles[record.handle.expect("a send has a peer")];
        assert_eq!(
            handle.site, self.nodes[node].site,
            "message {send} went astray"
        );
        let before = handle.last_arrival.replace(send);
        let ours = (handle.node, handle.peer);
        // Only a handle that some `HOST:PORT` gave means whoever listens there.
        let meant = (self.handles.iter().filter(|it| (it.node, it.peer) == ours))
            .any(|it| it.token.is_none_or(|meant| meant == node));
        assert!(meant, "message {send} reached a successor");
        let route = self.pair_of(self.records[send].handle.unwrap_or(0));
        let overtaken = before.filter(|&before| before > send);
        // What was sent on a link that has since ended may still be read after its successor.
        let relinked = overtaken.is_some_and(|it| self.records[it].connection != Some(link));
        assert!(
            overtaken.is_none() || relinked && !self.is_calm(route),
            "ordered: {send} came after {before:?}"
        );
        self.records[send].arrived = true;
        let source = self.source_on(node, end);
        self.check_no_gap(node, source, send);
        self.offer(node, end, tag, id, whole);
    }

    /// A message that is being gathered finds no receive, but ends the buffers that are too full for it.
    pub fn foresee(&mut self, node: usize, end: EndId, tag: u64) {
        self.offer(node, end, tag, None, false);
        (self.nodes[node].matcher.unexpected).retain(|it| it.tag != tag);
        let taker = self.records[send_of(tag)].taker;
        assert_eq!(taker, None, "matching: {tag} is gathered past a receive");
    }

    fn source_on(&mut self, node: usize, end: EndId) -> Peer {
        let lane = self.network.end(end).link;
        (self.nodes[node].protocol.peer_on(lane)).expect("a message came with no link")
    }

    fn offer(&mut self, node: usize, end: EndId, tag: u64, id: Option<u64>, whole: bool) {
        let (send, source) = (send_of(tag), self.source_on(node, end));
        let (link, record) = (self.network.link_of(end), &self.records[send]);
        let (len, untagged) = (record.memory.piece.len, record.untagged);
        let matcher = &mut self.nodes[node].matcher;
        matcher.arrivals += 1;
        matcher.unexpected.push(Message {
            place: matcher.arrivals,
            kept: None,
            put_back: false,
            send,
            source,
            tag,
            untagged,
            len,
            connection: link,
            id,
            whole,
            claim: None,
        });
        self.pair_up(node);
        if self.nodes[node].life != Life::Running {
            self.nodes[node].matcher.unexpected.clear();
        }
    }

    /// A recall succeeds exactly if its message has been neither matched nor claimed.
    pub fn hear_recall(&mut self, node: usize, tag: u64, id: u64) {
        // A withdrawal in the same read may have dropped a message that was being read ahead.
        let notes = self.nodes[node].protocol.notes();
        let is_gone = notes
            .iter()
            .any(|it| matches!(*it, Note::Failed(it) if it == tag));
        let is_there =
            |it: &mut Message| it.tag == tag && it.claim.is_none() && !it.put_back && !is_gone;
        let unexpected = &mut self.nodes[node].matcher.unexpected;
        let found = unexpected.extract_if(.., is_there).count() > 0;
        if found {
            self.records[send_of(tag)].recalled = Some(true);
        }
        let sender = self.records[send_of(tag)].node;
        for recall in &mut self.records {
            if (recall.node, recall.kind, recall.id.0) == (sender, Kind::Recall, id) {
                recall.recalled = Some(found);
            }
        }
        (self.network).count(if found { "recalls" } else { "late recalls" });
    }

    pub fn check_peek(&mut self, node: usize, receive: &Receive, claims: bool) {
        let done = self.nodes[node]
            .protocol
            .next_completion()
            .expect("peek: it has an outcome at once");
        match self.nodes[node].matcher.peek(receive) {
            Some(message) => {
                let seen = (
                    done.result,
                    done.peer,
                    done.tag.0,
                    done.message_len,
                    done.claim.is_some(),
                );
                assert_eq!(
                    seen,
                    (
                        Ok(()),
                        Some(message.source),
                        message.tag,
                        message.len,
                        claims
                    ),
                    "peek"
                );
                message.claim = done.claim;
                if claims {
                    self.records[message.send].taker = Some(receive.op);
                }
            }
            None => assert!(done.result.is_err(), "peek: it found what is not there"),
        }
        self.end(receive.op, done.result);
    }

    pub(super) fn check_receive(&mut self, node: usize, number: usize, done: &Completion) {
        self.follow_brief_merge(node, number, done);
        let matcher = &mut self.nodes[node].matcher;
        let owed =
            |it: &Match| it.op == number && (it.offset == done.offset || done.kind != Kind::Piece);
        let Some(found) = matcher
            .matches
            .iter()
            .position(owed)
            .map(|at| matcher.matches.remove(at))
        else {
            let waited = matcher.posted.extract_if(.., |it| it.op == number).count() > 0;
            let matched = matches!(
                done.result,
                Ok(()) | Err(Error::Truncated | Error::Withdrawn)
            );
            assert!(
                !matched || done.kind == Kind::ReceiveMany && !waited,
                "ordered: {number} had nothing to match"
            );
            return;
        };
        let Match {
            message,
            offset,
            len,
            ..
        } = found;
        assert_ne!(
            done.kind,
            Kind::ReceiveMany,
            "released: {number} ended before its pieces"
        );
        let (record, send) = (&self.records[number], &self.records[message.send]);
        let seen = (done.peer, done.tag.0, done.data, done.message_len);
        assert_eq!(
            seen,
            (Some(message.source), message.tag, send.data, message.len),
            "ordered: {number}"
        );
        assert!(
            !never_started(Some(done.result)),
            "cancel: {number} took a message"
        );
        let len = len.min(message.kept.unwrap_or(len));
        let truncated = len < message.len && done.kind != Kind::Discard;
        match done.result {
            Ok(()) | Err(Error::Truncated) => {
                assert_eq!(
                    (done.len, done.result.is_err()),
                    (len, truncated),
                    "whole: {number}"
                );
                let bytes = record.memory.contents();
                assert!(
                    bytes[offset..offset + len] == pattern(message.send, len),
                    "released: {number} got wrong bytes"
                );
                let is_clean = |&byte: &u8| byte == BLANK || byte == 0 && record.gave_way;
                let untouched = bytes[offset + len..].iter().all(is_clean);
                assert!(
                    untouched || done.kind == Kind::Piece,
                    "whole: {number} was overfilled"
                );
                self.network.count("checked messages");
            }
            Err(error) => {
                let route = pair(self.nodes[node].site, self.nodes[send.node].site);
                let withdrawn =
                    error == Error::Withdrawn && (self.was_stopped(send) || !self.is_calm(route));
                // Only a NIC's read is ever cut short, and its sender is then told.
                let stopped = self.is_own_doing(record, error)
                    && (error == Error::Closed || record.pulled && send.result != Some(Ok(())));
                let lost = error == Error::MessagesLost && !self.is_calm(route);
                let excused = withdrawn || stopped || lost || self.explains(route, error);
                assert!(
                    excused && !message.whole,
                    "{number} lost message {}: {error:?}",
                    message.send
                );
            }
        }
    }
}
