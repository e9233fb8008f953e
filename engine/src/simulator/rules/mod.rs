//! The promises, checked as things happen. Each message starts with the name of the one it guards.

mod accesses;
mod messages;

use super::network::Request;
use super::workload::TAG_BITS;
use super::world::{Life, Record, World, pair};
use crate::{Cause, Completion, Error, Event, Fate, Kind, Level, OpId, Peer, Transport};

pub fn never_started(result: Option<Result<(), Error>>) -> bool {
    use {Error::*, Fate::NeverStarted};
    matches!(
        result,
        Some(Err(Cancelled(NeverStarted) | TimedOut(NeverStarted)))
    )
}

/// The number of the send that has this tag.
pub fn send_of(tag: u64) -> usize {
    tag as usize >> TAG_BITS
}

impl World {
    /// Judges all that a node has done since it was last observed.
    pub fn observe(&mut self, node: usize) {
        self.follow_merges(node);
        for request in std::mem::take(&mut self.network.requests) {
            self.check_request(node, request);
        }
        self.lose_offers(node);
        self.follow_notes(node);
        while let Some(done) = self.nodes[node].protocol.next_completion() {
            trace!(self.network, "{node} reaps {done:?}");
            self.check_completion(node, done);
        }
        for number in self.nodes[node].pending.clone() {
            let record = &self.records[number];
            if record.silent && record.counter.as_ref().is_some_and(|it| it.succeeded() > 0) {
                self.end(number, Ok(()));
            }
        }
        let mut lost_link = None;
        while let Some(event) = self.nodes[node].protocol.next_event() {
            trace!(self.network, "{node} hears {event:?}");
            self.check_event(node, event, lost_link);
            if let Event::PeerDown { peer, cause } = event
                && self.nodes[node].linked.contains(&peer)
            {
                lost_link = Some((peer, cause));
            }
        }
        let peers = self.nodes[node].protocol.peers();
        self.nodes[node].linked = Vec::from_iter(peers.filter(|&it| self.is_linked(node, it)));
    }

    fn check_request(&mut self, node: usize, request: Request) {
        let here = self.nodes[node].site;
        match request {
            Request::Dial { site } => {
                // Nothing shows which peer a decoy was dialled for.
                let decoys = self.network.scenario.decoys > 0;
                let mut ours = self.handles.iter().filter(|it| it.node == node);
                let wanted = ours.any(|it| it.wanted && (it.site == site || decoys));
                assert!(
                    wanted || self.may_reconnect(node, site),
                    "no-connect: node {node} dialled site {site}"
                );
            }
            Request::Admit { caller } => {
                let (ours, theirs) = (&self.nodes[node].setup, &self.nodes[caller].setup);
                let token = self
                    .handles
                    .iter()
                    .any(|it| (it.node, it.token) == (caller, Some(node)));
                let key = theirs.key.map_or(ours.open, |key| ours.key == Some(key));
                // One of those is the link that it has just been admitted to.
                let calls_back = self.former_peers(node).filter(|&it| it == caller).count() > 1;
                assert!(
                    token || key || calls_back,
                    "private: node {node} admitted node {caller}"
                );
            }
            Request::Emit { connection, tag } => {
                let before = self.records[send_of(tag)].connection.replace(connection);
                assert_eq!(before, None, "once: a message left twice");
            }
            Request::Close { end, abruptly } => {
                let far = self.network.far(end);
                if abruptly && self.may_force_reset(node) {
                    let there = self.nodes[self.network.end(far).host].site;
                    self.note_cut(pair(here, there));
                }
            }
            Request::Goodbye(end) => {
                let parts =
                    self.nodes[node].life != Life::Running || self.network.stream(end).may_part;
                assert!(parts, "closed: node {node} said goodbye for no reason");
            }
            Request::Fault { site } => _ = self.broken.insert(pair(here, site)),
            Request::Pulls(id, transport) => {
                for &number in &self.nodes[node].pending {
                    let record = &mut self.records[number];
                    if record.id == id || record.kind == Kind::ReceiveMany {
                        record.pulled |= transport != Transport::Shm;
                        if transport == Transport::Shm && record.target.is_none() {
                            record.overdue.iter_mut().for_each(|overdue| overdue.1 = 0);
                        }
                    }
                }
            }
            Request::PeerHolds(id) => {
                for &number in &self.nodes[node].pending {
                    // A piece's id is not known, so its buffer is given the benefit of the doubt.
                    let record = &mut self.records[number];
                    if record.id == id || record.kind == Kind::ReceiveMany {
                        record.overdue.iter_mut().for_each(|overdue| overdue.1 = 0);
                    }
                }
            }
        }
    }

