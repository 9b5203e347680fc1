//! Chooses a form of the MX GEMM kernel, and makes its grid and its parameters.

use crate::backend::Planning;
use crate::backend::cuda::sm90::params::gemm::*;
use crate::backend::cuda::sm90::variants::{MX_TILE_N, MX_VARIANTS, MxRole, MxVariant};
use crate::backend::cuda::sm90::{
    Boxes, CROWDED_CLOCKS, Hopper, Load, MEMORY_RATE, Machine, START_CLOCKS, launch,
};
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

/// The variants that can run the problem, the fastest first.
pub fn rank(problem: &Problem, weights: DType, role: MxRole, machine: &Machine) -> Vec<Rated> {
    let fits =
        |variant: &&MxVariant| variant.fp4 == (weights == DType::E2M1) && variant.role == role;
    let load = Load::expected(problem);
    let rate = |variant| (variant, estimate(variant, &load, machine));
    let mut variants: Vec<_> = MX_VARIANTS.iter().filter(fits).map(rate).collect();
    variants.sort_by(|(_, a), (_, b)| a.clocks.total_cmp(&b.clocks));
    variants
}

fn units(variant: &MxVariant, rows: usize, n: usize) -> usize {
    rows.div_ceil(variant.tile_m())
        * n.div_ceil(MX_TILE_N >> usize::from(variant.role == MxRole::Gated))
}

/// Groups are taken to be a quarter larger than expected, since some will be.
fn estimate(variant: &MxVariant, load: &Load, machine: &Machine) -> Estimate {
    let rows = if load.matrices > 1 { load.rows + load.rows / 4 } else { load.rows };
    let each = rows.div_ceil(rows.div_ceil(variant.tile_m()));
    let width = variant.widths.iter().copied().find(|&width| width >= each).unwrap_or(each);
    let tiles = load.matrices.saturating_mul(units(variant, rows, load.n));
    // Decoding and multiplying overlap little. More stages keep more loads in flight.
    let shared = variant.shared();
    let (decoding, multiplying) = (800, 12 * width);
    let step = decoding + multiplying + 1600 / (shared.stages * shared.resident);
    let waves = tiles.div_ceil(machine.clusters[1]);
    let limit = if decoding > multiplying { "the weights" } else { "the tensor cores" };
    let on_chip = waves as f64 * (step * load.k_blocks.max(1)) as f64;
    let matrices = if variant.role == MxRole::Gated { 2.0 } else { 1.0 };
    let memory = matrices * load.weight_bytes * if variant.fp4 { 0.53 } else { 1.03 } / MEMORY_RATE;
    let clocks = START_CLOCKS + CROWDED_CLOCKS + on_chip.max(memory) + 0.12 * on_chip.min(memory);
    Estimate { clocks, tiles, waves, limit }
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
            Work::most_units::<O>(problem, planning, |rows| units(variant, rows, problem.n))?;
        // Under a limit, a second block for each multiprocessor would be given one of its own.
        let machine = hopper.machine(planning)?;
        let resident = if machine.is_whole { variant.shared().resident } else { 1 };
        let blocks = most_units.min(machine.clusters[1] * resident);
        Ok(Self {
            problem: *problem,
            variant,
            expected_rows: Load::expected(problem).rows,
            entry: hopper.load(&variant.symbol(), variant.shared())?,
            launch: launch(variant.shared(), blocks, 1),
        })
    }

    /// As if there were no groups.
    pub fn work(&self) -> Work {
        Work { band: BAND_TILES, ..Work::dense(&self.problem, false) }
    }

    /// `a` is the expanded activations and `out` the BF16 result, with three axes each. `b` is the
    /// weights twice, or gate and up. The context must be current. The caller fills in what only a
    /// gated or rescaled GEMM has.
    pub fn params(
        &self,
        a: &Operand,
        b: [&Mx<Plane>; 2],
        out: &Operand,
        work: Work,
    ) -> Result<MxGemmParams> {
        let tile_m = self.variant.tile_m();
        // Short boxes load few unused rows where tiles are often partial.
        let tallest = if self.expected_rows >= 4 * tile_m { tile_m } else { tile_m.min(32) };
        let a_box_rows = self.expected_rows.next_power_of_two().clamp(8, tallest);
        let scale_descriptors =
            self.scale_descriptor(&b[0].scales)?.zip(self.scale_descriptor(&b[1].scales)?);
        Ok(MxGemmParams {
            a: match self.variant.role {
                MxRole::Gated => TmaDescriptor::UNUSED,
                _ => TmaDescriptor::new(a, Boxes::swizzled(a_box_rows))?,
            },
            b: [self.weight_descriptor(b[0])?, self.weight_descriptor(b[1])?],
            scale_descriptors: scale_descriptors.map_or([TmaDescriptor::UNUSED; 2], Into::into),
            scales_use_tma: scale_descriptors.is_some().into(),
            b_scales: b.map(|b| MxPlane::of(&b.scales)),
            out: Rows::of(out),
            work,
            a_per_group: self.problem.matrices()[0].is_some().into(),
            a_box_rows: a_box_rows as i32,
            b_is_streamed: (self.expected_rows <= tile_m).into(),
            b_is_shuffled: (b[0].layout == MxLayout::ShuffledB).into(),
            // SAFETY: it has only numbers and raw pointers.
            ..unsafe { std::mem::zeroed() }
        })
    }

    /// Each box is 128 of `k` in half of a tile's rows.
    fn weight_descriptor(&self, weights: &Mx<Plane>) -> Result<TmaDescriptor> {
        let (codes, half, fp4) = (&weights.codes, MX_TILE_N / 2, self.variant.fp4);
        // A row of shuffled tiles is one run of bytes. Wide elements keep its box within TMA's 256.
        let (dtype, boxes) = match (weights.layout, fp4) {
            (MxLayout::ShuffledB, _) => {
                let bytes = codes.tile.rows * (BLOCK >> usize::from(fp4));
                (
                    if fp4 { DType::F32 } else { DType::F64 },
                    Boxes::plain(half / codes.tile.rows, bytes),
                )
            }
            (_, true) => (DType::U8, Boxes::half_swizzled(half)),
            (_, false) => (DType::U8, Boxes::swizzled(half)),
        };
        self.describe_tiles(codes, dtype, boxes)
    }

    /// The same part of shuffled scales, if they are aligned for TMA.
    fn scale_descriptor(&self, scales: &Plane) -> Result<Option<TmaDescriptor>> {
        let tile = scales.tile;
        let boxes = Boxes::plain(MX_TILE_N / 2 / tile.rows, tile.rows * tile.bytes);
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
