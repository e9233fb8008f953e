use std::iter::empty;
use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::simulation::{Rank, World, fold};
use super::*;
use crate::collective::digest;
use crate::testing::seeded;

/// What each kind can run on any team, and what also on a board and across hosts.
#[rustfmt::skip]
const WAYS: [(CollectiveKind, [&[Algorithm]; 3]); 9] = [
    (Barrier,       [&[Bruck, ReduceBroadcast],             &[Shared],              &[TwoLevel]]),
    (Broadcast,     [&[Tree, Halving, Direct],              &[Shared],              &[TwoLevel]]),
    (Reduce,        [&[Tree, Halving, Direct],              &[Shared, SharedSplit], &[TwoLevel]]),
    (Allreduce,     [&[Doubling, Halving, ReduceBroadcast], &[Shared, SharedSplit], &[TwoLevel]]),
    (Gather,        [&[Direct, Tree],                       &[Shared],              &[TwoLevel]]),
    (Scatter,       [&[Direct, Tree],                       &[Shared],              &[TwoLevel]]),
    (Allgather,     [&[Direct, Bruck, Ring, GatherBroadcast], &[Shared],              &[TwoLevel]]),
    (ReduceScatter, [&[Direct, AllreduceCut, ReduceCut],    &[Shared],              &[]]),
    (AllToAll,      [&[Direct, Bruck],                      &[Shared],              &[TwoLevel]]),
];

/// One collective, as all its ranks see it.
#[derive(Clone, Debug)]
struct Case {
    kind: CollectiveKind,
    size: usize,
    root: usize,
    words: usize,
    is_varied: bool,
    /// The shortest varied block, in multiples of `words`.
    least: usize,
    is_in_place: bool,
}

impl Case {
    fn even(kind: CollectiveKind, size: usize, words: usize) -> Case {
        let (root, is_varied, is_in_place) =
            (if kind.has_root() { size / 3 } else { 0 }, false, false);
        Case {
            kind,
            size,
            root,
            words,
            is_varied,
            least: 0,
            is_in_place,
        }
    }

    /// The bytes that one rank has for another.
    fn len(&self, from: usize, to: usize) -> usize {
        let seed = match self.kind {
            Gather | Allgather => [from, 0],
            Scatter | ReduceScatter => [0, to],
            _ => [from, to],
        };
        match self.is_varied {
            true => (self.least + digest(seed.map(|it| it as u64)) as usize % 3) * self.words * 8,
            false => self.words * 8,
        }
    }

    fn block(&self, from: usize, to: usize) -> Vec<u8> {
        let to = if matches!(self.kind, Scatter | ReduceScatter | AllToAll) {
            to
        } else {
            0
        };
        let word = |at| digest([from, to, at].map(|it| it as u64)).to_le_bytes();
        (0..self.len(from, to) / 8).flat_map(word).collect()
    }

    fn shape(&self, rank: usize) -> Shape {
        let list = |len: &dyn Fn(usize) -> usize| {
            let ends = (0..self.size).scan(0, |end, it| {
                Some(std::mem::replace(end, *end + len(it))..*end)
            });
            Vec::<Range<usize>>::from_iter(ends).into_iter()
        };
        let (inputs, outputs) = (
            || list(&|to| self.len(rank, to)),
            || list(&|from| self.len(from, rank)),
        );
        let mut shape = Shape::new(self.kind, self.root, self.len(rank, rank));
        match self.kind {
            _ if !self.is_varied => {}
            Gather | Scatter if rank != self.root => shape.set_lists(empty(), empty()),
            Gather | Allgather => shape.set_lists(empty(), outputs()),
            Scatter | ReduceScatter => shape.set_lists(inputs(), empty()),
            _ => shape.set_lists(inputs(), outputs()),
        }
        shape
    }

    fn rank(&self, rank: usize) -> Rank {
        let shape = self.shape(rank);
        let [input, output] = shape.extents(rank, self.size).unwrap();
        let is_source = self.kind == Broadcast && rank == self.root;
        let input = match self.kind {
            _ if input == 0 && !is_source => Vec::new(),
            Scatter | ReduceScatter | AllToAll => {
                (0..self.size).flat_map(|to| self.block(rank, to)).collect()
            }
            _ => self.block(rank, 0),
        };
        Rank::new(
            shape,
            input,
            output,
            is_source || self.is_in_place && output > 0,
        )
    }

