//! The causes that lie in a link: it is down, is being made or mended, or does not deliver.

use spinwire::inspect::{Link, PeerState, Silence};

use super::{Analysis, Finding, Kind, MOST};
use crate::text::counted;
use crate::why::fold::{groups, shorten};
use crate::why::scene::{Doing, Scene};
use crate::why::waits::{Wait, What};

/// The worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Trouble {
    Down,
    Reconnecting,
    Dialling,
    Undelivered,
}

/// What is wrong with a link, as one of its ends sees it.
struct Fault<'a> {
    trouble: Trouble,
    from: usize,
    to: usize,
    peer: &'a PeerState,
    /// How many messages have left one end and not reached the other.
    missing: u64,
}

fn trouble_of(peer: &PeerState) -> Option<Trouble> {
    match peer.link {
        Link::Down => Some(Trouble::Down),
        Link::Reconnecting => Some(Trouble::Reconnecting),
        Link::Dialling => Some(Trouble::Dialling),
        _ => None,
    }
}

impl<'a> Fault<'a> {
    fn of(scene: &Scene<'a>, from: usize, (to, peer): (usize, &'a PeerState)) -> Option<Self> {
        let (node, other) = (&scene.nodes[from], &scene.nodes[to]);
        let trouble = trouble_of(peer).unwrap_or(Trouble::Undelivered);
        let mut missing = 0;
        let is_fault = match (trouble, &other.doing) {
            // Such a peer is the cause itself.
            (_, Doing::Silent(silence)) if *silence != Silence::Unreachable => false,
            // A server's callers come and go.
            (Trouble::Down, _) => {
                other.member.is_some() || other.rank.is_some() || peer.socket.is_some()
            }
            // A handshake needs the peer to poll.
            (Trouble::Reconnecting | Trouble::Dialling, Doing::Computing | Doing::Blocked(_))
                if other.state.is_none() =>
            {
                false
            }
            (Trouble::Reconnecting, _) => true,
            // Every link is dialled for a moment.
            (Trouble::Dialling, _) => node.earlier_peer(peer)?.link == Link::Dialling,
            (Trouble::Undelivered, Doing::Polling) if node.doing != Doing::Moving && to != from => {
                let back = other.peers().find(|it| it.0 == from)?.1;
                // What had left by the first look should have come by the second, either way.
                let lost = |sent: &PeerState, got: &PeerState| {
                    (sent.traffic.messages_sent).saturating_sub(got.traffic.messages_received)
                };
                missing =
                    lost(other.earlier_peer(back)?, peer) + lost(node.earlier_peer(peer)?, back);
                // The counts are of all links, and an earlier one may have lost some.
                missing > 0
                    && peer.link == Link::Up
                    && (peer.traffic.links, back.traffic.links) == (1, 1)
            }
            (Trouble::Undelivered, _) => false,
        };
        is_fault.then_some(Fault {
            trouble,
            from,
            to,
            peer,
            missing,
        })
    }

    fn describe(&self, scene: &Scene) -> String {
        let [from, to] = [self.from, self.to].map(|it| scene.nodes[it].name());
        let over = self.peer.transport.as_ref().map(|it| format!(" over {it}"));
        let what = match self.trouble {
            Trouble::Down => format!(
                "is down: {}",
                self.peer.cause.as_deref().unwrap_or_default()
            ),
            Trouble::Reconnecting => "has broken, and is reconnecting: check the network".into(),
            Trouble::Dialling => "is still being dialled".into(),
            Trouble::Undelivered => format!(
                "does not deliver, with {} on the way: check the network",
                counted(self.missing, "message")
            ),
        };
        format!(
            "the link from {from} to {to}{} {what}",
            over.unwrap_or_default()
        )
    }
}

impl<'a> Analysis<'_, 'a> {
    fn faults(&self, at: usize) -> impl Iterator<Item = Fault<'a>> {
        (self.scene.nodes[at].peers()).filter_map(move |it| Fault::of(self.scene, at, it))
    }

    /// The faults of the links that may bring what a wait needs.
    fn faults_under(&self, at: usize, wait: &Wait) -> Vec<Fault<'a>> {
        match wait.what {
            What::Finalize => Vec::new(),
            What::Operation(it) if let Some(index) = it.envelope.peer => {
                let peer = self.scene.nodes[at].peer(index);
                Vec::from_iter(peer.and_then(|it| Fault::of(self.scene, at, it)))
            }
            _ => self.faults(at).collect(),
        }
    }

    /// Whether a wait may end once a link has been made or mended, which needs nobody's help.
    pub(super) fn is_delayed(&self, at: usize) -> bool {
        let mut faults = (self.waits.of[at].iter()).flat_map(|it| self.faults_under(at, it));
        faults.any(|it| it.trouble != Trouble::Down)
    }

    /// Whether each of its waits needs a link that has a fault, to a peer that is otherwise well.
    pub(super) fn is_cut_off(&self, at: usize) -> bool {
        let is_cut_off = |wait: &Wait| {
            let takes_any = matches!(wait.what, What::Operation(it) if it.envelope.peer.is_none());
            let is_to_blame = |it: &Fault| !self.scene.nodes[it.to].is_lost();
            !takes_any && self.faults_under(at, wait).iter().any(is_to_blame)
        };
        !self.waits.of[at].is_empty() && self.waits.of[at].iter().all(is_cut_off)
    }

    /// One finding for each kind of trouble. A link's is the worse of what its two ends see.
    pub(super) fn links(&self) -> Vec<Finding> {
        let mut faults = Vec::from_iter((0..self.scene.nodes.len()).flat_map(|it| self.faults(it)));
        faults.sort_by_key(|it| it.trouble);
        let links = groups(faults, |it| (it.from.min(it.to), it.from.max(it.to)));
        let alike = groups(links.into_iter().map(|it| it.1), |ends| ends[0].trouble);
        let findings = alike.into_iter().map(|(_, links)| {
            let mut lines = links.iter().map(|ends| ends[0].describe(self.scene));
            let text = lines.next().unwrap_or_default();
            let mut details = shorten(lines.collect(), MOST);
            let nodes: (Vec<_>, Vec<_>) = links.iter().flatten().map(|it| (it.from, it.to)).unzip();
            let mut finding = self.finding(Kind::Link, nodes.into(), text, Vec::new());
            details.extend(self.lines(&finding.waiting));
            finding.is_stuck &= finding.waiting.iter().any(|&at| self.is_cut_off(at));
            Finding { details, ..finding }
        });
        findings.collect()
    }
}
