//! Remote atomics, against a local model.

use std::sync::atomic::Ordering::SeqCst;

use spinwire::{
    AtomicOp, Element, Error, MAX_ATOMIC_BYTES, Operation, Peer, RemoteAddress, Rights,
};
use spinwire_tests::{Node, Role, Scenario, pattern, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(atomics_match_a_local_model),
        scenario!(atomics_from_many_peers_lose_nothing).roles(4),
        scenario!(bad_atomics_are_refused),
    ]
}

const OPS: [AtomicOp; 13] = {
    use AtomicOp::*;
    [
        Sum,
        Product,
        Min,
        Max,
        And,
        Or,
        Xor,
        LogicalAnd,
        LogicalOr,
        LogicalXor,
        Swap,
        Read,
        CompareSwap,
    ]
};

trait Number: Copy + PartialOrd + std::fmt::Debug {
    const ELEMENT: Element;
    /// Zero, one, and then values at the edges of the type.
    const SAMPLES: [Self; 6];
    fn bytes(self) -> Vec<u8>;
    fn arithmetic(self, op: AtomicOp, other: Self) -> Self;
}

macro_rules! integers {
    ($($type:ty: $element:ident),*) => {$(
        impl Number for $type {
            const ELEMENT: Element = Element::$element;
            const SAMPLES: [Self; 6] = [0, 1, 77, !4, <$type>::MAX, <$type>::MAX.wrapping_add(1) | 2];
            fn bytes(self) -> Vec<u8> {
                self.to_le_bytes().into()
            }
            fn arithmetic(self, op: AtomicOp, other: Self) -> Self {
                match op {
                    AtomicOp::Sum => self.wrapping_add(other),
                    AtomicOp::Product => self.wrapping_mul(other),
                    AtomicOp::And => self & other,
                    AtomicOp::Or => self | other,
                    _ => self ^ other,
                }
            }
        }
    )*};
}
integers!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64);

macro_rules! floats {
    ($($type:ty: $element:ident),*) => {$(
        impl Number for $type {
            const ELEMENT: Element = Element::$element;
            const SAMPLES: [Self; 6] = [0.0, 1.0, -2.5, 0.1, <$type>::MAX, <$type>::MIN_POSITIVE];
            fn bytes(self) -> Vec<u8> {
                self.to_le_bytes().into()
            }
            fn arithmetic(self, op: AtomicOp, other: Self) -> Self {
                if op == AtomicOp::Sum { self + other } else { self * other }
            }
        }
    )*};
}
floats!(f32: F32, f64: F64);

fn model<N: Number>(op: AtomicOp, old: N, operand: N, expected: N) -> N {
    let (zero, truth) = (N::SAMPLES[0], |value: bool| N::SAMPLES[usize::from(value)]);
    let operand_if = |take: bool| if take { operand } else { old };
    match op {
        AtomicOp::Min => operand_if(operand < old),
        AtomicOp::Max => operand_if(operand > old),
        AtomicOp::Swap => operand,
        AtomicOp::Read => old,
        AtomicOp::CompareSwap => operand_if(old == expected),
        AtomicOp::LogicalAnd => truth(old != zero && operand != zero),
        AtomicOp::LogicalOr => truth(old != zero || operand != zero),
        AtomicOp::LogicalXor => truth((old != zero) ^ (operand != zero)),
        _ => old.arithmetic(op, operand),
    }
}

/// Every operation on one array that holds every triple of samples, fetching and not.
fn check_type<N: Number>(me: &mut Node, peer: Peer, place: RemoteAddress) {
    let triples =
        Vec::from_iter((0..216).map(|at| [at % 6, at / 6 % 6, at / 36].map(|at| N::SAMPLES[at])));
    let column = |pick: &dyn Fn([N; 3]) -> N| {
        Vec::from_iter(triples.iter().flat_map(|&triple| pick(triple).bytes()))
    };
    let old = column(&|triple| triple[0]);
    for op in OPS.into_iter().filter(|op| op.supports(N::ELEMENT)) {
        let mut operands = column(&|triple| triple[1]);
        if op == AtomicOp::CompareSwap {
            operands.extend(column(&|triple| triple[2]));
        }
        let new = column(&|[old, operand, expected]| model(op, old, operand, expected));
        for fetch in [false, true] {
            let make = if fetch {
                Operation::fetch_atomic
            } else {
                Operation::atomic
            };
            let steps = [
                Operation::put(peer, me.copy_of(&old), place),
                Operation::fence(peer),
                make(peer, op, N::ELEMENT, me.copy_of(&operands), place),
                Operation::fence(peer),
                Operation::get(peer, me.poisoned(old.len()), place),
            ];
            let done = steps
                .map(|step| me.start(step))
                .map(|step| me.wait_ok(step));
            assert!(
                !fetch || done[2].bytes() == old,
                "{op:?} on {:?} fetched wrongly",
                N::ELEMENT
            );
            assert!(
                done[4].bytes() == new,
                "{op:?} on {:?} stored wrongly",
                N::ELEMENT
            );
        }
    }
}

