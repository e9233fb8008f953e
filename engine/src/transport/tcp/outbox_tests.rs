//! The outbox against a plain queue of bytes.

use proptest::collection::vec;
use proptest::prelude::*;

use super::outbox::{MOST_PARTS, Outbox};
use crate::testing::seeded;
use crate::{Memory, OpId, Pool};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn bytes_leave_in_order_however_they_are_cut(steps in vec((0..6u8, 1..700usize), 0..60)) {
        let (pool, mut outbox, mut unsent) = (Pool::new(), Outbox::default(), Vec::new());
        let mut payloads: Vec<(OpId, Memory)> = Vec::new();
        for (number, (action, len)) in steps.into_iter().enumerate() {
            let bytes = Vec::from_iter((0..len).map(|at| (number + at) as u8));
            match action {
                0 => {
                    outbox.reserve(len).copy_from_slice(&bytes);
                    unsent.extend(bytes);
                }
                1 | 2 if outbox.takes_payload(false) => {
                    let (op, payload) = (OpId(len as u64 % 4), pool.copy_of(&bytes).unwrap());
                    payloads.push((op, payload.into()));
                    outbox.reserve(1).fill(action);
                    outbox.attach(op, payloads[payloads.len() - 1].1.piece(0), false);
                    unsent.extend([action].into_iter().chain(bytes));
                }
                3 => outbox.detach(|op| op == OpId(len as u64 % 4)),
                _ => outbox.consume(unsent.drain(..len.min(unsent.len())).count()),
            }
            for (op, payload) in &mut payloads {
                if outbox.attached().all(|attached| attached != *op) {
                    payload.write(0, &vec![0xfe; payload.len()]);
                }
            }
            prop_assert!(outbox.parts().count() <= MOST_PARTS);
            let parts = outbox.parts().map(|part| (part.start, part.len));
            // SAFETY: the parts lie in the stage and in `payloads`, which are left alone meanwhile.
            let parts = unsafe { Memory::from_raw_ranges(parts) };
            let mut offered = vec![0; parts.len()];
            parts.read(0, &mut offered);
            prop_assert_eq!(&offered, &unsent);
            prop_assert_eq!(outbox.is_empty(), unsent.is_empty());
        }
    }
}
