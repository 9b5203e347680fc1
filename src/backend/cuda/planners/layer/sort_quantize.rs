//! The first step of grouped experts: it orders the rows, and writes the tokens as the gated GEMM
//! reads them. It leaves out whatever the router has already done.

use std::ptr;

use crate::backend::cuda::planners::Nvidia;
use crate::backend::cuda::planners::params::router::{ExpertCounts, PLACE_THREADS, PlaceParams};
use crate::backend::cuda::planners::params::{gemm::*, layer::*};
use crate::backend::cuda::planners::variants::Codes;
use crate::backend::gpu::params::groups::{GROUPS_SPANS, GroupTable};
use crate::backend::gpu::params::rows::{Integers, Matrices};
use crate::backend::gpu::sort::SortPlan;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::layer::{Buffer, CodeCopy, ExpertRows, ExpertsArgs, ExpertsShape, Parts, Run};
use crate::format::{Fp8, Fp8Operand};
use crate::ops::permute::{BoundSort, Sort};
use crate::ops::{MoeConfig, MoeLayer};
use crate::tensor::Operand;
use crate::{DType, Result};

const WARP_COLUMNS: usize = 256;

/// Up to these the kernel's own sort is the faster, in which each expert's block reads every slot.
const SCANNED_SLOTS: usize = 16_384;
const SCANNED_EXPERTS: usize = 512;

/// Of the gate and of up. Together they fit in L2 beside the tokens.
const PREFETCH_BYTES: usize = 10 << 20;

/// The two GEMMs that follow, in one format.
pub trait ExpertGemms: Send + Sync {
    /// The tokens and the activations.
    fn inputs(&self) -> [&Buffer; 2];

