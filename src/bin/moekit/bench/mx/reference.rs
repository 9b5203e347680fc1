//! An FP32 product on the host, which shares no code with the library's MX ops.

use moekit::bf16;
use rayon::prelude::*;

use super::inputs::Synthetic;

/// The rows of B that one task multiplies.
pub const PANEL: usize = 128;

/// More mismatches than this in one panel are no accident of rounding, and too slow to check again.
const MOST_RECHECKED: usize = 1024;

const RELATIVE_TOLERANCE: f32 = 0.1;
const ABSOLUTE_TOLERANCE: f32 = 1.0;

/// The share of all of `out` that is not close to the reference, by AITER's test's measure.
pub fn mismatched(a: &Synthetic, b: &Synthetic, out: &[bf16]) -> f64 {
    let (m, n, k) = (a.rows, b.rows, a.k);
    let a = a.values(0..m);
    let in_panel = |left: usize| {
        let width = PANEL.min(n - left);
        let (b, mut sums) = (b.values(left..left + width), vec![0f32; m * width]);
        let (row, depth, serial) = (width as isize, k as isize, gemm::Parallelism::None);
        assert!(a.len() == m * k && b.len() == width * k);
        // SAFETY: the assertion and `sums` give each matrix the size that these strides cover.
        unsafe {
            gemm::gemm(
                m,
                width,
                k,
                sums.as_mut_ptr(),
                1,
                row,
                false,
                a.as_ptr(),
                1,
                depth,
                b.as_ptr(),
                depth,
                1,
                0.0,
                1.0,
                false,
                false,
                false,
                serial,
            );
        }
        let got = |at: usize| out[at / width * n + left + at % width];
        let suspects: Vec<_> = (0..sums.len()).filter(|&at| !is_close(got(at), sums[at])).collect();
        let terms = |at: usize| (&a[at / width * k..][..k], &b[at % width * k..][..k]);
        match suspects.len() <= MOST_RECHECKED {
            true => suspects.into_iter().filter(|&at| !is_close(got(at), exact(terms(at)))).count(),
            false => suspects.len(),
        }
    };
    let wrong: usize = (0..n).into_par_iter().step_by(PANEL).map(in_panel).sum();
    wrong as f64 / out.len() as f64
}

fn is_close(got: bf16, wanted: f32) -> bool {
    let (got, wanted) = (got.to_f32(), bf16::from_f32(wanted).to_f32());
    got.is_finite() && (wanted - got).abs() <= ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * got.abs()
}

/// Where large terms cancel, it may be the FP32 reference that is wrong.
fn exact((a, b): (&[f32], &[f32])) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

#[cfg(test)]
mod tests {
    use moekit::DType;

    use super::super::inputs::{DataInit, ScaleInit};
    use super::*;

    #[test]
    fn the_second_opinion_survives_cancellation() {
        let terms = [2f32.powi(30), 8.0, -2f32.powi(30)];
        assert_eq!((terms.iter().sum(), exact((&terms, &[1.0; 3]))), (0.0, 8.0));
    }

    #[test]
    fn counts_each_wrong_output() {
        let halves = |rows| {
            Synthetic::new(DType::E4M3, [rows, 128], DataInit::Constant, ScaleInit::Constant, 0)
        };
        let (a, b, mut out) = (halves(2), halves(144), vec![bf16::from_f32(32.0); 288]);
        assert_eq!(mismatched(&a, &b, &out), 0.0);
        for (at, wrong) in [(0, 0.0), (143, f32::NAN), (287, f32::INFINITY)] {
            out[at] = bf16::from_f32(wrong);
        }
        assert_eq!(mismatched(&a, &b, &out), 3.0 / 288.0);
    }
}
