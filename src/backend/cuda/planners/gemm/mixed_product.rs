//! One product by the mixed-input GEMM: a pass that converts and reorders the activations, if they
//! need one, and then the kernel.

use super::mixed_launcher::{MixedLauncher, Weights};
use crate::backend::cuda::planners::Nvidia;
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::cuda::planners::variants::{Math, MixedRole, MixedVariant};
use crate::backend::gpu::Entry;
use crate::backend::gpu::params::mx_convert::{MX_TILE_COLUMNS, MX_TILE_ROWS, MxPlane};
use crate::backend::gpu::params::rows::Matrices;
use crate::backend::gpu::rows::{TileShape, TiledKernel};
use crate::backend::{Planning, WorkspaceLayout};
use crate::format::{BLOCK, Fp8Operand, Mx, Tile};
use crate::ops::batch::Batch;
use crate::ops::gemm::{Problem, Split};
use crate::ops::grouping::BoundGroups;
use crate::ops::mx::Plane;
use crate::ops::{GemmLayout, Grouping};
use crate::tensor::Operand;
use crate::{DType, Op, Result, Stream};

#[derive(Clone, Copy)]
pub enum Activations<'a> {
    Fp8(&'a Fp8Operand),
    Mx(&'a Mx<Plane>),
    Floats(&'a Operand),
}

/// Each has three axes, and `k` last.
pub struct Operands<'a> {
    pub a: Activations<'a>,
    pub b: Weights,
    pub c: Option<&'a Operand>,
    pub out: &'a Operand,
    pub rows: Option<&'a BoundGroups>,
}

pub struct Product {
    variant: &'static MixedVariant,
    launcher: MixedLauncher,
    expansion: Option<Expansion>,
    parts_in_turn: bool,
}

struct Expansion {
    kernel: TiledKernel<ExpandParams>,
    /// With its offset in the workspace for an address.
    out: Operand,
    /// Where it leaves the ratios of the scales, if the GEMM needs those and not the scales.
    ratios: Option<usize>,
}

impl Product {
    pub fn new<O: Op>(
        nvidia: &Nvidia,
        problem: &Problem,
        variant: &'static MixedVariant,
        planning: &Planning<'_>,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let has_scales = variant.role == MixedRole::Rescaled;
        let pass = match variant.math {
            Math::Fp8 => None,
            Math::Folded => Some((DType::E4M3, "nv_reorder")),
            Math::Bf16 if variant.codes.is_mx() && (variant.wgmma || !has_scales) => {
                Some((DType::Bf16, "nv_expand"))
            }
            Math::Bf16 => Some((DType::Bf16, "nv_round")),
        };
        let batch = Batch { matrices: problem.matrices()[0], rows: problem.m, columns: problem.k };
        let expansion = pass.map(|(dtype, symbol)| -> Result<_> {
            let padded = Batch { columns: problem.k.next_multiple_of(BLOCK), ..batch };
            let mut out = Operand::dense(O::NAME, 0, dtype, &padded.shape())?;
            out.address = workspace.reserve(out.bytes());
            let ratios = (has_scales && variant.wgmma)
                .then(|| workspace.reserve(DType::F32.bytes(out.len() / BLOCK)));
            let load = |_| Entry::load(&nvidia.driver, "expand", symbol);
            let tile = TileShape::Wave(MX_TILE_ROWS, MX_TILE_COLUMNS);
            Ok(Expansion {
                kernel: TiledKernel::with_entries::<O>(load, planning, batch, tile)?,
                out,
                ratios,
            })
        });
        Ok(Self {
            variant,
            expansion: expansion.transpose()?,
            launcher: MixedLauncher::new::<O>(nvidia, problem, variant, planning)?,
            parts_in_turn: problem.split == Split::Depth && problem.layout == GemmLayout::Nt,
        })
    }

    /// As if there were no groups.
    pub fn work(&self) -> Work {
        self.launcher.work()
    }

    /// # Safety
    /// The context is current. The operands were bound for the planned problem and may be used on
    /// `stream`, and `workspace` is the plan's.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        operands: &Operands<'_>,
        work: Work,
        workspace: usize,
    ) -> Result<()> {
        let Operands { a, ref b, c, out, rows } = *operands;
        let is_plain = self.variant.codes.order() == ORDER_PLAIN;
        let (a, a_factors) = match (a, &self.expansion) {
            // The kernel fills what lies beyond `k` with zeros.
            (Activations::Floats(a), _)
                if is_plain && a.dtype == DType::Bf16 && Matrices::of(a).wide != 0 =>
            {
                (*a, Scales::NONE)
            }
            // SAFETY: the caller's promise.
            (a, Some(expansion)) => unsafe { self.expand(stream, expansion, a, rows, workspace) }?,
            (Activations::Fp8(a), None) => (a.codes, Scales::of(&a.scales)),
            (_, None) => unreachable!("only block FP8 has variants with no expansion"),
        };
        let params = self.launcher.params(&a, [b; 2], None, out, work)?;
        let (c, parts_in_turn) = (c.map_or(Rows::NONE, Rows::of), self.parts_in_turn.into());
        // SAFETY: the caller's promise.
        unsafe {
            self.launcher.launch(stream, &MixedGemmParams { a_factors, c, parts_in_turn, ..params })
        }
    }

    /// Returns the activations as the GEMM reads them, and their factors.
    ///
    /// # Safety
    /// As for [`Product::launch`].
    unsafe fn expand(
        &self,
        stream: &Stream,
        expansion: &Expansion,
        a: Activations<'_>,
        rows: Option<&BoundGroups>,
        workspace: usize,
    ) -> Result<(Operand, Scales)> {
        let mut out = expansion.out;
        out.address += workspace;
        // SAFETY: it has only numbers and raw pointers.
        let mut params: ExpandParams = unsafe { std::mem::zeroed() };
        (params.out, params.order) = (out.as_ptr(), self.variant.codes.order());
        match a {
            Activations::Fp8(a) => {
                params.codes = MxPlane::of(&Plane::of(&a.codes, Tile::NONE));
                params.block_scales = Scales::of(&a.scales);
            }
            Activations::Mx(a) => {
                [params.codes, params.mx_scales] = [&a.codes, &a.scales].map(MxPlane::of)
            }
            Activations::Floats(a) => params.floats = Matrices::of(a),
        }
        let mut factors = params.block_scales;
        if let Some(offset) = expansion.ratios {
            let [matrices, rows, k] = [0, 1, 2].map(|axis| out.shape()[axis] as i64);
            let group_stride = if matrices > 1 { k / BLOCK as i64 * rows } else { 0 };
            params.ratios = (workspace + offset) as *mut f32;
            factors =
                Scales { first: params.ratios, group_stride, row_stride: 1, block_stride: rows };
        }
        let valid_rows =
            rows.filter(|rows| rows.grouping == Grouping::Masked).map(|rows| &rows.first);
        // SAFETY: the caller's promise; `new` reserved the copy and the ratios.
        unsafe {
            expansion
                .kernel
                .launch(stream, valid_rows, &[], |tiling| ExpandParams { tiling, ..params })
        }?;
        Ok((out, factors))
    }
}
