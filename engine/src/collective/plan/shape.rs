//! What a collective moves, apart from where its memory is.

use std::ops::Range;

use super::{Area, Span};
use crate::CollectiveKind::{self, *};

/// Where each rank's block lies, in bytes. A list is empty where this rank has no blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lists {
    /// Those of the input, and then those of the output. One allocation is much of a short collective.
    blocks: Vec<Range<usize>>,
    inputs: usize,
}

impl Lists {
    pub fn copy_from(&mut self, other: &Lists) {
        self.blocks.clone_from(&other.blocks);
        self.inputs = other.inputs;
    }
}

pub trait List: ExactSizeIterator<Item = Range<usize>> {}

impl<T: ExactSizeIterator<Item = Range<usize>>> List for T {}

#[derive(Clone, Debug)]
pub struct Shape {
    pub kind: CollectiveKind,
    pub root: usize,
    /// The bytes of the vector, or of one block. With lists, those of this rank's own block.
    pub len: usize,
    /// They are there if the blocks vary.
    pub lists: Option<Lists>,
}

impl Shape {
    pub fn new(kind: CollectiveKind, root: usize, len: usize) -> Shape {
        Shape {
            kind,
            root,
            len,
            lists: None,
        }
    }

    /// It builds them in place. A move, or `extend`, would wait for the last collective's post to leave.
    #[inline(always)]
    pub fn set_lists(&mut self, input: impl List, output: impl List) {
        let lists = self.lists.insert(Lists::default());
        lists.blocks = Vec::with_capacity(input.len() + output.len());
        for block in input {
            lists.blocks.push(block);
        }
        lists.inputs = lists.blocks.len();
        for block in output {
            lists.blocks.push(block);
        }
    }

    /// Whether only the two ends of each block know its length.
    #[inline]
    pub fn is_private(&self) -> bool {
        self.lists.is_some() && matches!(self.kind, Gather | Scatter | AllToAll)
    }

    /// The length of the longest block or vector. It is the same on all ranks, and zero if private.
    #[inline]
    pub fn longest(&self) -> usize {
        match &self.lists {
            None => self.len,
            Some(_) if self.is_private() => 0,
            Some(lists) => lists.blocks.iter().map(|it| it.len()).max().unwrap_or(0),
        }
    }

    fn list(&self, area: Area) -> Option<&[Range<usize>]> {
        self.lists.as_ref().map(|it| match area {
            Area::Input => &it.blocks[..it.inputs],
            _ => &it.blocks[it.inputs..],
        })
    }

    pub(super) fn block(&self, area: Area, rank: usize) -> Span {
        match self.list(area) {
            Some(list) => Span::new(area, list[rank].start, list[rank].len()),
            None => Span::new(area, rank * self.len, self.len),
        }
    }

    /// The whole of an area that has no blocks.
    pub(super) fn own(&self, area: Area, rank: usize) -> Span {
        let len = match self.kind {
            Allgather => self.block(Area::Output, rank).len,
            ReduceScatter => self.block(Area::Input, rank).len,
            _ => self.len,
        };
        Span::new(area, 0, len)
    }

    /// The length of what a rank has in an area for itself.
    pub fn own_len(&self, area: Area, rank: usize) -> usize {
        match (self.kind, area) {
            (Gather, Area::Input) | (Scatter, Area::Output) => self.len,
            _ => self.block(area, rank).len,
        }
    }

    /// How many bytes of input and of output a rank needs.
    #[inline]
    pub fn extents(&self, rank: usize, size: usize) -> Result<[usize; 2], &'static str> {
        let is_root = rank == self.root;
        let all = |area| self.extent_of_blocks(area, size);
        let at_root = |area| if is_root { all(area) } else { Ok(0) };
        let own = |area| self.own(area, rank).len;
        Ok(match self.kind {
            _ if self.root >= size => return Err("the root must be a rank of the group"),
            Barrier => [0, 0],
            Broadcast => [0, self.len],
            Reduce if !is_root => [self.len, 0],
            Reduce | Allreduce => [self.len, self.len],
            Gather => [self.len, at_root(Area::Output)?],
            Scatter => [at_root(Area::Input)?, self.len],
            Allgather => all(Area::Output).map(|all| [own(Area::Input), all])?,
            ReduceScatter => all(Area::Input).map(|all| [all, own(Area::Output)])?,
            AllToAll => [all(Area::Input)?, all(Area::Output)?],
        })
    }

    fn extent_of_blocks(&self, area: Area, size: usize) -> Result<usize, &'static str> {
        match self.list(area) {
            None => (self.len.checked_mul(size)).ok_or("the blocks must fit in memory"),
            Some(list) if list.len() == size => {
                let ends = list.iter().filter(|it| !it.is_empty()).map(|it| it.end);
                Ok(ends.max().unwrap_or(0))
            }
            Some(_) => Err("there must be one count for each rank of the group"),
        }
    }
}
