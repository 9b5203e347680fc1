//! Chooses a form of the mixed-input GEMM, and makes its grid and its parameters.

use super::mixed_cost;
use crate::backend::Planning;
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::cuda::planners::variants::{
    Codes, Math, MixedRole, MixedVariant, SLAB_ROWS, SharedMemory, mixed_variants,
};
use crate::backend::cuda::planners::{Boxes, Load, Machine, Nvidia, launch};
use crate::backend::cuda::targets::TensorCores;
use crate::backend::gpu::params::mx_convert::MxPlane;
use crate::backend::gpu::params::rows::Matrices;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::ranking::Estimate;
use crate::format::{BLOCK, Fp8Operand, INT4_GROUP, Mx, MxLayout, Tile, WeightOnly};
use crate::ops::WeightFormat;
use crate::ops::gemm::Problem;
use crate::ops::mx::Plane;
use crate::tensor::Operand;
use crate::{DType, Op, Result, Stream};

/// Half as many as for FP8, since a row of activations is twice as long.
const BAND_TILES: i32 = 8;

/// Up to this many blocks of `k`, a tile has about as few instructions as finding it takes.
const PERSISTENT_K_BLOCKS: usize = 8;

/// A block of the `mma.sync` kernel looks a dozen grids ahead for its tiles, in 32 bits.
const MOST_MMA_BLOCKS: usize = 1 << 26;

