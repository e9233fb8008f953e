//! One collective on one rank: its shape, its arithmetic and its memory.

use std::time::Instant;

use super::plan::{Area, Shape};
use crate::memory::Kernel;
use crate::{CollectiveKind, Element, Reduction};

/// What two collectives must share for one's plan to serve the other, besides their lists.
pub type Likeness = [u64; 2];

#[derive(Debug)]
pub struct Call {
    pub shape: Shape,
    pub reduction: (Reduction, Element),
    pub input: *const u8,
    pub output: *mut u8,
    /// The lengths of those two, unless whoever made the call vouches for them.
    pub lens: Option<[usize; 2]>,
    /// The size of their elements, which no block may divide.
    pub unit: usize,
    pub deadline: Option<Instant>,
}

// SAFETY: whoever starts a collective gives up its memory until the end, to whichever thread polls.
unsafe impl Send for Call {}

impl Call {
    #[inline(always)]
    pub fn new(shape: Shape, input: *const u8, output: *mut u8) -> Call {
        Call {
            shape,
            reduction: (Reduction::Or, Element::U8),
            input,
            output,
            lens: None,
            unit: 1,
            deadline: None,
        }
    }

    /// Checks the lengths that the program gave, and works out any that the group's size gives.
    #[inline(always)]
    pub fn fit(&mut self, rank: usize, size: usize) -> Result<(), &'static str> {
        let (Some(given), shape) = (self.lens, &mut self.shape) else {
            return Ok(());
        };
        if shape.kind == CollectiveKind::AllToAll && shape.lists.is_none() {
            shape.len = given[0] / self.unit / size * self.unit;
        }
        let needed = shape.extents(rank, size)?;
        let is_idle = |at: usize| shape.kind.has_root() && rank != shape.root && needed[at] == 0;
        match [0, 1].map(|at| given[at] == needed[at] || is_idle(at)) {
            [false, _] => Err("the input must be exactly as long as its vector, or as its blocks"),
            [_, false] => Err("the output must be exactly as long as its vector, or as its blocks"),
            _ => Ok(()),
        }
    }

    /// How many bytes of input and of output the steps may touch, and what combines them.
    pub fn check(&self, rank: usize, size: usize) -> Result<([usize; 2], Kernel), &'static str> {
        let (shape, (reduction, element)) = (&self.shape, self.reduction);
        let extents = shape.extents(rank, size)?;
        if shape.is_private() && (rank == shape.root || shape.kind == CollectiveKind::AllToAll) {
            let [from, to] = [Area::Input, Area::Output].map(|area| shape.own_len(area, rank));
            if from > to {
                return Err("a rank's block for itself must fit in the room that it gives it");
            }
        }
        let kernel = Kernel::of(reduction, element);
        Ok((
            extents,
            kernel.ok_or("only integers have bitwise and logical reductions")?,
        ))
    }

    #[inline(always)]
    pub fn likeness(&self) -> Likeness {
        let (shape, (reduction, element)) = (&self.shape, self.reduction);
        let codes = shape.kind as u64 | (reduction as u64) << 8 | (element as u64) << 16;
        let codes = codes | u64::from(shape.lists.is_some()) << 24 | (shape.root as u64) << 32;
        [codes, shape.len as u64]
    }

    /// A digest of all that the ranks must agree on. With lists, their lengths differ.
    #[inline(always)]
    pub fn signature(&self, number: u64) -> u64 {
        let [codes, len] = self.likeness();
        let len = if self.shape.lists.is_some() { 0 } else { len };
        super::digest([codes, len ^ number << 40])
    }

    /// Moves it out. What is left does nothing.
    pub fn take(&mut self) -> Call {
        let nothing = Shape::new(CollectiveKind::Barrier, 0, 0);
        std::mem::replace(self, Call::new(nothing, self.input, self.output))
    }

    /// Whether the result may depend on the order in which vectors are combined.
    pub fn is_sensitive_to_order(&self) -> bool {
        matches!(self.reduction.1, Element::F32 | Element::F64)
    }
}
