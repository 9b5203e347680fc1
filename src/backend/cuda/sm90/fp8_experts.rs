//! Fused experts with block-FP8 weights.

use std::sync::Arc;

use super::Hopper;
use super::fused::{Preparation, Tokens, gate_and_up_biases};
use super::launcher::Launcher;
use super::params::{Gating, Scales, TensorMap};
use super::select::{self, Form, Machine, Rated};
use crate::backend::layer::Parts;
use crate::backend::layer::buffers::{Buffer, Scratch};
use crate::backend::layer::experts::{Experts, ExpertsShape, Routed};
use crate::backend::layer::timeline::{Cost, Timeline};
use crate::format::{BLOCK, Fp8, Fp8Operand, Fp8Scales, ScaleBlock};
use crate::ops::gemm::{BoundGemm, BoundSplit};
use crate::ops::{ExpertWeights, MoeLayer, Weight};
use crate::{DType, Result, View};

pub(super) struct Fp8Experts {
    hopper: Arc<Hopper>,
    shape: ExpertsShape,
    preparation: Preparation,
    gated: Launcher,
    down: Launcher,
    tokens: Fp8<Buffer>,
    /// Its scales are `[blocks, rows]`, which the second GEMM reads fastest.
    activated: Fp8<Buffer>,
    results: Buffer,
}

impl Fp8Experts {
    /// Those of the first GEMM.
    pub fn choices(shape: &ExpertsShape, machine: &Machine) -> Vec<Rated> {
        select::rank(&shape.problems()[0], Form::Gated, machine)
    }

    pub fn plan(
        hopper: &Arc<Hopper>,
        shape: &ExpertsShape,
        kernel: usize,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let (planning, [first, second]) = (parts.planning, shape.problems());
        let machine = hopper.machine(planning)?;
        let ((gated, _), (down, _)) = (
            Self::choices(shape, &machine)[kernel],
            select::rank(&second, Form::Plain, &machine)[0],
        );
        let (tokens, rows, hidden, width) = (shape.layer.tokens, shape.rows, first.k, first.n);
        let mut fp8 = |codes: [usize; 2], scales: [usize; 2]| -> Result<_> {
            Ok(Fp8::new(
                parts.buffer(DType::E4M3, &codes)?,
                parts.buffer(DType::F32, &scales)?,
                ScaleBlock::Row,
            ))
        };
        Ok(Self {
            hopper: Arc::clone(hopper),
            shape: *shape,
            gated: Launcher::new::<MoeLayer>(hopper, &first, gated, planning)?,
            down: Launcher::new::<MoeLayer>(hopper, &second, down, planning)?,
            tokens: fp8([tokens, hidden], [tokens, hidden.div_ceil(BLOCK)])?,
            activated: fp8([rows, width], [width.div_ceil(BLOCK), rows])?,
            results: parts.buffer(DType::Bf16, &[rows, hidden])?,
            preparation: Preparation::plan(hopper, shape, "sm90_prepare_fp8", parts)?,
        })
    }
}

fn three_axes(fp8: Fp8<View<'_>>) -> Fp8Operand {
    Fp8::new(fp8.codes.operand.with_rank(3), fp8.scales.operand.with_rank(3), fp8.block)
}

impl Experts for Fp8Experts {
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
                Weight::Fp8(fp8) => three_axes(fp8),
                _ => unreachable!("`bind` checked the weights against the planned format"),
            });
        let rows =
            |codes, scales| three_axes(Fp8::new(scratch.read(codes), scales, ScaleBlock::Row));
        let tokens = rows(&self.tokens.codes, scratch.read(&self.tokens.scales));
        let activated =
            rows(&self.activated.codes, scratch.read(&self.activated.scales).transpose(0, 1)?);
        let product = |a, b, out| BoundGemm { a, b, out, c: None, split: BoundSplit::None };
        let power_of_two = self.shape.layer.config.input_scales == Fp8Scales::PowerOfTwo;
        let [gated_cost, down_cost] =
            self.shape.costs([&self.tokens.codes, &self.activated.codes, &self.results]);
        let mut end = |name, cost| timeline.end_stage(name, self.shape.shared_load(), cost);

        // SAFETY: `bind` checked the hidden states, the ids and the weights against the layer that
        // the launchers and the buffers were planned for.
        self.hopper.cuda.with(|| unsafe {
            let to = Tokens {
                out: &self.tokens.codes,
                scales: Some(&self.tokens.scales),
                scale_rule: power_of_two.into(),
            };
            let (gather, table) = self.preparation.run(hidden_states, routed, to, scratch)?;
            end(
                "sort, quantize",
                Cost::default().plus_bytes(hidden_states.operand.bytes() + tokens.codes.bytes()),
            )?;

            let mut params = self.gated.params(
                &product(tokens, gate, activated.codes),
                self.gated.work().by_rows(table),
            )?;
            params.gating = Gating {
                up: TensorMap::new(&up.codes, self.gated.b_boxes())?,
                up_scales: Scales::of(&up.scales),
                gather,
                activation: self.shape.activation(),
                biases: gate_and_up_biases(routed),
                out_scales: activated.scales.as_ptr(),
                power_of_two: power_of_two.into(),
            };
            self.gated.launch(scratch.stream, &params)?;
            end("gate, up, activation", gated_cost)?;

            let results = scratch.read(&self.results).operand.with_rank(3);
            let work = self.down.work().by_rows(table).known_early();
            self.down.launch(
                scratch.stream,
                &self.down.params(&product(activated, down, results), work)?,
            )?;
            end("down", down_cost)
        })
    }
}
