//! The three FP8 GEMM ops: whatever passes their operands need, and then the kernel.

use std::borrow::Cow;
use std::sync::Arc;

use super::fp8_cost::FITTED_MEMORY_RATE;
use super::fp8_launcher::Launcher;
use super::fp8_select::{self, Choice, Form};
use super::gemv::Gemv;
use super::mixed_launcher::{self, Weights};
use super::mixed_product::{Activations, Operands, Product};
use super::repack::{GroupDescriptors, Transpose};
use crate::backend::cuda::planners::Nvidia;
use crate::backend::cuda::planners::params::gemm::Work;
use crate::backend::cuda::planners::variants::{Codes, MixedRole, MixedVariant};
use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::ranking::Grounds;
use crate::backend::{Kernel, Planning, Ranking, WorkspaceLayout};
use crate::ops::GemmLayout;
use crate::ops::gemm::{BoundGemm, BoundSplit, GemmOp, Problem, Split};
use crate::{Result, Stream};

pub struct GemmKernel {
    nvidia: Arc<Nvidia>,
    ranking: Ranking,
    main: Main,
    transposes: [Option<Transpose>; 2],
    groups: Option<GroupsPlan>,
    group_descriptors: Option<GroupDescriptors>,
    workspace: WorkspaceLayout,
}

enum Pick {
    Tiled(Choice),
    Mma(&'static MixedVariant),
    Gemv,
}

enum Main {
    Tiled(Launcher),
    Mma(Box<Product>),
    Gemv(Gemv),
}

impl GemmKernel {
    pub fn plan<O: GemmOp>(nvidia: &Arc<Nvidia>, op: &O, planning: &Planning<'_>) -> Result<Self> {
        let problem = op.problem();
        let &Problem { split, groups, m, n, k, layout, .. } = problem;
        let mut machine = nvidia.machine(planning)?;
        let mut all = Vec::new();
        if machine.is_hopper() {
            // Even on an H200, the model ranks these best with the rate that it was fitted for.
            machine.memory_rate = FITTED_MEMORY_RATE;
            let tiled = fp8_select::rank(problem, Form::Plain, &machine).into_iter();
            all.extend(tiled.map(|(choice, of)| (choice.name(), of, Pick::Tiled(choice))));
        } else {
            let by_mma =
                mixed_launcher::rank(problem, Codes::Fp8, MixedRole::Plain, false, &machine);
            all.extend(
                by_mma.into_iter().map(|(variant, of)| (variant.symbol(), of, Pick::Mma(variant))),
            );
        }
        all.extend(
            Gemv::estimate(problem, &machine).map(|of| (Gemv::name(&machine), of, Pick::Gemv)),
        );
        let all = all.into_iter().map(|(name, of, pick)| (name, Grounds::Estimate(of), pick));
        let (ranking, pick) = Ranking::pick(all, planning);

        let (driver, mut workspace) = (&nvidia.driver, WorkspaceLayout::default());
        let main = match pick {
            Pick::Tiled(choice) => {
                Main::Tiled(Launcher::new::<O>(nvidia, problem, choice, planning)?)
            }
            Pick::Mma(variant) => Main::Mma(Box::new(Product::new::<O>(
                nvidia,
                problem,
                variant,
                planning,
                &mut workspace,
            )?)),
            Pick::Gemv => Main::Gemv(Gemv::new(nvidia, problem)?),
        };
        let [in_a, in_b, _] = problem.matrices().map(|count| count.unwrap_or(1));
        let mut transpose = |needed: bool, shape| {
            needed.then(|| Transpose::new(driver, O::NAME, shape, &mut workspace)).transpose()
        };
        let transposes = [
            transpose(layout.a_is_k_first(), [in_a, m, k])?,
            transpose(layout.b_is_k_first(), [in_b, n, k])?,
        ];
        let parts_in_turn =
            split == Split::Depth && layout == GemmLayout::Nt && machine.is_hopper();
        Ok(Self {
            nvidia: Arc::clone(nvidia),
            ranking,
            main,
            transposes,
            groups: GroupsPlan::of(driver, problem, &mut workspace)?,
            group_descriptors: parts_in_turn
                .then(|| GroupDescriptors::new(driver, groups, &mut workspace))
                .transpose()?,
            workspace,
        })
    }
}

impl<O: GemmOp> Kernel<O> for GemmKernel {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundGemm, workspace: usize) -> Result<()> {
        if args.out.is_empty() || args.b.codes.shape()[0] == 0 {
            return Ok(());
        }
        // SAFETY: `bind` checked each operand's shape, strides and alignment against the problem that
        // every pass was planned for; the kernels cut ids, counts and parts to those shapes.
        self.nvidia.cuda.with(|| unsafe {
            let mut args = Cow::Borrowed(args);
            if let Some(transpose) = &self.transposes[0] {
                args.to_mut().a.codes = transpose.enqueue(stream, &args.a.codes, workspace)?;
            }
            if let Some(transpose) = &self.transposes[1] {
                args.to_mut().b.codes = transpose.enqueue(stream, &args.b.codes, workspace)?;
            }
            let rows = if let BoundSplit::Rows(rows) = &args.split { Some(rows) } else { None };
            let table = self
                .groups
                .as_ref()
                .zip(rows)
                .map(|(plan, rows)| plan.table(stream, rows, workspace));
            let table = table.transpose()?;
            let split = |work: Work| match &args.split {
                BoundSplit::Depth(parts) => work.by_depth(parts),
                _ => work.by_rows(table),
            };
            let launcher = match &self.main {
                Main::Tiled(launcher) => launcher,
                Main::Mma(product) => {
                    let (a, b) = (Activations::Fp8(&args.a), Weights::Fp8(args.b));
                    let operands = Operands { a, b, c: args.c.as_ref(), out: &args.out, rows };
                    return product.launch(stream, &operands, split(product.work()), workspace);
                }
                Main::Gemv(gemv) => return gemv.launch(stream, &args),
            };
            let mut params = launcher.params(&args, split(launcher.work()))?;
            if let Some(pass) = &self.group_descriptors {
                let codes = [&args.a.codes, &args.b.codes];
                params.group_descriptors = pass.enqueue(stream, &params, codes, workspace)?;
            }
            launcher.launch(stream, &params)
        })
    }
}
