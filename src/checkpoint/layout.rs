//! How checkpoints name and arrange the tensors of a block. Names are recognized and not derived from
//! the model's family, since quantizers and transformers itself save a model under other names.

use std::sync::Arc;

use super::family::{Family, GateUp};
use super::file::StoredTensor;
use super::floats::read_floats;
use super::int4::Packing;
use super::matrix::Matrix;
use super::model::Model;
use super::router::FloatRows;
use super::shards::{Block, Shards};
use super::stack::{Codes, Module};
use crate::Result;
use crate::ops::MoeConfig;

pub(super) const ROOTS: [&str; 5] =
    ["model.", "", "model.language_model.", "language_model.model.", "backbone."];
pub(super) const BLOCKS: [&str; 6] =
    ["mlp", "block_sparse_moe", "ffn", "moe", "mixer", "feed_forward"];
pub(super) const ROUTER: [&str; 5] =
    ["gate.weight", "router.weight", "router.layer.weight", "gate.wg.weight", "router.proj.weight"];
pub(super) const LOGIT_BIAS: [&str; 2] = ["gate.bias", "router.bias"];
pub(super) const CORRECTION_BIAS: [&str; 6] = [
    "gate.e_score_correction_bias",
    "gate.bias",
    "e_score_correction_bias",
    "moe_statics.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias",
    "router_bias",
];
/// For the router's inputs, and for its weights.
pub(super) const ROUTER_SCALES: [&str; 2] = ["router.scale", "router.per_expert_scale"];
pub(super) const TOKEN_TABLE: &str = "gate.tid2eid";
pub(super) const SHARED: [&str; 3] = ["shared_experts", "shared_mlp", "shared_expert"];
pub(super) const SHARED_GATE: &str = "shared_expert_gate.weight";
/// Step keeps its shared expert beside the block.
pub(super) const SHARED_SIBLING: &str = "share_expert";
/// Gate, up and down.
pub(super) const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
pub(super) const NUMBERED_PROJECTIONS: [&str; 3] = ["w1", "w3", "w2"];

/// The usual prefix of a layer's block.
pub(super) fn block_prefix(layer: usize) -> String {
    format!("{}layers.{layer}.{}.", ROOTS[0], BLOCKS[0])
}

/// The layer's block, under whichever prefix has any tensor.
pub(super) fn find_block<'a>(
    shards: &'a Shards,
    family: &Family,
    layer: usize,
) -> Option<Block<'a>> {
    // transformers saves Kimi-K2.5's layers as `blocks`.
    let under = |root| ["layers", "blocks"].map(|list| format!("{root}{list}.{layer}."));
    let mut parents = ROOTS.into_iter().flat_map(under);
    parents.find_map(|parent| {
        let named = BLOCKS.into_iter().find_map(|name| Block::find(shards, &parent, name));
        // Beside a bare block, `mlp` is a dense one, except in a saved layer.
        match named.filter(|block| !family.bare_block || block.has_any_under("experts.")) {
            None if family.bare_block => Block::find_bare(shards, &parent, &["experts", "router"]),
            named => named,
        }
    })
}

/// One linear map of one expert.
#[derive(Clone, Debug)]
pub(super) struct Projection {
    pub weight: Matrix,
    pub bias: Option<Vec<f32>>,
}

impl Projection {
    /// Separates gate from up.
    fn split(self, interleaved: bool) -> [Self; 2] {
        let half = self.weight.extent()[0] / 2;
        let part = |which: usize, weight| {
            let (first, step) = if interleaved { (which, 2) } else { (which * half, 1) };
            let pick =
                |all: &Vec<f32>| all[first..].iter().step_by(step).take(half).copied().collect();
            Self { weight, bias: self.bias.as_ref().map(pick) }
        };
        let [gate, up] = if interleaved {
            self.weight.deinterleave()
        } else {
            [self.weight.narrow(0..half), self.weight.narrow(half..2 * half)]
        };
        [part(0, gate), part(1, up)]
    }
}

/// Gate, up and down. In an ungated expert, the first two are the same.
pub(super) type Expert = [Projection; 3];

/// Finds the experts of one block, and checks their types and shapes.
pub(super) struct ExpertReader<'a, 'b> {
    pub block: &'a mut Block<'b>,
    pub model: &'a Model,
    pub layer: MoeConfig,
}