    /// The nodes that have admitted a node, or that it has admitted.
    fn former_peers(&self, node: usize) -> impl Iterator<Item = usize> {
        (self.network.connections.iter()).filter_map(move |both| match &both.ends[..] {
            [dialler, acceptor] if acceptor.is_linked && dialler.host == node => {
                Some(acceptor.host)
            }
            [dialler, acceptor] if acceptor.is_linked && acceptor.host == node => {
                Some(dialler.host)
            }
            _ => None,
        })
    }

    fn may_reconnect(&self, node: usize, site: usize) -> bool {
        let may_call = |peer: usize| {
            let mut ours = self
                .handles
                .iter()
                .filter(|it| it.node == node && !it.forgotten);
            (self.nodes[peer].site == site || self.network.scenario.decoys > 0)
                && !self.nodes[peer].setup.firewalled
                && !ours.any(|it| it.token == Some(peer) && it.no_connect)
        };
        !self.nodes[node].setup.no_connect && self.former_peers(node).any(may_call)
    }

    /// Whether the grace of something that was stopped on this node may be running out.
    fn may_force_reset(&self, node: usize) -> bool {
        let soon = self.network.now + self.nodes[node].setup.cancel_grace / 4;
        let late = |&number: &usize| self.records[number].overdue.is_some_and(|it| it.0 <= soon);
        self.nodes[node].pending.iter().any(late) || self.is_deregistering(node)
    }

    pub fn check_admission(&self, record: &Record, linked: bool, outcome: Result<OpId, Error>) {
        let node = &self.nodes[record.node];
        let inbound = matches!(
            record.kind,
            Kind::Receive | Kind::ReceiveMany | Kind::Peek | Kind::Discard
        );
        let route = record.handle.map(|handle| self.pair_of(handle));
        let excused = match outcome {
            Err(Error::LinkReset | Error::PeerClosed | Error::PeerDown(_) | Error::StaleHandle)
                if record.kind == Kind::Recall =>
            {
                route.is_some_and(|route| !self.is_calm(route))
            }
            Ok(_) => inbound || linked || record.may_dial,
            Err(Error::QueueFull) => {
                let needs_credit = record.kind == Kind::Send || record.data.is_some();
                needs_credit || node.protocol.stats().in_use.operations >= node.setup.queue_depth
            }
            Err(Error::PeerFull) => linked && self.network.tally.contains_key("full peers"),
            // A peer may also have said in its hello that it is firewalled.
            Err(Error::NotConnected) => {
                !linked
                    && (!record.may_dial
                        || self.network.scenario.odd_endpoints > 0
                        || route.is_some_and(|route| !self.is_calm(route)))
            }
            Err(error) => route.is_some_and(|route| self.explains(route, error)),
        };
        assert!(
            excused,
            "no-connect: a {:?} was met with {outcome:?}",
            record.kind
        );
    }

    /// Whether what has happened between two sites accounts for an error.
    pub fn explains(&self, route: [usize; 2], error: Error) -> bool {
        match error {
            Error::PeerDown(Cause::Malformed | Cause::NotSpinwire | Cause::Version(_)) => false,
            // A goodbye is not a failure, but a dial after one is.
            Error::PeerDown(Cause::Reset)
            | Error::LinkReset
            | Error::StaleHandle
            | Error::NotConnected => self.broken.contains(&route),
            Error::PeerDown(_) | Error::PeerClosed => !self.is_calm(route),
            _ => false,
        }
    }

