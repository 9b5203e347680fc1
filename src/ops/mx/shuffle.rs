//! Moving MX tensors from one layout to another.

use super::{MxSpec, Plane};
use crate::bind::Binder;
use crate::error::require;
use crate::format::{Mx, MxLayout};
use crate::plan::Checked;
use crate::{DType, Error, Op, Result, Stream, View, ViewMut};

/// Copies an MX tensor of `[rows, k]` into another layout: the preshuffle, or its inverse.
///
/// `k` is a multiple of 32. The padding of `x` is not read, and that of `out` is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MxShuffle {
    pub(crate) x: MxSpec,
    to: MxLayout,
}

impl MxShuffle {
    /// `codes` is E4M3 or E2M1. `rows` and `k` leave out any padding.
    pub fn new(codes: DType, rows: usize, k: usize, from: MxLayout, to: MxLayout) -> Self {
        Self { x: MxSpec::new(codes, rows, k, from), to }
    }

    /// Gives every operand a leading axis of this many matrices. Each is padded by itself.
    #[must_use]
    pub fn batch(mut self, matrices: usize) -> Self {
        self.x.matrices = Some(matrices);
        self
    }

    pub(crate) fn out(&self) -> MxSpec {
        MxSpec { layout: self.to, ..self.x }
    }
}

/// The operands of an [`MxShuffle`].
#[derive(Debug)]
pub struct MxShuffleArgs<'a> {
    x: Mx<View<'a>>,
    out: Mx<ViewMut<'a>>,
}

impl<'a> MxShuffleArgs<'a> {
    /// [`Mx::zeros`] allocates a fitting `out`.
    pub fn new(x: Mx<View<'a>>, out: Mx<ViewMut<'a>>) -> Self {
        Self { x, out }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BoundShuffle {
    pub x: Mx<Plane>,
    pub out: Mx<Plane>,
}

impl Op for MxShuffle {
    const NAME: &'static str = "mx_shuffle";
    type Args<'a> = MxShuffleArgs<'a>;
}

impl Checked for MxShuffle {
    type Bound = BoundShuffle;

    fn validate(&self) -> Result<()> {
        self.x.validate(Self::NAME)?;
        self.out().validate(Self::NAME)
    }

    fn bind(&self, args: MxShuffleArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundShuffle> {
        let x = self.x.read("x", args.x, binder)?;
        Ok(BoundShuffle { x, out: self.out().write("out", args.out, binder)? })
    }
}

impl Mx<View<'_>> {
    /// Copies a row-major matrix, or a stack of them, into a new tensor in `layout`. This is how
    /// weights are packed for [`MxGemm`](crate::ops::MxGemm), once, and how a `k` such as 2880 is
    /// padded for it.
    pub fn shuffled(self, stream: &Stream, layout: MxLayout) -> Result<Mx> {
        const OP: &str = MxShuffle::NAME;
        let (from, codes, shape) = (self.layout, self.codes.dtype(), self.codes.shape());
        require!(from == MxLayout::RowMajor, OP, "x", "be in the layout RowMajor", from);
        let op = match *shape {
            [rows, k] => MxShuffle::new(codes, rows, k, from, layout),
            [matrices, rows, k] => MxShuffle::new(codes, rows, k, from, layout).batch(matrices),
            _ => return Err(Error::invalid(OP, "x.codes", "have 2 or 3 axes", shape)),
        };
        let plan = stream.device().plan(op)?;
        let mut out = Mx::zeros(stream, codes, shape, layout)?;
        plan.run(stream, MxShuffleArgs::new(self, out.view_mut()), None)?;
        Ok(out)
    }
}