/// A variant with its estimate.
pub type Rated = (&'static MixedVariant, Estimate);

/// The variants of one kind that can run the problem, the fastest first.
pub fn rank(
    problem: &Problem,
    codes: Codes,
    role: MixedRole,
    folded: bool,
    machine: &Machine,
) -> Vec<Rated> {
    let kind = (codes, role, folded);
    let fits = |variant: &&MixedVariant| {
        (variant.codes, variant.role, variant.math == Math::Folded) == kind
    };
    let load = Load::expected(problem);
    let (fp8_mma, estimate): (_, fn(&_, &_, &_) -> _) = match machine.tensor_cores {
        TensorCores::Mma { fp8 } => (Some(fp8), mixed_cost::by_mma),
        TensorCores::Wgmma if folded => (None, mixed_cost::folded),
        TensorCores::Wgmma if codes == Codes::Fp8 => (None, mixed_cost::block_fp8),
        TensorCores::Wgmma => (None, mixed_cost::through_bf16),
    };
    let rate = |variant| (variant, estimate(variant, &load, machine));
    let mut variants: Vec<_> = mixed_variants(fp8_mma).filter(fits).map(rate).collect();
    variants.sort_by(|(_, a), (_, b)| a.clocks.total_cmp(&b.clocks));
    variants
}

impl Codes {
    pub fn of(format: WeightFormat) -> Self {
        match format {
            WeightFormat::Fp8 => Self::Fp8,
            WeightFormat::Mxfp8 => Self::Mxfp8,
            WeightFormat::Mxfp4 => Self::Mxfp4,
            WeightFormat::Bf16 => Self::Bf16,
            WeightFormat::Fp8Row => Self::Fp8Row,
            WeightFormat::Nvfp4 => Self::Nvfp4,
            WeightFormat::Int4 => Self::Int4,
        }
    }

    /// The order of `k` in which its decoder needs the activations.
    pub fn order(self) -> i32 {
        match self {
            Self::Fp8 | Self::Mxfp8 | Self::Fp8Row => ORDER_FP8,
            Self::Mxfp4 => ORDER_FP4,
            Self::Nvfp4 | Self::Int4 => ORDER_LANES,
            Self::Bf16 => ORDER_PLAIN,
        }
    }
}

/// The weights of one part of a stage.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "it lives on the stack, for one launch")]
pub enum Weights {
    Fp8(Fp8Operand),
    Mx(Mx<Plane>),
    WeightOnly(WeightOnly<Operand>),
}

impl Weights {
    fn codes(&self) -> (Plane, MxLayout) {
        match self {
            Self::Fp8(fp8) => (Plane::of(&fp8.codes, Tile::NONE), MxLayout::RowMajor),
            Self::Mx(mx) => (mx.codes, mx.layout),
            Self::WeightOnly(plain) => (Plane::of(&plain.codes, Tile::NONE), MxLayout::RowMajor),
        }
    }
}

impl CopiedRows {
    fn of(plane: &Plane, has_groups: bool) -> Self {
        let (first, row_stride) = (plane.address as *mut u8, plane.row_stride as i64);
        let group_stride = if has_groups { plane.matrix_stride as i64 } else { 0 };
        Self { rows: Rows { first, group_stride, row_stride }, bytes: plane.row_bytes as u32 }
    }
}

impl GroupScales {
    pub fn none() -> Self {
        let (none, tensor_scales) = (Matrices::optional(None), std::ptr::null());
        Self { scales: none, zero_points: none, tensor_scales, shift: 0, last: 0 }
    }

    pub fn of(weights: &WeightOnly<Operand>) -> Self {
        let k = weights.codes.shape().last().copied().unwrap_or(0);
        let runs = weights.group.min(k).div_ceil(INT4_GROUP).next_power_of_two();
        Self {
            scales: Matrices::optional(weights.scales.as_ref()),
            zero_points: Matrices::optional(weights.zero_points.as_ref()),
            tensor_scales: weights.tensor_scales.map_or(std::ptr::null(), |all| all.as_ptr()),
            shift: runs.ilog2() as i32,
            last: k.div_ceil(runs * INT4_GROUP).saturating_sub(1) as i32,
        }
    }
}

impl MixedVariant {
    /// The tiles of a product of this size.
    pub(super) fn tiles(&self, rows: usize, n: usize) -> usize {
        let slabs = if self.role == MixedRole::Gated { 1 } else { self.slabs };
        rows.div_ceil(self.tile_m()) * n.div_ceil(slabs * SLAB_ROWS)
    }

    /// The weight rows of one load. A stage has one each of gate and up, or else one for each slab.
    fn part_rows(&self) -> usize {
        if self.role == MixedRole::Gated { self.slabs * SLAB_ROWS / 2 } else { SLAB_ROWS }
    }
}

pub struct MixedLauncher {
    problem: Problem,
    variant: &'static MixedVariant,
    expected_rows: usize,
    entry: Entry<MixedGemmParams>,
    launch: Launch,
}

impl MixedLauncher {
    pub fn new<O: Op>(
        nvidia: &Nvidia,
        problem: &Problem,
        variant: &'static MixedVariant,
        planning: &Planning<'_>,
    ) -> Result<Self> {
        let most_units =
            Work::most_units::<O>(problem, planning, |rows| variant.tiles(rows, problem.n))?;
        let (machine, load) = (nvidia.machine(planning)?, Load::expected(problem));
        let planned = |entry, launch| Self {
            problem: *problem,
            variant,
            expected_rows: load.rows,
            entry,
            launch,
        };
        if !variant.wgmma {
            // The hardware balances a block for each tile best, but a short tile cannot hide the search for it.
            let is_persistent = load.matrices > 1 && load.k_blocks <= PERSISTENT_K_BLOCKS;
            let most = match (machine.is_whole, is_persistent) {
                (false, _) => machine.clusters[1],
                (true, true) => machine.clusters[1] * variant.shared().resident,
                (true, false) => MOST_MMA_BLOCKS,
            };
            let launch = launch(variant.shared(), most_units.min(most), 1);
            let entry = nvidia.load(&variant.symbol(), variant.shared())?;
            return Ok(planned(entry, Launch { threads: variant.threads(), ..launch }));
        }
        // Blocks that start early fill the first multiprocessors to come free. In a single wave that
        // would leave others idle, so each block then asks for all of the shared memory.
        let tiles = load.matrices.saturating_mul(variant.tiles(load.rows, problem.n));
        let own = variant.shared();
        let whole = SharedMemory { resident: 1, bytes: own.bytes * own.resident, ..own };
        let shared = if tiles <= machine.clusters[1] { whole } else { own };
        // Under a limit, a second block for each multiprocessor would be given one of its own.
        let resident = if machine.is_whole { shared.resident } else { 1 };
        let blocks = most_units.min(machine.clusters[1] * resident);
        Ok(planned(nvidia.load(&variant.symbol(), whole)?, launch(shared, blocks, 1)))
    }

    /// As if there were no groups.
    pub fn work(&self) -> Work {
        let k_blocks = self.problem.k.div_ceil(self.variant.codes.stage_k()) as i32;
        Work { band: BAND_TILES, k_blocks, ..Work::dense(&self.problem, false) }
    }

    /// `a` is the activations as the variant reads them and `out` its result, with three axes each.
    /// `b` is the weights twice, or gate and up, and so is `shared` if the last group has its own. The
    /// context must be current. The caller fills in what only a gated, rescaled or folded GEMM has.
    pub fn params(
        &self,
        a: &Operand,
        b: [&Weights; 2],
        shared: Option<[&Weights; 2]>,
        out: &Operand,
        work: Work,
    ) -> Result<MixedGemmParams> {
        let (a_box_rows, [in_a, in_b, _]) = (self.a_box_rows(), self.problem.matrices());
        let (in_a, own_groups) =
            (in_a.is_some(), self.problem.groups - usize::from(shared.is_some()));
        let is_shuffled = b[0].codes().1 == MxLayout::ShuffledB;
        // Plain rows of 4 bits give a stage half a line, so the other half has to stay in L2.
        let reads_lines = is_shuffled || self.variant.codes.bits() > 4;
        let mut params = MixedGemmParams {
            shared_group: shared.map_or(-1, |_| own_groups as i32),
            a_rows: CopiedRows::of(&Plane::of(a, Tile::NONE), in_a),
            out: Rows::of(out),
            work,
            a_per_group: in_a.into(),
            a_box_rows: a_box_rows as i32,
            b_is_streamed: (reads_lines && self.expected_rows <= self.variant.tile_m()).into(),
            b_is_shuffled: is_shuffled.into(),
            out_is_f32: (out.dtype == DType::F32).into(),
            scales_use_tma: 1,
            scales_are_plain: 1,
            // SAFETY: it has only numbers and raw pointers.
            ..unsafe { std::mem::zeroed() }
        };
        if self.variant.wgmma && !self.variant.gathers() {
            params.a = TmaDescriptor::new(a, Boxes::swizzled(a_box_rows))?;
        }
        let sets = [(Some(b), in_b.map(|_| own_groups)), (shared, None)];
        for (to, (halves, groups)) in params.b.iter_mut().zip(sets) {
            for (part, weights) in halves.into_iter().flatten().enumerate() {
                let ((codes, layout), matrices) = (weights.codes(), groups.unwrap_or(1));
                to.rows[part] = CopiedRows::of(&codes, groups.is_some());
                if self.variant.wgmma {
                    to.descriptors[part] = self.weight_descriptor(&codes, layout, matrices)?;
                }
                let descriptor = match weights {
                    Weights::Fp8(fp8) => {
                        to.block_scales[part] = Scales::of(&fp8.scales.with_rank(3));
                        params.block_scale_shift = fp8.block.extent()[0].ilog2() as i32;
                        None
                    }
                    Weights::Mx(mx) => {
                        to.mx_scales[part] = MxPlane::of(&mx.scales);
                        self.scale_descriptor(&mx.scales, matrices)?
                    }
                    Weights::WeightOnly(plain) => {
                        to.group_scales[part] = GroupScales::of(plain);
                        let is_bf16 = plain.scales.is_some_and(|of| of.dtype == DType::Bf16);
                        params.scales_are_plain &=
                            i32::from(is_bf16 && plain.zero_points.is_none());
                        None
                    }
                };
                params.scales_use_tma &= i32::from(descriptor.is_some());
                to.scale_descriptors[part] = descriptor.unwrap_or(TmaDescriptor::UNUSED);
            }
        }
        Ok(params)
    }

    /// Short boxes load few unused rows where tiles are often partial, but each load takes
    /// instructions from the consumers. The height divides that of a tile.
    fn a_box_rows(&self) -> usize {
        let (tile_m, rows) = (self.variant.tile_m(), self.expected_rows);
        match (self.variant.math == Math::Folded, rows) {
            (true, 128..) => tile_m / tile_m.div_ceil(128),
            (false, _) if rows >= 4 * tile_m => tile_m,
            _ => rows.next_power_of_two().clamp(8, 32),
        }
    }

    /// Each box is one part of a stage's rows.
    fn weight_descriptor(
        &self,
        codes: &Plane,
        layout: MxLayout,
        matrices: usize,
    ) -> Result<TmaDescriptor> {
        let (rows, fp4) = (self.variant.part_rows(), self.variant.codes.bits() == 4);
        if self.variant.math == Math::Folded && layout == MxLayout::ShuffledB {
            // Only runs of 128 bytes can be swizzled, so each row of tiles is a matrix of those.
            let tall = codes.tile.rows;
            let shape = [matrices * codes.rows / tall, tall * codes.row_bytes / 128, 128];
            let boxes = Boxes::swizzled(tall * BLOCK / 2 / 128).across(rows / tall);
            let runs = Operand::dense("mx_gemm", codes.address, DType::U8, &shape)?;
            return TmaDescriptor::new(&runs, boxes);
        }
        // A row of shuffled tiles is one run of bytes. Wide elements keep its box within TMA's 256.
        let (dtype, boxes) = match (layout, fp4) {
            (MxLayout::ShuffledB, _) => {
                let bytes = codes.tile.rows * (BLOCK >> usize::from(fp4));
                (
                    if fp4 { DType::F32 } else { DType::F64 },
                    Boxes::plain(rows / codes.tile.rows, bytes),
                )
            }
            (_, true) => (DType::U8, Boxes::half_swizzled(rows)),
            (_, false) => (DType::U8, Boxes::swizzled(rows)),
        };
        describe_tiles(codes, matrices, dtype, boxes.of_weights(codes.rows * codes.row_bytes))
    }

    /// The same part of shuffled scales, if they are aligned for TMA.
    fn scale_descriptor(&self, scales: &Plane, matrices: usize) -> Result<Option<TmaDescriptor>> {
        let tile = scales.tile;
        let boxes = Boxes::plain(self.variant.part_rows() / tile.rows, tile.rows * tile.bytes);
        let suits = self.variant.wgmma && tile.rows > 1 && scales.address.is_multiple_of(16);
        suits.then(|| describe_tiles(scales, matrices, DType::F32, boxes)).transpose()
    }

    /// # Safety
    /// `params` came from [`MixedLauncher::params`], for operands of the planned shapes that may be used
    /// on `stream`.
    pub unsafe fn launch(&self, stream: &Stream, params: &MixedGemmParams) -> Result<()> {
        // SAFETY: the caller's promise; the kernel cuts ids and counts to those shapes.
        unsafe { self.entry.launch(stream, &self.launch, params) }
    }
}

/// Each row that TMA sees is a row of the layout's tiles, as elements of `dtype`.
fn describe_tiles(
    plane: &Plane,
    matrices: usize,
    dtype: DType,
    boxes: Boxes,
) -> Result<TmaDescriptor> {
    let (tall, width) = (plane.tile.rows, dtype.bytes(1));
    let shape = [matrices, plane.rows / tall, tall * plane.row_bytes / width];
    let strides = [plane.matrix_stride / width, tall * plane.row_stride / width, 1];
    TmaDescriptor::new(&Operand::strided("mx_gemm", plane.address, dtype, &shape, &strides)?, boxes)
}
