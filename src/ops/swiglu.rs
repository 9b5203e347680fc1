//! The gated activation between an expert's two GEMMs.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use super::batch::{Batch, FLOATS};
use super::{MAX_SIZE, check_dtype};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// A function of a gate `g` and an up value `u`. A NaN in either gives NaN.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Activation {
    /// `silu(g) * u`.
    #[default]
    SwiGlu,
    /// `silu(min(g, limit)) * clamp(u, -limit, limit)`.
    Clamped {
        /// Positive. DeepSeek-V4 has 10.
        limit: f32,
    },
    /// `c * sigmoid(alpha * c) * (clamp(u, -limit, limit) + 1)`, where `c = min(g, limit)`.
    GptOss {
        /// Positive. gpt-oss has 7.
        limit: f32,
        /// Positive and finite. gpt-oss has 1.702.
        alpha: f32,
    },
    /// `max(g, 0) * u`. With the same weights for gate and up, it is the
    /// squared ReLU of an ungated expert, as in Nemotron.
    ReGlu,
    /// `gelu(g) * u`, with GELU's tanh approximation, as in Gemma.
    GeGlu,
    /// `soft(g, gate_limit) * sigmoid(g) * soft(u, up_limit)`, where `soft(x, l) = l * tanh(x / l)`.
    Situ {
        /// Positive and finite. Kimi-K3 has 4.
        gate_limit: f32,
        /// Positive and finite. Kimi-K3 has 25.
        up_limit: f32,
    },
    /// `min(silu(g), limit) * clamp(u, -limit, limit)`, as in Step's last layers.
    ClampedSilu {
        /// Positive. Infinity is no limit.
        limit: f32,
        /// What takes the place of `limit` in a layer's shared expert.
        shared_limit: f32,
    },
}

/// GELU's tanh approximation is `g * sigmoid(g * (GELU[0] + GELU[1] * g^2))`.
pub(crate) const GELU: [f32; 2] = [1.595_769_2, 0.071_354_814];

/// Most activations are gpt-oss's formula, with its 1 replaced by `up_offset`.
#[derive(Clone, Copy)]
pub(crate) struct Coefficients {
    pub limit: f32,
    pub alpha: f32,
    pub up_offset: f32,
}

impl Activation {
    /// They are NaN for an activation that no coefficients describe.
    pub(crate) fn coefficients(self) -> Coefficients {
        // Adding -0 changes no value, whereas adding 0 would change -0.
        let plain = Coefficients { limit: f32::INFINITY, alpha: 1.0, up_offset: -0.0 };
        match self {
            Self::SwiGlu => plain,
            Self::Clamped { limit } => Coefficients { limit, ..plain },
            Self::GptOss { limit, alpha } => Coefficients { limit, alpha, up_offset: 1.0 },
            // So steep a sigmoid is 0 or 1 in FP32, for every gate beyond 2^-57.
            Self::ReGlu => Coefficients { alpha: 2f32.powi(64), ..plain },
            Self::GeGlu | Self::Situ { .. } | Self::ClampedSilu { .. } => {
                Coefficients { limit: f32::NAN, alpha: f32::NAN, up_offset: f32::NAN }
            }
        }
    }

    /// Whether [`Coefficients`] describe it, which is all that a gated GEMM takes.
    #[cfg(any(feature = "cuda", feature = "rocm"))]
    pub(crate) fn has_coefficients(self) -> bool {
        !self.coefficients().up_offset.is_nan()
    }

    /// The activation of the shared expert, in a layer that has this one.
    pub(crate) fn of_shared_expert(self) -> Self {
        match self {
            Self::ClampedSilu { shared_limit, .. } => {
                Self::ClampedSilu { limit: shared_limit, shared_limit }
            }
            other => other,
        }
    }

    /// Its fields, padded with ones.
    pub(crate) fn numbers(self) -> [f32; 2] {
        match self {
            Self::SwiGlu | Self::ReGlu | Self::GeGlu => [1.0; 2],
            Self::Clamped { limit } => [limit, 1.0],
            Self::GptOss { limit, alpha } => [limit, alpha],
            Self::Situ { gate_limit, up_limit } => [gate_limit, up_limit],
            Self::ClampedSilu { limit, shared_limit } => [limit, shared_limit],
        }
    }

    pub(crate) fn validate(self, op: &'static str) -> Result<()> {
        let [first, second] = self.numbers();
        let (finite, rule) = match self {
            Self::Situ { .. } => {
                (first.is_finite() && second.is_finite(), "finite, positive limits")
            }
            Self::ClampedSilu { .. } => (true, "positive limits"),
            _ => (second.is_finite(), "a positive limit and a finite, positive alpha"),
        };
        require!(finite && first > 0.0 && second > 0.0, op, "activation", "have {rule}", self);
        Ok(())
    }

    fn identity(&self) -> impl Eq + Hash {
        (discriminant(self), self.numbers().map(f32::to_bits))
    }
}

impl PartialEq for Activation {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Activation {}

impl Hash for Activation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

/// Where a row holds its gate and up values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GateLayout {
    /// The first half is the gate.
    #[default]
    Split,
    /// The even columns are the gate.
    Interleaved,
}

