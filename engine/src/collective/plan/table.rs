//! The one table that chooses algorithms. A collective takes the first row that fits it.
//!
//! All ranks of a team have the same facts. Across hosts, whether a reduction has two levels decides
//! the order of its arithmetic, so that depends on nothing but the ranks, their hosts and the length.

use super::team::{Place, Team};
use crate::Algorithm::{self, *};
use crate::CollectiveKind::{self, *};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const ANY: usize = usize::MAX;
/// Up to so many ranks of a board each read the short posts of all.
pub const MOST_EXCHANGING: usize = 16;
const FEW: usize = MOST_EXCHANGING;
const LEADERS_LOAD: usize = 4 * MIB;

#[derive(Clone, Copy)]
pub struct Facts {
    kind: CollectiveKind,
    place: Place,
    is_crowded: bool,
    ranks: usize,
    /// The bytes of the vector, or of the longest block, unless only each block's two ends know.
    len: Option<usize>,
}

impl Facts {
    pub fn new(kind: CollectiveKind, team: &Team, len: usize) -> Facts {
        Facts {
            len: Some(len),
            ..Facts::private(kind, team)
        }
    }

    pub fn private(kind: CollectiveKind, team: &Team) -> Facts {
        Facts {
            kind,
            place: team.place,
            is_crowded: team.is_crowded,
            ranks: team.size,
            len: None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum When {
    Always,
    /// The ranks are on one host, and have a board.
    Board,
    /// They also outnumber its CPUs.
    CrowdedBoard,
    /// Some of several hosts have several ranks.
    Hosts,
    /// The blocks of one host also fit in `LEADERS_LOAD`, which its leader holds twice.
    LightHosts,
    /// Some host's ranks outnumber its CPUs. The fewest messages and waits in all then beat the fewest rounds.
    Crowded,
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    when: When,
    most_ranks: usize,
    longest: usize,
    pub algorithm: Algorithm,
    /// The most bytes of a vector, or of all blocks together, in one slice.
    slice: usize,
}

impl Row {
    /// The most bytes of a vector, or of each block, in one slice.
    pub fn slice(&self, kind: CollectiveKind, ranks: usize) -> usize {
        match kind.has_blocks() && self.slice != ANY {
            true => (self.slice / ranks).next_multiple_of(KIB),
            false => self.slice,
        }
    }

    fn fits(&self, it: Facts) -> bool {
        let holds = match self.when {
            When::Always => true,
            When::Board => it.place == Place::Board,
            When::CrowdedBoard => it.place == Place::Board && it.is_crowded,
            When::Hosts => matches!(it.place, Place::Hosts(_)),
            When::LightHosts => matches!((it.place, it.len), (Place::Hosts(seats), Some(len))
                if len <= LEADERS_LOAD / seats / it.ranks),
            When::Crowded => it.is_crowded,
        };
        holds && it.ranks <= self.most_ranks && it.len <= Some(self.longest)
    }
}

macro_rules! rows {
    ($($when:ident, $ranks:expr, $longest:expr, $algorithm:ident, $slice:expr;)*) => {
        &[$(Row {
            when: When::$when,
            most_ranks: $ranks,
            longest: $longest,
            algorithm: $algorithm,
            slice: $slice,
        }),*]
    };
}

#[rustfmt::skip]
fn rows(facts: Facts) -> &'static [Row] {
    //      when          ranks  length     algorithm        slice
    match facts.kind {
        _ if facts.len.is_none() => rows! {
            Board,        ANY,   ANY,       Shared,          ANY;
            Always,       ANY,   ANY,       Direct,          ANY;
        },
        Barrier => rows! {
            Board,        64,    ANY,       Shared,          ANY;
            Board,        ANY,   ANY,       ReduceBroadcast, ANY;
            Hosts,        ANY,   ANY,       TwoLevel,        ANY;
            Always,       2,     ANY,       Bruck,           ANY;
            Crowded,      ANY,   ANY,       ReduceBroadcast, ANY;
            Always,       ANY,   ANY,       Bruck,           ANY;
        },
        Broadcast => rows! {
            Board,        ANY,   ANY,       Shared,          MIB;
            Hosts,        ANY,   ANY,       TwoLevel,        4 * MIB;
            Always,       3,     ANY,       Tree,            MIB;
            Crowded,      FEW,   32 * KIB,  Direct,          ANY;
            Crowded,      ANY,   ANY,       Tree,            MIB;
            Always,       ANY,   128 * KIB, Tree,            ANY;
            Always,       ANY,   ANY,       Halving,         8 * MIB;
        },
        Reduce => rows! {
            Board,        4,     ANY,       Shared,          MIB;
            CrowdedBoard, ANY,   ANY,       Shared,          MIB;
            Board,        ANY,   4 * KIB,   Shared,          MIB;
            Board,        ANY,   ANY,       SharedSplit,     MIB;
            Hosts,        ANY,   ANY,       TwoLevel,        4 * MIB;
            Always,       3,     ANY,       Tree,            256 * KIB;
            Crowded,      FEW,   4 * KIB,   Direct,          ANY;
            Crowded,      ANY,   ANY,       Tree,            256 * KIB;
            Always,       ANY,   64 * KIB,  Tree,            ANY;
            Always,       ANY,   ANY,       Halving,         8 * MIB;
        },
        Allreduce => rows! {
            Board,        2,     ANY,       Shared,          MIB;
            Board,        FEW,   KIB,       Shared,          MIB;
            CrowdedBoard, 64,    KIB,       Shared,          MIB;
            Board,        ANY,   KIB,       ReduceBroadcast, MIB;
            Board,        ANY,   ANY,       SharedSplit,     MIB;
            Hosts,        ANY,   ANY,       TwoLevel,        4 * MIB;
            Always,       2,     128 * KIB, Doubling,        ANY;
            Crowded,      ANY,   128 * KIB, ReduceBroadcast, ANY;
            Always,       ANY,   16 * KIB,  Doubling,        ANY;
            // Half of such a slice goes by rendezvous, so TCP keeps no copy of it.
            Always,       8,     ANY,       Halving,         2 * MIB;
            Always,       ANY,   ANY,       Halving,         8 * MIB;
        },
        Gather => rows! {
            Board,        ANY,   ANY,       Shared,          8 * MIB;
            Hosts,        ANY,   4 * KIB,   TwoLevel,        4 * MIB;
            Always,       8,     ANY,       Direct,          2 * MIB;
            Always,       ANY,   4 * KIB,   Tree,            4 * MIB;
            Always,       ANY,   ANY,       Direct,          ANY;
        },
        Scatter => rows! {
            Board,        2,     ANY,       Shared,          MIB;
            Board,        ANY,   64 * KIB,  Shared,          MIB;
            Board,        ANY,   ANY,       Direct,          ANY;
            Hosts,        ANY,   4 * KIB,   TwoLevel,        4 * MIB;
            Always,       8,     ANY,       Direct,          2 * MIB;
            Always,       ANY,   4 * KIB,   Tree,            4 * MIB;
            Always,       ANY,   ANY,       Direct,          ANY;
        },
        Allgather => rows! {
            Board,        ANY,   ANY,       Shared,          8 * MIB;
            Hosts,        ANY,   ANY,       TwoLevel,        4 * MIB;
            Always,       3,     ANY,       Direct,          2 * MIB;
            Crowded,      ANY,   4 * KIB,   GatherBroadcast, 4 * MIB;
            Always,       ANY,   32 * KIB,  Bruck,           4 * MIB;
            Crowded,      ANY,   ANY,       Direct,          ANY;
            Always,       ANY,   ANY,       Ring,            ANY;
        },
        ReduceScatter => rows! {
            Board,        ANY,   ANY,       Shared,          MIB;
            Hosts,        ANY,   ANY,       AllreduceCut,    4 * MIB;
            Always,       3,     ANY,       Direct,          MIB;
            Crowded,      ANY,   16 * KIB,  ReduceCut,       4 * MIB;
            Always,       ANY,   4 * KIB,   AllreduceCut,    4 * MIB;
            Always,       ANY,   ANY,       Direct,          4 * MIB;
        },
        AllToAll => rows! {
            Board,        ANY,   ANY,       Shared,          4 * MIB;
            LightHosts,   256,   KIB,       TwoLevel,        ANY;
            LightHosts,   ANY,   64,        TwoLevel,        ANY;
            Always,       7,     ANY,       Direct,          2 * MIB;
            Always,       ANY,   512,       Bruck,           ANY;
            Always,       ANY,   ANY,       Direct,          ANY;
        },
    }
}

pub fn choose(facts: Facts) -> &'static Row {
    let fitting = rows(facts).iter().find(|row| row.fits(facts));
    fitting.expect("the last row of each kind fits anything")
}
