//! An address with a type, a shape and strides: all that a backend sees of a tensor.

use std::ops::Range;

use crate::error::require;
use crate::{DType, Result};

pub(crate) const MAX_RANK: usize = 8;

/// Bounds every extent, so that no product of a count and an element's bits overflows.
const MAX_ELEMENTS: usize = isize::MAX as usize / 64;

/// Shapes and strides count elements, for 4-bit types too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operand {
    pub address: usize,
    pub dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Operand {
    pub fn dense(op: &'static str, address: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut strides = [0; MAX_RANK];
        let mut stride = 1usize;
        for (slot, &size) in strides.iter_mut().zip(shape).rev() {
            *slot = stride;
            stride = stride.saturating_mul(size.max(1));
        }
        Self::strided(op, address, dtype, shape, &strides[..shape.len().min(MAX_RANK)])
    }

    pub fn strided(
        op: &'static str,
        address: usize,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let rank = shape.len();
        require!(rank <= MAX_RANK, op, "shape", "have at most {MAX_RANK} axes", shape);
        require!(strides.len() == rank, op, "strides", "have {rank} entries", strides);
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        require!(count <= MAX_ELEMENTS, op, "shape", "fit the address space", shape);
        let reach = shape.iter().zip(strides).fold(0usize, |reach, (&size, &stride)| {
            reach.saturating_add(stride.saturating_mul(size.max(2) - 1))
        });
        require!(
            reach <= 8 * MAX_ELEMENTS / dtype.bits(),
            op,
            "strides",
            "fit the address space",
            strides
        );
        let mut operand =
            Self { address, dtype, rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        operand.shape[..rank].copy_from_slice(shape);
        operand.strides[..rank].copy_from_slice(strides);
        Ok(operand)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The size of its elements, not counting gaps.
    pub fn bytes(&self) -> usize {
        self.dtype.bytes(self.len())
    }

    /// The `(size, stride)` of each axis that has more than one index, outermost first.
    pub fn long_axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        let axes = self.shape().iter().copied().zip(self.strides().iter().copied());
        axes.filter(|&(size, _)| size > 1)
    }

    pub fn is_dense(&self) -> bool {
        let step = |expected, (size, stride)| (stride == expected).then_some(expected * size);
        self.is_empty() || self.long_axes().rev().try_fold(1, step).is_some()
    }

    /// Whether the axes nest, in any order, which gives each index an element of its own.
    pub fn is_disjoint(&self) -> bool {
        let step = |reach, (size, stride)| (stride > reach).then(|| reach + (size - 1) * stride);
        // Nearly always they nest in the order in which they stand.
        if self.is_empty() || self.long_axes().rev().try_fold(0, step).is_some() {
            return true;
        }
        let mut axes = [(1, usize::MAX); MAX_RANK];
        axes.iter_mut().zip(self.long_axes()).for_each(|(slot, axis)| *slot = axis);
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        axes.into_iter().try_fold(0, step).is_some()
    }

    /// Gives axes of one index, whose strides mean nothing, the strides of a dense layout with
    /// rows padded to `row_elements`, so that kernels need no special case for them.
    pub fn normalize_strides(&mut self, row_elements: usize) {
        let mut inner = 1usize;
        for axis in (0..self.rank).rev() {
            if self.shape[axis] <= 1 {
                self.strides[axis] = inner;
            }
            let extent = self.strides[axis].saturating_mul(self.shape[axis].max(1));
            inner = inner.max(extent).next_multiple_of(row_elements);
        }
    }

    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.check_axis("narrow", axis)?;
        let size = self.shape[axis];
        let inside = range.start <= range.end && range.end <= size;
        require!(inside, "narrow", "range", "lie within 0..{size}", range);
        self.shape[axis] = range.len();
        if !self.is_empty() {
            let skipped_bits = range.start * self.strides[axis] * self.dtype.bits();
            require!(
                skipped_bits.is_multiple_of(8),
                "narrow",
                "range",
                "start on a whole byte",
                range
            );
            self.address += skipped_bits / 8;
        }
        Ok(self)
    }

    pub fn transpose(mut self, first: usize, second: usize) -> Result<Self> {
        self.check_axis("transpose", first.max(second))?;
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        Ok(self)
    }

    /// Adds leading axes of one index until there are `rank`.
    #[inline]
    pub fn with_rank(self, rank: usize) -> Self {
        let added = rank - self.rank;
        let moved = |axes: &[usize; MAX_RANK], new| {
            std::array::from_fn(|axis| axis.checked_sub(added).map_or(new, |old| axes[old]))
        };
        Self { rank, shape: moved(&self.shape, 1), strides: moved(&self.strides, 0), ..self }
    }

    /// Of two or three axes: `[matrices, rows, columns]`, with the last two swapped if `transposed`.
    #[inline]
    pub fn matrices(&self, transposed: bool) -> Self {
        let (row, column) = (self.rank - 2, self.rank - 1);
        let (row, column) = if transposed { (column, row) } else { (row, column) };
        let three = |axes: &[usize; MAX_RANK], unused| {
            let mut three = [unused; MAX_RANK];
            [three[0], three[1], three[2]] =
                [if self.rank > 2 { axes[0] } else { unused }, axes[row], axes[column]];
            three
        };
        Self { rank: 3, shape: three(&self.shape, 1), strides: three(&self.strides, 0), ..*self }
    }

    pub fn reinterpret(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        const OP: &str = "reinterpret";
        require!(self.is_dense(), OP, "view", "be contiguous", self.strides());
        let result = Self::dense(OP, self.address, dtype, shape)?;
        let bits = self.len() * self.dtype.bits();
        require!(
            result.len() * dtype.bits() == bits,
            OP,
            "shape",
            "cover {bits} bits of {dtype:?}",
            shape
        );
        result.check_element_alignment(OP)?;
        Ok(result)
    }

    pub fn check_element_alignment(&self, op: &'static str) -> Result<()> {
        let bytes = self.dtype.bytes(1);
        let aligned = self.is_empty() || self.address.is_multiple_of(bytes);
        require!(aligned, op, "address", "be a multiple of {bytes}", self.as_ptr::<u8>());
        Ok(())
    }

    fn check_axis(&self, op: &'static str, axis: usize) -> Result<()> {
        let rank = self.rank;
        require!(axis < rank, op, "axis", "be less than the rank, {rank}", axis);
        Ok(())
    }

    /// The first element, in the device's address space.
    pub fn as_ptr<T>(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}
