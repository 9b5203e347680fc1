//! Fused experts with MX weights. The activation stays in BF16, which is what the second GEMM reads.

use std::sync::Arc;

use super::Hopper;
use super::fused::{gate_and_up_biases, named};
use super::mx_launcher::{self, MxLauncher, Rated};
use super::params::{MxGemmParams, Scales};
use super::preparation::{Preparation, Tokens};
use super::select::Machine;
use super::variants::MxRole;
use crate::backend::layer::Parts;
use crate::backend::layer::buffers::{Buffer, Scratch};
use crate::backend::layer::experts::{Experts, ExpertsShape, Routed};
use crate::backend::layer::timeline::{Cost, Timeline};
use crate::format::{MX_STEP, Mx, MxScaleRule, mx_block};
use crate::ops::mx::Plane;
use crate::ops::{ExpertWeights, MoeLayer, Weight};
use crate::{DType, Result, View};

pub(super) struct MxExperts {
    hopper: Arc<Hopper>,
    shape: ExpertsShape,
    preparation: Preparation,
    gated: MxLauncher,
    down: MxLauncher,
    gated_waves: usize,
    /// These two are padded and ordered as the kernel reads them.
    tokens: Buffer,
    activated: Buffer,
    results: Buffer,
}

impl MxExperts {
    /// Those of the first GEMM.
    pub fn choices(shape: &ExpertsShape, machine: &Machine) -> Vec<Rated> {
        mx_launcher::rank(&shape.problems()[0], shape.format.codes(), MxRole::Gated, machine)
    }

    pub fn plan(
        hopper: &Arc<Hopper>,
        shape: &ExpertsShape,
        kernel: &str,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let (planning, [first, second]) = (parts.planning, shape.problems());
        let machine = hopper.machine(planning)?;
        let (gated, estimate) = named(Self::choices(shape, &machine), mx_launcher::ranked, kernel);
        let (down, _) =
            mx_launcher::rank(&second, shape.format.codes(), MxRole::Plain, &machine)[0];
        let padded = |width: usize| width.next_multiple_of(MX_STEP);
        Ok(Self {
            hopper: Arc::clone(hopper),
            shape: *shape,
            gated: MxLauncher::new::<MoeLayer>(hopper, &first, gated, planning)?,
            down: MxLauncher::new::<MoeLayer>(hopper, &second, down, planning)?,
            gated_waves: estimate.waves,
            tokens: parts.buffer(DType::Bf16, &[shape.layer.tokens, padded(first.k)])?,
            activated: parts.buffer(DType::Bf16, &[shape.rows, padded(first.n)])?,
            results: parts.buffer(DType::Bf16, &[shape.rows, second.n])?,
            preparation: Preparation::plan(hopper, shape, "sm90_sort_quantize_mx", false, parts)?,
        })
    }
}

impl Experts for MxExperts {
    fn results(&self) -> &Buffer {
        &self.results
    }

    fn run(
        &self,
        hidden_states: View<'_>,
        weights: &ExpertWeights<View<'_>>,
        routed: Option<&Routed<'_>>,
        scratch: &Scratch<'_>,
        timeline: &mut Timeline,
    ) -> Result<()> {
        let [gate, up, down] =
            [weights.gate, weights.up, weights.down].map(|weight| match weight {
                Weight::Mx(Mx { codes, scales, layout }) => Mx::new(
                    Plane::of(&codes.operand, layout.code_tile()),
                    Plane::of(&scales.operand, layout.scale_tile()),
                    layout,
                ),
                _ => unreachable!("`bind` checked the weights against the planned format"),
            });
        let buffers = [&self.tokens, &self.activated, &self.results];
        let [tokens, activated, results] =
            buffers.map(|buffer| scratch.read(buffer).operand.with_rank(3));
        let scale_rule = mx_block::scale_offset(DType::E4M3, MxScaleRule::default());
        let [gated_cost, down_cost] = self.shape.costs(buffers);
        let mut end = |name, cost| timeline.end_stage(name, self.shape.shared_load(), cost);

        // SAFETY: `bind` checked the hidden states, the ids and the weights against the layer that
        // the launchers and the buffers were planned for.
        self.hopper.cuda.with(|| unsafe {
            let to = Tokens { out: &self.tokens, scales: Scales::NONE, scale_rule };
            let (gather, table) = self.preparation.run(hidden_states, routed, to, scratch)?;
            end(
                "sort, quantize",
                Cost::default().plus_bytes(hidden_states.operand.bytes() + tokens.bytes()),
            )?;

            let work = [self.gated.work(), self.down.work()];
            let [first, second] = self.preparation.link(work, table, self.gated_waves, scratch);
            let params = self.gated.params(&tokens, [&gate, &up], &activated, first)?;
            let (activation, biases) = (self.shape.activation(), gate_and_up_biases(routed));
            self.gated
                .launch(scratch.stream, &MxGemmParams { gather, activation, biases, ..params })?;
            end("gate, up, activation", gated_cost)?;

            self.down.launch(
                scratch.stream,
                &self.down.params(&activated, [&down; 2], &results, second)?,
            )?;
            end("down", down_cost)
        })
    }
}
