//! Conversions between floats and the MX formats.

use super::{MxSpec, Plane};
use crate::bind::Binder;
use crate::format::{Mx, MxLayout, MxScaleRule};
use crate::ops::batch::FLOATS;
use crate::ops::check_dtype;
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// Quantizes `x`, `[rows, k]`, to MXFP8 or MXFP4 in any layout, and writes that layout's padding.
///
/// `k` is a multiple of 32, and rows of `x` may have gaps between them. Values are divided by their
/// block's scale, rounded to nearest with ties to even, and saturated. A block of zeros gets the
/// smallest scale. A block with a NaN or an infinity gets the NaN scale and codes of 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MxQuantize {
    pub(crate) input: DType,
    pub(crate) out: MxSpec,
    pub(crate) rule: MxScaleRule,
}

impl MxQuantize {
    /// `codes` is E4M3 or E2M1. The input is BF16, the layout [`MxLayout::RowMajor`] and the rule
    /// [`MxScaleRule::RoundUp`].
    pub fn new(codes: DType, rows: usize, k: usize) -> Self {
        let out = MxSpec::new(codes, rows, k, MxLayout::RowMajor);
        Self { input: DType::Bf16, out, rule: MxScaleRule::default() }
    }

    /// Gives every operand a leading axis of this many matrices.
    #[must_use]
    pub fn batch(mut self, matrices: usize) -> Self {
        self.out.matrices = Some(matrices);
        self
    }

    /// The type of `x`: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn input(self, input: DType) -> Self {
        Self { input, ..self }
    }

    /// The layout of `out`.
    #[must_use]
    pub fn layout(mut self, layout: MxLayout) -> Self {
        self.out.layout = layout;
        self
    }

    /// How scales are chosen.
    #[must_use]
    pub fn rule(mut self, rule: MxScaleRule) -> Self {
        self.rule = rule;
        self
    }
}

/// The operands of an [`MxQuantize`].
#[derive(Debug)]
pub struct MxQuantizeArgs<'a> {
    x: View<'a>,
    out: Mx<ViewMut<'a>>,
    valid_rows: Option<View<'a>>,
}

impl<'a> MxQuantizeArgs<'a> {
    /// [`Mx::zeros`] allocates a fitting `out`.
    pub fn new(x: View<'a>, out: Mx<ViewMut<'a>>) -> Self {
        Self { x, out, valid_rows: None }
    }

    /// Converts only the leading rows of each matrix: the others are neither read nor written.
    /// `counts` is [`DType::I32`] or [`DType::I64`], `[batch]` (`[1]` with no batch axis).
    #[must_use]
    pub fn valid_rows(self, counts: View<'a>) -> Self {
        Self { valid_rows: Some(counts), ..self }
    }
}

/// Floats of three axes, and their MX form.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BoundConversion {
    pub floats: Operand,
    pub mx: Mx<Plane>,
    pub counts: Option<Operand>,
}

impl Op for MxQuantize {
    const NAME: &'static str = "mx_quantize";
    type Args<'a> = MxQuantizeArgs<'a>;
}

impl Checked for MxQuantize {
    type Bound = BoundConversion;

    fn validate(&self) -> Result<()> {
        check_dtype(Self::NAME, "input", self.input, FLOATS)?;
        self.out.validate(Self::NAME)
    }

    fn bind(&self, args: MxQuantizeArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundConversion> {
        let floats = self.out.batch().bind("x", args.x, self.input, binder)?;
        let counts = self.out.batch().bind_counts(args.valid_rows, binder)?;
        Ok(BoundConversion { floats, mx: self.out.write("out", args.out, binder)?, counts })
    }
}

/// Multiplies each code by its scale in FP32, and rounds that into `out`, `[rows, k]`.
///
/// `k` is a multiple of 32, and rows of `out` may have gaps between them. Padding is not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MxDequantize {
    pub(crate) x: MxSpec,
    pub(crate) output: DType,
}

impl MxDequantize {
    /// `codes` is E4M3 or E2M1. The output is BF16, and the layout [`MxLayout::RowMajor`].
    pub fn new(codes: DType, rows: usize, k: usize) -> Self {
        Self { x: MxSpec::new(codes, rows, k, MxLayout::RowMajor), output: DType::Bf16 }
    }

    /// Gives every operand a leading axis of this many matrices.
    #[must_use]
    pub fn batch(mut self, matrices: usize) -> Self {
        self.x.matrices = Some(matrices);
        self
    }

    /// The type of `out`: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn output(self, output: DType) -> Self {
        Self { output, ..self }
    }

    /// The layout of `x`.
    #[must_use]
    pub fn layout(mut self, layout: MxLayout) -> Self {
        self.x.layout = layout;
        self
    }
}

/// The operands of an [`MxDequantize`].
#[derive(Debug)]
pub struct MxDequantizeArgs<'a> {
    x: Mx<View<'a>>,
    out: ViewMut<'a>,
}

impl<'a> MxDequantizeArgs<'a> {
    /// `out` has the shape that `x` had before it was padded.
    pub fn new(x: Mx<View<'a>>, out: ViewMut<'a>) -> Self {
        Self { x, out }
    }
}

impl Op for MxDequantize {
    const NAME: &'static str = "mx_dequantize";
    type Args<'a> = MxDequantizeArgs<'a>;
}

impl Checked for MxDequantize {
    type Bound = BoundConversion;

    fn validate(&self) -> Result<()> {
        check_dtype(Self::NAME, "output", self.output, FLOATS)?;
        self.x.validate(Self::NAME)
    }

    fn bind(&self, args: MxDequantizeArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundConversion> {
        let mx = self.x.read("x", args.x, binder)?;
        let floats = self.x.batch().bind("out", args.out.0, self.output, binder)?;
        Ok(BoundConversion { floats, mx, counts: None })
    }
}
