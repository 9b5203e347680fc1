//! Runs a [`Spec`] and checks every byte of its output.

use rayon::prelude::*;

use super::operands::{OnDevice, Placement, Quantized, Window};
use super::oracle::Product;
use super::spec::{Addend, Spec};
use crate::conformance::split::{Fate, Run, Split, Vectors};
use crate::conformance::{Guarded, Outcome, Rig};
use crate::ops::*;
use crate::{DType, Op, Plan, PlanOptions, ViewMut, bf16};

/// Above this many multiplications the oracle uses checksums.
const ELEMENTWISE_LIMIT: usize = 1 << 27;

#[derive(Clone)]
pub enum Kernels {
    Each,
    /// The one that these options lead to.
    Chosen(PlanOptions),
}

pub fn check(rig: &Rig, spec: &Spec, kernels: Kernels) -> Outcome {
    let trial = Trial::new(rig, spec, kernels)?;
    let &Spec { m, n, k, layout, recipe, output, .. } = spec;
    let (a, b, c) = (trial.a_device.view()?, trial.b_device.view()?, trial.c.as_ref());
    let c = c.map(Window::view).transpose()?;
    // The two kinds of operands have the same builder methods, but no trait in common.
    macro_rules! with_addend {
        ($args:expr) => {
            match (spec.addend, c) {
                (Addend::InPlace, _) => $args.accumulate(),
                (_, Some(c)) => $args.addend(c),
                _ => $args,
            }
        };
    }
    if let Some((grouping, rows)) = spec.split.grouping().zip(trial.vectors.rows()) {
        let op =
            GroupedGemm::new(grouping, spec.split.groups(), m, n, k).layout(layout).output(output);
        let op = spec.expected_rows.map_or(op, |rows| op.expected_rows(rows));
        trial.run(op, |plan, out| rig.run(plan, GroupedGemmArgs::new(a, b, rows, out)))
    } else if let Split::Depth { .. } = spec.split {
        let parts = trial.vectors.parts();
        let op = KGroupedGemm::new(spec.split.groups(), m, n, k).layout(layout).output(output);
        trial.run(op, |plan, out| {
            rig.run(plan, with_addend!(KGroupedGemmArgs::new(a, b, parts, out)))
        })
    } else {
        let op = Gemm::new(m, n, k).layout(layout).recipe(recipe).output(output);
        trial.run(op, |plan, out| rig.run(plan, with_addend!(GemmArgs::new(a, b, out))))
    }
}

struct Trial<'a> {
    rig: &'a Rig,
    spec: &'a Spec,
    kernels: Kernels,
    runs: Vec<Run>,
    a: Quantized,
    b: Quantized,
    a_device: OnDevice,
    b_device: OnDevice,
    vectors: Vectors,
    out: Placement,
    /// The addend, whether it is passed as such or copied into the output.
    c: Option<Window>,
}

/// Small integers, which both output types hold exactly.
fn addend(index: usize) -> f32 {
    (index % 251) as f32 - 125.0
}

impl<'a> Trial<'a> {
    fn new(rig: &'a Rig, spec: &'a Spec, kernels: Kernels) -> Outcome<Self> {
        let &Spec { m, n, k, layout, .. } = spec;
        let ([in_a, in_b, in_out], runs) = (spec.split.group_axes(), spec.split.runs(m));
        let mut a = Quantized::random(1, in_a, m, k, 1);
        let b = Quantized::random(
            2,
            in_b,
            n,
            k,
            if spec.recipe == ScaleRecipe::RowByRow { 1 } else { 128 },
        );
        for run in runs.iter().filter(|run| run.fate.is_idle()) {
            a.spoil(run.matrix, &run.rows);
        }
        let out = Placement {
            group_axis: in_out,
            margin: 8 * usize::from(spec.windows),
            transposed: false,
        };
        let addends = || (0..in_out.unwrap_or(1) * m * n).into_par_iter().map(addend);
        let c = match (spec.addend, spec.output) {
            (Addend::None, _) => None,
            (_, DType::F32) => {
                Some(out.upload(rig, DType::F32, &addends().collect::<Vec<_>>(), [m, n])?)
            }
            (_, dtype) => Some(out.upload(
                rig,
                dtype,
                &addends().map(bf16::from_f32).collect::<Vec<_>>(),
                [m, n],
            )?),
        };
        let a_device = a.upload(rig, spec, matches!(layout, GemmLayout::Tn | GemmLayout::Tt))?;
        let b_device = b.upload(rig, spec, matches!(layout, GemmLayout::Tn | GemmLayout::Nn))?;
        let vectors = spec.split.upload(rig)?;
        Ok(Self { rig, spec, kernels, runs, a, b, a_device, b_device, vectors, out, c })
    }

