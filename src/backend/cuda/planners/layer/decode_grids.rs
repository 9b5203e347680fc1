//! Divides the decode layer's two GEMMs among blocks, and estimates their time.

use crate::DType;
use crate::backend::cuda::planners::Machine;
use crate::backend::cuda::planners::params::decode::*;
use crate::backend::gpu::Launch;
use crate::backend::layer::ExpertsShape;
use crate::backend::ranking::Estimate;
use crate::format::BLOCK;
use crate::ops::MoeLayer;
use crate::ops::layer::Scaling;

/// What the three launches take while memory is idle, and what choosing the experts adds.
const IDLE_CLOCKS: f64 = 10_200.0;
const ROUTING_CLOCKS: f64 = 1800.0;
/// More for each token that its tiles have room for.
const TOKEN_CLOCKS: f64 = 100.0;
const TEAM: usize = DECODE_CLUSTER as usize;
const TILE_ROWS: usize = 2 * DECODE_HALF_ROWS as usize;
const STRIP_ROWS: usize = 16;

/// What the planner knows of the mainloop for a weight format.
#[derive(Clone, Copy)]
pub struct Mainloop {
    pub is_mx: bool,
    pub inputs: DType,
    /// The tiles of a stage.
    split: usize,
    /// The blocks of a gated team that have to form a cluster.
    cluster: usize,
    /// The fewest rows that a tile may have.
    least_rows: usize,
    /// The clocks for a stage, and more for each strip of each of its tiles.
    clocks: [f64; 2],
    /// Loads and multiplies never overlap perfectly. This part is lost for each token of a tile.
    exposed: f64,
}

const FP8: Mainloop = Mainloop {
    is_mx: false,
    inputs: DType::E4M3,
    split: 1,
    cluster: TEAM,
    least_rows: TILE_ROWS,
    clocks: [273.0, 0.0],
    exposed: 0.007,
};
const MX: Mainloop = Mainloop {
    is_mx: true,
    inputs: DType::Bf16,
    split: DECODE_MX_SPLIT as usize,
    cluster: 1,
    least_rows: STRIP_ROWS,
    clocks: [330.0, 53.0],
    exposed: 0.016,
};

impl Mainloop {
    /// The clocks that a block takes for a run of tiles, if its loads keep up.
    fn run_clocks(&self, rows: usize, tiles: usize) -> f64 {
        let (stages, strips) = (tiles.div_ceil(self.split), tiles * rows / STRIP_ROWS);
        stages as f64 * self.clocks[0] + strips as f64 * self.clocks[1]
    }

    fn launch(&self, blocks: usize, cluster: usize, epilogue_warps: u32) -> Launch {
        let threads = 32 * (4 * self.split as u32 + 4 + epilogue_warps);
        Launch {
            cluster: [cluster as u32, 1, 1],
            shared_bytes: DECODE_SHARED_BYTES[usize::from(self.is_mx)],
            ..Launch::new(blocks as u32, threads)
        }
    }
}

/// Of the routed experts and of the shared one.
pub fn widths(op: &MoeLayer) -> [usize; 2] {
    [op.config.intermediate, op.config.shared.map_or(0, |shared| shared.intermediate)]
}

/// One way to run a layer on the decode kernels.
#[derive(Clone, Copy)]
pub struct DecodeGrids {
    /// One of `DECODE_WIDTHS`.
    pub width: usize,
    pub mainloop: Mainloop,
    pub gated: Launch,
    pub down: Launch,
    /// The outputs of each cluster of the down kernel.
    pub down_rows: usize,
    pub estimate: Estimate,
}

impl DecodeGrids {
    pub fn name(&self) -> String {
        format!("sm90_decode_{}", self.width)
    }

