//! How a program says which collective it wants.

use std::iter::empty;
use std::marker::PhantomData;
use std::ops::Range;
use std::time::Instant;

use super::call::Call;
use super::plan::{List, Shape};
use crate::CollectiveKind::{self, *};
use crate::{Element, Reduction, Scalar};

/// A collective, with the memory that it works on. Pass it to [`Group::run`](crate::Group::run), or
/// make it for [`Group::start`](crate::Group::start).
///
/// Blocks lie side by side in the order of their ranks, and counts are of elements. What only the root
/// uses may be empty on the other ranks.
#[derive(Debug)]
#[must_use = "a collective does nothing until a group runs or starts it"]
pub struct Collective<'a> {
    pub(super) call: Call,
    memory: PhantomData<&'a mut [u8]>,
}

fn side_by_side<T>(counts: &[usize]) -> impl List {
    let mut end = 0usize;
    let block = move |count: &usize| {
        let start = end;
        end = end.saturating_add(count.saturating_mul(size_of::<T>()));
        start..end
    };
    counts.iter().map(block)
}

impl<'a> Collective<'a> {
    #[inline(always)]
    fn new<T: Scalar>(
        kind: CollectiveKind,
        root: usize,
        input: &'a [T],
        output: &'a mut [T],
    ) -> Self {
        let lens = [size_of_val(input), size_of_val(output)];
        let len = lens[usize::from(matches!(kind, Broadcast | Scatter | ReduceScatter))];
        let (input, output) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
        // SAFETY: both are borrowed, and are checked against `lens` before anything touches them.
        let mut collective = unsafe { Collective::from_raw(kind, root, input, output, len) };
        (collective.call.lens, collective.call.unit) = (Some(lens), size_of::<T>());
        collective
    }

    /// The blocks of safe memory are checked against its length.
    #[inline(always)]
    fn listed(mut self, input: impl List, output: impl List) -> Self {
        self.call.shape.set_lists(input, output);
        self
    }

    #[inline(always)]
    fn reduced(mut self, reduction: Reduction, element: Element) -> Self {
        self.call.reduction = (reduction, element);
        self
    }

    /// Ends on no rank before all have started it.
    #[inline]
    pub fn barrier() -> Self {
        Collective::new::<u8>(Barrier, 0, &[], &mut [])
    }

    /// Copies the root's vector to every other rank's.
    #[inline]
    pub fn broadcast<T: Scalar>(root: usize, vector: &'a mut [T]) -> Self {
        Collective::new(Broadcast, root, &[], vector)
    }

    /// Combines all ranks' inputs, element by element, in the root's output.
    #[inline]
    pub fn reduce<T: Scalar>(
        root: usize,
        input: &'a [T],
        output: &'a mut [T],
        by: Reduction,
    ) -> Self {
        Collective::new(Reduce, root, input, output).reduced(by, T::ELEMENT)
    }

    /// Combines all ranks' inputs, element by element, in every rank's output. All get the same bits.
    #[inline]
    pub fn allreduce<T: Scalar>(input: &'a [T], output: &'a mut [T], by: Reduction) -> Self {
        Collective::new(Allreduce, 0, input, output).reduced(by, T::ELEMENT)
    }

    /// An [allreduce](Collective::allreduce) whose result replaces its input.
    #[inline]
    pub fn allreduce_in_place<T: Scalar>(vector: &'a mut [T], by: Reduction) -> Self {
        let len = size_of_val(vector);
        let mut collective = Collective::allreduce(&[], vector, by);
        let call = &mut collective.call;
        (call.input, call.shape.len, call.lens) = (call.output, len, Some([len; 2]));
        collective
    }

    /// Makes each rank's input a block of the root's output.
    #[inline]
    pub fn gather<T: Scalar>(root: usize, input: &'a [T], output: &'a mut [T]) -> Self {
        Collective::new(Gather, root, input, output)
    }

    /// A [gather](Collective::gather) in which the root has room for `counts` from each rank.
    pub fn gather_varied<T: Scalar>(
        root: usize,
        input: &'a [T],
        output: &'a mut [T],
        counts: &[usize],
    ) -> Self {
        Collective::gather(root, input, output).listed(empty(), side_by_side::<T>(counts))
    }

    /// Makes each block of the root's input a rank's output.
    #[inline]
    pub fn scatter<T: Scalar>(root: usize, input: &'a [T], output: &'a mut [T]) -> Self {
        Collective::new(Scatter, root, input, output)
    }

