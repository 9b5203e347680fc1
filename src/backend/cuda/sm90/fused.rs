//! Hopper's experts in three steps: sort and quantize; gather, gate, up and activation; down. No
//! row is copied before the first GEMM, and no gate or up value reaches memory.

use std::sync::Arc;

use super::direct_experts::DirectExperts;
use super::fp8_experts::Fp8Experts;
use super::mx_experts::MxExperts;
use super::params::*;
use super::{Hopper, Matrices, mx_launcher, select};
use crate::Result;
use crate::backend::layer::Parts;
use crate::backend::layer::buffers::Buffer;
use crate::backend::layer::experts::{Experts, ExpertsShape, Fuser, Routed};
use crate::backend::layer::timeline::Cost;
use crate::backend::ranking::{Grounds, Ranked};
use crate::ops::gemm::{Problem, Split};
use crate::ops::{Grouping, WeightFormat};

const FEW_SHARE: &str =
    "so few slots share an expert that sorting them would cost more than it saves";
const MANY_SHARE: &str = "slots that share an expert would each read its weights";

impl Fuser for Arc<Hopper> {
    fn kernels(&self, shape: &ExpertsShape, parts: &Parts<'_>) -> Result<Vec<Ranked>> {
        let machine = self.machine(parts.planning)?;
        let mut kernels: Vec<_> = match shape.format {
            WeightFormat::Fp8 => {
                Fp8Experts::choices(shape, &machine).iter().map(select::ranked).collect()
            }
            _ => MxExperts::choices(shape, &machine).iter().map(mx_launcher::ranked).collect(),
        };
        let direct = |grounds| (DirectExperts::name(shape), Grounds::Rule(grounds));
        match DirectExperts::is_faster(shape, &machine) {
            Some(true) => kernels.insert(0, direct(FEW_SHARE)),
            Some(false) => kernels.push(direct(MANY_SHARE)),
            None => {}
        }
        Ok(kernels)
    }

    fn plan(
        &self,
        shape: &ExpertsShape,
        kernel: &str,
        parts: &mut Parts<'_>,
    ) -> Result<Box<dyn Experts>> {
        Ok(match shape.format {
            _ if kernel == DirectExperts::name(shape) => {
                Box::new(DirectExperts::plan(self, shape, parts)?)
            }
            WeightFormat::Fp8 => Box::new(Fp8Experts::plan(self, shape, kernel, parts)?),
            _ => Box::new(MxExperts::plan(self, shape, kernel, parts)?),
        })
    }
}

impl ExpertsShape {
    /// The first GEMM, then the second.
    pub(super) fn problems(&self) -> [Problem; 2] {
        let (hidden, groups) = (self.layer.config.hidden, self.groups.unwrap_or(1));
        let split = self.groups.map_or(Split::None, |_| Split::Rows(Grouping::Spans));
        let expected_rows = Some(self.expected_rows());
        [(self.intermediate, hidden), (hidden, self.intermediate)]
            .map(|(n, k)| Problem { expected_rows, ..Problem::new(split, groups, self.rows, n, k) })
    }

    /// Of the two GEMMs, which go from `tokens` to `activated` to `results`.
    pub(super) fn costs(&self, [tokens, activated, results]: [&Buffer; 3]) -> [Cost; 2] {
        let [gated, down] = self.products(activated);
        [gated.plus_bytes(tokens.bytes()), down.plus_row_bytes(results.row_bytes())]
    }

    /// The same without what comes before and after `activated`.
    pub(super) fn products(&self, activated: &Buffer) -> [Cost; 2] {
        let (hidden, width) = (self.layer.config.hidden, self.intermediate);
        let cost = |projections, outputs, inputs| Cost {
            row_flops: projections * 2 * outputs * inputs,
            expert_bytes: projections * self.weight_bytes(outputs, inputs),
            ..Cost::moving_rows(activated)
        };
        [cost(2, width, hidden), cost(1, hidden, width)]
    }

    pub(super) fn activation(&self) -> Activation {
        let given = self.layer.config.activation.coefficients();
        Activation { limit: given.limit, alpha: given.alpha, up_offset: given.up_offset }
    }
}

/// The choice of this name, or else the first.
pub(super) fn named<T: Copy>(choices: Vec<T>, ranked: fn(&T) -> Ranked, name: &str) -> T {
    *choices.iter().find(|choice| ranked(choice).0 == name).unwrap_or(&choices[0])
}

pub(super) fn gate_and_up_biases(routed: Option<&Routed<'_>>) -> [Matrices; 2] {
    let biases = routed.and_then(|routed| routed.biases);
    [biases.map(|b| b.gate.operand), biases.map(|b| b.up.operand)]
        .map(|b| Matrices::optional(b.as_ref()))
}
