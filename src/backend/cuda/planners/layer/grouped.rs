//! Experts in three launches: sort and quantize; gather, gate, up and activation; down. No row is
//! copied before the first GEMM, and no gate or up value reaches memory. A shared expert that is
//! like the routed ones is one more group of the same launches.

use std::sync::Arc;

use super::fp8_gemms::{Fp8Gemms, Fp8Pair};
use super::mixed_gemms::MixedGemms;
use super::mixed_pair::MixedPair;
use super::sort_quantize::{ExpertGemms, Prepared, SortQuantize};
use super::tiled_pair::TiledPair;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::planners::gemm::fp8_select::{self, Choice, Form};
use crate::backend::cuda::planners::gemm::mixed_launcher;
use crate::backend::cuda::planners::variants::{Codes, Math, MixedRole, MixedVariant};
use crate::backend::cuda::planners::{Load, Machine, Nvidia, router};
use crate::backend::layer::{
    Buffer, Cost, ExpertRows, ExpertsArgs, ExpertsShape, Parts, RouteBuffers, Run,
};
use crate::backend::ranking::Estimate;
use crate::format::Fp8Operand;
use crate::ops::WeightFormat;
use crate::{DType, Result};

/// What the sort and the quantization take besides moving the tokens.
const SORT_CLOCKS: f64 = 7700.0;
/// Without PDL, what the gaps between the launches take longer than the GEMV layer's.
const GAP_CLOCKS: f64 = 16_000.0;
/// The FP8 multiply-adds of one multiprocessor in a clock, for a shared expert among the routed ones.
const SHARED_RATE: f64 = 2500.0;

