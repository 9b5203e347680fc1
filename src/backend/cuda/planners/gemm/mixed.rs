//! The GEMM ops whose weights are decoded.

use std::sync::Arc;

use super::mixed_launcher::{self, Rated, Weights};
use super::mixed_product::{Activations, Operands, Product};
use crate::backend::cuda::planners::variants::{Codes, MixedRole};
use crate::backend::cuda::planners::{Machine, Nvidia};
use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::ranking::Grounds;
use crate::backend::{Kernel, Planning, Ranking, WorkspaceLayout};
use crate::ops::gemm::{Problem, Split};
use crate::ops::mx::MxSpec;
use crate::ops::{Fp8Fp4Gemm, Grouping, MxGemm, WeightOnlyGemm};
use crate::{DType, Op, Result, Stream};

/// What differs between the ops: the form of their activations.
pub trait MixedOp: Op {
    /// The role of its variants, and whether they are folded.
    fn variants(&self, _: &Machine) -> (MixedRole, bool) {
        (MixedRole::Plain, false)
    }

    /// The problem, and the format of its weights.
    fn problem(&self) -> (Problem, Codes);

    fn operands(bound: &Self::Bound) -> Operands<'_>;
}

fn problem(
    m: usize,
    b: &MxSpec,
    grouping: Option<Grouping>,
    expected_rows: Option<usize>,
) -> (Problem, Codes) {
    let split = grouping.map_or(Split::None, Split::Rows);
    let codes = if b.codes == DType::E2M1 { Codes::Mxfp4 } else { Codes::Mxfp8 };
    (Problem { expected_rows, ..Problem::new(split, b.count(), m, b.rows, b.k) }, codes)
}

impl MixedOp for MxGemm {
    fn problem(&self) -> (Problem, Codes) {
        problem(self.a.rows, &self.b, self.grouping, self.expected_rows)
    }

    fn operands(bound: &Self::Bound) -> Operands<'_> {
        let (a, b) = (Activations::Mx(&bound.a), Weights::Mx(bound.b));
        Operands { a, b, c: None, out: &bound.out, rows: bound.rows.as_ref() }
    }
}

impl MixedOp for Fp8Fp4Gemm {
    fn variants(&self, machine: &Machine) -> (MixedRole, bool) {
        if self.fp8_tensor_cores && machine.is_hopper() {
            (MixedRole::Plain, true)
        } else {
            (MixedRole::Rescaled, false)
        }
    }

    fn problem(&self) -> (Problem, Codes) {
        problem(self.m, &self.b, self.grouping, self.expected_rows)
    }

    fn operands(bound: &Self::Bound) -> Operands<'_> {
        let (a, b) = (Activations::Fp8(&bound.a), Weights::Mx(bound.b));
        Operands { a, b, c: None, out: &bound.out, rows: bound.rows.as_ref() }
    }
}

impl MixedOp for WeightOnlyGemm {
    fn problem(&self) -> (Problem, Codes) {
        let (split, b) = (self.grouping.map_or(Split::None, Split::Rows), self.b);
        let problem = Problem::new(split, b.count(), self.m, b.rows, b.columns);
        let codes = Codes::of(self.format);
        (Problem { expected_rows: self.expected_rows, ..problem }, codes)
    }

    fn operands(bound: &Self::Bound) -> Operands<'_> {
        let (a, b) = (Activations::Floats(&bound.a), Weights::WeightOnly(bound.b));
        Operands { a, b, c: None, out: &bound.out, rows: bound.rows.as_ref() }
    }
}

pub struct MixedKernel {
    nvidia: Arc<Nvidia>,
    ranking: Ranking,
    product: Product,
    groups: Option<GroupsPlan>,
    workspace: WorkspaceLayout,
}

impl MixedKernel {
    pub fn plan<O: MixedOp>(nvidia: &Arc<Nvidia>, op: &O, planning: &Planning<'_>) -> Result<Self> {
        let ((problem, weights), machine) = (op.problem(), nvidia.machine(planning)?);
        let (role, folded) = op.variants(&machine);
        let variants = mixed_launcher::rank(&problem, weights, role, folded, &machine);
        let offer = |(variant, of): Rated| (variant.symbol(), Grounds::Estimate(of), variant);
        let (ranking, variant) = Ranking::pick(variants.into_iter().map(offer), planning);
        let mut workspace = WorkspaceLayout::default();
        Ok(Self {
            nvidia: Arc::clone(nvidia),
            ranking,
            product: Product::new::<O>(nvidia, &problem, variant, planning, &mut workspace)?,
            groups: GroupsPlan::of(&nvidia.driver, &problem, &mut workspace)?,
            workspace,
        })
    }
}

impl<O: MixedOp> Kernel<O> for MixedKernel {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &O::Bound, workspace: usize) -> Result<()> {
        let operands = O::operands(args);
        if operands.out.is_empty() {
            return Ok(());
        }
        // SAFETY: `bind` checked each operand against the problem that both kernels and the workspace
        // were planned for; the kernels cut ids and counts to its shapes.
        self.nvidia.cuda.with(|| unsafe {
            let groups = self.groups.as_ref().zip(operands.rows);
            let table = groups.map(|(plan, rows)| plan.table(stream, rows, workspace));
            self.product.launch(
                stream,
                &operands,
                self.product.work().by_rows(table.transpose()?),
                workspace,
            )
        })
    }
}
