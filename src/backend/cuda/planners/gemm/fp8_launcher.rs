//! One chosen form of the FP8 GEMM kernel, with its grid and its parameters.

use std::ptr;

use super::fp8_select::{Choice, Cluster};
use crate::backend::Planning;
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::cuda::planners::{Boxes, Load, Nvidia, launch};
use crate::backend::gpu::{Entry, Launch};
use crate::ops::gemm::{BoundGemm, Problem, Split};
use crate::{DType, Op, Result, Stream};

/// The rows of one store: those of one warp.
const STORE_ROWS: usize = 16;

pub struct Launcher {
    problem: Problem,
    choice: Choice,
    expected_rows: usize,
    entry: Entry<GemmParams>,
    launch: Launch,
}

impl Launcher {
    pub fn new<O: Op>(
        nvidia: &Nvidia,
        problem: &Problem,
        choice: Choice,
        planning: &Planning<'_>,
    ) -> Result<Self> {
        let (variant, size) = (choice.variant, choice.cluster_size());
        let most_units =
            Work::most_units::<O>(problem, planning, |rows| choice.units(rows, problem.n))?;
        let clusters = nvidia.machine(planning)?.clusters[size].min(most_units);
        Ok(Self {
            problem: *problem,
            choice,
            expected_rows: Load::expected(problem).rows,
            entry: nvidia.load(&variant.symbol(), variant.shared())?,
            launch: launch(variant.shared(), clusters, size),
        })
    }

    /// As if there were no groups.
    pub fn work(&self) -> Work {
        Work::dense(&self.problem, self.choice.cluster == Cluster::Multicast)
    }

    /// The boxes in which `b`, or each of a gate and an up, is loaded.
    pub fn b_boxes(&self) -> Boxes {
        let Choice { variant, cluster } = self.choice;
        let in_halves = variant.gated || cluster == Cluster::Multicast;
        let boxes = Boxes::swizzled(variant.tile_n >> usize::from(in_halves));
        match self.problem.split {
            Split::Rows(_) => boxes.of_weights(self.problem.n.saturating_mul(self.problem.k)),
            Split::None | Split::Depth => boxes,
        }
    }

    /// The context must be current. The caller fills in `gating`, `shared_weights` or
    /// `group_descriptors`.
    pub fn params(&self, args: &BoundGemm, work: Work) -> Result<GemmParams> {
        let [a_per_group, b_per_group, out_per_group] =
            self.problem.matrices().map(|count| i32::from(count.is_some()));
        let variant = self.choice.variant;
        // Short boxes load few unused rows; tall ones take few instructions.
        let a_box_rows = self.expected_rows.next_power_of_two().clamp(STORE_ROWS, variant.tile_m);
        // A group's rows may be more than expected, and then a pair's load is not the only one.
        let sharing = work.multicast == 1 && self.problem.split == Split::None;
        let rows_per_load = variant.tile_m << usize::from(sharing);
        let scale_descriptors = self.scale_descriptors(args)?;
        Ok(GemmParams {
            a: match variant.gathers {
                true => TmaDescriptor::UNUSED,
                false => TmaDescriptor::new(&args.a.codes, Boxes::swizzled(a_box_rows))?,
            },
            b: TmaDescriptor::new(&args.b.codes, self.b_boxes())?,
            out_descriptor: match variant.gated || variant.split_k {
                true => TmaDescriptor::UNUSED,
                false => TmaDescriptor::new(&args.out, Boxes::swizzled(STORE_ROWS))?,
            },
            // SAFETY: it has only numbers and raw pointers.
            gating: unsafe { std::mem::zeroed() },
            scale_descriptors: scale_descriptors.unwrap_or([TmaDescriptor::UNUSED; 2]),
            scales_use_tma: scale_descriptors.is_some().into(),
            a_scales: Scales::of(&args.a.scales),
            b_scales: Scales::of(&args.b.scales),
            out: Rows::of(&args.out),
            c: args.c.as_ref().map_or(Rows::NONE, Rows::of),
            // Blocks that divide `k` take their tiles in turn.
            work: if variant.split_k {
                Work { tile_counter: ptr::null_mut(), ..work }
            } else {
                work
            },
            group_descriptors: ptr::null(),
            a_per_group,
            b_per_group,
            out_per_group,
            a_box_rows: a_box_rows as i32,
            out_is_f32: (args.out.dtype == DType::F32).into(),
            b_is_streamed: (self.expected_rows <= rows_per_load).into(),
            shared_weights: SharedWeights {
                codes: [TmaDescriptor::UNUSED; 2],
                scales: [Scales::NONE; 2],
                group: -1,
            },
        })
    }

    /// # Safety
    /// `params` are of operands that have the planned shapes and may be used on `stream`.
    pub unsafe fn launch(&self, stream: &Stream, params: &GemmParams) -> Result<()> {
        // SAFETY: the caller's promise; the kernel cuts ids, counts and parts to those shapes.
        unsafe { self.entry.launch(stream, &self.launch, params) }
    }

    /// TMA loads the scales that there is one of for each row, if it can read them all.
    fn scale_descriptors(&self, args: &BoundGemm) -> Result<Option<[TmaDescriptor; 2]>> {
        let variant = self.choice.variant;
        if variant.gathers {
            return Ok(None);
        }
        let a = TmaDescriptor::of_scales(&args.a.scales, variant.tile_m + SCALE_SLACK as usize)?;
        let b = match variant.row_scales {
            true => TmaDescriptor::of_scales(&args.b.scales, variant.tile_n)?,
            false => Some(TmaDescriptor::UNUSED),
        };
        Ok(a.zip(b).map(Into::into))
    }
}
