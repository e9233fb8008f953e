//! Applying an atomic to a region, with the processor's own atomic instructions if it is aligned.

use super::racy::Cells;
use super::{Kernel, Memory, Piece};
use crate::process::Global;
use crate::{AtomicOp, Element, Error, Reduction};

/// Keeps atomics on unaligned elements apart. Only the region's own process applies them.
static UNALIGNED: Global<()> = Global::new();

impl AtomicOp {
    #[inline]
    fn reduction(self) -> Option<Reduction> {
        macro_rules! same {
            ($($name:ident)*) => {
                match self {
                    $(AtomicOp::$name => Some(Reduction::$name),)*
                    AtomicOp::Swap | AtomicOp::Read | AtomicOp::CompareSwap => None,
                }
            };
        }
        same!(Sum Product Min Max And Or Xor LogicalAnd LogicalOr LogicalXor)
    }

    /// Does to `target` what an [atomic](crate::Operation::atomic) does to a region.
    #[inline]
    pub fn apply(self, element: Element, target: &mut [u8], operands: &[u8]) -> Result<(), Error> {
        if self.target_len(element, operands.len()) != Some(target.len()) {
            return Err(Error::BadOperands);
        }
        if self == AtomicOp::Read {
            return Ok(());
        }
        if self == AtomicOp::Swap {
            let (start, len) = (target.as_mut_ptr(), target.len());
            // SAFETY: the two are as long. Cells store a word whole, for a reader in another process.
            unsafe { Cells(Piece { start, len }).store(operands.as_ptr(), start, len) };
            return Ok(());
        }
        if let Some(kernel) = self.reduction().and_then(|it| Kernel::of(it, element)) {
            let place = target.as_mut_ptr();
            // SAFETY: the two are as long, and apart.
            unsafe { kernel.combine(place, operands.as_ptr(), place, operands.len()) };
            return Ok(());
        }
        let (size, expected) = (element.size(), &operands[operands.len() - target.len()..]);
        let operands = operands.chunks(size).zip(expected.chunks(size));
        for (place, (operand, expected)) in target.chunks_mut(size).zip(operands) {
            if let Some(new) = combine(self, element, widen(place), widen(operand), widen(expected))
            {
                place.copy_from_slice(&new.to_le_bytes()[..size]);
            }
        }
        Ok(())
    }
}

impl Memory {
    /// Combines `operands` with the part of this memory that starts at `offset`, and leaves the old
    /// values in `old` if given.
    #[inline(always)]
    pub(crate) fn apply(
        &mut self,
        offset: usize,
        (op, element): (AtomicOp, Element),
        operands: &[u8],
        old: Option<&mut [u8]>,
    ) -> Result<(), Error> {
        let len = (op.target_len(element, operands.len())).ok_or(Error::BadOperands)?;
        let whole = self.contiguous().ok_or(Error::Misaligned)?;
        if offset > whole.len || len > whole.len - offset {
            return Err(Error::OutOfBounds);
        }
        let target = whole.skip(offset).first(len);
        if !self.is_serial() {
            self.apply_to_each(offset, target, (op, element), operands, old);
            return Ok(());
        }
        old.into_iter().for_each(|old| self.read(offset, old));
        match op {
            _ if len == 0 => {}
            // This stores each byte once, so it never raises a flag that has just been taken.
            AtomicOp::Swap => self.write(offset, operands),
            _ => {
                // SAFETY: it lies in the region, whose owner has promised that nothing else touches it.
                let target = unsafe { std::slice::from_raw_parts_mut(target.start, len) };
                op.apply(element, target, operands)?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn apply_to_each(
        &mut self,
        offset: usize,
        target: Piece,
        (op, element): (AtomicOp, Element),
        operands: &[u8],
        mut old: Option<&mut [u8]>,
    ) {
        let (size, cells) = (element.size(), self.cells());
        let aligned = target.start.addr().is_multiple_of(size);
        let _apart = (!aligned).then(|| UNALIGNED.lock());
        // The expected values of a compare-and-swap are the second half; others never use them.
        let expected = &operands[operands.len() - target.len..];
        for at in (0..target.len).step_by(size) {
            let (operand, expected) = (
                widen(&operands[at..at + size]),
                widen(&expected[at..at + size]),
            );
            let change = |current| combine(op, element, current, operand, expected);
            let before = if aligned {
                // SAFETY: the element is aligned and lies in this memory, which peers may write.
                unsafe { cells.update(target.start.wrapping_add(at), size, change) }
            } else {
                self.update_in_parts(offset + at, size, change)
            };
            if let Some(old) = &mut old {
                old[at..at + size].copy_from_slice(&before.to_le_bytes()[..size]);
            }
        }
    }

    #[cold]
    fn update_in_parts(
        &mut self,
        at: usize,
        size: usize,
        change: impl Fn(u64) -> Option<u64>,
    ) -> u64 {
        let mut bytes = [0; 8];
        self.read(at, &mut bytes[..size]);
        let before = u64::from_le_bytes(bytes);
        if let Some(after) = change(before) {
            self.write(at, &after.to_le_bytes()[..size]);
        }
        before
    }
}

fn widen(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rev()
        .fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// The new bits of one element, or `None` to leave it alone.
fn combine(
    op: AtomicOp,
    element: Element,
    current: u64,
    operand: u64,
    expected: u64,
) -> Option<u64> {
    macro_rules! numbers {
        ($from:expr, $to:expr, $add:expr, $multiply:expr) => {{
            let (old, new, zero) = ($from(current), $from(operand), $from(0));
            let truth = |value: bool| Some($to(u8::from(value) as _));
            match op {
                AtomicOp::Sum => Some($to($add(old, new))),
                AtomicOp::Product => Some($to($multiply(old, new))),
                AtomicOp::Min => (new < old).then_some(operand),
                AtomicOp::Max => (new > old).then_some(operand),
                AtomicOp::And => Some(current & operand),
                AtomicOp::Or => Some(current | operand),
                AtomicOp::Xor => Some(current ^ operand),
                AtomicOp::LogicalAnd => truth(old != zero && new != zero),
                AtomicOp::LogicalOr => truth(old != zero || new != zero),
                AtomicOp::LogicalXor => truth((old != zero) != (new != zero)),
                AtomicOp::Swap => Some(operand),
                AtomicOp::Read => None,
                AtomicOp::CompareSwap => (old == $from(expected)).then_some(operand),
            }
        }};
    }
    macro_rules! integers {
        ($type:ty) => {
            numbers!(
                |bits: u64| bits as $type,
                |value: $type| value as u64,
                <$type>::wrapping_add,
                <$type>::wrapping_mul
            )
        };
    }
    macro_rules! floats {
        ($type:ty) => {
            numbers!(
                |bits: u64| <$type>::from_bits(bits as _),
                |value: $type| u64::from(value.to_bits()),
                std::ops::Add::add,
                std::ops::Mul::mul
            )
        };
    }
    match element {
        Element::I8 => integers!(i8),
        Element::U8 => integers!(u8),
        Element::I16 => integers!(i16),
        Element::U16 => integers!(u16),
        Element::I32 => integers!(i32),
        Element::U32 => integers!(u32),
        Element::I64 => integers!(i64),
        Element::U64 => integers!(u64),
        Element::F32 => floats!(f32),
        Element::F64 => floats!(f64),
    }
}
