//! Writing a slab into a window of a larger tensor.

use std::ops::Range;

use super::check_dtype;
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::plan::Checked;
use crate::tensor::{MAX_RANK, Operand};
use crate::{DType, Op, Result, View, ViewMut};

/// The widest access that a kernel makes, in bytes.
const WIDEST_UNIT: usize = 16;

/// `dest[window] = source`, bit for bit: the append to a KV cache. The rest of `dest` is untouched.
///
/// The rank is 1 to 8 and both views may have any strides, so a stride of 0 broadcasts `source`.
/// With a 4-bit type, the window starts and ends on even indices of the last axis, that axis has
/// stride 1, and rows start on whole bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WriteSlice {
    dtype: DType,
    dest_shape: Vec<usize>,
    window: Vec<Range<usize>>,
    moving_axis: Option<usize>,
}

impl WriteSlice {
    /// `window` has one range for each axis of `dest`. Their lengths are the shape of `source`.
    pub fn new(dtype: DType, dest_shape: &[usize], window: &[Range<usize>]) -> Self {
        Self { dtype, dest_shape: dest_shape.to_vec(), window: window.to_vec(), moving_axis: None }
    }

    /// Moves the window along `axis` by [`WriteSliceArgs::position`], which the kernel reads from
    /// device memory, so that one captured graph can append step after step.
    ///
    /// Nothing is written if the position is negative, takes any of the window past the end, or
    /// splits a byte of 4-bit elements. Clamping instead would overwrite earlier entries.
    #[must_use]
    pub fn moving_along(self, axis: usize) -> Self {
        Self { moving_axis: Some(axis), ..self }
    }

    fn is_packed(&self) -> bool {
        self.dtype.bits() < 8
    }

    fn expected<'a>(&self, shape: &'a [usize]) -> Expected<'a> {
        match self.is_packed() {
            true => Expected::rows(self.dtype, shape, 1),
            false => Expected::strided(self.dtype, shape),
        }
    }

    fn bind_position(
        &self,
        given: Option<View<'_>>,
        dest: &Operand,
        binder: &mut Binder<'_>,
    ) -> Result<Option<Position>> {
        const NAME: &str = "position";
        let agrees = given.is_some() == self.moving_axis.is_some();
        require!(agrees, Self::NAME, NAME, "be given exactly when the window moves", given);
        let (Some(axis), Some(view)) = (self.moving_axis, given) else { return Ok(None) };
        check_dtype(Self::NAME, NAME, view.dtype(), &[DType::I32, DType::I64])?;
        let value = binder.read(NAME, view, Expected::strided(view.dtype(), view.shape()))?;
        require!(value.len() == 1, Self::NAME, NAME, "have one element", view.shape());
        let last = self.dest_shape[axis] - self.window[axis].end;
        let shift = u32::from(self.is_packed() && axis + 1 == self.window.len());
        let step = if last == 0 { 0 } else { self.dtype.bytes(dest.strides()[axis] << shift) };
        Ok(Some(Position { value, last, shift, step }))
    }
}

/// The operands of a [`WriteSlice`].
#[derive(Debug)]
pub struct WriteSliceArgs<'a> {
    dest: ViewMut<'a>,
    source: View<'a>,
    position: Option<View<'a>>,
}

impl<'a> WriteSliceArgs<'a> {
    /// `dest` is the whole tensor, not the window.
    pub fn new(dest: ViewMut<'a>, source: View<'a>) -> Self {
        Self { dest, source, position: None }
    }

    /// For [`WriteSlice::moving_along`]: one [`DType::I32`] or [`DType::I64`], of any rank.
    #[must_use]
    pub fn position(self, position: View<'a>) -> Self {
        Self { position: Some(position), ..self }
    }
}

impl Op for WriteSlice {
    const NAME: &'static str = "write_slice";
    type Args<'a> = WriteSliceArgs<'a>;
}

impl Checked for WriteSlice {
    /// `None` if the window is empty.
    type Bound = Option<Slab>;

