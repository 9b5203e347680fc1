//! Plans `router_gemm.cu`: the ways to tile it, their times, and its launch.

use std::ptr;

use super::top_k::padded_experts;
use crate::backend::cuda::planners::params::gemm::{Scales, TmaDescriptor};
use crate::backend::cuda::planners::params::router::*;
use crate::backend::cuda::planners::variants::ROUTER_WIDTHS;
use crate::backend::cuda::planners::{Boxes, L2_RATE, Machine, Nvidia, START_CLOCKS};
use crate::backend::gpu::params::rows::Matrices;
use crate::backend::gpu::rows::WAVE;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::ranking::Estimate;
use crate::format::Fp8Operand;
use crate::ops::Router;
use crate::ops::router::BoundRouter;
use crate::tensor::Operand;
use crate::{DType, Result, Stream};

/// The tokens of one warpgroup.
const WARPGROUP_ROWS: usize = 64;
/// The bytes of one row of a stage.
const ROW_BYTES: usize = 2 * ROUTER_BLOCK_K as usize;
/// The dynamic shared memory that a block may have, and the part of it that holds the mbarriers.
const MOST_SHARED_BYTES: usize = 227 * 1024;
const BARRIER_BYTES: usize = 16 * ROUTER_MAX_STAGES as usize;
/// Shorter chunks would cost more in partial logits than they gain in blocks.
const FEWEST_K_BLOCKS: usize = 4;
/// Blocks share `k` only while the partial logits are no more than this, and so stay in L2.
const MOST_PARTIAL_BYTES: usize = 20 << 20;

/// The clocks of one block of `k`. These constants were fitted to every tiling on an H100.
const STEP_CLOCKS: f64 = 150.0;
const MOVED_ROW_CLOCKS: f64 = 1.32;
const FILLED_ROW_CLOCKS: f64 = 3.9;
/// The bytes that one block stores in a clock.
const STORE_RATE: f64 = 60.0;
/// L2 is faster than usual when all blocks read the same weight at the same time.
const SHARED_L2_RATE: f64 = 1.3 * L2_RATE;

fn k_blocks(op: &Router) -> usize {
    op.hidden.div_ceil(ROUTER_BLOCK_K as usize)
}

/// It fixes the order of a logit's sum, so it depends on nothing but `hidden`.
fn k_blocks_per_chunk(op: &Router) -> usize {
    k_blocks(op).div_ceil(ROUTER_MAX_CHUNKS as usize).max(FEWEST_K_BLOCKS)
}

fn chunks(op: &Router) -> usize {
    k_blocks(op).div_ceil(k_blocks_per_chunk(op))
}

fn partial_bytes(op: &Router, partials: usize) -> usize {
    DType::F32.bytes(partials * op.tokens * padded_experts(op))
}

