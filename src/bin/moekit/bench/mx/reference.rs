//! An FP32 product on the host, which shares no code with the library's MX ops.

use moekit::bf16;
use rayon::prelude::*;

use super::inputs::Synthetic;

/// The rows of B that one task multiplies.
pub const PANEL: usize = 128;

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
        let is_close = |at: &usize| {
            let got = out[at / width * n + left + at % width].to_f32();
            let error = (bf16::from_f32(sums[*at]).to_f32() - got).abs();
            got.is_finite() && error <= ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * got.abs()
        };
        sums.len() - (0..sums.len()).filter(is_close).count()
    };
    let wrong: usize = (0..n).into_par_iter().step_by(PANEL).map(in_panel).sum();
    wrong as f64 / out.len() as f64
}

#[cfg(test)]
mod tests {
    use moekit::DType;

    use super::super::inputs::{DataInit, ScaleInit};
    use super::*;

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
