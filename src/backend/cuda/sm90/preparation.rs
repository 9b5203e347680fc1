//! The fused layer's first step: the order of the rows, and the tokens as the first GEMM reads them.

use std::ptr;

use super::params::*;
use super::{GroupTable, Hopper, Integers, Matrices};
use crate::backend::gpu::params::groups::GROUPS_SPANS;
use crate::backend::gpu::sort::SortPlan;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::layer::Parts;
use crate::backend::layer::buffers::{Buffer, Scratch};
use crate::backend::layer::experts::{ExpertsShape, Routed};
use crate::ops::permute::{BoundSort, Sort};
use crate::ops::{MoeConfig, MoeLayer, WeightFormat};
use crate::{DType, Result, View};

const WARP_COLUMNS: usize = 256;

/// Up to these the kernel's own sort is the faster, in which each expert's block reads every slot.
const SCANNED_SLOTS: usize = 16_384;
const SCANNED_EXPERTS: usize = 512;

pub(super) struct Preparation {
    shape: ExpertsShape,
    entry: Entry<SortQuantizeParams>,
    first_rows: Buffer,
    row_counts: Buffer,
    row_slots: Buffer,
    counters: Buffer,
    /// Whether each token is copied to all of its sorted rows. Only FP8 can be.
    permutes: bool,
    /// Whether the kernel sorts the slots itself.
    scans: bool,
    /// The sort that otherwise comes first, and its offsets. It always has its part of the workspace,
    /// which thus grows no faster than the tokens.
    sort: Option<(SortPlan, Buffer)>,
}

/// Where the tokens go, as in [`SortQuantizeParams`].
pub(super) struct Tokens<'a> {
    pub out: &'a Buffer,
    pub scales: Scales,
    pub scale_rule: u32,
}

impl Preparation {
    /// `symbol` is a kernel of `layer_prepare.cu`.
    pub fn plan(
        hopper: &Hopper,
        shape: &ExpertsShape,
        symbol: &str,
        permutes: bool,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let experts = shape.groups.unwrap_or(0);
        let MoeLayer { tokens, config: MoeConfig { top_k, .. }, .. } = shape.layer;
        let scans = !permutes && shape.rows <= SCANNED_SLOTS && experts <= SCANNED_EXPERTS;
        let sort = shape.groups.map(|_| -> Result<_> {
            let first_expert = shape.layer.held().start;
            let sort = Sort { tokens, top_k, experts, first_expert, block_m: 1 };
            let plan = SortPlan::new(&hopper.driver, sort, &mut parts.layout)?;
            Ok((plan, parts.buffer(DType::I64, &[experts + 1])?))
        });
        Ok(Self {
            shape: *shape,
            permutes,
            scans,
            sort: sort.transpose()?,
            entry: Entry::load(&hopper.driver, "sort_quantize", symbol)?,
            first_rows: parts.buffer(DType::I32, &[experts])?,
            row_counts: parts.buffer(DType::I32, &[experts])?,
            row_slots: parts.buffer(DType::I32, &[shape.rows])?,
            counters: parts.buffer(DType::I32, &[LAYER_COUNTERS as usize])?,
        })
    }

    /// Ties the `work` of the two GEMMs to what `run` leaves, and to each other. `waves` is the
    /// estimate for the first.
    pub fn link(
        &self,
        work: [Work; 2],
        table: Option<GroupTable>,
        waves: usize,
        scratch: &Scratch<'_>,
    ) -> [Work; 2] {
        let first: *mut u32 = scratch.read(&self.counters).operand.as_ptr();
        // With one wave, a head start would only delay the second GEMM's launch.
        let has_head_start = table.is_some() && waves > 1;
        let finished_rows = if has_head_start { first.wrapping_add(2) } else { ptr::null_mut() };
        let [gated, down] = work.map(|work| Work { finished_rows, ..work.by_rows(table) });
        [
            Work { tile_counter: first, ..gated },
            Work { tile_counter: first.wrapping_add(1), early: EARLY_WEIGHTS, ..down },
        ]
    }