    fn token_scales(&self, run: &Run<'_>) -> Result<Scales>;

    /// The tokens, if they are plain block FP8.
    fn fp8_tokens(&self, _: &Run<'_>) -> Result<Option<Fp8Operand>> {
        Ok(None)
    }

    /// The tokens, if they are plain block FP8 with a row for each token. The gated GEMM then reads
    /// [`Sorted::tokens`], which may be those of other experts.
    fn token_rows(&self, _: &Run<'_>) -> Result<Option<Fp8Operand>> {
        Ok(None)
    }

    /// Whether the gated GEMM gathers its rows. Otherwise each token is copied to all of them.
    fn gathers(&self) -> bool;

    /// The kernel that writes the tokens as the gated GEMM reads them.
    fn token_kernel(&self) -> &'static str;

    /// As if there were no groups.
    fn work(&self) -> [Work; 2];

    /// # Safety
    /// The context is current, and `on` came from [`SortQuantize::run`] for these GEMMs.
    unsafe fn gated(&self, on: &Sorted<'_>) -> Result<()>;

    /// # Safety
    /// As for [`ExpertGemms::gated`].
    unsafe fn down(&self, on: &Sorted<'_>, out: &Operand) -> Result<()>;
}

/// What the launches before these experts have done for them.
#[derive(Clone, Copy)]
pub struct Prepared {
    /// Where all experts that have [`ExpertGemms::token_rows`] find them.
    pub tokens: Option<Fp8Operand>,
    /// Whether `tokens` have been written.
    pub quantized: bool,
    /// The router's counts of the ids.
    pub counts: Option<ExpertCounts>,
}

/// The experts' operands, how to find the rows' tokens, and the work of the two GEMMs.
pub struct Sorted<'a> {
    pub run: &'a Run<'a>,
    pub args: ExpertsArgs<'a>,
    pub tokens: Option<Fp8Operand>,
    pub gather: Gather,
    pub work: [Work; 2],
}

pub struct SortQuantize {
    shape: ExpertsShape,
    entry: Entry<SortQuantizeParams>,
    /// It sorts the slots if the router has counted them.
    place: Entry<PlaceParams>,
    /// It follows the kernel, which then quantizes nothing.
    copy: Option<CodeCopy>,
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
        nvidia: &Nvidia,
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
            let plan = SortPlan::new(&nvidia.driver, sort, &mut parts.layout)?;
            Ok((plan, parts.buffer(DType::I64, &[experts + 1])?))
        });
        Ok(Self {
            shape: *shape,
            // With one wave, it would only delay the down GEMM's launch.
            overlaps: shape.groups.is_some() && waves > 1,
            scans: gemms.gathers() && shape.rows <= SCANNED_SLOTS && experts <= SCANNED_EXPERTS,
            sort: sort.transpose()?,
            entry: Entry::load(&nvidia.driver, "sort_quantize", gemms.token_kernel())?,
            place: Entry::load(&nvidia.driver, "place_slots", "nv_place_slots")?,
            copy: CodeCopy::plan(shape, parts)?,
            first_rows: parts.buffer(DType::I32, &[shape.all_groups()])?,
            row_counts: parts.buffer(DType::I32, &[shape.all_groups()])?,
            row_slots: parts.buffer(DType::I32, &[shape.all_rows()])?,
            counters: parts.buffer(DType::I32, &[LAYER_COUNTERS as usize])?,
        })
    }

    /// # Safety
    /// `args` were bound for the planned layer, and `gemms` and `rows` were planned for this shape.
    /// `prepared` is of the same run.
    pub unsafe fn run<'a>(
        &self,
        run: &'a Run<'a>,
        args: ExpertsArgs<'a>,
        prepared: Prepared,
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
            counters: run.at(&self.counters).as_ptr(),
            slots,
            top_k: layer.config.top_k as i32,
            first_expert: layer.held().start as i32,
            experts: groups,
            shared_rows: self.shape.shared_rows as i32,
        };
        let token_rows = gemms.token_rows(run)?.and(prepared.tokens);
        let (out, scales) = match token_rows {
            Some(rows) => (rows.codes, Scales::of(&rows.scales)),
            None => (run.at(tokens), gemms.token_scales(run)?),
        };
        let writes_tokens = !(token_rows.is_some() && prepared.quantized);
        let quantizes = writes_tokens && self.copy.is_none();
        // SAFETY: the caller's promise.
        let scans =
            unsafe { self.sort_first(run, ids, sorting, prepared.counts, quantizes, rows) }?;
        let params = SortQuantizeParams {
            sorting,
            sorting_blocks: if scans { groups + 1 } else { 0 },
            copies: (ids.is_some() && !gemms.gathers()).into(),
            hidden_states: Matrices::of(&run.args.hidden_states),
            out: out.as_ptr(),
            scales: scales.first.cast_mut(),
            scale_strides: [scales.row_stride, scales.block_stride],
            tokens: if quantizes { layer.tokens as i32 } else { 0 },
            columns: layer.config.hidden as i32,
            scale_rule: self.shape.scale_rule(),
            order: Codes::of(self.shape.format).order(),
        };
        let warps = params.tokens as usize * layer.config.hidden.div_ceil(WARP_COLUMNS);
        let quantizing = warps.div_ceil(SORT_QUANTIZE_THREADS as usize / 32);
        // Unless `place_slots.cu` has zeroed the counters, at least one block has to.
        let zeroing = usize::from(ids.is_some() && prepared.counts.is_none());
        let blocks =
            if slots == 0 { 0 } else { (params.sorting_blocks as usize + quantizing).max(zeroing) };
        let launch = Launch::new(u32::try_from(blocks).unwrap_or(u32::MAX), SORT_QUANTIZE_THREADS);
        // SAFETY: the caller's promise; `plan` sized the vectors of the sort.
        unsafe { self.entry.launch(run.stream, &launch, &params) }?;
        if let Some(copy) = self.copy.as_ref().filter(|_| writes_tokens) {
            let to = token_rows.or(gemms.fp8_tokens(run)?).expect("these experts take codes");
            self.copy_codes(run, copy, to, (params.copies != 0).then(|| run.at(&rows.slot_rows)))?;
        }

        let gather = Gather {
            rows: params.out,
            row_slots: sorting.row_slots,
            row_bytes: tokens.row_bytes() as u32,
            top_k: layer.config.top_k as u32,
            tokens: layer.tokens as u32,
        };
        let SortingParams { first_rows: first, row_counts: second, .. } = sorting;
        let (groups, rows) = (self.shape.all_groups() as i32, self.shape.all_rows() as i32);
        let spans = GroupTable { first, second, kind: GROUPS_SPANS, groups, rows, alignment: 1 };
        // The shared expert's tiles all take the same time, so it deals them in turn.
        let counter = |index| ids.map_or(ptr::null_mut(), |_| sorting.counters.wrapping_add(index));
        let finished_rows = if self.overlaps { counter(2) } else { ptr::null_mut() };
        let [gated, down] =
            gemms.work().map(|work| Work { finished_rows, ..work.by_rows(ids.map(|_| spans)) });
        let down = Work { tile_counter: counter(1), early: EARLY_WEIGHTS, ..down };
        let prefetches = self.shape.prefetches(args.weights, PREFETCH_BYTES);
        let work = [Work { tile_counter: counter(0), prefetches, ..gated }, down];
        Ok(Sorted { run, args, tokens: token_rows, gather, work })
    }

    /// Fills the rows that the kernel would have, which are sorted if there are `slot_rows`.
    fn copy_codes(
        &self,
        run: &Run<'_>,
        copy: &CodeCopy,
        to: Fp8Operand,
        slot_rows: Option<Operand>,
    ) -> Result<()> {
        copy.to_rows(run, to, slot_rows)?;
        if slot_rows.is_none() || self.shape.shared_rows == 0 {
            return Ok(());
        }
        let shared = |of: Operand| of.narrow(1, self.shape.rows..self.shape.all_rows());
        copy.to_rows(run, Fp8::new(shared(to.codes)?, shared(to.scales)?, to.block), None)
    }

    /// Sorts the slots in launches of their own, or else returns true to leave that to the kernel's scan.
    ///
    /// # Safety
    /// As for [`SortQuantize::run`].
    unsafe fn sort_first(
        &self,
        run: &Run<'_>,
        ids: Option<&Operand>,
        sorting: SortingParams,
        counts: Option<ExpertCounts>,
        quantizes: bool,
        rows: &ExpertRows,
    ) -> Result<bool> {
        let Some(((plan, offsets), &ids)) = self.sort.as_ref().zip(ids) else { return Ok(false) };
        // The scan needs no launch of its own if there are tokens to quantize.
        if self.scans && (quantizes || counts.is_none()) {
            return Ok(true);
        }
        if let Some(counts) = counts {
            let (tokens, params) = (self.shape.layer.tokens, PlaceParams { sorting, counts });
            let launch =
                Launch::new(tokens.div_ceil(counts.block_tokens as usize) as u32, PLACE_THREADS);
            // SAFETY: the caller's promise; the router counted these ids, and so checked the kernel's limits.
            unsafe { self.place.launch(run.stream, &launch, &params) }?;
            return Ok(false);
        }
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
        unsafe { plan.enqueue(run.stream, &bound, run.workspace) }.map(|()| false)
    }
}
