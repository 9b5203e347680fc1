//! Turns operands of either kind into the GEMM's parameters, and launches one variant.

use std::ptr;

use super::params::*;
use super::select::Shape;
use super::variants::Variant;
use super::{Gfx1250, Matrices};
use crate::backend::gpu::params::groups::GroupTable;
use crate::backend::gpu::{Entry, Launch};
use crate::format::{Fp8Operand, Mx, Tile};
use crate::ops::Grouping;
use crate::ops::mx::Plane;
use crate::tensor::Operand;
use crate::{DType, Result, Stream};

/// Codes with one word of scales for each row, or block of rows, and each step along `k`.
#[derive(Clone, Copy)]
pub(super) struct Scaled {
    pub codes: Plane,
    pub scales: Plane,
    /// The bytes from the scales of one step to those of the next.
    scales_step: usize,
}

impl Scaled {
    pub fn mx(Mx { codes, scales, .. }: Mx<Plane>) -> Self {
        Self { codes, scales, scales_step: scales.tile.rows * size_of::<u32>() }
    }

    pub fn block_fp8(fp8: &Fp8Operand) -> Self {
        let [codes, scales] = [&fp8.codes, &fp8.scales].map(|part| Plane::of(part, Tile::NONE));
        Self { codes, scales, scales_step: DType::F32.bytes(fp8.scales.with_rank(3).strides()[2]) }
    }

    /// The codes, the scales and the strides of weights.
    pub fn as_weights(&self) -> (*const u8, *const u8, WeightStrides) {
        let Self { codes, scales, scales_step } = self;
        let strides = WeightStrides {
            group: codes.matrix_stride as u64,
            rows: (codes.tile.rows * codes.row_stride) as u64,
            scales_group: scales.matrix_stride as u64,
            scales_rows: (scales.tile.rows * scales.row_stride) as u64,
            scales_step: *scales_step as u64,
        };
        (codes.locate(0, 0, 0), scales.locate(0, 0, 0), strides)
    }
}

pub(super) struct Launcher {
    shape: Shape,
    entry: Entry<GemmParams>,
    launch: Launch,
}

impl Launcher {
    /// Launches one persistent workgroup for each processor, unless a dense problem has fewer tiles.
    pub fn new(chip: &Gfx1250, shape: Shape, variant: &Variant, units: usize) -> Result<Self> {
        let (side, symbol) = (variant.cluster_side, variant.symbol());
        let blocks =
            shape.m.div_ceil(variant.tile_m * side) * shape.n.div_ceil(variant.tile_n * side);
        let clusters = (units / (side * side)).min(shape.grouping.map_or(blocks, |_| usize::MAX));
        let size = (side * side) as u32;
        let launch =
            Launch { cluster: [size, 1, 1], ..Launch::new(clusters as u32 * size, GEMM_THREADS) };
        Ok(Self { shape, entry: Entry::load(&chip.driver, &symbol, &symbol)?, launch })
    }

    /// With no addend and no gating. A dense GEMM has no `table`.
    pub fn params(
        &self,
        a: &Scaled,
        b: &Scaled,
        out: &Operand,
        table: Option<GroupTable>,
    ) -> GemmParams {
        let (first, second, rows) = (ptr::null(), ptr::null(), self.shape.m as i32);
        let dense = GroupTable { first, second, kind: GEMM_DENSE, groups: 1, rows, alignment: 1 };
        let (table, d) = (table.unwrap_or(dense), Plane::of(out, Tile::NONE));
        let masked = self.shape.grouping == Some(Grouping::Masked);
        let if_masked = |of: Plane| if masked { of.matrix_stride as u64 } else { 0 };
        let flag = |set: bool, bit| if set { bit } else { 0 };
        let (b, b_scales, b_strides) = b.as_weights();
        GemmParams {
            a: a.codes.locate(0, 0, 0),
            a_scales: a.scales.locate(0, 0, 0),
            b,
            b_scales,
            d: out.as_ptr(),
            group_first: table.first,
            group_second: table.second,
            group_kind: table.kind,
            group_alignment: table.alignment,
            groups: table.groups,
            m: table.rows,
            n: self.shape.n as u32,
            k: self.shape.k as u32,
            flags: flag(a.codes.tile != Tile::NONE, GEMM_SHUFFLED_CODES)
                | flag(a.scales.tile != Tile::NONE, GEMM_SHUFFLED_SCALES)
                | flag(out.dtype == DType::F32, GEMM_F32_OUTPUT),
            workgroups: self.launch.grid[0],
            a_row_stride: a.codes.row_stride as u64,
            a_scales_row_stride: a.scales.row_stride as u64,
            d_row_stride: d.row_stride as u64,
            a_scales_step: a.scales_step as u64,
            a_group_stride: if_masked(a.codes),
            a_scales_group_stride: if_masked(a.scales),
            d_group_stride: if_masked(d),
            b_strides,
            c: ptr::null(),
            c_row_stride: 0,
            gating: Gating {
                up: b,
                up_scales: b_scales,
                up_strides: b_strides,
                gate_bias: Matrices::optional(None),
                up_bias: Matrices::optional(None),
                d_scales: ptr::null_mut(),
                d_scales_row_stride: 0,
                row_slots: ptr::null(),
                top_k: 0,
                tokens: 0,
                limit: 0.0,
                alpha: 0.0,
                up_offset: 0.0,
                scale_rule: 0,
            },
        }
    }

    /// # Safety
    /// `params` are from [`Launcher::params`], for checked operands of the planned shape, padding included.
    pub unsafe fn launch(&self, stream: &Stream, params: &GemmParams) -> Result<()> {
        if self.shape.m == 0 || self.shape.n == 0 || params.groups == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise, and the kernel cuts spans to `m`.
        unsafe { self.entry.launch(stream, &self.launch, params) }
    }
}