    /// `hosts` are those that a reduction has a level for.
    fn expected(&self, rank: usize, hosts: Option<&Hosts>) -> Vec<u8> {
        let sum = |ranks: &[u32]| {
            fold(
                ranks
                    .iter()
                    .map(|&it| self.block(it as usize, rank))
                    .collect(),
            )
        };
        match (self.kind, hosts) {
            (Barrier, _) => Vec::new(),
            (Reduce | Gather, _) if rank != self.root => Vec::new(),
            (Broadcast | Scatter, _) => self.block(self.root, rank),
            (Gather | Allgather | AllToAll, _) => {
                (0..self.size).flat_map(|it| self.block(it, rank)).collect()
            }
            (_, Some(hosts)) => fold(
                (0..hosts.count())
                    .map(|it| sum(hosts.members(it)))
                    .collect(),
            ),
            (_, None) => sum(&Vec::from_iter(0..self.size as u32)),
        }
    }

    /// Runs it by the table, or as `forced`, and checks the outputs of the `checked` ranks.
    fn run(
        &self,
        hosts: Option<&Hosts>,
        widest: &dyn Fn(usize) -> Option<usize>,
        forced: Option<(Algorithm, usize)>,
    ) -> Vec<Rank> {
        let ranks = (0..self.size).map(|rank| self.rank(rank)).collect();
        let ranks = World::run(
            ranks,
            hosts,
            widest,
            |plan, shape, site, start| match forced.filter(|_| !shape.is_private()) {
                Some((how, slice)) => plan.make_with(how, slice, shape, site, start),
                None => plan.make(shape, site, start),
            },
        );
        let has_levels = ranks[0].algorithms & 1 << TwoLevel as u16 != 0;
        let checked = (0..self.size)
            .step_by(self.size / 64 + 1)
            .chain([self.root]);
        for rank in checked {
            let expected = self.expected(rank, hosts.filter(|_| has_levels));
            assert!(
                ranks[rank].areas[1] == expected,
                "rank {rank} of {self:?}, {forced:?}"
            );
            let all = u64::MAX >> 64usize.saturating_sub(self.size);
            assert!(
                self.kind != Barrier || ranks[rank].past.ranks == all,
                "a barrier leaks"
            );
        }
        ranks
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8 * seeded().cases, ..seeded() })]

    #[test]
    fn every_algorithm_gives_the_same_bytes_on_any_hosts(
        (kind, ways) in select(&WAYS[..]),
        keys in (1..4u64, 1..18usize).prop_flat_map(|(hosts, size)| vec(0..hosts, size)),
        (root, way, boards) in any::<(u8, u8, u8)>(),
        least in 0..2usize,
        words in prop_oneof![0..4usize, 0..150usize],
        [is_varied, is_in_place, is_crowded, is_sliced] in any::<[bool; 4]>(),
    ) {
        let (size, hosts) = (keys.len(), Hosts::new(keys.iter().map(|&it| Some(it)), is_crowded));
        let case = Case {
            root: if kind.has_root() { usize::from(root) % size } else { 0 },
            is_varied: is_varied && kind.has_blocks(),
            least,
            is_in_place: is_in_place && matches!(kind, Reduce | Allreduce),
            ..Case::even(kind, size, if kind == Barrier { 0 } else { words })
        };
        let seats = |rank| hosts.members(hosts.of(rank)).len();
        let widest = |rank| (boards >> (2 * hosts.of(rank)) & 3 != 0 && seats(rank) > 1).then_some(17 * 64);
        let special = match hosts.count() {
            1 if widest(0).is_some() => ways[1],
            count if count > 1 && count < size => ways[2],
            _ => &[],
        };
        let ways = [special, special, ways[0]].concat();
        let slice = if is_sliced { 448 } else { usize::MAX };
        case.run(Some(&hosts), &widest, Some((ways[usize::from(way) % ways.len()], slice)));
        case.run(Some(&hosts), &widest, None);
        case.run(None, &|_| None, None);
    }
}

