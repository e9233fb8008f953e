//! Each collective, with every element of its answer checked.

use spinwire::Reduction::{self, *};
use spinwire::{Collective, Endpoint, Group};

/// What a rank has for another, unlike anything in the calls just before.
fn block(from: usize, to: usize, count: usize) -> Vec<u64> {
    let stem = (from as u64) << 50 | (to as u64) << 42 | (count as u64 % 1024) << 32;
    (0..count as u64).map(|at| stem + at).collect()
}

fn sum(size: usize, to: usize, count: usize) -> Vec<u64> {
    let add = |sum: Vec<u64>, from| {
        (sum.iter().zip(block(from, to, count)))
            .map(|(a, b)| a + b)
            .collect()
    };
    (0..size).fold(vec![0; count], add)
}

#[track_caller]
fn check(
    me: &mut Endpoint,
    group: Group,
    expected: Vec<u64>,
    describe: impl for<'a> FnOnce(&'a [u64], &'a mut [u64]) -> Collective<'a>,
    input: &[u64],
) {
    let mut output = vec![!0; expected.len()];
    group.run(me, describe(input, &mut output)).unwrap();
    assert!(
        output == expected,
        "wrong on {group:?}, with {} elements",
        output.len()
    );
}

pub fn sum_ranks(me: &mut Endpoint, group: Group, count: usize) {
    let mut vector = block(group.rank(), 0, count);
    (group.run(me, Collective::allreduce_in_place(&mut vector, Sum))).unwrap();
    assert!(vector == sum(group.size(), 0, count));
}

/// Vectors and blocks have `count` elements, or where they vary up to twice as many.
pub fn every_collective(me: &mut Endpoint, group: Group, count: usize) {
    let (rank, size) = (group.rank(), group.size());
    let root = (count + 1) % size;
    let at_root = |vector: Vec<u64>| if rank == root { vector } else { Vec::new() };
    let own = &block(rank, 0, count);
    group.run(me, Collective::barrier()).unwrap();
    let mut vector = own.clone();
    group
        .run(me, Collective::broadcast(root, &mut vector))
        .unwrap();
    assert!(vector == block(root, 0, count));
    let total = sum(size, 0, count);
    check(
        me,
        group,
        at_root(total.clone()),
        |i, o| Collective::reduce(root, i, o, Sum),
        own,
    );
    check(
        me,
        group,
        total,
        |i, o| Collective::allreduce(i, o, Sum),
        own,
    );

    let counts = |len: &dyn Fn(usize) -> usize| Vec::from_iter((0..size).map(len));
    let row = |each: &dyn Fn(usize) -> Vec<u64>| Vec::from_iter((0..size).flat_map(each));
    for varies in [false, true] {
        let len = |it: usize| if varies { it % 3 * count } else { count };
        let lens = &counts(&len);
        let (own, all) = (&block(rank, 0, len(rank)), row(&|it| block(it, 0, len(it))));
        check(
            me,
            group,
            at_root(all.clone()),
            |i, o| match varies {
                true => Collective::gather_varied(root, i, o, lens),
                false => Collective::gather(root, i, o),
            },
            own,
        );
        check(
            me,
            group,
            all,
            |i, o| match varies {
                true => Collective::allgather_varied(i, o, lens),
                false => Collective::allgather(i, o),
            },
            own,
        );

        let blocks = &row(&|it| block(rank, it, len(it)));
        check(
            me,
            group,
            block(root, rank, len(rank)),
            |i, o| match varies {
                true => Collective::scatter_varied(root, i, lens, o),
                false => Collective::scatter(root, i, o),
            },
            blocks,
        );
        check(
            me,
            group,
            sum(size, rank, len(rank)),
            |i, o| match varies {
                true => Collective::reduce_scatter_varied(i, lens, o, Sum),
                false => Collective::reduce_scatter(i, o, Sum),
            },
            blocks,
        );

        let (sent, received) = (
            &counts(&|to| len(rank + 2 * to)),
            &counts(&|from| len(from + 2 * rank)),
        );
        check(
            me,
            group,
            row(&|it| block(it, rank, received[it])),
            |i, o| match varies {
                true => Collective::all_to_all_varied(i, sent, o, received),
                false => Collective::all_to_all(i, o),
            },
            &row(&|it| block(rank, it, sent[it])),
        );
    }
}

/// Each reduction of each type, against the same arithmetic done one element at a time.
pub fn every_reduction(me: &mut Endpoint, group: Group) {
    macro_rules! check {
        ($type:ty: $($reduction:ident $op:expr),*) => {
            let value = |rank: usize, at: usize| 3 - ((rank * 5 + at * at) % 7 * (at % 3)) as i8;
            let ops: &[(Reduction, fn($type, $type) -> $type)] = &[$(($reduction, $op)),*];
            for (&(reduction, op), count) in ops.iter().flat_map(|op| [(op, 5), (op, 333)]) {
                let mut vector = Vec::from_iter((0..count).map(|at| value(group.rank(), at) as $type));
                group.run(me, Collective::allreduce_in_place(&mut vector, reduction)).unwrap();
                let expected = |at| (0..group.size()).map(|rank| value(rank, at) as $type).reduce(op).unwrap();
                assert_eq!(vector, Vec::from_iter((0..count).map(expected)), "{reduction:?} of {}", stringify!($type));
            }
        };
    }
    macro_rules! integers {
        ($($type:ty),*) => {$(
            check!($type: Sum <$type>::wrapping_add, Product <$type>::wrapping_mul, Min Ord::min, Max Ord::max,
                And |a, b| a & b, Or |a, b| a | b, Xor |a, b| a ^ b,
                LogicalAnd |a, b| (a != 0 && b != 0).into(), LogicalOr |a, b| (a != 0 || b != 0).into(),
                LogicalXor |a, b| ((a != 0) != (b != 0)).into());
        )*};
    }
    integers!(i8, u8, i16, u16, i32, u32, i64, u64);
    check!(f32: Sum |a, b| a + b, Product |a, b| a * b, Min f32::min, Max f32::max);
    check!(f64: Sum |a, b| a + b, Product |a, b| a * b, Min f64::min, Max f64::max);
}
