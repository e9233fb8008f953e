//! The causes that lie in what a rank waits for: credit, a message, a collective or a lock.

use spinwire::inspect::{Action, Envelope, Need};

use super::{Analysis, Finding, Kind, MOST};
use crate::text::{bytes, counted};
use crate::why::fold::{Line, fold, groups};
use crate::why::waits::{self, Wait, What};
use crate::why::words::{self, HAS, WAITS, with_call};

impl<'s, 'a> Analysis<'s, 'a> {
    pub(super) fn credit(&self) -> Vec<Finding> {
        let scene = self.scene;
        let starved = self.all_waits().filter_map(|(at, wait)| {
            let (to, peer) = match wait.what {
                What::Credit(peer) => scene.nodes[at].peer(peer.index)?,
                What::Operation(it) if it.need == Need::Turn => {
                    scene.nodes[at].peer(it.envelope.peer?)?
                }
                _ => return None,
            };
            peer.is_out_of_credit.then_some((at, to))
        });
        let receivers = groups(starved, |it| it.1)
            .into_iter()
            .take(MOST)
            .map(|(to, senders)| {
                let (senders, receiver) = (
                    Vec::from_iter(senders.iter().map(|it| it.0)),
                    &scene.nodes[to],
                );
                let held = receiver.state.map_or("earlier messages".into(), |it| {
                    counted(it.unexpected, "message")
                });
                let rest = format!(
                    "out of credit to send to {}, which has not received {held}",
                    receiver.name()
                );
                let mut details = self.lines(&[to]);
                details.push("Have it receive them, or raise its unexpected_headers.".into());
                let text = scene.sentence(&senders, words::IS, &rest);
                self.finding(Kind::Credit, [senders, vec![to]], text, details)
            });
        receivers.collect()
    }

    pub(super) fn near_misses(&self) -> Vec<Finding> {
        let scene = self.scene;
        let misses = self.all_waits().filter_map(|(at, wait)| {
            let What::Operation(receive) = wait.what else {
                return None;
            };
            let is_receive = matches!(receive.action, Action::Receive | Action::Probe)
                && receive.need == Need::Message;
            let messages = scene.nodes[at]
                .state?
                .messages
                .iter()
                .filter(|_| is_receive);
            let misses = messages.filter_map(|it| Some((difference(&receive.envelope, it)?, it)));
            let (difference, message) = misses.min_by_key(|it| it.0)?;
            Some((difference, at, wait, message))
        });
        let alike = groups(misses, |it| it.0)
            .into_iter()
            .map(|(difference, misses)| {
                let misses =
                    Vec::from_iter(groups(misses, |it| it.1).into_iter().map(|it| it.1[0]));
                let (mut lines, mut senders) = (Vec::new(), Vec::new());
                for &(_, at, wait, message) in &misses {
                    let (node, size) = (&scene.nodes[at], bytes(message.len as f64));
                    let peer = message
                        .peer
                        .and_then(|it| scene.peer(at, it, message.communicator));
                    senders.extend(peer.as_ref().map(|it| it.0));
                    lines.push(with_call(node, scene.wait(at, wait)));
                    lines.push(Line {
                        peer,
                        after: format!("{}, {size}", words::terms(node, message)),
                        gist: "an unreceived message".into(),
                        ..Line::new(at, HAS, "an unreceived message from ")
                    });
                }
                let waiting = Vec::from_iter(misses.iter().map(|it| it.1));
                let what = match difference {
                    Difference::Tag => "its tag differs",
                    Difference::Communicator => "its communicator differs",
                    Difference::Source => "its source differs",
                };
                let text = format!(
                    "a message has come to {}, but {what} from the receive's",
                    scene.names(&waiting)
                );
                self.finding(
                    Kind::NearMiss,
                    [waiting, senders],
                    text,
                    fold(scene, &lines),
                )
            });
        alike.collect()
    }

    /// The ranks that wait in each collective.
    fn collectives(&self) -> impl Iterator<Item = Vec<(usize, &'s Wait<'a>)>> + use<'s, 'a> {
        let key = |it: &(usize, &Wait)| match it.1.what {
            What::Collective(group, open) => Some((group.id, open.number)),
            What::Finalize => Some((0, u64::MAX)),
            _ => None,
        };
        groups(self.all_waits(), key)
            .into_iter()
            .filter_map(|it| it.0.and(Some(it.1)))
    }

    pub(super) fn wait_lines(&self, waits: &[(usize, &Wait)]) -> Vec<String> {
        let lines = waits
            .iter()
            .map(|&(at, it)| with_call(&self.scene.nodes[at], self.scene.wait(at, it)));
        fold(self.scene, &Vec::from_iter(lines))
    }

