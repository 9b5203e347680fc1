//! Conversion to and from block-scaled FP8.

use super::batch::{Batch, FLOATS};
use super::check_dtype;
use crate::bind::{Binder, Expected};
use crate::format::{Fp8, Fp8Operand, Fp8Scales, ScaleBlock};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// Converts `x`, `[rows, columns]` of any size, to E4M3 codes, with one scale for each block.
///
/// The scale is the block's largest magnitude over 448, and at least 2^-126; a code is
/// `x * (1 / scale)`, rounded to nearest even. A block that holds a NaN or an infinity gets a NaN
/// scale and NaN codes. Every device gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantize {
    pub(crate) conversion: Conversion,
    pub(crate) scales: Fp8Scales,
}

impl Quantize {
    /// The input is BF16, and the scales are [`Fp8Scales::F32`].
    pub fn new(rows: usize, columns: usize, block: ScaleBlock) -> Self {
        Self { conversion: Conversion::new(rows, columns, block), scales: Fp8Scales::F32 }
    }

    /// Gives every operand a leading axis of this many matrices.
    #[must_use]
    pub fn batch(mut self, matrices: usize) -> Self {
        self.conversion.batch.matrices = Some(matrices);
        self
    }

    /// The type of `x`: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn input(mut self, input: DType) -> Self {
        self.conversion.dtype = input;
        self
    }

    /// The values that a scale may take.
    #[must_use]
    pub fn scales(self, scales: Fp8Scales) -> Self {
        Self { scales, ..self }
    }
}

/// The operands of a [`Quantize`].
#[derive(Debug)]
pub struct QuantizeArgs<'a>(Operands<'a>);

impl<'a> QuantizeArgs<'a> {
    /// Rows of `x` and of the codes may have any stride; the scales may have any strides.
    pub fn new(x: View<'a>, out: Fp8<ViewMut<'a>>) -> Self {
        let fp8 = Fp8::new(out.codes.0, out.scales.0, out.block);
        Self(Operands { floats: x, fp8, valid_rows: None })
    }

    /// Converts only the leading rows of each matrix. The others are not read, and neither their
    /// codes nor the scales of blocks without a valid row are written. `counts` is [`DType::I32`]
    /// or [`DType::I64`], `[batch]` (`[1]` with no batch axis), and is cut to `0..=rows`.
    #[must_use]
    pub fn valid_rows(self, counts: View<'a>) -> Self {
        Self(Operands { valid_rows: Some(counts), ..self.0 })
    }
}

/// The inverse of [`Quantize`]: each code times its scale in FP32, rounded to the output type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dequantize(pub(crate) Conversion);

impl Dequantize {
    /// The output is BF16.
    pub fn new(rows: usize, columns: usize, block: ScaleBlock) -> Self {
        Self(Conversion::new(rows, columns, block))
    }

    /// Gives every operand a leading axis of this many matrices.
    #[must_use]
    pub fn batch(mut self, matrices: usize) -> Self {
        self.0.batch.matrices = Some(matrices);
        self
    }

    /// The type of `out`: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn output(self, output: DType) -> Self {
        Self(Conversion { dtype: output, ..self.0 })
    }
}

/// The operands of a [`Dequantize`].
#[derive(Debug)]
pub struct DequantizeArgs<'a>(Operands<'a>);

impl<'a> DequantizeArgs<'a> {
    /// Rows of the codes and of `out` may have any stride; the scales may have any strides.
    pub fn new(x: Fp8<View<'a>>, out: ViewMut<'a>) -> Self {
        Self(Operands { floats: out.0, fp8: x, valid_rows: None })
    }

    /// See [`QuantizeArgs::valid_rows`].
    #[must_use]
    pub fn valid_rows(self, counts: View<'a>) -> Self {
        Self(Operands { valid_rows: Some(counts), ..self.0 })
    }
}

/// What the two directions have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conversion {
    pub batch: Batch,
    pub block: ScaleBlock,
    pub dtype: DType,
}

/// The side that is written came from a [`ViewMut`].
#[derive(Debug)]
struct Operands<'a> {
    floats: View<'a>,
    fp8: Fp8<View<'a>>,
    valid_rows: Option<View<'a>>,
}

/// The floats, codes and scales have three axes each.
pub(crate) struct BoundConversion {
    pub floats: Operand,
    pub fp8: Fp8Operand,
    pub valid_rows: Option<Operand>,
}

impl Conversion {
    fn new(rows: usize, columns: usize, block: ScaleBlock) -> Self {
        Self { batch: Batch::new(rows, columns), block, dtype: DType::Bf16 }
    }

    fn validate(&self, op: &'static str, dtype_name: &'static str) -> Result<()> {
        self.batch.validate(op)?;
        check_dtype(op, dtype_name, self.dtype, FLOATS)
    }

    fn bind(
        &self,
        given: Operands<'_>,
        [floats_name, fp8_name]: [&'static str; 2],
        binder: &mut Binder<'_>,
    ) -> Result<BoundConversion> {
        let floats = self.batch.bind(floats_name, given.floats, self.dtype, binder)?;
        let shape = self.batch.shape();
        let codes = Expected::rows(DType::E4M3, self.batch.given(&shape), 1);
        let fp8 = binder.read_fp8(fp8_name, given.fp8, self.block, codes)?;
        Ok(BoundConversion {
            floats,
            fp8: Fp8::new(fp8.codes.with_rank(3), fp8.scales.with_rank(3), self.block),
            valid_rows: self.batch.bind_counts(given.valid_rows, binder)?,
        })
    }
}

impl Op for Quantize {
    const NAME: &'static str = "quantize";
    type Args<'a> = QuantizeArgs<'a>;
}

impl Checked for Quantize {
    type Bound = BoundConversion;

    fn validate(&self) -> Result<()> {
        self.conversion.validate(Self::NAME, "input")
    }

    fn bind(&self, args: QuantizeArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundConversion> {
        self.conversion.bind(args.0, ["x", "out"], binder)
    }
}

impl Op for Dequantize {
    const NAME: &'static str = "dequantize";
    type Args<'a> = DequantizeArgs<'a>;
}

impl Checked for Dequantize {
    type Bound = BoundConversion;

    fn validate(&self) -> Result<()> {
        self.0.validate(Self::NAME, "output")
    }

    fn bind(&self, args: DequantizeArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundConversion> {
        self.0.bind(args.0, ["out", "x"], binder)
    }
}