#[test]
fn direct_messages_pass_their_window() {
    for kind in [Gather, Scatter, Allgather, ReduceScatter, AllToAll] {
        Case::even(kind, 70, 2).run(None, &|_| None, Some((Direct, usize::MAX)));
    }
}

#[test]
fn varied_blocks_on_a_board_are_messages_only_if_they_are_long() {
    let hosts = Hosts::new((0..70).map(|_| Some(1)), false);
    for (kind, words) in [Gather, Scatter, AllToAll]
        .iter()
        .flat_map(|&it| [(it, 2), (it, 300)])
    {
        let case = Case {
            is_varied: true,
            ..Case::even(kind, 70, words)
        };
        let ranks = case.run(Some(&hosts), &|_| Some(64 << 10), None);
        assert_eq!(cost(&ranks)[2] > 0, words > 2, "{case:?}");
    }
}

#[test]
fn long_varied_blocks_cross_the_board_if_they_are_all_alike() {
    let hosts = Hosts::new((0..4).map(|_| Some(1)), false);
    // The longer ones take two slices. With no least length, some seats offer and others do not.
    for (least, words) in [(1, 5_000), (1, 50_000), (0, 5_000)] {
        let case = Case {
            is_varied: true,
            least,
            ..Case::even(AllToAll, 4, words)
        };
        let ranks = case.run(Some(&hosts), &|_| Some(256 << 10), None);
        assert_eq!(cost(&ranks)[2] == 0, least > 0, "{case:?}");
    }
}

#[test]
fn a_short_all_to_all_has_one_message_for_each_pair_of_hosts() {
    let hosts = Hosts::new((0..256).map(|rank| Some(rank % 8)), false);
    let ranks = Case::even(AllToAll, 256, 1).run(Some(&hosts), &|_| Some(128 << 10), None);
    assert_eq!(
        ranks.iter().map(|it| it.sent_to.len()).sum::<usize>(),
        8 * 7
    );
}

/// The longest chain of messages, the most bytes that a rank sends, and those that all do.
fn cost(ranks: &[Rank]) -> [usize; 3] {
    let sent = || ranks.iter().map(|it| it.bytes_sent);
    let rounds = ranks.iter().map(|it| it.past.rounds).max();
    [rounds.unwrap(), sent().max().unwrap(), sent().sum()]
}

const P: usize = 4096;
const LOG_P: usize = 12;