    /// Returns how to find the rows' tokens, and their groups if they have any.
    ///
    /// # Safety
    /// The views were bound for the planned layer, and `tokens` has room for what the kernel writes.
    pub unsafe fn run(
        &self,
        hidden_states: View<'_>,
        routed: Option<&Routed<'_>>,
        tokens: Tokens<'_>,
        scratch: &Scratch<'_>,
    ) -> Result<(Gather, Option<GroupTable>)> {
        let (layer, at) = (&self.shape.layer, |buffer| scratch.read(buffer).operand);
        let (groups, rows) = (self.shape.groups.unwrap_or(0) as i32, self.shape.rows as i32);
        let sorting = routed.map(|routed| SortingParams {
            ids: Integers::optional(Some(&routed.ids.operand)),
            first_rows: at(&self.first_rows).as_ptr(),
            row_counts: at(&self.row_counts).as_ptr(),
            slot_rows: at(routed.slot_rows).as_ptr(),
            row_slots: at(&self.row_slots).as_ptr(),
            row_experts: at(routed.row_experts).as_ptr(),
            slots: rows,
            first_expert: layer.held().start as i32,
            experts: groups,
        });
        let mut params = SortQuantizeParams {
            // SAFETY: it has only numbers and raw pointers, and without sorting blocks it is not used.
            sorting: sorting.unwrap_or(unsafe { std::mem::zeroed() }),
            sorting_blocks: sorting.map_or(0, |_| groups + 1),
            copies: 0,
            hidden_states: Matrices::of(&hidden_states.operand),
            out: at(tokens.out).as_ptr(),
            scales: tokens.scales.first.cast_mut(),
            scale_strides: [tokens.scales.row_stride, tokens.scales.block_stride],
            counters: at(&self.counters).as_ptr(),
            tokens: layer.tokens as i32,
            columns: layer.config.hidden as i32,
            scale_rule: tokens.scale_rule,
            for_fp4: (self.shape.format == WeightFormat::Mxfp4).into(),
        };
        if let Some(((plan, offsets), routed)) =
            self.sort.as_ref().zip(routed).filter(|_| !self.scans)
        {
            let bound = BoundSort {
                ids: routed.ids.operand,
                padded_offsets: at(&self.first_rows),
                padded_sizes: at(&self.row_counts),
                offsets: at(offsets),
                slot_rows: at(routed.slot_rows),
                row_slots: Some(at(&self.row_slots)),
                row_experts: Some(at(routed.row_experts)),
            };
            // SAFETY: the caller's promise; `plan` sized the buffers for this sort.
            unsafe { plan.enqueue(scratch.stream, &bound, scratch.workspace) }?;
            params.sorting_blocks = 0;
            params.copies = if self.permutes { layer.config.top_k as i32 } else { 0 };
        }
        let warps = layer.tokens * layer.config.hidden.div_ceil(WARP_COLUMNS);
        let blocks =
            params.sorting_blocks as usize + warps.div_ceil(SORT_QUANTIZE_THREADS as usize / 32);
        let blocks = if rows == 0 { 0 } else { u32::try_from(blocks).unwrap_or(u32::MAX) };
        // SAFETY: the caller's promise; `plan` sized the vectors of the sort.
        unsafe {
            self.entry.launch(scratch.stream, &Launch::new(blocks, SORT_QUANTIZE_THREADS), &params)
        }?;
        let gather = Gather {
            rows: params.out,
            row_slots: params.sorting.row_slots,
            row_bytes: tokens.out.row_bytes() as u32,
            top_k: layer.config.top_k as u32,
            tokens: layer.tokens as u32,
        };
        let table =
            sorting.map(|SortingParams { first_rows: first, row_counts: second, .. }| GroupTable {
                first,
                second,
                kind: GROUPS_SPANS,
                groups,
                rows,
                alignment: 1,
            });
        Ok((gather, table))
    }
}
