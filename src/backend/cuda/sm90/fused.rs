//! Hopper's experts in three steps: sort and quantize; gather, gate, up and activation; down. No
//! row is copied before the first GEMM, and no gate or up value reaches memory.

use std::sync::Arc;

use super::fp8_experts::Fp8Experts;
use super::mx_experts::MxExperts;
use super::params::*;
use super::{GroupTable, Hopper, Integers, Matrices, mx_launcher, select};
use crate::backend::gpu::params::groups::{GROUPS_RUNS, GROUPS_SPANS};
use crate::backend::gpu::sort::SortPlan;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::layer::Parts;
use crate::backend::layer::buffers::{Buffer, Scratch};
use crate::backend::layer::experts::{Experts, ExpertsShape, Fuser, Routed};
use crate::backend::layer::timeline::Cost;
use crate::backend::ranking::Ranked;
use crate::ops::gemm::{Problem, Split};
use crate::ops::permute::{BoundSort, Sort};
use crate::ops::{Grouping, WeightFormat};
use crate::{DType, Result, View};

/// Up to this many slots are ranked by comparing each with all, in the kernel that quantizes.
const MAX_RANKED_SLOTS: usize = 2048;
const WARP_COLUMNS: usize = 256;

impl Fuser for Arc<Hopper> {
    fn kernels(&self, shape: &ExpertsShape, parts: &Parts<'_>) -> Result<Vec<Ranked>> {
        let machine = self.machine(parts.planning)?;
        Ok(match shape.format {
            WeightFormat::Fp8 => {
                Fp8Experts::choices(shape, &machine).iter().map(select::ranked).collect()
            }
            _ => MxExperts::choices(shape, &machine).iter().map(mx_launcher::ranked).collect(),
        })
    }

    fn plan(
        &self,
        shape: &ExpertsShape,
        kernel: usize,
        parts: &mut Parts<'_>,
    ) -> Result<Box<dyn Experts>> {
        Ok(match shape.format {
            WeightFormat::Fp8 => Box::new(Fp8Experts::plan(self, shape, kernel, parts)?),
            _ => Box::new(MxExperts::plan(self, shape, kernel, parts)?),
        })
    }
}

impl ExpertsShape {
    /// The first GEMM, then the second.
    pub(super) fn problems(&self) -> [Problem; 2] {
        let (hidden, groups) = (self.layer.config.hidden, self.groups.unwrap_or(1));
        let split = self.groups.map_or(Split::None, |_| Split::Rows(Grouping::Spans));
        let expected_rows = Some(self.expected_rows());
        [(self.intermediate, hidden), (hidden, self.intermediate)]
            .map(|(n, k)| Problem { expected_rows, ..Problem::new(split, groups, self.rows, n, k) })
    }

    /// Of the two GEMMs, which go from `tokens` to `activated` to `results`.
    pub(super) fn costs(&self, [tokens, activated, results]: [&Buffer; 3]) -> [Cost; 2] {
        let (hidden, width) = (self.layer.config.hidden, self.intermediate);
        let cost = |projections, outputs, inputs| Cost {
            row_flops: projections * 2 * outputs * inputs,
            expert_bytes: projections * self.weight_bytes(outputs, inputs),
            ..Cost::moving_rows(activated)
        };
        [
            cost(2, width, hidden).plus_bytes(tokens.bytes()),
            cost(1, hidden, width).plus_row_bytes(results.row_bytes()),
        ]
    }

    pub(super) fn activation(&self) -> Activation {
        let given = self.layer.config.activation.coefficients();
        Activation { limit: given.limit, alpha: given.alpha, up_offset: given.up_offset }
    }
}

pub(super) fn gate_and_up_biases(routed: Option<&Routed<'_>>) -> [Matrices; 2] {
    let biases = routed.and_then(|routed| routed.biases);
    [biases.map(|b| b.gate.operand), biases.map(|b| b.up.operand)]
        .map(|b| Matrices::optional(b.as_ref()))
}

/// The first step: the order of the rows, and the tokens in the form that the first GEMM gathers.
pub(super) struct Preparation {
    shape: ExpertsShape,
    entry: Entry<PrepareParams>,
    order: Order,
    row_slots: Buffer,
}

enum Order {
    OfTokens,
    Ranked { runs: Buffer },
    Sorted(Box<Sorted>),
}

struct Sorted {
    plan: SortPlan,
    first_rows: Buffer,
    row_counts: Buffer,
    offsets: Buffer,
}

