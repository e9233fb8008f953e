//! The arithmetic that a remote atomic can do.

/// The most bytes of operands that one atomic operation takes.
pub const MAX_ATOMIC_BYTES: usize = 8192;

/// Declares an enum whose position in the list is its code on the wire.
macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name { $($(#[$each])* $variant,)* }

        impl $name {
            #[inline]
            pub(crate) fn from_code(code: u8) -> Option<$name> {
                [$($name::$variant),*].get(usize::from(code)).copied()
            }
        }
    };
}

coded! {
    /// The type of each element of an atomic's array. Elements are little-endian.
    Element {
        /// `i8`
        I8,
        /// `u8`
        U8,
        /// `i16`
        I16,
        /// `u16`
        U16,
        /// `i32`
        I32,
        /// `u32`
        U32,
        /// `i64`
        I64,
        /// `u64`
        U64,
        /// `f32`
        F32,
        /// `f64`
        F64,
    }
}

impl Element {
    /// The size of one element in bytes. A target that is aligned to it is faster.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Element::I8 | Element::U8 => 1,
            Element::I16 | Element::U16 => 2,
            Element::I32 | Element::U32 | Element::F32 => 4,
            Element::I64 | Element::U64 | Element::F64 => 8,
        }
    }
}

coded! {
    /// What an atomic does to each element of the target. Integer arithmetic wraps.
    AtomicOp {
        /// Adds the operand.
        Sum,
        /// Multiplies by the operand.
        Product,
        /// Keeps the smaller.
        Min,
        /// Keeps the larger.
        Max,
        /// Bitwise and.
        And,
        /// Bitwise or.
        Or,
        /// Bitwise exclusive or.
        Xor,
        /// One if both are nonzero, else zero.
        LogicalAnd,
        /// One if either is nonzero, else zero.
        LogicalOr,
        /// One if exactly one is nonzero, else zero.
        LogicalXor,
        /// Stores the operand.
        Swap,
        /// Changes nothing; the operands only give the length.
        Read,
        /// Stores a new value where the target equals an expected one. The operands are all the
        /// new values followed by all the expected values.
        CompareSwap,
    }
}

impl AtomicOp {
    /// Whether this operation is defined on `element`.
    #[inline]
    pub fn supports(self, element: Element) -> bool {
        let bitwise = matches!(self, AtomicOp::And | AtomicOp::Or | AtomicOp::Xor);
        !(bitwise && matches!(element, Element::F32 | Element::F64))
    }

    /// How many bytes of the target `operands` bytes act on, if they are valid operands.
    #[inline]
    pub(crate) fn target_len(self, element: Element, operands: usize) -> Option<usize> {
        let arrays = if self == AtomicOp::CompareSwap { 2 } else { 1 };
        let whole = operands.is_multiple_of(arrays * element.size());
        (whole && operands <= MAX_ATOMIC_BYTES && self.supports(element))
            .then_some(operands / arrays)
    }
}
