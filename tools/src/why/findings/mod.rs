//! The causes of a job's waiting, the most telling first.

mod links;
mod particular;

use std::collections::HashSet;

use serde::Serialize;
use spinwire::inspect::{Silence, Terms};

use super::fold::{fold, groups};
use super::scene::{Doing, Node, Scene};
use super::waits::{Wait, Waits, What};
use super::words::{self, WAITS};

/// The most findings of one kind, and the most examples in one.
const MOST: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Link,
    Credit,
    /// A process gives no answer.
    Silent,
    NearMiss,
    /// Ranks are in different collectives.
    Mismatch,
    Lock,
    /// Ranks have not entered a collective.
    Absent,
    Cycle,
    /// Ranks wait for others that are busy elsewhere.
    Holdup,
}

#[derive(Debug)]
pub struct Finding {
    pub kind: Kind,
    /// Whether the wait cannot end unless somebody steps in.
    pub is_stuck: bool,
    pub waiting: Vec<usize>,
    pub blamed: Vec<usize>,
    pub text: String,
    pub details: Vec<String>,
}

pub struct Analysis<'s, 'a> {
    scene: &'s Scene<'a>,
    waits: &'s Waits<'a>,
    /// These three are by vertex. Whether its wait could end if every process and link were well.
    is_released: Vec<bool>,
    /// Whether it cannot end as things are.
    is_stuck: Vec<bool>,
    /// Whether it waits, at any distance, for a process that is busy, stopped or out of sight.
    is_held_up: Vec<bool>,
}

impl<'s, 'a> Analysis<'s, 'a> {
    pub fn new(scene: &'s Scene<'a>, waits: &'s Waits<'a>) -> Self {
        let mut it = Analysis {
            scene,
            waits,
            is_released: Vec::new(),
            is_stuck: Vec::new(),
            is_held_up: Vec::new(),
        };
        let nodes = || 0..scene.nodes.len();
        let is_delayed = Vec::from_iter(nodes().map(|at| it.is_delayed(at)));
        let is_barred = Vec::from_iter(nodes().map(|at| it.is_cut_off(at) && !is_delayed[at]));
        let is_free = |&at: &usize| {
            waits.of[at].is_empty() || is_delayed[at] || is_barred[at] || it.is_open(at)
        };
        let free = Vec::from_iter(nodes().filter(is_free));
        let is_well = |&at: &usize| !is_barred[at] && !scene.nodes[at].is_halted();
        let well = Vec::from_iter(free.iter().copied().filter(is_well));
        let is_elsewhere =
            |it: &Node| !matches!(it.doing, Doing::Polling | Doing::Silent(Silence::Gone));
        it.is_released = waits.graph.released_by(&free, &[]);
        it.is_held_up = waits.graph.behind(&scene.select(is_elsewhere));
        let moves = scene.nodes.iter().any(|it| it.doing == Doing::Moving);
        let doubtful = nodes().filter(|&at| !it.is_released[at] && it.doubt(at, moves).is_some());
        let hopeful = Vec::from_iter(doubtful.chain(well));
        let barred = Vec::from_iter(nodes().filter(|&at| is_barred[at]));
        it.is_stuck = Vec::from_iter(
            waits
                .graph
                .released_by(&hopeful, &barred)
                .iter()
                .map(|it| !it),
        );
        it
    }

    /// Whether something that a look cannot see may end its wait: a caller from outside any job, or an
    /// operation that was not listed.
    fn is_open(&self, at: usize) -> bool {
        let node = &self.scene.nodes[at];
        let takes_any =
            |it: &Wait| matches!(it.what, What::Operation(it) if it.envelope.peer.is_none());
        let is_cut = node.state.is_some_and(|it| it.is_cut) && self.waits.of[at].len() > 1;
        is_cut
            || node.rank.is_none()
                && node.terms != Terms::Mpi
                && self.waits.of[at].iter().any(takes_any)
    }