/// Where the tokens go, as in [`PrepareParams`].
pub(super) struct Tokens<'a> {
    pub out: &'a Buffer,
    pub scales: Option<&'a Buffer>,
    pub scale_rule: u32,
}

impl Preparation {
    /// `symbol` is a kernel of `layer_prepare.cu`.
    pub fn plan(
        hopper: &Hopper,
        shape: &ExpertsShape,
        symbol: &str,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let (layer, slots) = (&shape.layer, shape.rows);
        let order = match shape.groups {
            None => Order::OfTokens,
            Some(_) if slots <= MAX_RANKED_SLOTS => {
                Order::Ranked { runs: parts.buffer(DType::I32, &[1 + 2 * slots])? }
            }
            Some(experts) => {
                let (tokens, top_k, first_expert) =
                    (layer.tokens, layer.config.top_k, layer.held().start);
                let sort = Sort { tokens, top_k, experts, first_expert, block_m: 1 };
                Order::Sorted(Box::new(Sorted {
                    plan: SortPlan::new(&hopper.driver, sort, &mut parts.layout)?,
                    first_rows: parts.buffer(DType::I32, &[experts])?,
                    row_counts: parts.buffer(DType::I32, &[experts])?,
                    offsets: parts.buffer(DType::I64, &[experts + 1])?,
                }))
            }
        };
        let entry = Entry::load(&hopper.driver, "layer_prepare", symbol)?;
        Ok(Self { shape: *shape, entry, order, row_slots: parts.buffer(DType::I32, &[slots])? })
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
        let table = |kind, first, second| {
            Some(GroupTable {
                first: at(first).as_ptr(),
                second: at(second).as_ptr(),
                kind,
                groups,
                rows,
                alignment: 1,
            })
        };
        // SAFETY: it has only numbers and raw pointers, and with no slots it is not used.
        let mut rank: RankParams = unsafe { std::mem::zeroed() };
        let table = match (&self.order, routed) {
            (Order::Ranked { runs }, Some(routed)) => {
                rank = RankParams {
                    ids: Integers::optional(Some(&routed.ids.operand)),
                    runs: at(runs).as_ptr(),
                    slot_rows: at(routed.slot_rows).as_ptr(),
                    row_slots: at(&self.row_slots).as_ptr(),
                    row_experts: at(routed.row_experts).as_ptr(),
                    slots: rows,
                    first_expert: layer.held().start as i32,
                    experts: groups,
                };
                table(GROUPS_RUNS, runs, runs)
            }
            (Order::Sorted(sorted), Some(routed)) => {
                let bound = BoundSort {
                    ids: routed.ids.operand,
                    padded_offsets: at(&sorted.first_rows),
                    padded_sizes: at(&sorted.row_counts),
                    offsets: at(&sorted.offsets),
                    slot_rows: at(routed.slot_rows),
                    row_slots: Some(at(&self.row_slots)),
                    row_experts: Some(at(routed.row_experts)),
                };
                // SAFETY: the caller's promise; `plan` sized the buffers for this sort.
                unsafe { sorted.plan.enqueue(scratch.stream, &bound, scratch.workspace) }?;
                table(GROUPS_SPANS, &sorted.first_rows, &sorted.row_counts)
            }
            _ => None,
        };
        let params = PrepareParams {
            rank,
            hidden_states: Matrices::of(&hidden_states.operand),
            out: at(tokens.out).as_ptr(),
            scales: tokens.scales.map_or(std::ptr::null_mut(), |scales| at(scales).as_ptr()),
            tokens: layer.tokens as i32,
            columns: layer.config.hidden as i32,
            scale_rule: tokens.scale_rule,
            for_fp4: (self.shape.format == WeightFormat::Mxfp4).into(),
        };
        let warps = rank.slots as usize + layer.tokens * layer.config.hidden.div_ceil(WARP_COLUMNS);
        let blocks =
            u32::try_from(warps.div_ceil(PREPARE_THREADS as usize / 32)).unwrap_or(u32::MAX);
        // SAFETY: the caller's promise; `plan` sized the vectors of the ranking.
        unsafe {
            self.entry.launch(scratch.stream, &Launch::new(blocks, PREPARE_THREADS), &params)
        }?;
        let gather = Gather {
            rows: params.out,
            row_slots: table.map_or(std::ptr::null(), |_| at(&self.row_slots).as_ptr()),
            row_bytes: tokens.out.row_bytes() as u32,
            top_k: layer.config.top_k as u32,
            tokens: layer.tokens as u32,
        };
        Ok((gather, table))
    }
}
