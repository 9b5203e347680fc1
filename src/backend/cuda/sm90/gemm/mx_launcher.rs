//! Chooses a form of the MX GEMM kernel, and makes its grid and its parameters.

use super::mx_cost;
use crate::backend::Planning;
use crate::backend::cuda::sm90::params::gemm::*;
use crate::backend::cuda::sm90::variants::{
    MX_SLAB_ROWS, MX_VARIANTS, MxRole, MxVariant, SharedMemory,
};
use crate::backend::cuda::sm90::{Boxes, Hopper, Load, Machine, launch};
use crate::backend::gpu::params::mx_convert::MxPlane;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::ranking::Estimate;
use crate::format::{BLOCK, Mx, MxLayout};
use crate::ops::gemm::Problem;
use crate::ops::mx::Plane;
use crate::tensor::Operand;
use crate::{DType, Op, Result, Stream};

/// Half as many as for FP8, since a row of activations is twice as long.
const BAND_TILES: i32 = 8;

/// A variant with its estimate.
pub type Rated = (&'static MxVariant, Estimate);

/// The variants of one kind that can run the problem, the fastest first.
pub fn rank(
    problem: &Problem,
    weights: DType,
    role: MxRole,
    folded: bool,
    machine: &Machine,
) -> Vec<Rated> {
    let kind = (weights == DType::E2M1, role, folded);
    let fits = |variant: &&MxVariant| (variant.fp4, variant.role, variant.folded) == kind;
    let load = Load::expected(problem);
    let estimate = if folded { mx_cost::folded } else { mx_cost::through_bf16 };
    let rate = |variant| (variant, estimate(variant, &load, machine));
    let mut variants: Vec<_> = MX_VARIANTS.iter().filter(fits).map(rate).collect();
    variants.sort_by(|(_, a), (_, b)| a.clocks.total_cmp(&b.clocks));
    variants
}

impl MxVariant {
    /// The tiles of a product of this size.
    pub(super) fn tiles(&self, rows: usize, n: usize) -> usize {
        let slabs = if self.role == MxRole::Gated { 1 } else { self.slabs };
        rows.div_ceil(self.tile_m()) * n.div_ceil(slabs * MX_SLAB_ROWS)
    }

    /// The weight rows of one load. A stage has one each of gate and up, or else one for each slab.
    fn part_rows(&self) -> usize {
        if self.role == MxRole::Gated { self.slabs * MX_SLAB_ROWS / 2 } else { MX_SLAB_ROWS }
    }
}

pub struct MxLauncher {
    problem: Problem,
    variant: &'static MxVariant,
    expected_rows: usize,
    entry: Entry<MxGemmParams>,
    launch: Launch,
}

impl MxLauncher {
    pub fn new<O: Op>(
        hopper: &Hopper,
        problem: &Problem,
        variant: &'static MxVariant,
        planning: &Planning<'_>,
    ) -> Result<Self> {
        let most_units =
            Work::most_units::<O>(problem, planning, |rows| variant.tiles(rows, problem.n))?;
        let (machine, load) = (hopper.machine(planning)?, Load::expected(problem));
        // Blocks that start early fill the first multiprocessors to come free. In a single wave that
        // would leave others idle, so each block then asks for all of the shared memory.
        let tiles = load.matrices.saturating_mul(variant.tiles(load.rows, problem.n));
        let own = variant.shared();
        let whole = SharedMemory { resident: 1, bytes: own.bytes * own.resident, ..own };
        let shared = if tiles <= machine.clusters[1] { whole } else { own };
        // Under a limit, a second block for each multiprocessor would be given one of its own.
        let resident = if machine.is_whole { shared.resident } else { 1 };
        let blocks = most_units.min(machine.clusters[1] * resident);
        Ok(Self {
            problem: *problem,
            variant,
            expected_rows: load.rows,
            entry: hopper.load(&variant.symbol(), whole)?,
            launch: launch(shared, blocks, 1),
        })
    }

    /// As if there were no groups.
    pub fn work(&self) -> Work {
        Work { band: BAND_TILES, ..Work::dense(&self.problem, false) }
    }

    /// `a` is the activations as the variant reads them and `out` its result, with three axes each.
    /// `b` is the weights twice, or gate and up. The context must be current. The caller fills in
    /// what only a gated, rescaled or folded GEMM has.
    pub fn params(
        &self,
        a: &Operand,
        b: [&Mx<Plane>; 2],
        out: &Operand,
        work: Work,
    ) -> Result<MxGemmParams> {
        let a_box_rows = self.a_box_rows();
        let scale_descriptors =
            self.scale_descriptor(&b[0].scales)?.zip(self.scale_descriptor(&b[1].scales)?);
        Ok(MxGemmParams {
            a: match self.variant.gathers() {
                true => TmaDescriptor::UNUSED,
                false => TmaDescriptor::new(a, Boxes::swizzled(a_box_rows))?,
            },
            b: [self.weight_descriptor(b[0])?, self.weight_descriptor(b[1])?],
            scale_descriptors: scale_descriptors.map_or([TmaDescriptor::UNUSED; 2], Into::into),
            scales_use_tma: scale_descriptors.is_some().into(),
            b_scales: b.map(|b| MxPlane::of(&b.scales)),
            out: Rows::of(out),
            work,
            a_per_group: self.problem.matrices()[0].is_some().into(),
            a_box_rows: a_box_rows as i32,
            b_is_streamed: (self.expected_rows <= self.variant.tile_m()).into(),
            b_is_shuffled: (b[0].layout == MxLayout::ShuffledB).into(),
            // SAFETY: it has only numbers and raw pointers.
            ..unsafe { std::mem::zeroed() }
        })
    }

    /// Short boxes load few unused rows where tiles are often partial, but each load takes
    /// instructions from the consumers. The height divides that of a tile.
    fn a_box_rows(&self) -> usize {
        let (tile_m, rows) = (self.variant.tile_m(), self.expected_rows);
        match (self.variant.folded, rows) {
            (true, 128..) => tile_m / tile_m.div_ceil(128),
            (false, _) if rows >= 4 * tile_m => tile_m,
            _ => rows.next_power_of_two().clamp(8, 32),
        }
    }

    /// Each box is 128 of `k` in one part of a stage's rows.
    fn weight_descriptor(&self, weights: &Mx<Plane>) -> Result<TmaDescriptor> {
        let (codes, rows, fp4) = (&weights.codes, self.variant.part_rows(), self.variant.fp4);
        if self.variant.folded && weights.layout == MxLayout::ShuffledB {
            // Only runs of 128 bytes can be swizzled, so each row of tiles is a matrix of those.
            let tall = codes.tile.rows;
            let shape =
                [self.problem.groups * codes.rows / tall, tall * codes.row_bytes / 128, 128];
            let boxes = Boxes::swizzled(tall * BLOCK / 2 / 128).across(rows / tall);
            let runs = Operand::dense("mx_gemm", codes.address, DType::U8, &shape)?;
            return TmaDescriptor::new(&runs, boxes);
        }
        // A row of shuffled tiles is one run of bytes. Wide elements keep its box within TMA's 256.
        let (dtype, boxes) = match (weights.layout, fp4) {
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
        self.describe_tiles(codes, dtype, boxes)
    }

    /// The same part of shuffled scales, if they are aligned for TMA.
    fn scale_descriptor(&self, scales: &Plane) -> Result<Option<TmaDescriptor>> {
        let tile = scales.tile;
        let boxes = Boxes::plain(self.variant.part_rows() / tile.rows, tile.rows * tile.bytes);
        let suits = tile.rows > 1 && scales.address.is_multiple_of(16);
        suits.then(|| self.describe_tiles(scales, DType::F32, boxes)).transpose()
    }

    /// Each row that TMA sees is a row of the layout's tiles, as elements of `dtype`.
    fn describe_tiles(&self, plane: &Plane, dtype: DType, boxes: Boxes) -> Result<TmaDescriptor> {
        let (tall, width) = (plane.tile.rows, dtype.bytes(1));
        let shape = [self.problem.groups, plane.rows / tall, tall * plane.row_bytes / width];
        let strides = [plane.matrix_stride / width, tall * plane.row_stride / width, 1];
        TmaDescriptor::new(
            &Operand::strided("mx_gemm", plane.address, dtype, &shape, &strides)?,
            boxes,
        )
    }

    /// # Safety
    /// `params` came from [`MxLauncher::params`], for operands of the planned shapes that may be used
    /// on `stream`.
    pub unsafe fn launch(&self, stream: &Stream, params: &MxGemmParams) -> Result<()> {
        // SAFETY: the caller's promise; the kernel cuts ids and counts to those shapes.
        unsafe { self.entry.launch(stream, &self.launch, params) }
    }
}