    fn check_completion(&mut self, node: usize, mut done: Completion) {
        if done.kind == Kind::RemotePut {
            return self.check_notification(node, &done);
        }
        let number = done.context as usize;
        let record = &mut self.records[number];
        assert!(
            record.node == node && record.result.is_none(),
            "once: {number} ended again"
        );
        if done.kind != Kind::Piece {
            assert_eq!((done.op, done.kind), (record.id, record.kind));
            record.message = done.message;
            assert!(
                !record.silent || done.result.is_err(),
                "a silent success was reported"
            );
            assert_ne!(
                record.memory.buffer.is_some(),
                done.buffer.is_some(),
                "{number}'s buffer"
            );
            record.memory.buffer = record.memory.buffer.take().or(done.buffer.take());
        }
        if matches!(
            done.kind,
            Kind::Receive | Kind::Discard | Kind::Piece | Kind::ReceiveMany
        ) {
            self.check_receive(node, number, &done);
        }
        if done.kind != Kind::Piece {
            self.end(number, done.result);
        }
    }

    pub fn was_stopped(&self, record: &Record) -> bool {
        record.cancelled || record.deadline.is_some_and(|at| at <= self.network.now)
    }

    fn is_own_doing(&self, record: &Record, error: Error) -> bool {
        match error {
            Error::Cancelled(_) => record.cancelled,
            Error::TimedOut(_) => record.deadline.is_some_and(|at| at <= self.network.now),
            Error::Closed => self.nodes[record.node].life != Life::Running,
            Error::NoMessage => record.kind == Kind::Peek,
            Error::MessagesLost => !self.nodes[record.node].gaps.is_empty(),
            _ => false,
        }
    }

    fn end(&mut self, number: usize, result: Result<(), Error>) {
        self.records[number].result = Some(result);
        let record = &self.records[number];
        self.nodes[record.node]
            .pending
            .retain(|&other| other != number);
        assert!(
            !self.network.holds(record.memory.piece),
            "released: {number} is still held"
        );
        if let Some(counter) = &record.counter {
            let expected = (u64::from(result.is_ok()), u64::from(result.is_err()));
            assert_eq!(
                (counter.succeeded(), counter.failed()),
                expected,
                "once: {number}'s counter"
            );
        }
        let route = record.handle.map(|handle| self.pair_of(handle));
        let excused = match (record.kind, result) {
            (Kind::Send, Err(Error::PeerDown(Cause::Denied))) if self.has_token(record) => false,
            (_, Err(error)) if self.is_own_doing(record, error) => true,
            (_, Err(error)) if route.is_some_and(|route| self.explains(route, error)) => true,
            (Kind::Recall, Ok(())) => record.recalled == Some(true),
            (Kind::Recall, Err(error)) => error == Error::Matched && record.recalled == Some(false),
            (Kind::Send, Err(Error::Cancelled(Fate::NeverStarted))) => record.recalled.is_some(),
            (Kind::Send, Ok(())) => match record.level {
                Level::Reusable => true,
                Level::Received => record.arrived && !record.unfinished,
                Level::Applied => record.taker.is_some(),
            },
            (Kind::Send, Err(Error::Withdrawn)) => {
                let taker = record.taker.map(|taker| &self.records[taker]);
                taker.is_some_and(|it| it.pulled && self.was_stopped(it))
                    || route.is_some_and(|it| !self.is_calm(it))
            }
            (Kind::Receive | Kind::Discard, _) => {
                result.is_ok() || self.records.iter().any(|send| send.taker == Some(number))
            }
            (Kind::Send | Kind::Peek | Kind::ReceiveMany, _) => result.is_ok(),
            _ => self.check_access(number, result),
        };
        assert!(
            excused,
            "delivered: nothing accounts for {number} ending with {result:?}"
        );
        self.records[number].memory.poison();
    }

    /// Whether an operation may dial with the token of an endpoint that is running.
    fn has_token(&self, record: &Record) -> bool {
        let handle = record.handle.map(|it| &self.handles[it]);
        let target = handle.and_then(|it| it.token.filter(|_| !it.no_connect));
        record.may_dial && target.is_some_and(|it| self.nodes[it].life == Life::Running)
    }

