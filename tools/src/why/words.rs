//! Sentences in the program's own terms.

use spinwire::inspect::{
    Action, Envelope, GroupState, Matching, Need, OpenCollective, Silence, Terms, WindowLock,
};

use super::fold::{Line, groups};
use super::scene::{Doing, Node, Scene};
use super::waits::{Wait, What};
use crate::text::{bytes, counted, listed, ranges};

pub const IS: [&str; 2] = ["is", "are"];
pub const HAS: [&str; 2] = ["has", "have"];
pub const WAITS: [&str; 2] = ["waits", "wait"];
const DOES: [&str; 2] = ["does", "do"];

impl Scene<'_> {
    /// As in `ranks 0-3,7`.
    pub fn names(&self, nodes: &[usize]) -> String {
        let (ranked, others): (Vec<&Node>, Vec<_>) =
            (nodes.iter().map(|&it| &self.nodes[it])).partition(|it| it.rank.is_some());
        let ranked = groups(ranked, |it| &it.scope)
            .into_iter()
            .map(|(scope, nodes)| {
                let mut ranks = Vec::from_iter(nodes.iter().filter_map(|it| it.rank));
                ranks.sort_unstable();
                ranks.dedup();
                format!(
                    "rank{} {}{scope}",
                    if ranks.len() > 1 { "s" } else { "" },
                    ranges(&ranks)
                )
            });
        let others = groups(others, |it| it.name()).into_iter().map(|it| it.0);
        listed(ranked.chain(others), 3)
    }

    /// The form of a verb that these nodes take.
    pub fn verb(&self, nodes: &[usize], verb: [&'static str; 2]) -> &'static str {
        verb[usize::from(nodes.iter().any(|it| *it != nodes[0]))]
    }

    pub fn sentence(&self, nodes: &[usize], verb: [&'static str; 2], rest: &str) -> String {
        format!("{} {} {rest}", self.names(nodes), self.verb(nodes, verb))
    }

    /// Where to find these nodes, as in `process 41 on node7`.
    pub fn whereabouts(&self, nodes: &[usize]) -> Option<String> {
        let members = nodes.iter().filter_map(|&it| self.nodes[it].member);
        let hosts = groups(members, |it| &it.card.host)
            .into_iter()
            .map(|(host, members)| {
                let mut pids = Vec::from_iter(members.iter().map(|it| it.pid));
                pids.sort_unstable();
                pids.dedup();
                format!(
                    "process{} {} on {host}",
                    if pids.len() > 1 { "es" } else { "" },
                    ranges(&pids)
                )
            });
        Some(listed(hosts, 3)).filter(|it| !it.is_empty())
    }

    /// One of a node's peers, with the number that the node's calls give it if that is not its rank.
    pub fn peer(
        &self,
        of: usize,
        index: u32,
        communicator: Option<u64>,
    ) -> Option<(usize, String)> {
        let (node, (at, peer)) = (&self.nodes[of], self.nodes[of].peer(index)?);
        let other = &self.nodes[at];
        let within = communicator.and_then(|id| Some(other.communicator(id)?.rank));
        let alias = match node.terms {
            _ if at == of => return Some((at, "itself".into())),
            Terms::Mpi => (within.filter(|&it| Some(it) != other.rank))
                .map(|it| format!("the communicator's {it}")),
            Terms::Libfabric => peer.handle.map(|it| format!("fi_addr {it}")),
            _ => other.rank.is_none().then(|| format!("its peer {index}")),
        };
        let alias = alias.map(|it| format!(" ({it})")).unwrap_or_default();
        Some((at, other.name() + &alias))
    }

    /// What a node is doing, given what it waits for.
    pub fn line(&self, at: usize, waits: &[Wait]) -> Line {
        let node = &self.nodes[at];
        let is_mpi = node.terms == Terms::Mpi;
        let outside = if is_mpi { " outside MPI" } else { "" };
        let unpolled = if is_mpi { "" } else { ", and not polling" };
        let (verb, text) = match (&node.doing, waits) {
            (_, [first, others @ ..]) => {
                let mut line = self.wait(at, first);
                if !others.is_empty() {
                    line.after += &format!(", and in {}", counted(others.len(), "other operation"));
                }
                return with_call(node, line);
            }
            (Doing::Moving, _) => (IS, "making progress".into()),
            (Doing::Computing, _) => (IS, "computing".into()),
            (Doing::Blocked(call), _) => (
                IS,
                match &call[..] {
                    "sleep" | "pause" => format!("asleep{outside}{unpolled}"),
                    "futex" => {
                        format!("blocked{outside} on a lock, a channel or another thread{unpolled}")
                    }
                    call => format!("blocked{outside} in {call}{unpolled}"),
                },
            ),
            (Doing::Polling, _) => {
                return with_call(
                    node,
                    Line::new(at, IS, "polling, with nothing pending in spinwire"),
                );
            }
            (Doing::Silent(Silence::Stopped), _) => {
                (IS, "stopped, by a signal or a debugger".into())
            }
            (Doing::Silent(Silence::Gone), _) => {
                (IS, "gone: exited, killed, or finished with spinwire".into())
            }
            (Doing::Silent(Silence::Mute), _) => (
                DOES,
                "not answer, though the host does: probably stopped".into(),
            ),
            (Doing::Silent(Silence::OtherRelease), _) => {
                (HAS, "another release of spinwire".into())
            }
            (Doing::Silent(_), _) => (DOES, "not answer, and neither does the host".into()),
            (Doing::Unseen, _) if node.rank.is_some() && node.socket.is_none() => (
                HAS,
                "not opened spinwire, ended just as it did, or cannot be seen from here".into(),
            ),
            (Doing::Unseen, _) => (IS, "out of sight from here".into()),
        };
        Line::new(at, verb, text)
    }

    pub fn wait(&self, at: usize, wait: &Wait) -> Line {
        let node = &self.nodes[at];
        let whole = |text: String| Line::new(at, WAITS, text);
        match wait.what {
            What::Finalize => whole("for the other ranks to finalize".into()),
            What::Collective(group, open) => whole(format!("in {}", collective(node, group, open))),
            What::Lock(wanted) => whole(format!("for {}", lock(node, wanted))),
            What::Credit(peer) => Line {
                peer: self.peer(at, peer.index, None),
                gist: "for credit to send".into(),
                ..whole("for credit to send to ".into())
            },
            What::Operation(pending) => {
                let it = &pending.envelope;
                let (what, toward) = match pending.action {
                    _ if is_internal(it) => ("a step of a collective", "with"),
                    Action::Send => ("a send", "to"),
                    Action::Receive => ("a receive", "from"),
                    Action::Probe => ("a probe", "for a message from"),
                    Action::Put => ("a put", "to"),
                    Action::Get => ("a get", "from"),
                    Action::Atomic => ("an atomic", "on"),
                    Action::Flush => ("a flush", "to"),
                    _ => ("a recall", "from"),
                };
                let size =
                    (pending.action == Action::Send).then(|| format!(", {}", bytes(it.len as f64)));
                let need = match pending.need {
                    Need::Turn => ", which has not started",
                    Need::Room => ", for room on the link",
                    Need::Data => ", for the rest of its data",
                    _ => "",
                };
                let peer = it
                    .peer
                    .and_then(|index| self.peer(at, index, it.communicator));
                let anyone = match node.terms {
                    _ if peer.is_some() => "",
                    Terms::Mpi => "any rank",
                    Terms::Libfabric => "FI_ADDR_UNSPEC",
                    _ => "any peer",
                };
                Line {
                    peer,
                    after: format!("{}{}{need}", terms(node, it), size.unwrap_or_default()),
                    gist: format!("in {what}"),
                    ..whole(format!("in {what} {toward} {anyone}"))
                }
            }
        }
    }
}

pub fn with_call(node: &Node, mut line: Line) -> Line {
    if let Some(call) = node.state.and_then(|it| it.call.as_ref()) {
        let site = call.site.as_ref().map(|it| format!(" at {it}"));
        line.after += &format!(" ({}{})", call.name, site.unwrap_or_default());
        line.gist += &format!(" ({})", call.name);
    }
    line
}

/// Open MPI's own messages have negative tags, and a window's are on a communicator of its own.
pub fn is_internal(envelope: &Envelope) -> bool {
    envelope.space == Some(Matching::Collective)
        || envelope.communicator.is_some() && (envelope.tag as i32) < 0
}

pub fn tag(envelope: &Envelope) -> String {
    let number = |it: u64| match it < 1 << 16 || envelope.communicator.is_some() {
        true => it.to_string(),
        false => format!("{it:#x}"),
    };
    match envelope.ignore {
        _ if envelope.space == Some(Matching::Untagged) => "no tag".into(),
        0 => format!("tag {}", number(envelope.tag)),
        ignore if ignore == u64::MAX || envelope.communicator.is_some() => "any tag".into(),
        ignore => format!("tag {:#x} ignoring {ignore:#x}", envelope.tag),
    }
}

/// The tag and the communicator, each after a comma.
pub fn terms(node: &Node, envelope: &Envelope) -> String {
    let known = envelope.communicator.and_then(|id| node.communicator(id));
    let has_tag =
        envelope.space.is_some() && !is_internal(envelope) && !known.is_some_and(|it| it.is_window);
    let tag = has_tag.then(|| format!(", {}", tag(envelope)));
    let on = envelope
        .communicator
        .map(|id| format!(", on {}", communicator(node, id)));
    tag.into_iter().chain(on).collect()
}

pub fn communicator(node: &Node, id: u64) -> String {
    match node.communicator(id) {
        Some(it) if it.is_window && it.name.is_empty() => "an unnamed window".into(),
        Some(it) if it.is_window => format!("the window \"{}\"", it.name),
        Some(it) if it.name.starts_with("MPI_COMM_") => it.name.clone(),
        Some(it) if it.name.is_empty() => "an unnamed communicator".into(),
        Some(it) => format!("\"{}\"", it.name),
        None => "a communicator that it has freed, or has yet to make".into(),
    }
}

/// As in `a broadcast with root 0`.
pub fn kind(open: &OpenCollective) -> String {
    let kind = match &open.kind[..] {
        "reducescatter" => "reduce-scatter",
        "alltoall" => "all-to-all",
        kind => kind,
    };
    let article = if kind.starts_with('a') { "an" } else { "a" };
    let len = open
        .len
        .filter(|&it| it > 0)
        .map(|it| format!(" of {}", counted(it, "byte")));
    let root = open.root.map(|it| format!(" with root {it}"));
    format!(
        "{article} {kind}{}{}",
        len.unwrap_or_default(),
        root.unwrap_or_default()
    )
}

pub fn group(node: &Node, group: &GroupState) -> String {
    match group.communicator {
        Some(id) => communicator(node, id),
        None => format!("a group of {}", group.size),
    }
}

pub fn collective(node: &Node, on: &GroupState, open: &OpenCollective) -> String {
    format!("{} on {}", kind(open), group(node, on))
}

pub fn lock(node: &Node, lock: &WindowLock) -> String {
    let (window, kind) = (
        communicator(node, lock.window),
        if lock.is_exclusive {
            "an exclusive"
        } else {
            "a shared"
        },
    );
    match lock.target {
        Some(rank) => format!("{kind} lock on rank {rank}'s part of {window}"),
        None if lock.is_exclusive => format!("{kind} lock in {window}"),
        None => format!("{kind} lock on all of {window}"),
    }
}
