//! What a rank publishes, and what it learns from the ranks on its own host.

use rustix::thread::{CpuSet, sched_getaffinity};
use spinwire::{Address, Idle, Placement};

const CPU_BYTES: usize = 128;
const HOST_BYTES: usize = 32;

/// `spinwire_card_t`: how to reach a rank, and the CPUs on which it may run.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Card {
    address: [u8; Address::LEN],
    cpus: [u8; CPU_BYTES],
    /// The CPU on which its poller spins, if any.
    poller: [u8; 2],
    /// The start of the name of its host.
    host: [u8; HOST_BYTES],
}

const _: () = assert!(size_of::<Card>() == 226);

impl Card {
    pub const BLANK: Card = Card {
        address: [0; Address::LEN],
        cpus: [0; CPU_BYTES],
        poller: [u8::MAX; 2],
        host: [0; HOST_BYTES],
    };

    pub fn own(address: &Address, poller: Option<Placement>) -> Card {
        let poller = poller.filter(|it| it.idle != Idle::Sleep);
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus = (0..CpuSet::MAX_CPU.min(8 * CPU_BYTES)).filter(|&cpu| allowed.is_set(cpu));
        let system = rustix::system::uname();
        let host = system.nodename().to_bytes();
        Card {
            address: address.to_bytes(),
            host: std::array::from_fn(|at| host.get(at).copied().unwrap_or(0)),
            poller: poller.map_or(u16::MAX, |it| it.cpu as u16).to_le_bytes(),
            ..Card::on(cpus)
        }
    }

    fn on(cpus: impl IntoIterator<Item = usize>) -> Card {
        let mut card = Card::BLANK;
        for cpu in cpus {
            card.cpus[cpu / 8] |= 1 << (cpu % 8);
        }
        card
    }

    pub fn host(&self) -> String {
        crate::host::text_of(&self.host)
    }

    pub fn address(&self) -> Option<Address> {
        Address::from_bytes(&self.address).ok()
    }

    /// Whether this rank, and the ranks and pollers that may run on its CPUs, are more than those CPUs.
    /// Open MPI knows only of slots, and so misses a job under `taskset` or in a small container.
    pub fn is_crowded_by(&self, others: &[Card]) -> bool {
        let shares = |other: &&Card| self.cpus.iter().zip(other.cpus).any(|(a, b)| a & b != 0);
        let cpus: u32 = self.cpus.iter().map(|byte| byte.count_ones()).sum();
        let polls_here = |card: &&Card| {
            let cpu = usize::from(u16::from_le_bytes(card.poller));
            (self.cpus.get(cpu / 8)).is_some_and(|byte| byte >> (cpu % 8) & 1 != 0)
        };
        let pollers = others.iter().chain([self]).filter(polls_here).count();
        cpus > 0 && others.iter().filter(shares).count() + pollers >= cpus as usize
    }
}

#[test]
fn only_ranks_that_share_a_cpu_crowd_it() {
    let crowded = |own: &[usize], others: &[&[usize]]| {
        let card = |cpus: &&[usize]| Card::on(cpus.iter().copied());
        card(&own).is_crowded_by(&Vec::from_iter(others.iter().map(card)))
    };
    assert!(!crowded(&[0], &[&[1], &[2], &[900]]));
    assert!(crowded(&[900], &[&[1], &[900]]));
    assert!(!crowded(&[0, 1], &[&[0, 1]]));
    assert!(crowded(&[0, 1], &[&[0, 1], &[0, 1]]));
    assert!(!crowded(&[], &[&[0]]));
    let beside = |cpu: u16| {
        [Card {
            poller: cpu.to_le_bytes(),
            ..Card::on([1])
        }]
    };
    assert!(Card::on([0]).is_crowded_by(&beside(0)) && !Card::on([0]).is_crowded_by(&beside(2)));
}