    fn validate(&self) -> Result<()> {
        const OP: &str = WriteSlice::NAME;
        let (shape, window, rank) = (&self.dest_shape, &self.window, self.dest_shape.len());
        require!((1..=MAX_RANK).contains(&rank), OP, "dest", "have 1 to {MAX_RANK} axes", shape);
        require!(window.len() == rank, OP, "window", "have {rank} ranges", window);
        for (axis, (range, &size)) in window.iter().zip(shape).enumerate() {
            let inside = range.start <= range.end && range.end <= size;
            require!(inside, OP, "window", "lie within 0..{size} on axis {axis}", range);
        }
        let row = &window[rank - 1];
        let whole = !self.is_packed() || (row.start | row.end).is_multiple_of(2);
        require!(whole, OP, "window", "have even bounds on the last axis of 4-bit elements", row);
        let axis = self.moving_axis.unwrap_or(0);
        require!(axis < rank, OP, "axis", "be less than the rank, {rank}", axis);
        Ok(())
    }

    fn bind(&self, args: WriteSliceArgs<'_>, binder: &mut Binder<'_>) -> Result<Option<Slab>> {
        let shape = &mut [0; MAX_RANK][..self.window.len()];
        shape.iter_mut().zip(&self.window).for_each(|(size, range)| *size = range.len());
        let dest = binder.write("dest", args.dest, self.expected(&self.dest_shape))?;
        let source = binder.read("source", args.source, self.expected(shape))?;
        let position = self.bind_position(args.position, &dest, binder)?;
        if source.is_empty() {
            return Ok(None);
        }
        let mut ranges = self.window.iter().cloned().enumerate();
        let window = ranges.try_fold(dest, |view, (axis, range)| view.narrow(axis, range))?;
        Ok(Some(Slab::new(&window, &source, position)))
    }
}

/// A window that moves by `(value >> shift) * step` bytes. `value` has to lie in `0..=last` and
/// have its low `shift` bits clear.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    pub value: Operand,
    pub last: usize,
    pub shift: u32,
    pub step: usize,
}

/// One axis of a [`Slab`], with its strides in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlabAxis {
    pub size: usize,
    pub to: usize,
    pub from: usize,
}

/// A copy that is not empty, in as few axes of as wide units as its addresses allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slab {
    pub to: usize,
    pub from: usize,
    /// A power of two, in bytes, that divides both addresses and every stride and step.
    pub unit: usize,
    pub position: Option<Position>,
    rank: usize,
    axes: [SlabAxis; MAX_RANK + 1],
}

impl Slab {
    fn new(to: &Operand, from: &Operand, position: Option<Position>) -> Self {
        // The bytes of one element are an axis too. Packed rows are whole bytes, and take its place.
        let dtype = to.dtype;
        let outer = to.shape().len() - usize::from(dtype.bits() < 8);
        let run = dtype.bytes(to.shape()[outer..].iter().product());
        let mut given = [SlabAxis { size: 1, to: 0, from: 0 }; MAX_RANK];
        for (axis, slot) in given[..outer].iter_mut().enumerate() {
            let [to_stride, from_stride] = [to, from].map(|side| dtype.bytes(side.strides()[axis]));
            *slot = SlabAxis { size: to.shape()[axis], to: to_stride, from: from_stride };
        }
        given.sort_unstable_by_key(|axis| axis.to);

        let (mut axes, mut rank) = ([SlabAxis { size: run, to: 1, from: 1 }; MAX_RANK + 1], 1);
        for axis in given.into_iter().filter(|axis| axis.size > 1) {
            let inner = &mut axes[rank - 1];
            if (axis.to, axis.from) == (inner.to * inner.size, inner.from * inner.size) {
                inner.size *= axis.size;
            } else {
                axes[rank] = axis;
                rank += 1;
            }
        }

        let step = position.map_or(0, |position| position.step);
        let multiples = WIDEST_UNIT | to.address | from.address | step | axes[0].size;
        let multiples = axes[1..rank].iter().fold(multiples, |all, axis| all | axis.to | axis.from);
        let unit = 1 << multiples.trailing_zeros();
        axes[0] = SlabAxis { size: axes[0].size / unit, to: unit, from: unit };
        Self { to: to.address, from: from.address, unit, position, rank, axes }
    }

    /// Innermost first. The first is contiguous on both sides, and is the only one that may have a
    /// size of 1.
    pub fn axes(&self) -> &[SlabAxis] {
        &self.axes[..self.rank]
    }
}