impl<'b> ExpertReader<'_, 'b> {
    pub fn routed(&mut self) -> Result<Vec<Expert>> {
        let MoeConfig { experts, intermediate, .. } = self.layer;
        let gated = !self.model.family.is_ungated();
        if gated && self.block.has_any_under("input_linear.") {
            self.fused_stacks(["input_linear.weight", "output_linear.weight"], false)
        } else if gated && self.block.has_any_under("experts.gate_up_proj") {
            let names = ["experts.gate_up_proj", "experts.down_proj"];
            let transposed = self.are_transposed(names)?;
            self.fused_stacks(names, transposed)
        } else if self.block.has_any_under("up_proj.") {
            self.separate_stacks(PROJECTIONS.map(|name| format!("{name}.weight")))
        } else if self.block.has_any_under("experts.up_proj") {
            self.separate_stacks(PROJECTIONS.map(|name| format!("experts.{name}")))
        } else {
            (0..experts)
                .map(|index| self.single(&format!("experts.{index}."), intermediate))
                .collect()
        }
    }

    pub fn shared(&mut self, intermediate: usize) -> Result<Expert> {
        if let Some(mut block) = self.block.sibling(SHARED_SIBLING) {
            let mut reader = ExpertReader { block: &mut block, ..*self };
            let expert = reader.single("", intermediate)?;
            return block.finish().map(|()| expert);
        }
        let prefixes = SHARED.map(|name| format!("{name}."));
        let found = prefixes.iter().find(|prefix| self.block.has_any_under(prefix));
        self.single(found.unwrap_or(&prefixes[0]), intermediate)
    }

    /// Reads a matrix that the layer keeps in floats, which some quantizers do not spare.
    pub fn float_rows(&mut self, spellings: &[&str], extent: [usize; 2]) -> Result<FloatRows> {
        let Some(name) = spellings.iter().find(|name| self.module(name, &[], extent).exists())
        else {
            return FloatRows::read(&self.block.take(spellings)?, extent);
        };
        let stack = Arc::new(self.module(name, &[], extent).find(false)?);
        match stack.codes {
            Codes::Float(_) => FloatRows::read(&stack.values, extent),
            _ => FloatRows::dequantized(&Matrix::new(&stack, 0)),
        }
    }

    /// An expert whose matrices are tensors of their own. `expert` starts their names.
    fn single(&mut self, expert: &str, intermediate: usize) -> Result<Expert> {
        let hidden = self.layer.hidden;
        let has = |name| self.block.has_any_under(&format!("{expert}{name}."));
        let ungated = self.model.family.is_ungated();
        let fused = !ungated && has("gate_up_proj");
        let numbered = NUMBERED_PROJECTIONS.into_iter().any(has);
        let [gate, up, down] = if numbered { NUMBERED_PROJECTIONS } else { PROJECTIONS };
        let gate = if ungated { up } else { gate };
        let interleaved = self.model.family.gate_up == GateUp::Interleaved;
        let mut linear = |name: &str, extent| -> Result<Projection> {
            let mut one =
                self.projections(&format!("{expert}{name}.weight"), &[], extent, false)?;
            Ok(one.swap_remove(0))
        };
        let [gate, up] = if fused {
            linear("gate_up_proj", [2 * intermediate, hidden])?.split(interleaved)
        } else {
            [linear(gate, [intermediate, hidden])?, linear(up, [intermediate, hidden])?]
        };
        Ok([gate, up, linear(down, [hidden, intermediate])?])
    }

    /// Whether a fused stack and its down projection are stored as inputs by outputs. At most one of
    /// the two is square, as it is or with two codes to a byte, so the other tells.
    fn are_transposed(&mut self, [gate_up, down]: [&str; 2]) -> Result<bool> {
        let MoeConfig { hidden, intermediate, .. } = self.layer;
        let (name, outputs) = if [hidden, 2 * hidden].contains(&intermediate) {
            (gate_up, 2 * intermediate)
        } else {
            (down, hidden)
        };
        Ok(self.block.has(name) && self.block.take(&[name])?.shape.last() == Some(&outputs))
    }

    /// Experts that share a tensor for each projection.
    fn separate_stacks(&mut self, names: [String; 3]) -> Result<Vec<Expert>> {
        let MoeConfig { experts, hidden, intermediate, .. } = self.layer;
        let gate = usize::from(self.model.family.is_ungated());
        let mut stack =
            |which: usize, extent| self.projections(&names[which], &[experts], extent, false);
        let (gate, up) = (stack(gate, [intermediate, hidden])?, stack(1, [intermediate, hidden])?);
        let all = gate.into_iter().zip(up).zip(stack(2, [hidden, intermediate])?);
        Ok(all.map(|((gate, up), down)| [gate, up, down]).collect())
    }

    /// Experts that share two tensors, with gate and up fused in the first.
    fn fused_stacks(
        &mut self,
        [gate_up, down]: [&str; 2],
        transposed: bool,
    ) -> Result<Vec<Expert>> {
        let MoeConfig { experts, hidden, intermediate, .. } = self.layer;
        let gate_up =
            self.projections(gate_up, &[experts], [2 * intermediate, hidden], transposed)?;
        let down = self.projections(down, &[experts], [hidden, intermediate], transposed)?;
        let expert = |(gate_up, down): (Projection, _)| {
            let [gate, up] = gate_up.split(self.model.family.gate_up == GateUp::Interleaved);
            [gate, up, down]
        };
        Ok(gate_up.into_iter().zip(down).map(expert).collect())
    }

    fn module<'s>(
        &'s mut self,
        name: &'s str,
        leading: &'s [usize],
        extent: [usize; 2],
    ) -> Module<'s, 'b> {
        Module { block: self.block, name, leading, extent, declared: &self.model.declared }
    }

    /// Every matrix of the tensor `name`, with its scales and bias.
    fn projections(
        &mut self,
        name: &str,
        leading: &[usize],
        extent: [usize; 2],
        transposed: bool,
    ) -> Result<Vec<Projection>> {
        let stack = Arc::new(self.module(name, leading, extent).find(transposed)?);
        let bias = match name.strip_suffix("weight") {
            Some(module) => format!("{module}bias"),
            None => format!("{name}_bias"),
        };
        let read = |bias: StoredTensor| read_floats(&bias, &[leading, &extent[..1]].concat());
        let biases = match self.model.family.biases {
            true => Some(read(self.block.take(&[bias])?)?),
            false => {
                // AutoGPTQ gives every module a bias, which is zero if it had none.
                let is_gptq = matches!(stack.codes, Codes::Int4(Packing::Gptq { .. }));
                if is_gptq && self.block.has(&bias) {
                    let tensor = self.block.take(&[bias])?;
                    if read(tensor.clone())?.iter().any(|&value| value != 0.0) {
                        return Err(tensor.problem("is not zero, but this family has no biases"));
                    }
                }
                None
            }
        };
        let projection = |index: usize| {
            let rows = index * extent[0]..(index + 1) * extent[0];
            let bias = biases.as_ref().map(|all| all[rows].to_vec());
            Projection { weight: Matrix::new(&stack, index), bias }
        };
        Ok((0..leading.iter().product()).map(projection).collect())
    }
}
