//! How checkpoints name and arrange the tensors of a block. Names are recognized and not derived from
//! the model's family, since quantizers and transformers itself save a model under other names.

use super::family::GateUp;
use super::file::StoredTensor;
use super::matrix::{Codes, FLOATS, Matrix, Stack, read_floats};
use super::model::Model;
use super::router::FloatRows;
use super::shards::{Block, Shards};
use crate::Result;
use crate::ops::MoeConfig;

pub(super) const ROOTS: [&str; 5] =
    ["model.", "", "model.language_model.", "language_model.model.", "backbone."];
pub(super) const BLOCKS: [&str; 6] =
    ["mlp", "block_sparse_moe", "ffn", "moe", "mixer", "feed_forward"];
pub(super) const ROUTER: [&str; 4] =
    ["gate.weight", "router.weight", "router.layer.weight", "gate.wg.weight"];
pub(super) const LOGIT_BIAS: [&str; 2] = ["gate.bias", "router.bias"];
pub(super) const CORRECTION_BIAS: [&str; 6] = [
    "gate.e_score_correction_bias",
    "gate.bias",
    "e_score_correction_bias",
    "moe_statics.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias",
    "router_bias",
];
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
pub(super) fn find_block(shards: &Shards, layer: usize) -> Option<Block<'_>> {
    // transformers saves Kimi-K2.5's layers as `blocks`.
    let under = |root| ["layers", "blocks"].map(|list| format!("{root}{list}.{layer}."));
    let mut parents = ROOTS.into_iter().flat_map(under);
    parents
        .find_map(|parent| BLOCKS.into_iter().find_map(|name| Block::find(shards, &parent, name)))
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

impl ExpertReader<'_, '_> {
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
    pub fn float_rows(&mut self, spellings: &[&str], rows: usize) -> Result<FloatRows> {
        let (tensor, extent) = (self.block.take(spellings)?, [rows, self.layer.hidden]);
        match spellings.iter().find(|name| self.block.has(name)) {
            Some(name) if !FLOATS.contains(&tensor.dtype) => {
                FloatRows::dequantized(&self.stack(name, &[], extent, false)?.matrix(0))
            }
            _ => FloatRows::read(&tensor, extent),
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
    /// the two is square, so the other tells.
    fn are_transposed(&mut self, [gate_up, down]: [&str; 2]) -> Result<bool> {
        let MoeConfig { hidden, intermediate, .. } = self.layer;
        let (name, outputs) =
            if hidden == intermediate { (gate_up, 2 * intermediate) } else { (down, hidden) };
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

    /// The tensor `name`, with its scales.
    fn stack(
        &mut self,
        name: &str,
        leading: &[usize],
        extent: [usize; 2],
        transposed: bool,
    ) -> Result<Stack> {
        let companions = |suffixes: &[&str]| -> Vec<_> {
            suffixes.iter().map(|suffix| format!("{name}{suffix}")).collect()
        };
        let (values, scales) = match name.strip_suffix("weight") {
            Some(module) => {
                let mut scales = companions(&["_scale_inv", "_scale"]);
                scales.push(format!("{module}scale"));
                (companions(&["", "_packed"]), scales)
            }
            None => {
                let scales = companions(&["_scales", "_scale_inv", "_weight_scale"]);
                (companions(&["_blocks", ""]), scales)
            }
        };
        let values = self.block.take(&values)?;
        if let Codes::Float(_) = Codes::of(&values)? {
            return Stack::floats(values, leading, extent, transposed);
        }
        let scales = self.block.take(&scales)?;
        Stack::quantized(values, scales, leading, extent, transposed, self.model.scale_block)
    }

    /// Every matrix of the tensor `name`, with its scales and bias.
    fn projections(
        &mut self,
        name: &str,
        leading: &[usize],
        extent: [usize; 2],
        transposed: bool,
    ) -> Result<Vec<Projection>> {
        let stack = self.stack(name, leading, extent, transposed)?;
        let bias = match name.strip_suffix("weight") {
            Some(module) => format!("{module}bias"),
            None => format!("{name}_bias"),
        };
        let read = |bias: StoredTensor| read_floats(&bias, &[leading, &extent[..1]].concat());
        let biases =
            if self.model.family.biases { Some(read(self.block.take(&[bias])?)?) } else { None };
        let projection = |index: usize| {
            let rows = index * extent[0]..(index + 1) * extent[0];
            let bias = biases.as_ref().map(|all| all[rows].to_vec());
            Projection { weight: stack.matrix(index), bias }
        };
        Ok((0..leading.iter().product()).map(projection).collect())
    }
}