    /// Why a node that seems to be in a deadlock may not be. `moves` says whether any other does.
    fn doubt(&self, at: usize, moves: bool) -> Option<&'static str> {
        let node = &self.scene.nodes[at];
        let is_mpich = node.terms == Terms::Libfabric && node.call().is_some();
        let hides_neighbours = || {
            let host = |it: &Node<'a>| it.member.map(|it| &it.card.host);
            let has_any = self
                .scene
                .nodes
                .iter()
                .any(|it| host(it) == host(node) && it.rank != node.rank);
            has_any
                && !node
                    .peers()
                    .any(|it| host(&self.scene.nodes[it.0]) == host(node))
        };
        node.doubt.or(match node.call() {
            None if moves => Some("other processes are making progress"),
            _ if is_mpich && hides_neighbours() => {
                Some("MPICH does not show its messages within a host")
            }
            _ => None,
        })
    }

    fn all_waits(&self) -> impl Iterator<Item = (usize, &'s Wait<'a>)> + use<'s, 'a> {
        (self.waits.of.iter().enumerate())
            .flat_map(|(at, waits)| waits.iter().map(move |it| (at, it)))
    }

    fn waiting_among(&self, chosen: &[bool]) -> Vec<usize> {
        (0..self.scene.nodes.len())
            .filter(|&at| chosen[at] && !self.waits.of[at].is_empty())
            .collect()
    }

    fn finding(
        &self,
        kind: Kind,
        [mut waiting, mut blamed]: [Vec<usize>; 2],
        text: String,
        details: Vec<String>,
    ) -> Finding {
        for nodes in [&mut waiting, &mut blamed] {
            nodes.sort_unstable();
            nodes.dedup();
        }
        Finding {
            kind,
            is_stuck: waiting
                .iter()
                .any(|&at| self.is_stuck[at] && !self.waits.of[at].is_empty()),
            waiting,
            blamed,
            text,
            details,
        }
    }

    fn lines(&self, nodes: &[usize]) -> Vec<String> {
        let lines = nodes
            .iter()
            .map(|&at| self.scene.line(at, &self.waits.of[at]));
        fold(self.scene, &Vec::from_iter(lines))
    }

    pub fn findings(&self) -> Vec<Finding> {
        let (silent, busy): (Vec<_>, Vec<_>) = self
            .holdups()
            .into_iter()
            .partition(|it| it.kind == Kind::Silent);
        let particular = [
            self.near_misses(),
            self.credit(),
            self.mismatches(),
            self.locks(),
            self.absences(),
        ];
        // A message that has come early, or a collective that a rank has yet to reach, is no fault while
        // that rank is busy.
        let is_incidental = |it: &Finding| {
            it.kind != Kind::Mismatch
                && it
                    .waiting
                    .iter()
                    .all(|&at| self.is_held_up[at] && self.is_released[at])
        };
        let (incidental, telling): (Vec<_>, Vec<_>) =
            particular.into_iter().flatten().partition(is_incidental);
        let mut cycle = self.cycles();
        let is_in_cycle = |it: &usize| {
            cycle
                .as_ref()
                .is_some_and(|cycle| cycle.waiting.contains(it))
        };
        let is_beside = |it: &Finding| {
            cycle.is_some() && it.kind != Kind::Mismatch && !it.waiting.iter().any(is_in_cycle)
        };
        let (beside, telling): (Vec<_>, Vec<_>) = telling.into_iter().partition(is_beside);
        cycle.take_if(|cycle| {
            telling
                .iter()
                .any(|it| it.kind == Kind::Mismatch && it.waiting == cycle.waiting)
        });
        let all = [
            silent,
            self.links(),
            telling,
            Vec::from_iter(cycle),
            beside,
            busy,
            incidental,
        ];
        let mut all = Vec::from_iter(all.into_iter().flatten());
        all.sort_by_key(|it| !it.is_stuck);
        // That a rank is missing from a collective is no news once its own wait has been explained.
        let mut explained = HashSet::<usize>::new();
        all.retain(|it| match it.kind {
            Kind::Absent => !it.blamed.iter().all(|it| explained.contains(it)),
            _ => {
                explained.extend(&it.waiting);
                true
            }
        });
        all
    }

    /// The processes that others wait for and that wait for nothing themselves, by what they do.
    fn holdups(&self) -> Vec<Finding> {
        let (scene, graph) = (self.scene, &self.waits.graph);
        let mut waiting = self.waiting_among(&self.is_released);
        // An idle server waits for nobody in particular.
        waiting.retain(|&at| !self.is_open(at));
        // Behind a link that has a fault, it does not matter what the peer does.
        let cut_off = Vec::from_iter(waiting.extract_if(.., |at| self.is_cut_off(*at)));
        let is_awaited = graph.ahead(&waiting, &cut_off);
        let roots = (0..scene.nodes.len()).filter(|&at| match scene.nodes[at].doing {
            Doing::Moving => false,
            Doing::Silent(silence) if silence != Silence::Gone => true,
            _ => is_awaited[at] && (self.waits.of[at].is_empty() || self.is_open(at)),
        });
        let lines = roots.map(|at| scene.line(at, &self.waits.of[at]));
        let alike = groups(lines, |it| (it.verb, it.gist.clone()))
            .into_iter()
            .map(|((verb, gist), lines)| {
                let roots = Vec::from_iter(lines.iter().map(|it| it.node));
                let (is_lost, is_behind) = (scene.nodes[roots[0]].is_lost(), graph.behind(&roots));
                let mut behind = self.waiting_among(&is_behind);
                behind.retain(|it| roots.binary_search(it).is_err() && !self.is_open(*it));
                let rest = if roots.len() == 1 {
                    lines[0].rest()
                } else {
                    gist
                };
                let text = match behind.is_empty() {
                    true => scene.sentence(&roots, verb, &rest),
                    false => {
                        let whom = format!(
                            "for {}, which {} {rest}",
                            scene.names(&roots),
                            scene.verb(&roots, verb)
                        );
                        scene.sentence(&behind, WAITS, &whom)
                    }
                };
                let mut details = self.lines(&behind);
                let has_ranks = roots.iter().any(|&it| scene.nodes[it].rank.is_some());
                let whereabouts = scene.whereabouts(&roots).filter(|_| has_ranks);
                details.extend(whereabouts.map(|it| scene.sentence(&roots, words::IS, &it)));
                let unseen = roots
                    .iter()
                    .map(|&it| &scene.nodes[it])
                    .filter(|it| it.doing == Doing::Unseen);
                let host = unseen
                    .filter_map(|it| it.socket)
                    .find(|it| !it.ip().is_loopback());
                details.extend(host.map(|it| {
                    format!(
                        "If it is yours and on another host, add --host {}.",
                        it.ip()
                    )
                }));
                let is_unreachable = |it: &&Node| it.doing == Doing::Silent(Silence::Unreachable);
                let far = Some(&scene.nodes[roots[0]]).filter(is_unreachable);
                details.extend(far.and_then(|it| it.member).map(|it| {
                    format!("If a firewall is in the way, add --host {}.", it.card.host)
                }));
                self.finding(
                    if is_lost { Kind::Silent } else { Kind::Holdup },
                    [behind, roots],
                    text,
                    details,
                )
            });
        let mut findings = Vec::from_iter(alike);
        findings.sort_by_key(|it| std::cmp::Reverse(it.waiting.len()));
        findings.truncate(2 * MOST);
        findings
    }

    fn cycles(&self) -> Option<Finding> {
        let (scene, nodes) = (self.scene, self.scene.nodes.len());
        let cycles = self.waits.graph.cycles(&self.is_released);
        let mut steps = Vec::new();
        for cycle in &cycles {
            for (&at, &next) in cycle
                .iter()
                .zip(cycle.iter().cycle().skip(1))
                .filter(|it| *it.0 < nodes)
            {
                steps.extend(
                    self.waits.of[at]
                        .iter()
                        .find(|it| it.on == next)
                        .map(|it| (at, it)),
                );
            }
        }
        // The ranks of a set that all wait for that set, as for any source, are alike.
        for &set in cycles.iter().flatten().filter(|&&it| it >= nodes) {
            let waits = self
                .waits
                .graph
                .edges(set)
                .iter()
                .filter(|&&at| !self.is_released[at]);
            steps.extend(
                waits.filter_map(|&at| {
                    Some((at, self.waits.of[at].iter().find(|it| it.on == set)?))
                }),
            );
        }
        let steps = Vec::from_iter(groups(steps, |it| it.0).into_iter().map(|it| it.1[0]));
        let members = Vec::from_iter(steps.iter().map(|it| it.0));
        let text = match (&members[..], cycles.len()) {
            ([], _) => return None,
            (&[one], _) => format!("{} waits for itself", scene.nodes[one].name()),
            (_, 1) => format!("{} wait for each other in a cycle", scene.names(&members)),
            (_, count) => format!(
                "{} wait for each other in {count} cycles",
                scene.names(&members)
            ),
        };
        let mut details = self.wait_lines(&steps);
        let mut is_behind = Vec::from_iter(self.is_released.iter().map(|it| !it));
        members.iter().for_each(|&at| is_behind[at] = false);
        let behind = self.waiting_among(&is_behind);
        details.extend((!behind.is_empty()).then(|| scene.sentence(&behind, WAITS, "behind them")));
        let moves = scene.nodes.iter().any(|it| it.doing == Doing::Moving);
        let doubts = groups(members.iter().copied(), |&at| self.doubt(at, moves));
        let doubts = doubts
            .into_iter()
            .filter_map(|it| Some((it.0?, scene.names(&it.1))));
        details
            .extend(doubts.map(|(doubt, who)| format!("This is not certain for {who}: {doubt}.")));
        Some(self.finding(Kind::Cycle, [members.clone(), members], text, details))
    }
}
