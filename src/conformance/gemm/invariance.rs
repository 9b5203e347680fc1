//! With `batch_invariant`, a row's bits depend neither on its place, its neighbours and their
//! number, nor on the kernel.

use super::Spec;
use super::operands::Quantized;
use crate::conformance::{Case, Outcome, Rig};
use crate::ops::{Gemm, GemmArgs};
use crate::{DType, PlanOptions};

pub fn cases() -> Vec<Case> {
    vec![
        Case::small("gemm::batch_invariance", |rig| check(rig, 400, 1296, &[1, 17, 33, 129])),
        Case::model_sized("gemm::batch_invariance_at_scale", |rig| {
            check(rig, 4096, 7168, &[1, 31, 32, 33, 129, 4096])
        }),
    ]
}

/// The output is FP32, so that no rounding hides a change in the order of a sum.
fn check(rig: &Rig, n: usize, k: usize, sizes: &[usize]) -> Outcome {
    let (spec, options) = (Spec::dense(1, n, k), PlanOptions::new().batch_invariant(true));
    let b = Quantized::random(2, None, n, k, 128).upload(rig, &spec, false)?;
    let (row, mut alone) = (Quantized::random(3, None, 1, k, 1), None);
    for &m in sizes {
        let (mut a, places) = (Quantized::random(1, None, m, k, 1), [0, m / 2, m - 1]);
        a.scales.iter_mut().for_each(|scale| *scale *= 1000.0);
        for place in places {
            a.codes[place * k..][..k].copy_from_slice(&row.codes);
            a.scales[place * row.scales.len()..][..row.scales.len()].copy_from_slice(&row.scales);
        }
        let a = a.upload(rig, &spec, false)?;
        rig.each_kernel_with(Gemm::new(m, n, k).output(DType::F32), &options, |plan| {
            let mut out = rig.output(DType::F32, &[m, n])?;
            rig.run(plan, GemmArgs::new(a.view()?, b.view()?, out.view_mut()))?;
            places.into_iter().try_for_each(|place| {
                let got = rig.stream.download::<f32>(out.view().narrow(0, place..place + 1)?)?;
                ensure!(got == *alone.get_or_insert(got.clone()), "row {place} of {m} changed");
                Ok(())
            })
        })?;
    }
    Ok(())
}