#[test]
fn logarithmic_algorithms_meet_their_bounds_at_4096_ranks() {
    // Halving needs an element for each rank, and the others are for short vectors.
    const N: usize = 8;
    const LONG: usize = 8 * P;
    #[rustfmt::skip]
    let bounds = [
        (Barrier,   Bruck,           0,    [LOG_P,     LOG_P,            P * LOG_P]),
        (Barrier,   ReduceBroadcast, 0,    [2 * LOG_P, LOG_P,            2 * (P - 1)]),
        (Broadcast, Tree,            N,    [LOG_P,     N * LOG_P,        N * (P - 1)]),
        (Reduce,    Tree,            N,    [LOG_P,     N,                N * (P - 1)]),
        (Allreduce, Doubling,        N,    [LOG_P,     N * LOG_P,        N * P * LOG_P]),
        (Allreduce, ReduceBroadcast, N,    [2 * LOG_P, N * LOG_P,        2 * N * (P - 1)]),
        (Gather,    Tree,            N,    [LOG_P,     N * P / 2,        N * P / 2 * LOG_P]),
        (Scatter,   Tree,            N,    [LOG_P,     N * (P - 1),      N * P / 2 * LOG_P]),
        (Allgather,     GatherBroadcast, N, [2 * LOG_P, LONG * LOG_P,        LONG / 2 * LOG_P + LONG * (P - 1)]),
        (ReduceScatter, AllreduceCut,    N, [2 * LOG_P, 2 * (LONG - N),      2 * (LONG - N) * P]),
        (ReduceScatter, ReduceCut,       N, [2 * LOG_P, LONG + LONG / 2 - N, LONG / 2 * LOG_P + LONG * (P - 1)]),
    ];
    for (kind, algorithm, len, bound) in bounds {
        let ranks =
            Case::even(kind, P, len / 8).run(None, &|_| None, Some((algorithm, usize::MAX)));
        assert_eq!(cost(&ranks), bound, "{kind:?} by {algorithm}");
    }
    // A number of ranks that is no power of two costs two more rounds.
    let ranks = Case::even(Allreduce, P - 1, 1).run(None, &|_| None, None);
    assert_eq!(cost(&ranks)[0], LOG_P - 1 + 2);

    #[rustfmt::skip]
    let bounds = [
        (Allreduce,     Halving, LONG, [2 * LOG_P, 2 * (LONG - 8)]),
        (Reduce,        Halving, LONG, [2 * LOG_P, LONG - 8 + LONG / 2]),
        (Broadcast,     Halving, LONG, [2 * LOG_P, 2 * (LONG - 8)]),
        (Allgather,     Bruck,   N,    [LOG_P,     N * (P - 1)]),
        (Allgather,     Ring,    N,    [P - 1,     N * (P - 1)]),
        (AllToAll,      Bruck,   N,    [LOG_P,     N * P / 2 * LOG_P]),
        (AllToAll,      Direct,  N,    [P / 32,    N * (P - 1)]),
        (ReduceScatter, Direct,  N,    [P / 32,    N * (P - 1)]),
    ];
    // All ranks' memory would take too long to fill, so these are counted from the plans of a sample.
    for (kind, algorithm, len, bound) in bounds {
        let (case, mut plan, mut most) = (Case::even(kind, P, len / 8), Plan::default(), [0; 2]);
        for rank in (0..P).step_by(273).chain([case.root, case.root ^ 1]) {
            let site = Site {
                rank,
                size: P,
                hosts: None,
                widest: None,
                is_local: false,
            };
            plan.make_with(algorithm, usize::MAX, &case.shape(rank), &site, 0);
            let rounds = plan.steps.iter().filter(|&&it| it == Step::Wait).count();
            let sent = plan.steps.iter().map(|step| match step {
                Step::Send { from, .. } => from.len,
                _ => 0,
            });
            most = [most[0].max(rounds), most[1].max(sent.sum())];
        }
        assert_eq!(most, bound, "{kind:?} by {algorithm}");
    }
}

#[test]
fn of_4096_ranks_on_64_hosts_only_one_of_each_sends_messages() {
    let hosts = Hosts::new((0..P as u64).map(|rank| Some(rank % 64)), false);
    for kind in [Barrier, Broadcast, Reduce, Allreduce] {
        let case = Case::even(kind, P, usize::from(kind != Barrier));
        let ranks = case.run(Some(&hosts), &|_| Some(128 << 10), None);
        let senders = (0..P).filter(|&rank| ranks[rank].bytes_sent > 0);
        let mut hosts_that_send = Vec::from_iter(senders.map(|rank| hosts.of(rank)));
        hosts_that_send.sort();
        assert!(
            hosts_that_send.windows(2).all(|it| it[0] != it[1]),
            "{kind:?}"
        );
        let leaves_host = |(rank, it): (usize, &Rank)| {
            it.sent_to.iter().all(|&to| hosts.of(to) != hosts.of(rank))
        };
        assert!(ranks.iter().enumerate().all(leaves_host));
        assert_eq!(cost(&ranks)[0], 6, "{kind:?}");
    }
}

#[test]
fn no_leader_of_an_all_to_all_needs_more_than_a_few_mebibytes() {
    for (size, seats, len) in [(256, 128, 1024), (256, 16, 1024), (P, 128, 64), (P, 128, 8)] {
        let hosts = Hosts::new((0..size as u64).map(|rank| Some(rank / seats)), false);
        let site = Site {
            rank: 0,
            size,
            hosts: Some(&hosts),
            widest: Some(128 << 10),
            is_local: false,
        };
        let mut plan = Plan::default();
        plan.make(&Case::even(AllToAll, size, len / 8).shape(0), &site, 0);
        assert!(plan.scratch <= 9 << 20, "{size} ranks, {seats} on a host");
    }
}
