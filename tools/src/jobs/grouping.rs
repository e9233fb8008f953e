//! Sorting processes into jobs.

use std::collections::{BTreeMap, HashMap, HashSet};

use spinwire::inspect::Silence;

use super::{Job, Member};

/// What two processes of one job may have in common.
#[derive(PartialEq, Eq, Hash)]
enum Bond {
    Launch(Option<u64>, String),
    /// MPICH's launcher gives its job no name, and has one parent for the ranks of a host.
    Parent(String, u32),
    Endpoint(u64),
}

fn bonds(member: &Member) -> Vec<Bond> {
    let card = &member.card;
    let launch = match card.muster.is_some() || !card.job.is_empty() {
        true => Some(Bond::Launch(card.muster, card.job.clone())),
        false => card
            .rank
            .map(|_| Bond::Parent(card.realm.clone(), card.parent)),
    };
    let states = member.endpoints().iter().filter_map(|it| it.state.as_ref());
    let peers = states.flat_map(|it| &it.peers).filter_map(|it| it.id);
    let endpoints = peers.chain(card.endpoints.iter().copied());
    endpoints.map(Bond::Endpoint).chain(launch).collect()
}

/// The jobs that have a chosen process and a live one, each in the order of its ranks.
pub fn group(mut members: Vec<Member>) -> Vec<Job> {
    // Two hosts may both have asked a process.
    let mut seen = HashSet::new();
    let chosen = HashSet::<_>::from_iter(
        members
            .iter()
            .filter(|it| it.is_chosen)
            .map(|it| it.card.id),
    );
    members.sort_by_key(|it| (it.after.is_err(), it.after != Err(Silence::Stopped)));
    members.retain(|it| seen.insert(it.card.id));
    members.sort_by_cached_key(|it| (it.card.job.clone(), it.card.rank, it.pid));

    let mut heads = Vec::from_iter(0..members.len());
    let head = |heads: &mut [usize], mut at: usize| {
        while heads[at] != at {
            (heads[at], at) = (heads[heads[at]], heads[at]);
        }
        at
    };
    let mut firsts = HashMap::new();
    for (at, member) in members.iter().enumerate() {
        for bond in bonds(member) {
            let first = *firsts.entry(bond).or_insert(at);
            let [one, other] = [first, at].map(|it| head(&mut heads, it));
            heads[one.max(other)] = one.min(other);
        }
    }
    let mut jobs = BTreeMap::<usize, Vec<Member>>::new();
    for (at, member) in members.into_iter().enumerate() {
        jobs.entry(head(&mut heads, at)).or_default().push(member);
    }
    let jobs = jobs.into_values().filter_map(|mut members| {
        let is_alive = |it: &Member| it.after != Err(Silence::Gone);
        let sizes = HashSet::<_>::from_iter(
            members
                .iter()
                .filter(|it| is_alive(it))
                .map(|it| it.card.ranks),
        );
        let is_chosen = members.iter().any(|it| chosen.contains(&it.card.id));
        // One `spinwire exec` may have run a larger job before this one.
        members.retain(|it| sizes.contains(&it.card.ranks));
        // A child that has inherited a rank and ended does not make that rank gone.
        let place = |it: &Member| Some((it.card.job.clone(), it.card.rank?));
        let held =
            HashSet::<_>::from_iter(members.iter().filter(|it| is_alive(it)).flat_map(place));
        members.retain(|it| is_alive(it) || place(it).is_none_or(|it| !held.contains(&it)));
        (is_chosen && !members.is_empty()).then_some(Job { members })
    });
    jobs.collect()
}
