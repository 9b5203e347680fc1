//! How checkpoints name and arrange the tensors of a block. Names are recognized and not derived from
//! the model's family, since quantizers and transformers itself save a model under other names.

use super::file::StoredTensor;
use super::matrix::{Codes, Matrix, Stack, read_floats};
use super::model::Model;
use super::shards::{Block, Shards};
use crate::Result;
use crate::ops::MoeConfig;

const ROOTS: [&str; 4] = ["model.", "", "model.language_model.", "language_model.model."];
const BLOCKS: [&str; 3] = ["mlp", "block_sparse_moe", "ffn"];
pub(super) const ROUTER: [&str; 3] = ["gate.weight", "router.weight", "router.layer.weight"];
pub(super) const LOGIT_BIAS: [&str; 2] = ["gate.bias", "router.bias"];
pub(super) const CORRECTION_BIAS: [&str; 2] = ["gate.e_score_correction_bias", "gate.bias"];
pub(super) const TOKEN_TABLE: &str = "gate.tid2eid";
pub(super) const SHARED: &str = "shared_experts";
/// Gate, up and down.
pub(super) const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
const NUMBERED_PROJECTIONS: [&str; 3] = ["w1", "w3", "w2"];

/// The usual prefix of a layer's block.
pub(super) fn block_prefix(layer: usize) -> String {
    format!("{}layers.{layer}.{}.", ROOTS[0], BLOCKS[0])
}

/// The layer's block, under whichever prefix has any tensor.
pub(super) fn find_block(shards: &Shards, layer: usize) -> Option<Block<'_>> {
    let under = |root| BLOCKS.map(|block| format!("{root}layers.{layer}.{block}."));
    let mut prefixes = ROOTS.into_iter().flat_map(under);
    let prefix = prefixes.find(|prefix| shards.names_under(prefix).next().is_some())?;
    Some(Block::new(shards, prefix))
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

/// Gate, up and down.
pub(super) type Expert = [Projection; 3];

/// Finds the experts of one block, and checks their types and shapes.
pub(super) struct ExpertReader<'a, 'b> {
    pub block: &'a mut Block<'b>,
    pub model: &'a Model,
}

impl ExpertReader<'_, '_> {
    pub fn routed(&mut self) -> Result<Vec<Expert>> {
        let MoeConfig { experts, intermediate, .. } = self.model.layer;
        if self.block.has_any_under("input_linear.") {
            self.stacked(["input_linear.weight", "output_linear.weight"])
        } else if self.block.has_any_under("experts.gate_up_proj") {
            self.stacked(["experts.gate_up_proj", "experts.down_proj"])
        } else {
            (0..experts)
                .map(|index| self.single(&format!("experts.{index}"), intermediate))
                .collect()
        }
    }

    /// An expert whose matrices are tensors of their own.
    pub fn single(&mut self, expert: &str, intermediate: usize) -> Result<Expert> {
        let hidden = self.model.layer.hidden;
        let has = |name| self.block.has_any_under(&format!("{expert}.{name}."));
        let fused = has("gate_up_proj");
        let numbered = NUMBERED_PROJECTIONS.into_iter().any(has);
        let [gate, up, down] = if numbered { NUMBERED_PROJECTIONS } else { PROJECTIONS };
        let interleaved = self.model.family.interleaves();
        let mut linear = |name: &str, extent| -> Result<Projection> {
            let mut one = self.projections(&format!("{expert}.{name}.weight"), &[], extent)?;
            Ok(one.swap_remove(0))
        };
        let [gate, up] = if fused {
            linear("gate_up_proj", [2 * intermediate, hidden])?.split(interleaved)
        } else {
            [linear(gate, [intermediate, hidden])?, linear(up, [intermediate, hidden])?]
        };
        Ok([gate, up, linear(down, [hidden, intermediate])?])
    }

    /// Experts that share two tensors, with gate and up fused in the first.
    fn stacked(&mut self, [gate_up, down]: [&str; 2]) -> Result<Vec<Expert>> {
        let MoeConfig { experts, hidden, intermediate, .. } = self.model.layer;
        let gate_up = self.projections(gate_up, &[experts], [2 * intermediate, hidden])?;
        let down = self.projections(down, &[experts], [hidden, intermediate])?;
        let expert = |(gate_up, down): (Projection, _)| {
            let [gate, up] = gate_up.split(self.model.family.interleaves());
            [gate, up, down]
        };
        Ok(gate_up.into_iter().zip(down).map(expert).collect())
    }

    /// Every matrix of the tensor `name`, with its scales and bias.
    fn projections(
        &mut self,
        name: &str,
        leading: &[usize],
        extent: [usize; 2],
    ) -> Result<Vec<Projection>> {
        let module = name.strip_suffix("weight");
        let companions = |suffixes: &[&str]| -> Vec<_> {
            suffixes.iter().map(|suffix| format!("{name}{suffix}")).collect()
        };
        let (values, scales, bias) = match module {
            Some(module) => {
                let mut scales = companions(&["_scale_inv", "_scale"]);
                scales.push(format!("{module}scale"));
                (companions(&[""]), scales, format!("{module}bias"))
            }
            None => {
                let scales = companions(&["_scales", "_scale_inv"]);
                (companions(&["_blocks", ""]), scales, format!("{name}_bias"))
            }
        };
        let values = self.block.take(&values)?;
        let stack = if let Codes::Float(_) = Codes::of(&values)? {
            // Unquantized gpt-oss stacks its matrices as inputs by outputs.
            let transposed = self.model.family.interleaves() && module.is_none();
            Stack::floats(values, leading, extent, transposed)?
        } else {
            let scales = self.block.take(&scales)?;
            Stack::quantized(values, scales, leading, extent, self.model.scale_block)?
        };
        let read = |bias: StoredTensor| read_floats(&bias, &[leading, &extent[..1]].concat());
        let biases = if self.model.family.has_biases() {
            Some(read(self.block.take(&[bias])?)?)
        } else {
            None
        };
        let projection = |index: usize| {
            let rows = index * extent[0]..(index + 1) * extent[0];
            let bias = biases.as_ref().map(|all| all[rows].to_vec());
            Projection { weight: stack.matrix(index), bias }
        };
        Ok((0..leading.iter().product()).map(projection).collect())
    }
}
