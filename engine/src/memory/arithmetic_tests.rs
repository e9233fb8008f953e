//! Every atomic on every element type, against arithmetic on wider numbers.

use proptest::collection::vec;
use proptest::prelude::*;

use super::Memory;
use crate::testing::seeded;
use crate::{AtomicOp, Domain, Element, Error, Rights};

/// An `i128` holds every integer. An `f64` holds every float, and rounding its sum or product of
/// two `f32` gives what `f32` arithmetic does.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Number {
    Integer(i128),
    Float(f64),
}

fn decode(element: Element, bytes: &[u8]) -> Number {
    use Element::*;
    let negative = matches!(element, I8 | I16 | I32 | I64) && bytes[bytes.len() - 1] >= 128;
    let mut wide = [if negative { 0xff } else { 0 }; 16];
    wide[..bytes.len()].copy_from_slice(bytes);
    match (element, i128::from_le_bytes(wide)) {
        (F32, bits) => Number::Float(f32::from_bits(bits as u32).into()),
        (F64, bits) => Number::Float(f64::from_bits(bits as u64)),
        (_, value) => Number::Integer(value),
    }
}

/// The value that an element holds after `number` is stored in it.
fn narrowed(element: Element, number: Number) -> Number {
    match (element, number) {
        (_, Number::Integer(value)) => decode(element, &value.to_le_bytes()[..element.size()]),
        (Element::F32, Number::Float(value)) => Number::Float((value as f32).into()),
        _ => number,
    }
}

fn naive(op: AtomicOp, old: Number, new: Number, expected: Number) -> Number {
    use {AtomicOp::*, Number::*};
    let [zero, one] = match old {
        Integer(_) => [Integer(0), Integer(1)],
        Float(_) => [Float(0.0), Float(1.0)],
    };
    let truth = |holds| if holds { one } else { zero };
    match (op, old, new) {
        (Sum, Integer(old), Integer(new)) => Integer(old + new),
        (Sum, Float(old), Float(new)) => Float(old + new),
        (Product, Integer(old), Integer(new)) => Integer(old.wrapping_mul(new)),
        (Product, Float(old), Float(new)) => Float(old * new),
        (And, Integer(old), Integer(new)) => Integer(old & new),
        (Or, Integer(old), Integer(new)) => Integer(old | new),
        (Xor, Integer(old), Integer(new)) => Integer(old ^ new),
        (LogicalAnd, ..) => truth(old != zero && new != zero),
        (LogicalOr, ..) => truth(old != zero || new != zero),
        (LogicalXor, ..) => truth((old == zero) != (new == zero)),
        (Min, ..) if new < old => new,
        (Max, ..) if new > old => new,
        (CompareSwap, ..) if old == expected => new,
        (Swap, ..) => new,
        _ => old,
    }
}

/// Words that often hold zeros, extremes, infinities and equal values.
fn array() -> impl Strategy<Value = Vec<u8>> {
    let special = prop::sample::select(&[0, 1, u64::MAX, 1 << 63, 1 << 31, 0x7ff << 52][..]);
    let words = vec(prop_oneof![special, any::<u64>()], 2);
    words.prop_map(|words| words.into_iter().flat_map(u64::to_le_bytes).collect())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn atomics_agree_with_plain_arithmetic(old in array(), new in array(), expected in array(), is_serial: bool) {
        let domain = Domain::new();
        let elements = (0..).map_while(Element::from_code);
        let ops = (0..).map_while(AtomicOp::from_code);
        for (op, element) in ops.flat_map(|op| elements.clone().map(move |it| (op, it))) {
            let second = if op == AtomicOp::CompareSwap { &expected[..] } else { &[] };
            let (operands, mut fetched) = ([&new, second].concat(), [0; 16]);
            let region = domain.register(domain.pool().copy_of(&old).unwrap(), Rights::WRITE).unwrap();
            if is_serial {
                // SAFETY: only this thread touches it.
                unsafe { region.serialize_atomics() };
            }
            let mut target = domain.regions.enter_whole(region.remote().key(), Rights::WRITE).unwrap();
            let (result, mut after) = (target.apply(0, (op, element), &operands, Some(&mut fetched)), [0; 16]);
            region.read(0, &mut after).unwrap();
            if !op.supports(element) {
                prop_assert_eq!((result, &after[..]), (Err(Error::BadOperands), &old[..]));
                continue;
            }
            prop_assert_eq!((result, &fetched[..]), (Ok(()), &old[..]));
            for at in (0..old.len()).step_by(element.size()) {
                let [old, new, expected, after] = [&old[..], &new, &expected, &after]
                    .map(|bytes| decode(element, &bytes[at..at + element.size()]));
                let wanted = narrowed(element, naive(op, old, new, expected));
                let is_nan = |it| matches!(it, Number::Float(value) if value.is_nan());
                prop_assert!(after == wanted || is_nan(after) && is_nan(wanted), "{op:?} {element:?}");
            }
        }
    }
}

#[test]
fn unaligned_atomics_from_several_threads_lose_nothing() {
    const EACH: u64 = if cfg!(miri) { 20 } else { 50_000 };
    let (domain, mut words) = (crate::Domain::new(), [0u64; 2]);
    // SAFETY: the words outlast the region.
    let memory = unsafe { Memory::from_raw(words.as_mut_ptr().cast(), 16) };
    let region = domain
        .register_with_key(memory, crate::Rights::WRITE, 1)
        .unwrap();
    let add = || {
        let mut target = domain.regions.enter(1, 7, 8, crate::Rights::WRITE).unwrap();
        for _ in 0..EACH {
            target
                .apply(0, (AtomicOp::Sum, Element::U64), &1u64.to_le_bytes(), None)
                .unwrap();
        }
    };
    std::thread::scope(|scope| drop([scope.spawn(add), scope.spawn(add)]));
    let mut sum = [0; 8];
    region.read(7, &mut sum).unwrap();
    assert_eq!(u64::from_le_bytes(sum), 2 * EACH);
}