fn atomics_match_a_local_model(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    if role.id == 1 {
        let _region = me.expose(me.poisoned(MAX_ATOMIC_BYTES));
        return me.barrier();
    }
    let place = me.hear_region(1).at(8);
    let checks = [
        check_type::<i8>,
        check_type::<u8>,
        check_type::<i16>,
        check_type::<u16>,
        check_type::<i32>,
        check_type::<u32>,
        check_type::<i64>,
        check_type::<u64>,
        check_type::<f32>,
        check_type::<f64>,
    ];
    checks.iter().for_each(|check| check(&mut me, peer, place));
    me.barrier();
}

/// Three peers and the owner draw tickets from one word, and no ticket is drawn twice.
fn atomics_from_many_peers_lose_nothing(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    let each = scale::count(2000);
    if role.id != 0 {
        let word = me.hear_region(0).at(0);
        let draws = Vec::from_iter((0..each).map(|_| {
            let one = me.copy_of(&1u64.to_le_bytes());
            me.start(Operation::fetch_atomic(
                peers[0],
                AtomicOp::Sum,
                Element::U64,
                one,
                word,
            ))
        }));
        let ticket = |op| u64::from_le_bytes(me.wait_ok(op).bytes().try_into().unwrap());
        let tickets = Vec::from_iter(draws.into_iter().map(ticket));
        assert!(tickets.is_sorted());
        return role.tell(0, tickets);
    }
    let region = me.domain().allocate(8, Rights::READ_WRITE).unwrap();
    me.announce(&region);
    let mut tickets = Vec::from_iter((0..each).map(|_| {
        me.turn();
        region
            .with_atomic(0, |word| word.fetch_add(1, SeqCst))
            .unwrap()
    }));
    role.others()
        .for_each(|id| tickets.extend(me.hear::<Vec<u64>>(id)));
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(0..(each * role.count) as u64));
}

fn bad_atomics_are_refused(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    if role.id == 1 {
        let region = me.expose(me.poisoned(2 * MAX_ATOMIC_BYTES));
        me.barrier();
        let bytes = me.deregister(region);
        pattern::check_poison(&bytes[..MAX_ATOMIC_BYTES]);
        return pattern::check(1, &bytes[MAX_ATOMIC_BYTES..]);
    }
    let remote = me.hear_region(1);
    let cases = [
        (AtomicOp::Sum, Element::U32, 6, 0, Err(Error::BadOperands)),
        (AtomicOp::Xor, Element::F64, 8, 0, Err(Error::BadOperands)),
        (
            AtomicOp::CompareSwap,
            Element::U64,
            8,
            0,
            Err(Error::BadOperands),
        ),
        (
            AtomicOp::Swap,
            Element::U8,
            MAX_ATOMIC_BYTES + 1,
            0,
            Err(Error::BadOperands),
        ),
        (AtomicOp::Swap, Element::U8, 0, 0, Ok(())),
        (
            AtomicOp::Swap,
            Element::U8,
            MAX_ATOMIC_BYTES,
            MAX_ATOMIC_BYTES as u64,
            Ok(()),
        ),
    ];
    for (op, element, len, offset, result) in cases {
        for make in [Operation::atomic, Operation::fetch_atomic] {
            let operation = make(peer, op, element, me.patterned(1, len), remote.at(offset));
            assert_eq!(
                me.outcome(operation),
                result,
                "{op:?} on {len} bytes of {element:?}"
            );
        }
    }
    me.barrier();
}
