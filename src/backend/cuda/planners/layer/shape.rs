//! What every candidate works out from the shape of its experts.

use crate::DType;
use crate::backend::cuda::planners::params::gemm::{Activation, Rows, Scales};
use crate::backend::cuda::planners::params::layer::WeightPlanes;
use crate::backend::gpu::params::rows::Matrices;
use crate::backend::layer::{Cost, ExpertsArgs, ExpertsShape, Run};
use crate::format::{Fp8Scales, MxScaleRule, mx_block};
use crate::ops::gemm::{Problem, Split};
use crate::ops::layer::Scaling;
use crate::ops::{ExpertWeights, Grouping, Weight};
use crate::tensor::Operand;

/// With these and the shared expert's, a GEMM still has no more rows than its ops allow.
const MAX_JOINED_SLOTS: usize = 1 << 29;

impl ExpertsShape {
    /// The routed experts, with the shared expert as one more group if it has their format and width.
    pub(super) fn with_shared_expert(self) -> Self {
        let alike =
            |shared: Self| (shared.format, shared.intermediate) == (self.format, self.intermediate);
        let joins = Self::shared(&self.layer).is_some_and(alike)
            && (1..=MAX_JOINED_SLOTS).contains(&self.rows)
            && self.groups > Some(0);
        Self { shared_rows: if joins { self.layer.tokens } else { 0 }, ..self }
    }

    /// The weights of a shared expert that is one more group.
    pub(super) fn joined<'a>(&self, run: &Run<'a>) -> Option<&'a ExpertWeights<Operand>> {
        (self.shared_rows > 0).then(|| ExpertsArgs::shared(run.args).weights)
    }

    pub(super) fn all_rows(&self) -> usize {
        self.rows + self.shared_rows
    }

    pub(super) fn all_groups(&self) -> usize {
        self.groups.unwrap_or(1) + usize::from(self.shared_rows > 0)
    }

    /// The rows of each token.
    pub(super) fn top_k(&self) -> usize {
        self.groups.map_or(1, |_| self.layer.config.top_k)
    }

    /// How many slots and experts are expected to be in use here, if routing is uniform.
    pub(super) fn expected_use(&self) -> [f64; 2] {
        let (held, all) = self.groups.map_or((1, 1), |held| (held, self.layer.config.experts));
        let chance = self.top_k() as f64 / all.max(1) as f64;
        let tokens = self.layer.tokens as f64;
        [tokens * chance, 1.0 - (1.0 - chance).powf(tokens)].map(|each| each * held as f64)
    }

    /// The gated GEMM, then the down GEMM.
    pub(super) fn problems(&self) -> [Problem; 2] {
        let (hidden, groups) = (self.layer.config.hidden, self.all_groups());
        let split = self.groups.map_or(Split::None, |_| Split::Rows(Grouping::Spans));
        let expected_rows = Some(self.expected_rows());
        [(self.intermediate, hidden), (hidden, self.intermediate)].map(|(n, k)| Problem {
            expected_rows,
            ..Problem::new(split, groups, self.all_rows(), n, k)
        })
    }

    /// Of the same two, without what comes before and after the activations, whose rows have this size.
    pub(super) fn costs(&self, row_bytes: usize) -> [Cost; 2] {
        let (hidden, width) = (self.layer.config.hidden, self.intermediate);
        let cost = |projections, outputs, inputs| Cost {
            row_flops: projections * 2 * outputs * inputs,
            expert_bytes: projections * self.format.matrix_bytes(outputs, inputs),
            row_bytes,
            ..Cost::default()
        };
        [cost(2, width, hidden), cost(1, hidden, width)]
    }

    pub(super) fn coefficients(&self) -> Activation {
        let given = self.activation().coefficients();
        Activation { limit: given.limit, alpha: given.alpha, up_offset: given.up_offset }
    }

    /// As the kernels' parameters have it.
    pub(super) fn scale_rule(&self) -> u32 {
        match self.format.scaling() {
            Scaling::Tile => (self.layer.config.input_scales == Fp8Scales::PowerOfTwo).into(),
            // The GEMV kernels use it to bring BF16 values into F16's range.
            Scaling::Mx(_) | Scaling::WeightOnly(_) => {
                mx_block::scale_offset(DType::E4M3, MxScaleRule::default())
            }
        }
    }
}

/// With three axes, also those of a shared expert.
pub(super) fn codes_of(weight: &Weight<Operand>) -> Operand {
    match weight {
        Weight::Fp8(fp8) => fp8.codes.with_rank(3),
        Weight::Mx(mx) => mx.codes.with_rank(3),
        Weight::WeightOnly(plain) => plain.codes.with_rank(3),
    }
}

impl WeightPlanes {
    pub(super) fn of(weight: &Weight<Operand>) -> Self {
        let (mx_scales, scales) = match weight {
            Weight::Fp8(fp8) => (Rows::NONE, Scales::of(&fp8.scales.with_rank(3))),
            Weight::Mx(mx) => (Rows::of(&mx.scales.with_rank(3)), Scales::NONE),
            Weight::WeightOnly(_) => (Rows::NONE, Scales::NONE),
        };
        Self { codes: Rows::of(&codes_of(weight)), mx_scales, scales }
    }
}

impl ExpertsArgs<'_> {
    pub(super) fn gate_and_up_biases(&self) -> [Matrices; 2] {
        [self.biases.map(|b| &b.gate), self.biases.map(|b| &b.up)].map(Matrices::optional)
    }
}

impl Cost {
    /// Adds the work of a shared expert in the same launch, which does not depend on the routing.
    pub(super) fn plus_shared_expert(self, of: Self, rows: usize) -> Self {
        let flops = self.flops + rows * of.row_flops;
        Self { flops, ..self.plus_bytes(rows * of.row_bytes + rows.min(1) * of.expert_bytes) }
    }
}
