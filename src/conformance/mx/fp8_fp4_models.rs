//! FP8 activations times FP4 weights at the sizes of real models, checked by sums.

use std::ops::Range;

use rand::{Rng, RngCore};
use rayon::prelude::*;

use super::fp8_fp4::{descriptor, family, random_activations};
use super::gemm::{BF16_ROUNDING, Sums, UNTOUCHED};
use super::{BLOCK, ONE_SCALE, Shape, code_value};
use crate::conformance::gemm::oracle::{Decode, Product};
use crate::conformance::gemm::{Spec, forward_models};
use crate::conformance::numbers::rng;
use crate::conformance::split::{Fate, Run};
use crate::conformance::{Case, Outcome, Rig};
use crate::format::{Mx, MxLayout};
use crate::ops::Fp8Fp4GemmArgs;
use crate::{DType, bf16};

/// The idle rows after a group that are read back. A masked output has gigabytes of them.
const IDLE_ROWS: usize = 256;

pub fn cases() -> impl Iterator<Item = Case> {
    Sums::ALL.into_iter().flat_map(|sums| {
        forward_models().into_iter().map(move |(name, spec)| {
            Case::model_sized(format!("{}::{name}", family(sums)), move |rig| {
                check(rig, &spec, sums)
            })
        })
    })
}

/// Plain MXFP4, as it is stored.
struct Weights {
    shape: Shape,
    codes: Vec<u8>,
    scales: Vec<u8>,
}

impl Weights {
    fn random(shape: Shape) -> Self {
        const ROWS: usize = 64;
        let (mut codes, mut scales) =
            (vec![0; shape.elements() / 2], vec![0; shape.elements() / BLOCK]);
        let scale_chunks = scales.par_chunks_mut(ROWS * shape.k / BLOCK);
        let chunks = codes.par_chunks_mut(ROWS * shape.k / 2).zip(scale_chunks);
        chunks.enumerate().for_each(|(index, (codes, scales))| {
            let mut rng = rng(index as u64);
            rng.fill_bytes(codes);
            scales.fill_with(|| rng.random_range(ONE_SCALE - 1..=ONE_SCALE + 1));
        });
        Self { shape, codes, scales }
    }

    fn upload(&self, Rig { stream, .. }: &Rig) -> Outcome<Mx> {
        let (layout, axes) = (MxLayout::RowMajor, self.shape.axes());
        let scales = stream.upload_bytes(&self.scales, DType::E8M0, &layout.scale_shape(&axes))?;
        Ok(Mx::new(stream.upload_bytes(&self.codes, DType::E2M1, &axes)?, scales, layout))
    }
}

impl Decode for Weights {
    fn rows(&self) -> usize {
        self.shape.rows
    }

    fn decode(&self, group: usize, row: usize, depth: &Range<usize>) -> Vec<f64> {
        let table: [f64; 16] = std::array::from_fn(|code| code_value(DType::E2M1, code as u8));
        let first = (group * self.shape.rows + row) * self.shape.k + depth.start;
        let blocks = self.codes[first / 2..].chunks(BLOCK / 2).zip(&self.scales[first / BLOCK..]);
        let mut values = vec![0.0; depth.len()];
        for (values, (bytes, &scale)) in values.chunks_mut(BLOCK).zip(blocks) {
            let scale = 2f64.powi(i32::from(scale) - i32::from(ONE_SCALE));
            for (pair, byte) in values.as_chunks_mut().0.iter_mut().zip(bytes) {
                *pair = [byte & 15, byte >> 4].map(|code| table[usize::from(code)] * scale);
            }
        }
        values
    }
}

fn check(rig: &Rig, spec: &Spec, sums: Sums) -> Outcome {
    let (&Spec { m, n, k, .. }, [_, in_b, in_out]) = (spec, spec.split.group_axes());
    let (a, b) = (random_activations(spec), Weights::random(Shape { matrices: in_b, rows: n, k }));
    let (a_device, b_device) = (a.upload(rig, spec, false)?, b.upload(rig)?);
    let vectors = spec.split.upload(rig)?;
    let mut out = rig.output(DType::Bf16, &Shape { matrices: in_out, rows: m, k: n }.axes())?;
    let args = Fp8Fp4GemmArgs::new(a_device.view()?, b_device.view(), out.view_mut());
    let args = vectors.rows().into_iter().fold(args, Fp8Fp4GemmArgs::rows);
    rig.run(&rig.device.plan(descriptor(spec, sums))?, args)?;
    out.check_guards(rig)?;

    let out = out.view().reinterpret(DType::Bf16, &[in_out.unwrap_or(1) * m, n])?;
    for Run { matrix, rows, fate } in spec.split.runs(m) {
        let first = matrix * m + rows.start;
        let count = if fate.is_idle() { rows.len().min(IDLE_ROWS) } else { rows.len() };
        let got: Vec<bf16> = rig.stream.download(out.narrow(0, first..first + count)?)?;
        let Fate::Group(group) = fate else {
            let bits = if fate == Fate::Zeroed { 0 } else { UNTOUCHED };
            ensure!(got.iter().all(|got| got.to_bits() == bits), "rows {rows:?} are not {fate:?}");
            continue;
        };
        let observed =
            |row: usize, column: usize| (got[(row - rows.start) * n + column].to_f64(), 0.0);
        let (rows, rounding) = (rows.clone(), BF16_ROUNDING);
        let product = Product { a: &a, b: &b, group, rows, depth: 0..k, rounding };
        product.check_sums(&observed).map_err(|error| format!("group {group}: {error}"))?;
    }
    Ok(())
}