    fn run<O: Op>(&self, op: O, launch: impl Fn(&Plan<O>, ViewMut<'_>) -> Outcome) -> Outcome {
        let limit = self.spec.max_compute_units;
        let options =
            limit.map_or(PlanOptions::new(), |units| PlanOptions::new().max_compute_units(units));
        let planned = |options| self.rig.device.plan_with(op.clone(), options);
        let names = match &self.kernels {
            Kernels::Each => planned(&options)?.alternatives(),
            Kernels::Chosen(options) => vec![planned(options)?.kernel().to_owned()],
        };
        // Most kernels agree bit for bit, and an output that has passed needs no second look.
        let mut passed: Vec<Vec<u8>> = Vec::new();
        for name in names {
            let plan = self.rig.device.plan_with(op.clone(), &options.clone().kernel(&name))?;
            let mut attempt = || -> Outcome {
                let mut out = self.fresh_output()?;
                let [(row_axis, rows), (column_axis, columns)] = self.out.inner(out.view().shape());
                launch(
                    &plan,
                    out.view_mut().narrow(row_axis, rows)?.narrow(column_axis, columns)?,
                )?;
                let bytes = out.read_bytes(self.rig)?;
                if !passed.contains(&bytes) {
                    self.verify(&bytes)?;
                    passed.push(bytes);
                }
                Ok(())
            };
            attempt().map_err(|error| format!("kernel {name}: {error}"))?;
        }
        Ok(())
    }

    fn fresh_output(&self) -> Outcome<Guarded> {
        let shape = self.out.outer_shape([self.spec.m, self.spec.n]);
        let mut out = self.rig.output(self.spec.output, &shape)?;
        if let (Addend::InPlace, Some(c)) = (self.spec.addend, &self.c) {
            self.rig.stream.copy(out.view_mut(), c.whole())?;
        }
        Ok(out)
    }

    fn verify(&self, bytes: &[u8]) -> Outcome {
        let (&Spec { m, n, k, output, .. }, margin) = (self.spec, self.out.margin);
        let (size, height, width) = (output.bits() / 8, m + 2 * margin, n + 2 * margin);
        let line = |matrix, row| (matrix * height + row + margin) * width + margin;
        let element = |index: usize| match bytes[index * size..][..size] {
            [low, high] => bf16::from_le_bytes([low, high]).to_f64(),
            ref four => f64::from(bytemuck::pod_read_unaligned::<f32>(four)),
        };
        let mut written = vec![false; self.out.group_axis.unwrap_or(1) * height];
        for &Run { matrix, ref rows, fate } in &self.runs {
            rows.clone()
                .for_each(|row| written[matrix * height + row + margin] = fate != Fate::Untouched);
            let (group, depth) = match fate {
                Fate::Group(group) => (group, self.spec.depth_of(group)),
                Fate::Zeroed => (0, 0..0),
                Fate::Untouched | Fate::Unspecified => continue,
            };
            let rounding =
                if output == DType::F32 { f64::from(f32::EPSILON) * 4.0 } else { 1.0 / 256.0 };
            let product =
                Product { a: &self.a, b: &self.b, group, rows: rows.clone(), depth, rounding };
            let added = self.c.is_some();
            let observed = |row, column| {
                let before = if added { addend((matrix * m + row) * n + column) } else { 0.0 };
                (element(line(matrix, row) + column), f64::from(before))
            };
            match m * n * k <= ELEMENTWISE_LIMIT {
                true => product.check_elements(rows.clone(), &observed),
                false => product.check_sums(&observed),
            }
            .map_err(|error| format!("group {group}: {error}"))?;
        }
        let lines = bytes.par_chunks((width * size).max(1)).zip(written);
        let stray = lines.position_first(|(line, written)| {
            let inner = if written { margin * size..(margin + n) * size } else { 0..0 };
            line[..inner.start].iter().chain(&line[inner.end..]).fold(0xFF, |all, byte| all & byte)
                != 0xFF
        });
        ensure!(stray.is_none(), "line {stray:?} of the output's tensor has a stray write");
        Ok(())
    }
}
