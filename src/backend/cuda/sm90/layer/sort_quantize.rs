//! The first launch of grouped experts: it orders the rows, and writes the tokens as the gated GEMM
//! reads them.

use std::ptr;

use crate::backend::cuda::sm90::Hopper;
use crate::backend::cuda::sm90::params::{gemm::*, layer::*};
use crate::backend::gpu::params::groups::{GROUPS_SPANS, GroupTable};
use crate::backend::gpu::params::rows::{Integers, Matrices};
use crate::backend::gpu::sort::SortPlan;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::layer::{Buffer, ExpertRows, ExpertsArgs, ExpertsShape, Parts, Run};
use crate::ops::layer::Scaling;
use crate::ops::permute::{BoundSort, Sort};
use crate::ops::{MoeConfig, MoeLayer};
use crate::tensor::Operand;
use crate::{DType, Result};

const WARP_COLUMNS: usize = 256;

/// Up to these the kernel's own sort is the faster, in which each expert's block reads every slot.
const SCANNED_SLOTS: usize = 16_384;
const SCANNED_EXPERTS: usize = 512;

/// The two GEMMs that follow, in one format.
pub trait ExpertGemms: Send + Sync {
    /// The tokens and the activations.
    fn inputs(&self) -> [&Buffer; 2];

    fn token_scales(&self, run: &Run<'_>) -> Result<Scales>;

    /// Whether the gated GEMM gathers its rows. Otherwise each token is copied to all of them.
    fn gathers(&self) -> bool;

    /// As if there were no groups.
    fn work(&self) -> [Work; 2];

    /// # Safety
    /// The context is current, and `on` came from [`SortQuantize::run`] for these GEMMs.
    unsafe fn gated(&self, on: &Sorted<'_>) -> Result<()>;

    /// # Safety
    /// As for [`ExpertGemms::gated`].
    unsafe fn down(&self, on: &Sorted<'_>, out: &Operand) -> Result<()>;
}

/// The experts' operands, how to find the rows' tokens, and the work of the two GEMMs.
pub struct Sorted<'a> {
    pub run: &'a Run<'a>,
    pub args: ExpertsArgs<'a>,
    pub gather: Gather,
    pub work: [Work; 2],
}

pub struct SortQuantize {
    shape: ExpertsShape,
    entry: Entry<SortQuantizeParams>,
    first_rows: Buffer,
    row_counts: Buffer,
    row_slots: Buffer,
    counters: Buffer,
    /// Whether the down GEMM starts on the first experts while the gated one still runs.
    overlaps: bool,
    /// Whether the kernel sorts the slots itself.
    scans: bool,
    /// The sort that otherwise comes first, and its offsets. It always has its part of the workspace,
    /// which thus grows no faster than the tokens.
    sort: Option<(SortPlan, Buffer)>,
}

impl SortQuantize {
    /// `waves` is the estimate for the gated GEMM.
    pub fn plan(
        hopper: &Hopper,
        shape: &ExpertsShape,
        gemms: &dyn ExpertGemms,
        waves: usize,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let experts = shape.groups.unwrap_or(0);
        let MoeLayer { tokens, config: MoeConfig { top_k, .. }, .. } = shape.layer;
        let sort = shape.groups.map(|_| -> Result<_> {
            let first_expert = shape.layer.held().start;
            let sort = Sort { tokens, top_k, experts, first_expert, block_m: 1 };
            let plan = SortPlan::new(&hopper.driver, sort, &mut parts.layout)?;
            Ok((plan, parts.buffer(DType::I64, &[experts + 1])?))
        });
        let symbol = match shape.format.scaling() {
            Scaling::Tile => "sm90_sort_quantize_fp8",
            Scaling::Mx(_) => "sm90_sort_quantize_mx",
        };
        Ok(Self {
            shape: *shape,
            // With one wave, it would only delay the down GEMM's launch.
            overlaps: shape.groups.is_some() && waves > 1,
            scans: gemms.gathers() && shape.rows <= SCANNED_SLOTS && experts <= SCANNED_EXPERTS,
            sort: sort.transpose()?,
            entry: Entry::load(&hopper.driver, "sort_quantize", symbol)?,
            first_rows: parts.buffer(DType::I32, &[experts])?,
            row_counts: parts.buffer(DType::I32, &[experts])?,
            row_slots: parts.buffer(DType::I32, &[shape.rows])?,
            counters: parts.buffer(DType::I32, &[LAYER_COUNTERS as usize])?,
        })
    }

    /// # Safety
    /// `args` were bound for the planned layer, and `gemms` and `rows` were planned for this shape.
    pub unsafe fn run<'a>(
        &self,
        run: &'a Run<'a>,
        args: ExpertsArgs<'a>,
        gemms: &dyn ExpertGemms,
        rows: &ExpertRows,
    ) -> Result<Sorted<'a>> {
        let (layer, [tokens, _], ids) = (&self.shape.layer, gemms.inputs(), args.ids);
        let (groups, slots) = (self.shape.groups.unwrap_or(0) as i32, self.shape.rows as i32);
        let sorting = SortingParams {
            ids: Integers::optional(ids),
            first_rows: run.at(&self.first_rows).as_ptr(),
            row_counts: run.at(&self.row_counts).as_ptr(),
            slot_rows: run.at(&rows.slot_rows).as_ptr(),
            row_slots: ids.map_or(ptr::null_mut(), |_| run.at(&self.row_slots).as_ptr()),
            row_experts: run.at(&rows.row_experts).as_ptr(),
            slots,
            first_expert: layer.held().start as i32,
            experts: groups,
        };
        let scales = gemms.token_scales(run)?;
        let mut params = SortQuantizeParams {
            sorting,
            sorting_blocks: ids.map_or(0, |_| groups + 1),
            copies: 0,
            hidden_states: Matrices::of(&run.args.hidden_states),
            out: run.at(tokens).as_ptr(),
            scales: scales.first.cast_mut(),
            scale_strides: [scales.row_stride, scales.block_stride],
            counters: run.at(&self.counters).as_ptr(),
            tokens: layer.tokens as i32,
            columns: layer.config.hidden as i32,
            scale_rule: self.shape.scale_rule(),
            for_fp4: (self.shape.format.codes() == DType::E2M1).into(),
        };
        if let Some(((plan, offsets), &ids)) = self.sort.as_ref().zip(ids).filter(|_| !self.scans) {
            let bound = BoundSort {
                ids,
                padded_offsets: run.at(&self.first_rows),
                padded_sizes: run.at(&self.row_counts),
                offsets: run.at(offsets),
                slot_rows: run.at(&rows.slot_rows),
                row_slots: Some(run.at(&self.row_slots)),
                row_experts: Some(run.at(&rows.row_experts)),
            };
            // SAFETY: the caller's promise; `plan` sized the buffers for this sort.
            unsafe { plan.enqueue(run.stream, &bound, run.workspace) }?;
            params.sorting_blocks = 0;
            params.copies = if gemms.gathers() { 0 } else { layer.config.top_k as i32 };
        }
        let warps = layer.tokens * layer.config.hidden.div_ceil(WARP_COLUMNS);
        let quantizing = warps.div_ceil(SORT_QUANTIZE_THREADS as usize / 32);
        let blocks = if slots == 0 { 0 } else { params.sorting_blocks as usize + quantizing };
        let launch = Launch::new(u32::try_from(blocks).unwrap_or(u32::MAX), SORT_QUANTIZE_THREADS);
        // SAFETY: the caller's promise; `plan` sized the vectors of the sort.
        unsafe { self.entry.launch(run.stream, &launch, &params) }?;

        let gather = Gather {
            rows: params.out,
            row_slots: sorting.row_slots,
            row_bytes: tokens.row_bytes() as u32,
            top_k: layer.config.top_k as u32,
            tokens: layer.tokens as u32,
        };
        let SortingParams { first_rows: first, row_counts: second, .. } = sorting;
        let spans =
            GroupTable { first, second, kind: GROUPS_SPANS, groups, rows: slots, alignment: 1 };
        let counter = |index| params.counters.wrapping_add(index);
        let finished_rows = if self.overlaps { counter(2) } else { ptr::null_mut() };
        let [gated, down] =
            gemms.work().map(|work| Work { finished_rows, ..work.by_rows(ids.map(|_| spans)) });
        let down = Work { tile_counter: counter(1), early: EARLY_WEIGHTS, ..down };
        Ok(Sorted { run, args, gather, work: [Work { tile_counter: counter(0), ..gated }, down] })
    }
}