/// The gated GEMM and the down GEMM.
#[derive(Clone, Copy)]
enum Kernels {
    Fp8([Choice; 2]),
    Mixed([&'static MixedVariant; 2]),
}

impl Kernels {
    /// Whether the tokens and the activations are plain block FP8.
    fn read_block_fp8(self) -> bool {
        !matches!(self, Self::Mixed([gated, _]) if gated.math != Math::Fp8)
    }

    fn gather(self) -> bool {
        match self {
            Self::Fp8([gated, _]) => gated.variant.gathers,
            Self::Mixed([gated, _]) => gated.gathers(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct GroupedChoice {
    shape: ExpertsShape,
    kernels: Kernels,
    /// The clocks are those of all three launches, and the rest is of the gated GEMM.
    pub estimate: Estimate,
}

/// The sort and the quantization, including what the router takes longer if it does the second.
fn sort_clocks(shape: &ExpertsShape, kernels: Kernels, machine: &Machine) -> f64 {
    let (layer, sorts) = (&shape.layer, shape.groups.is_some());
    let by_token = kernels.read_block_fp8() && (kernels.gather() || !sorts);
    let by_router = by_token
        && !layer.expects_routes
        && router::uses_wgmma(&RouteBuffers::router(layer), machine);
    let launch = if sorts || !by_router { SORT_CLOCKS } else { 0.0 };
    let bytes_each = if by_router { 1.2 } else { 3.0 };
    let gaps = if machine.is_hopper() { 0.0 } else { GAP_CLOCKS };
    let bytes = bytes_each * layer.tokens as f64 * layer.config.hidden as f64;
    launch + gaps + bytes / machine.memory_rate
}

/// What a shared expert adds if it is one more group.
fn joined_clocks(shape: &ExpertsShape, machine: &Machine) -> f64 {
    let (hidden, width) = (shape.layer.config.hidden, shape.intermediate);
    let is_fp8 = shape.format == WeightFormat::Fp8 && machine.is_hopper();
    let rate = SHARED_RATE * machine.clusters[1] as f64 / if is_fp8 { 1.0 } else { 2.0 };
    let multiplying = shape.shared_rows as f64 * width as f64 * hidden as f64 / rate;
    let reading = shape.format.matrix_bytes(width, hidden) as f64 / machine.memory_rate;
    if shape.shared_rows > 0 { 3.0 * (reading + multiplying) } else { 0.0 }
}

impl GroupedChoice {
    /// Each gated GEMM that can run these experts, with the fastest down GEMM.
    pub fn all(shape: &ExpertsShape, machine: &Machine) -> Vec<Self> {
        let [first, second] = ExpertsShape { shared_rows: 0, ..*shape }.problems();
        // The GEMMs' model spreads the rows evenly, and so expects more experts than routing reaches.
        let reached = shape.expected_use()[1] / Load::expected(&first).matrices.max(1) as f64;
        let shared = joined_clocks(shape, machine);
        let choice = |kernels, gated: Estimate, down: Estimate| {
            let clocks = sort_clocks(shape, kernels, machine)
                + shared
                + (gated.clocks + down.clocks) * reached;
            Self { shape: *shape, kernels, estimate: Estimate { clocks, ..gated } }
        };
        let (codes, mut all) = (Codes::of(shape.format), Vec::new());
        let has_fp8_gemm = codes == Codes::Fp8 && machine.is_hopper();
        if has_fp8_gemm {
            let (down, of_down) = fp8_select::rank(&second, Form::Plain, machine)[0];
            let gated = fp8_select::rank(&first, Form::Gated, machine).into_iter();
            all.extend(gated.map(|(one, of)| choice(Kernels::Fp8([one, down]), of, of_down)));
        }
        let rank = |of, role, folded| mixed_launcher::rank(of, codes, role, folded, machine);
        // All kernels of a batch-invariant plan must give the same bits, so it has only the first kind.
        let may_add = |&folded: &bool| machine.may_split_k || !(folded || has_fp8_gemm);
        for folded in [false, true].into_iter().filter(may_add) {
            for (one, of) in rank(&first, MixedRole::Gated, folded) {
                let (down, of_down) = rank(&second, MixedRole::Plain, folded)[0];
                // Only FP8 tensor cores read the codes of FP8 input.
                if !shape.takes_codes() || one.math == Math::Fp8 {
                    all.push(choice(Kernels::Mixed([one, down]), of, of_down));
                }
            }
        }
        all
    }

    pub fn name(&self) -> String {
        match self.kernels {
            Kernels::Fp8([gated, _]) => gated.name(),
            Kernels::Mixed([gated, _]) => gated.symbol(),
        }
    }

    pub fn plan(self, nvidia: &Nvidia, parts: &mut Parts<'_>) -> Result<GroupedExperts> {
        let (shape, hidden) = (&self.shape, self.shape.layer.config.hidden);
        let results = parts.buffer(DType::Bf16, &[shape.all_rows(), hidden])?;
        let routed = results.reused_as(0, DType::Bf16, &[shape.rows, hidden])?;
        let shared =
            results.reused_as(routed.bytes(), DType::Bf16, &[shape.shared_rows, hidden])?;
        let fp8 = |pair: Box<dyn Fp8Pair>, parts: &mut Parts<'_>| {
            Fp8Gemms::plan(shape, pair, self.kernels.gather(), results, parts).map(Box::new)
        };
        let gemms: Box<dyn ExpertGemms> = match self.kernels {
            Kernels::Fp8(both) => {
                fp8(Box::new(TiledPair::plan(nvidia, shape, both, parts)?), parts)?
            }
            Kernels::Mixed(both) if self.kernels.read_block_fp8() => {
                fp8(Box::new(MixedPair::plan(nvidia, shape, both, parts)?), parts)?
            }
            Kernels::Mixed(both) => Box::new(MixedGemms::plan(nvidia, shape, both, parts)?),
        };
        Ok(GroupedExperts {
            cuda: Arc::clone(&nvidia.cuda),
            shape: *shape,
            sort: SortQuantize::plan(nvidia, shape, &*gemms, self.estimate.waves, parts)?,
            rows: ExpertRows::new(shape, routed, parts)?,
            results,
            shared_results: (shape.shared_rows > 0).then_some(shared),
            idle: results.reused_as(0, DType::U8, &[results.bytes() / 2])?,
            gemms,
        })
    }
}

pub struct GroupedExperts {
    cuda: Arc<Cuda>,
    shape: ExpertsShape,
    sort: SortQuantize,
    gemms: Box<dyn ExpertGemms>,
    rows: ExpertRows,
    /// Those of `rows`, and then those of a shared expert that is one more group.
    results: Buffer,
    pub shared_results: Option<Buffer>,
    idle: Buffer,
}

impl GroupedExperts {
    /// Memory that nothing uses before the down GEMM.
    pub fn idle_memory(&self) -> &Buffer {
        &self.idle
    }

    /// As [`ExpertGemms::token_rows`].
    pub fn token_rows(&self, run: &Run<'_>) -> Result<Option<Fp8Operand>> {
        self.gemms.token_rows(run)
    }

    pub fn run(
        &self,
        run: &Run<'_>,
        args: ExpertsArgs<'_>,
        prepared: Prepared,
    ) -> Result<&ExpertRows> {
        let end = |name, cost: Cost| {
            let cost = cost.plus_shared_expert(cost, self.shape.shared_rows);
            run.timeline.end(name, self.shape.shared_load(), cost)
        };
        let ([tokens, activated], results) = (self.gemms.inputs(), &self.results);
        let [gated_cost, down_cost] = self.shape.costs(activated.row_bytes());
        // SAFETY: `bind` checked the hidden states, the ids and the weights against the layer that
        // the kernels and the buffers were planned for.
        self.cuda.with(|| unsafe {
            let sorted = self.sort.run(run, args, prepared, &*self.gemms, &self.rows)?;
            let bytes = run.args.hidden_states.bytes() + tokens.bytes();
            end("sort, quantize", Cost::default().plus_bytes(bytes))?;
            self.gemms.gated(&sorted)?;
            end("gate, up, activation", gated_cost.plus_bytes(tokens.bytes()))?;
            self.gemms.down(&sorted, &run.at(results).with_rank(3))?;
            end("down", down_cost.plus_row_bytes(results.row_bytes()))
        })?;
        Ok(&self.rows)
    }
}