    /// A [scatter](Collective::scatter) in which the root has `counts` for each rank.
    pub fn scatter_varied<T: Scalar>(
        root: usize,
        input: &'a [T],
        counts: &[usize],
        output: &'a mut [T],
    ) -> Self {
        Collective::scatter(root, input, output).listed(side_by_side::<T>(counts), empty())
    }

    /// Makes each rank's input a block of every rank's output.
    #[inline]
    pub fn allgather<T: Scalar>(input: &'a [T], output: &'a mut [T]) -> Self {
        Collective::new(Allgather, 0, input, output)
    }

    /// An [allgather](Collective::allgather) of `counts` from each rank, which all ranks give alike.
    pub fn allgather_varied<T: Scalar>(
        input: &'a [T],
        output: &'a mut [T],
        counts: &[usize],
    ) -> Self {
        Collective::allgather(input, output).listed(empty(), side_by_side::<T>(counts))
    }

    /// Combines all ranks' inputs, element by element, and makes each block of that a rank's output.
    #[inline]
    pub fn reduce_scatter<T: Scalar>(input: &'a [T], output: &'a mut [T], by: Reduction) -> Self {
        Collective::new(ReduceScatter, 0, input, output).reduced(by, T::ELEMENT)
    }

    /// A [reduce-scatter](Collective::reduce_scatter) of `counts` to each rank, which all give alike.
    pub fn reduce_scatter_varied<T: Scalar>(
        input: &'a [T],
        counts: &[usize],
        output: &'a mut [T],
        by: Reduction,
    ) -> Self {
        Collective::reduce_scatter(input, output, by).listed(side_by_side::<T>(counts), empty())
    }

    /// Makes block `j` of rank `i`'s input block `i` of rank `j`'s output.
    #[inline]
    pub fn all_to_all<T: Scalar>(input: &'a [T], output: &'a mut [T]) -> Self {
        Collective::new(AllToAll, 0, input, output)
    }

    /// An [all-to-all](Collective::all_to_all) of `sent` to each rank, with room for `received` from each.
    pub fn all_to_all_varied<T: Scalar>(
        input: &'a [T],
        sent: &[usize],
        output: &'a mut [T],
        received: &[usize],
    ) -> Self {
        Collective::all_to_all(input, output)
            .listed(side_by_side::<T>(sent), side_by_side::<T>(received))
    }

    /// Cancels it at `deadline`, with [`CollectiveError::TimedOut`](crate::CollectiveError::TimedOut).
    #[inline]
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.call.deadline = Some(deadline);
        self
    }
}

/// # Embedding
///
/// These change a collective in place. A copy of it would wait for the last one's post to leave.
impl Collective<'_> {
    /// A collective on the caller's own memory, where `len` is the bytes of the vector or of one block.
    /// A broadcast has only an output. With no root, `root` is zero.
    ///
    /// # Safety
    /// Each of the two is valid for all that this rank reads or writes of it, until the collective has
    /// ended. They lie apart, or else both are the same vector, or one is this rank's block of the
    /// other in a gather, a scatter or an allgather.
    #[inline(always)]
    pub unsafe fn from_raw(
        kind: CollectiveKind,
        root: usize,
        input: *const u8,
        output: *mut u8,
        len: usize,
    ) -> Self {
        Collective {
            call: Call::new(Shape::new(kind, root, len), input, output),
            memory: PhantomData,
        }
    }

    /// Gives a [raw](Collective::from_raw) reduction its arithmetic.
    ///
    /// # Safety
    /// It is of a kind that reduces, and its lengths are whole numbers of elements.
    #[inline(always)]
    pub unsafe fn set_reduction(&mut self, reduction: Reduction, element: Element) {
        self.call.reduction = (reduction, element);
    }

    /// Says which bytes of a [raw](Collective::from_raw) input and output are each rank's block. A list
    /// is empty where this rank has no blocks. Every rank of the group must call this, or none.
    ///
    /// # Safety
    /// The promise for the memory covers these blocks, and those of the output lie apart.
    #[inline(always)]
    pub unsafe fn set_blocks(
        &mut self,
        input: impl ExactSizeIterator<Item = Range<usize>>,
        output: impl ExactSizeIterator<Item = Range<usize>>,
    ) {
        self.call.shape.set_lists(input, output);
    }

    /// The bytes of its vector, or of this rank's own block.
    #[inline(always)]
    pub(crate) fn own_len(&self) -> usize {
        self.call.shape.len
    }

    #[inline(always)]
    pub(crate) fn has_root(&self) -> bool {
        self.call.shape.kind.has_root()
    }
}