/// It suits every tiling, and so never shrinks as the tokens grow.
fn workspace_bytes(op: &Router) -> usize {
    partial_bytes(op, chunks(op)).min(MOST_PARTIAL_BYTES).max(partial_bytes(op, 1))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tiling {
    tile_m: usize,
    tile_n: usize,
    chunks_per_block: usize,
    /// Whether two tiles side by side share their loads of the tokens.
    paired: bool,
}

impl Tiling {
    pub fn all(op: &Router, machine: &Machine) -> Vec<Self> {
        let mut shares = [1, 2, 4, 8].map(|parts| chunks(op).div_ceil(parts)).to_vec();
        shares.dedup();
        let mut all = Vec::new();
        for tile_m in [WARPGROUP_ROWS, 2 * WARPGROUP_ROWS] {
            for tile_n in ROUTER_WIDTHS {
                for &chunks_per_block in &shares {
                    let solo = Self { tile_m, tile_n, chunks_per_block, paired: false };
                    let pairs = solo.splits(op) == 1
                        && op.experts.div_ceil(tile_n).is_multiple_of(2)
                        && machine.clusters[2] > 0;
                    all.extend(
                        [solo].into_iter().chain(pairs.then_some(Self { paired: true, ..solo })),
                    );
                }
            }
        }
        all.retain(|tiling| partial_bytes(op, tiling.partials(op)) <= workspace_bytes(op));
        all
    }

    pub fn name(&self, op: &Router) -> String {
        let split = match self.splits(op) {
            1 => String::new(),
            parts => format!("_split{parts}"),
        };
        let paired = if self.paired { "_paired" } else { "" };
        format!("sm90_router_{}x{}{split}{paired}", self.tile_m, self.tile_n)
    }

    /// The first block of a tile stores one sum, and the others store each of their chunks.
    pub fn partials(&self, op: &Router) -> usize {
        1 + chunks(op) - self.chunks_per_block
    }

    fn splits(&self, op: &Router) -> usize {
        chunks(op).div_ceil(self.chunks_per_block)
    }

    fn tiles(&self, op: &Router) -> usize {
        op.tokens.div_ceil(self.tile_m) * op.experts.div_ceil(self.tile_n)
    }

    /// The blocks of `k` that the busiest block takes.
    fn steps(&self, op: &Router) -> usize {
        k_blocks(op).min(self.chunks_per_block * k_blocks_per_chunk(op))
    }

    /// A swizzle's period is 8 rows.
    fn loaded_rows(&self, op: &Router) -> usize {
        self.tile_m.min(op.tokens.next_multiple_of(8))
    }

    fn stage_bytes(&self) -> usize {
        (self.tile_m + self.tile_n) * ROW_BYTES
    }

    fn stages(&self, op: &Router) -> usize {
        let room = (MOST_SHARED_BYTES - BARRIER_BYTES) / self.stage_bytes();
        room.min(self.steps(op)).min(ROUTER_MAX_STAGES as usize)
    }

    pub fn estimate(&self, op: &Router, machine: &Machine) -> Estimate {
        let (blocks, rows) = (self.tiles(op) * self.splits(op), self.loaded_rows(op));
        let waves = blocks.div_ceil(machine.clusters[1]);
        // A step is set by the rows that WGMMA reads from shared memory, or by those that arrive there.
        let filled = rows + self.tile_n;
        let moved = self.tile_m / WARPGROUP_ROWS * (WARPGROUP_ROWS + self.tile_n) + filled;
        let step =
            (STEP_CLOCKS + MOVED_ROW_CLOCKS * moved as f64).max(FILLED_ROW_CLOCKS * filled as f64);
        let stores = if self.splits(op) > 1 { self.chunks_per_block } else { 1 };
        let storing = DType::F32.bytes(stores * rows * self.tile_n) as f64 / STORE_RATE;
        let cores = waves as f64 * (self.steps(op) as f64 * step + storing);
        let loaded = (rows >> usize::from(self.paired)) + self.tile_n;
        let l2 =
            self.tiles(op) as f64 * (k_blocks(op) * loaded * ROW_BYTES) as f64 / SHARED_L2_RATE;
        let memory = DType::Bf16.bytes(op.hidden) as f64 * (op.tokens + op.experts) as f64
            / machine.memory_rate;
        let limits = [(cores, "the tensor cores"), (l2, "L2"), (memory, "memory")];
        let (slowest, limit) =
            limits.into_iter().fold(limits[0], |a, b| if b.0 > a.0 { b } else { a });
        // Memory overlaps the rest, though never perfectly.
        let clocks = START_CLOCKS + slowest + 0.12 * memory.min(cores.max(l2));
        Estimate { clocks, tiles: blocks, waves, limit }
    }
}

pub struct WgmmaLogits {
    op: Router,
    tiling: Tiling,
    entry: Entry<RouterLogitsParams>,
}

impl WgmmaLogits {
    pub fn plan(nvidia: &Nvidia, op: &Router, tiling: Tiling) -> Result<Self> {
        let (symbol, shared) = (format!("sm90_router_gemm_{}", tiling.tile_n), MOST_SHARED_BYTES);
        let entry = Entry::load_with_shared(&nvidia.driver, "router_gemm", &symbol, shared as u32)?;
        Ok(Self { op: *op, tiling, entry })
    }

    pub fn workspace_bytes(&self) -> usize {
        workspace_bytes(&self.op)
    }

    /// `quantized` is as in [`Extras`](super::Extras).
    ///
    /// # Safety
    /// The context is current, `args` were bound for the planned router and are BF16, `workspace`
    /// has [`WgmmaLogits::workspace_bytes`], and `quantized` has the shape of the hidden states.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        args: &BoundRouter,
        workspace: usize,
        quantized: Option<(Fp8Operand, bool)>,
    ) -> Result<PartialLogits> {
        let (op, tiling) = (&self.op, &self.tiling);
        let both = [&args.hidden_states, &args.router.weight];
        let operands = both.map(Matrices::of);
        let by_tma = both.iter().all(|operand| suits_tma(operand));
        let describe = |index: usize, rows| match by_tma {
            true => TmaDescriptor::new(&both[index].with_rank(3), Boxes::swizzled(rows)),
            false => Ok(TmaDescriptor::UNUSED),
        };
        let partials = PartialLogits {
            first: workspace as *mut f32,
            count: tiling.partials(op) as i32,
            row_floats: padded_experts(op) as i32,
        };
        let scales = quantized.map_or(Scales::NONE, |(tokens, _)| Scales::of(&tokens.scales));
        let params = RouterLogitsParams {
            descriptors: [describe(0, tiling.loaded_rows(op))?, describe(1, tiling.tile_n)?],
            operands,
            partials,
            quantized: QuantizedTokens {
                codes: quantized.map_or(ptr::null_mut(), |(tokens, _)| tokens.codes.as_ptr()),
                scales: scales.first.cast_mut(),
                scale_strides: [scales.row_stride, scales.block_stride],
                power_of_two: quantized.is_some_and(|(_, power_of_two)| power_of_two).into(),
            },
            tokens: op.tokens as i32,
            experts: op.experts as i32,
            hidden: op.hidden as i32,
            tile_m: tiling.tile_m as i32,
            loaded_rows: tiling.loaded_rows(op) as i32,
            stages: tiling.stages(op) as i32,
            k_blocks_per_chunk: k_blocks_per_chunk(op) as i32,
            chunks_per_block: tiling.chunks_per_block as i32,
            by_tma: by_tma.into(),
        };
        let launch = Launch {
            grid: [tiling.tiles(op) as u32, tiling.splits(op) as u32, 1],
            cluster: [1 + u32::from(tiling.paired && by_tma), 1, 1],
            shared_bytes: (tiling.stages(op) * tiling.stage_bytes() + BARRIER_BYTES) as u32,
            ..Launch::new(0, (tiling.tile_m / WARPGROUP_ROWS * 4 + 1) as u32 * WAVE)
        };
        // SAFETY: the caller's promise; `Tiling::all` kept the partial logits within the workspace.
        unsafe { self.entry.launch(stream, &launch, &params) }?;
        Ok(partials)
    }
}

/// TMA reads rows that are aligned to 16 bytes and do not overlap. Its strides have 40 bits.
fn suits_tma(matrix: &Operand) -> bool {
    let (&[rows, columns], &[stride, _]) = (matrix.shape(), matrix.strides()) else { return false };
    Matrices::of(matrix).wide != 0
        && stride.is_multiple_of(8)
        && stride >= columns
        && stride.saturating_mul(rows) < 1 << 39
}