    /// For one of `DECODE_WIDTHS`, or `None` if that cannot run the layer.
    pub fn new(op: &MoeLayer, width: usize, machine: &Machine) -> Option<Self> {
        let (hidden, format) = (op.config.hidden, op.config.format);
        let mainloop = match format.scaling() {
            Scaling::Tile => FP8,
            Scaling::Mx(_) => MX,
            Scaling::WeightOnly(_) => return None,
        };
        let teams = machine.clusters[mainloop.cluster] * mainloop.cluster / TEAM;
        let shapes = [Some(ExpertsShape::routed(op)), ExpertsShape::shared(op)];
        let suits = shapes.iter().flatten().all(|shape| shape.format == format)
            && (!mainloop.is_mx || width == DECODE_MX_WIDTH as usize)
            && op.tokens <= width
            // All experts read the same tokens, and the kernel that quantizes those computes the gate.
            && !op.config.weight_on_input
            && !(op.fp8_input && op.config.has_shared_gate())
            && op.held().len() <= DECODE_HELD_EXPERTS as usize
            && widths(op).iter().all(|&width| width <= 1 << 24);
        if !(suits && teams > 0 && machine.may_use_gemv()) {
            return None;
        }
        // Adds up something of each expert that is expected to be in use, given its tiles of activations.
        let over_experts = |each: &dyn Fn(usize) -> f64| -> f64 {
            let of = |shape: &ExpertsShape| {
                shape.expected_use()[1] * each(shape.intermediate.div_ceil(BLOCK))
            };
            shapes.iter().flatten().map(of).sum()
        };

        let units = over_experts(&|tiles| tiles as f64);
        let waves = (units / teams as f64).ceil();
        let gated = waves * mainloop.run_clocks(TILE_ROWS, hidden.div_ceil(BLOCK));
        // A cluster's blocks divide each expert's width.
        let down_clocks = |rows: usize, cluster: usize| {
            let waves = hidden.div_ceil(rows).div_ceil(machine.clusters[cluster]);
            waves as f64 * over_experts(&|tiles| mainloop.run_clocks(rows, tiles.div_ceil(cluster)))
        };
        let heights = (mainloop.least_rows..=TILE_ROWS).step_by(STRIP_ROWS);
        let (down, down_rows, cluster) = (1..=TEAM)
            .flat_map(|cluster| heights.clone().map(move |rows| (rows, cluster)))
            .filter(|&(rows, cluster)| {
                cluster == 1 || hidden.div_ceil(rows).max(1) <= machine.clusters[cluster]
            })
            .map(|(rows, cluster)| (down_clocks(rows, cluster), rows, cluster))
            .min_by(|a, b| a.0.total_cmp(&b.0))?;

        let projection = units * format.matrix_bytes(BLOCK, hidden) as f64 / machine.memory_rate;
        let overlap = 1.0 + mainloop.exposed * width as f64;
        let streaming = overlap * (gated.max(2.0 * projection) + down.max(projection));
        let routing = if op.expects_routes { 0.0 } else { ROUTING_CLOCKS };
        let clocks = IDLE_CLOCKS + routing + TOKEN_CLOCKS * width as f64 + streaming;
        let [routed, shared] = widths(op).map(|width| width.div_ceil(BLOCK));
        let teams = (passes(op) * routed + shared).clamp(1, teams);
        let quantizes = u32::from(!mainloop.is_mx);
        Some(Self {
            width,
            mainloop,
            gated: mainloop.launch(
                teams * TEAM,
                mainloop.cluster,
                DECODE_EPILOGUE_WARPS << quantizes,
            ),
            down: mainloop.launch(
                hidden.div_ceil(down_rows) * cluster,
                cluster,
                DECODE_EPILOGUE_WARPS,
            ),
            down_rows,
            estimate: Estimate {
                clocks,
                tiles: units as usize,
                waves: waves as usize,
                limit: "memory",
            },
        })
    }
}

/// The most routed experts that have tokens.
pub fn passes(op: &MoeLayer) -> usize {
    ExpertsShape::routed(op).rows.min(op.held().len())
}