    /// Whether a `HOST:PORT` handle can have joined the link of `owner`.
    fn may_join(&self, handle: usize, owner: Peer) -> bool {
        let ours = &self.handles[handle];
        let mut theirs =
            (self.handles.iter()).filter(|it| (it.node, it.peer) == (ours.node, owner));
        ours.token.is_none() && ours.peer != owner && theirs.all(|it| it.site == ours.site)
    }

    /// `lost_link` is the last link whose loss was reported along with this event.
    fn check_event(&mut self, node: usize, event: Event, lost_link: Option<(Peer, Cause)>) {
        let (peer, error) = match event {
            Event::PeerDown { peer, cause } => (peer, Error::PeerDown(cause)),
            Event::PeerClosed { peer } => (peer, Error::PeerClosed),
        };
        let handle = self
            .handles
            .iter()
            .position(|it| (it.node, it.peer) == (node, peer));
        let routes = handle.map_or_else(|| self.pairs_of(node), |it| vec![self.pair_of(it)]);
        assert!(
            routes.into_iter().any(|route| self.explains(route, error)),
            "prompt: {event:?} is false"
        );
        if let Event::PeerDown { cause, .. } = event {
            // One call can join a handle to a link and lose that link, which no count shows.
            let joined = (handle.zip(lost_link))
                .is_some_and(|(handle, (owner, why))| why == cause && self.may_join(handle, owner));
            let state = &mut self.nodes[node];
            let news = (peer, state.protocol.stats().traffic.links);
            assert!(
                joined || !state.down.contains(&news),
                "prompt: {event:?} came twice"
            );
            state.down.push(news);
        } else {
            // A goodbye came over a link, however brief.
            self.nodes[node].down.retain(|&(other, _)| other != peer);
        }
    }

    /// What must hold at the end of each turn.
    pub fn check_turn(&mut self, node: usize) {
        let state = &self.nodes[node];
        for &number in &state.pending {
            let (record, now) = (&mut self.records[number], self.network.now);
            // The grace runs from the first turn that can see the deadline pass.
            if record.deadline.is_some_and(|at| at <= now) {
                (record.overdue).get_or_insert((now + state.setup.cancel_grace, 0));
            }
            if let Some((due, turns)) = &mut record.overdue
                && *due < now
            {
                // One turn to use force, and two for the wire to let go.
                *turns += 1;
                assert!(*turns <= 3, "cancel: {number} has outlasted the grace");
            }
        }
        let held = &state.matcher.unexpected;
        assert_eq!(
            state.protocol.stats().in_use.unexpected_messages,
            held.len(),
            "ordered: {held:?}"
        );
        let whole = held.iter().filter(|it| it.whole && !it.put_back);
        let in_all = whole.map(|it| it.len as u64).sum::<u64>();
        assert!(
            state.setup.policy.elastic || in_all <= state.setup.unexpected_total,
            "bounded: all peers together"
        );
        for peer in state.protocol.peers() {
            let theirs = held.iter().filter(|it| it.source == peer && !it.put_back);
            let bytes: usize = theirs.clone().filter(|it| it.whole).map(|it| it.len).sum();
            let ahead: usize = theirs.clone().filter_map(|it| it.kept).sum();
            let lent = state
                .setup
                .policy
                .elastic
                .then(|| state.protocol.debt_of(peer));
            let room = state.setup.unexpected + lent.unwrap_or_default();
            assert!(
                (bytes + ahead) as u64 <= 2 * room.bytes,
                "bounded: reading ahead"
            );
            assert!(
                theirs.count() as u64 <= room.headers && bytes as u64 <= room.bytes,
                "bounded"
            );
        }
        for at in 0..self.handles.len() {
            if self.handles[at].node == node && self.is_linked(node, self.handles[at].peer) {
                self.handles[at].wanted = false;
                let linked = self.handles[at].peer;
                self.nodes[node].down.retain(|&(peer, _)| peer != linked);
            }
        }
    }

    pub fn check_close(&mut self, node: usize, result: Result<(), Error>) {
        match result {
            Ok(()) => self.network.count("clean closes"),
            Err(error) => {
                let excused = self
                    .pairs_of(node)
                    .into_iter()
                    .any(|route| !self.is_calm(route));
                assert!(excused, "closed: {error:?}");
            }
        }
    }
}