    pub(super) fn mismatches(&self) -> Vec<Finding> {
        let mismatches = self.collectives().filter_map(|waits| {
            let (first, What::Collective(group, _)) = (waits[0].0, waits[0].1.what) else {
                return None;
            };
            let mut kinds = groups(&waits, |it| match it.1.what {
                What::Collective(_, open) => words::kind(open),
                _ => String::new(),
            });
            kinds.sort_by_key(|it| std::cmp::Reverse(it.1.len()));
            let odd = Vec::from_iter(kinds[1..].iter().flat_map(|it| &it.1).map(|it| it.0));
            let (waiting, on) = (
                Vec::from_iter(waits.iter().map(|it| it.0)),
                words::group(&self.scene.nodes[first], group),
            );
            let text = format!(
                "{} have entered different collectives on {on}",
                self.scene.names(&waiting)
            );
            let finding = self.finding(
                Kind::Mismatch,
                [waiting, odd],
                text,
                self.wait_lines(&waits),
            );
            (kinds.len() > 1).then_some(Finding {
                is_stuck: true,
                ..finding
            })
        });
        mismatches.take(MOST).collect()
    }

    pub(super) fn absences(&self) -> Vec<Finding> {
        let scene = self.scene;
        let absences = self.collectives().filter_map(|waits| {
            let (first, wait) = waits[0];
            let mut absent = self.waits.nodes(wait).to_vec();
            // One that cannot be asked may have entered.
            absent.retain(|&it| scene.nodes[it].state.is_some());
            let what = match wait.what {
                What::Collective(group, open) => {
                    absent.retain(|&it| !waits::has_entered(&scene.nodes[it], group, open));
                    words::collective(&scene.nodes[first], group, open)
                }
                _ => waits::FINALIZE.into(),
            };
            let waiting = Vec::from_iter(waits.iter().map(|it| it.0));
            let rest = format!(
                "in {what}, which {} not entered",
                scene.sentence(&absent, HAS, "").trim_end()
            );
            let (text, details) = (scene.sentence(&waiting, WAITS, &rest), self.lines(&absent));
            (!absent.is_empty())
                .then(|| self.finding(Kind::Absent, [waiting, absent], text, details))
        });
        let mut absences = Vec::from_iter(absences);
        // The ranks that are alone in a collective are the odd ones, and not those in the crowd.
        absences.sort_by_key(|it| std::cmp::Reverse(it.waiting.len()));
        absences.truncate(MOST);
        absences
    }

    pub(super) fn locks(&self) -> Vec<Finding> {
        let scene = self.scene;
        let locks = self.all_waits().filter_map(|(at, wait)| {
            let What::Lock(wanted) = wait.what else {
                return None;
            };
            let holds = |&it: &usize| {
                waits::conflicts(&scene.nodes[it], &scene.nodes[at], wanted)
                    .iter()
                    .any(|it| it.is_held)
            };
            let holders = Vec::from_iter(self.waits.nodes(wait).iter().copied().filter(holds));
            (!holders.is_empty())
                .then(|| (at, (words::lock(&scene.nodes[at], wanted), holders), wanted))
        });
        let alike = groups(locks, |it| it.1.clone()).into_iter().take(MOST).map(
            |((lock, holders), waits)| {
                let (waiting, holder) = (
                    Vec::from_iter(waits.iter().map(|it| it.0)),
                    &scene.nodes[holders[0]],
                );
                let held = waits::conflicts(holder, &scene.nodes[waiting[0]], waits[0].2)
                    .into_iter()
                    .find(|it| it.is_held);
                let held = match held {
                    Some(it) if it.target != waits[0].2.target => words::lock(holder, it),
                    Some(it) if it.is_exclusive => "an exclusive one".into(),
                    _ => "a shared one".into(),
                };
                let holds = scene.sentence(&holders, ["holds", "hold"], &held);
                let text = scene.sentence(&waiting, WAITS, &format!("for {lock}, and {holds}"));
                let details = self.lines(&holders);
                self.finding(Kind::Lock, [waiting, holders], text, details)
            },
        );
        alike.collect()
    }
}

/// In the order in which they are likely to be the mistake.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Difference {
    Tag,
    Communicator,
    Source,
}

/// What keeps a message from a receive, if that is only one thing.
fn difference(receive: &Envelope, message: &Envelope) -> Option<Difference> {
    if words::is_internal(receive) || words::is_internal(message) {
        return None;
    }
    let tags_differ =
        receive.space != message.space || (receive.tag ^ message.tag) & !receive.ignore != 0;
    let sources_differ = receive.peer.is_some_and(|it| Some(it) != message.peer);
    match (
        tags_differ,
        receive.communicator != message.communicator,
        sources_differ,
    ) {
        (true, false, false) => Some(Difference::Tag),
        (false, true, false) => Some(Difference::Communicator),
        (false, false, true) => Some(Difference::Source),
        _ => None,
    }
}