/// `out[rows, intermediate]` is the [`Activation`] of `gate_up[rows, 2 * intermediate]`, computed
/// in FP32 and rounded once. With [`SwiGlu::batch`] and [`SwiGluArgs::valid_rows`] it is masked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SwiGlu {
    /// The shape of `out`.
    pub(crate) batch: Batch,
    pub(crate) dtype: DType,
    pub(crate) activation: Activation,
    pub(crate) layout: GateLayout,
}

impl SwiGlu {
    /// Plain SwiGLU on BF16, with [`GateLayout::Split`].
    pub fn new(rows: usize, intermediate: usize) -> Self {
        let (activation, layout) = Default::default();
        Self { batch: Batch::new(rows, intermediate), dtype: DType::Bf16, activation, layout }
    }

    /// Gives `gate_up` and `out` a leading axis of this many matrices.
    #[must_use]
    pub fn batch(mut self, matrices: usize) -> Self {
        self.batch.matrices = Some(matrices);
        self
    }

    /// The type of `gate_up` and `out`: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The function.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// The order of `gate_up`'s columns.
    #[must_use]
    pub fn layout(self, layout: GateLayout) -> Self {
        Self { layout, ..self }
    }
}

/// The operands of a [`SwiGlu`].
#[derive(Debug)]
pub struct SwiGluArgs<'a> {
    gate_up: View<'a>,
    out: ViewMut<'a>,
    valid_rows: Option<View<'a>>,
    biases: Option<[View<'a>; 2]>,
    row_experts: Option<View<'a>>,
}

impl<'a> SwiGluArgs<'a> {
    /// Rows of both may have any stride.
    pub fn new(gate_up: View<'a>, out: ViewMut<'a>) -> Self {
        Self { gate_up, out, valid_rows: None, biases: None, row_experts: None }
    }

    /// Reads and writes only the leading rows of each matrix. `counts` is [`DType::I32`] or
    /// [`DType::I64`], `[batch]` (`[1]` with no batch axis), and is cut to `0..=rows`.
    #[must_use]
    pub fn valid_rows(self, counts: View<'a>) -> Self {
        Self { valid_rows: Some(counts), ..self }
    }

    /// First adds an expert's biases, `[experts, intermediate]` each and of any float type. Matrix
    /// `i` belongs to expert `i`, unless there are [`SwiGluArgs::row_experts`].
    #[must_use]
    pub fn biases(self, gate: View<'a>, up: View<'a>) -> Self {
        Self { biases: Some([gate, up]), ..self }
    }

    /// The expert whose biases each row gets: [`DType::I32`], shaped like `out` without its last
    /// axis. A row whose id is out of range gets none.
    #[must_use]
    pub fn row_experts(self, ids: View<'a>) -> Self {
        Self { row_experts: Some(ids), ..self }
    }
}

/// `gate_up` and `out` have three axes.
pub(crate) struct BoundSwiGlu {
    pub gate_up: Operand,
    pub out: Operand,
    pub valid_rows: Option<Operand>,
    /// The gate's, then the up's, of one shape.
    pub biases: Option<[Operand; 2]>,
    pub row_experts: Option<Operand>,
}

impl Op for SwiGlu {
    const NAME: &'static str = "swiglu";
    type Args<'a> = SwiGluArgs<'a>;
}

impl Checked for SwiGlu {
    type Bound = BoundSwiGlu;

    fn validate(&self) -> Result<()> {
        let (columns, most) = (self.batch.columns, MAX_SIZE / 2);
        require!(columns <= most, Self::NAME, "intermediate", "be at most {most}", columns);
        self.batch.validate(Self::NAME)?;
        check_dtype(Self::NAME, "dtype", self.dtype, FLOATS)?;
        self.activation.validate(Self::NAME)
    }

    fn bind(&self, args: SwiGluArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundSwiGlu> {
        let Self { batch, dtype, .. } = *self;
        let both = Batch { columns: 2 * batch.columns, ..batch };
        let gate_up = both.bind("gate_up", args.gate_up, dtype, binder)?;
        let out = batch.bind("out", args.out.0, dtype, binder)?;
        let valid_rows = batch.bind_counts(args.valid_rows, binder)?;
        let bind_biases = |[gate, up]: [View<'_>; 2]| -> Result<_> {
            let gate = match args.row_experts {
                Some(_) => binder.bias("gate_bias", gate, batch.columns)?,
                None => binder.floats("gate_bias", gate, &[batch.count(), batch.columns])?,
            };
            Ok([gate, binder.floats("up_bias", up, gate.shape())?])
        };
        let biases = args.biases.map(bind_biases).transpose()?;
        let shape = batch.shape();
        let rows = batch.given(&shape).split_last().map_or(&[][..], |(_, rows)| rows);
        let bind_ids = |ids| binder.read("row_experts", ids, Expected::dense(DType::I32, rows));
        let row_experts = args.row_experts.map(bind_ids).transpose()?;
        Ok(BoundSwiGlu { gate_up, out, valid_rows, biases, row_experts })
    }
}
