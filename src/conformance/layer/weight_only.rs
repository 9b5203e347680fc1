//! A model's matrices in the weight-only formats, with the same values.

use super::model::Matrices;
use crate::DType;
use crate::conformance::numbers::{E2M1, E4M3};
use crate::conformance::placed::to_bits;
use crate::conformance::weight_only::Stored;
use crate::ops::WeightFormat::{Bf16, Int4, Nvfp4};

/// The model's scales are powers of two. A 4-bit format has no code for NaN, which becomes its scale.
pub fn stored(matrices: &Matrices) -> Stored {
    let (format, shape @ [_, n, k]) = (matrices.format, matrices.shape);
    // Groups that lie within the model's blocks, and scales with the range of its FP32 ones.
    let variant = [0, 3, 5, 8, 9, 20][(n + 2 * k) / 32 % 6];
    let mut stored = Stored::zeros(format, shape, variant);
    let (across, down) = (k.div_ceil(128), n.div_ceil(128));
    let least = |scales: &[f32]| scales.iter().copied().fold(f32::INFINITY, f32::min);
    for row in 0..shape[0] * n {
        let of_matrix = &matrices.scales[row / n * down * across..][..down * across];
        let of_row = &of_matrix[row % n / 128 * across..][..across];
        if format == Nvfp4 && row % n == 0 {
            stored.tensor_scales[row / n] = least(of_matrix) * 8.0;
        }
        let (factor, row_scale) = (stored.tensor_scales[row / n], f64::from(least(of_row)));
        for (column, value) in matrices.row(row).enumerate() {
            let at = row * k + column;
            let (group, code) = (stored.scale_index(at), E4M3[usize::from(matrices.codes[at])]);
            let scale = if code.is_nan() { code } else { f64::from(of_row[column / 128] / factor) };
            stored.codes[at] = match format {
                Bf16 => to_bits(DType::Bf16, value) as u16,
                Nvfp4 => E2M1.iter().position(|&known| known == code).unwrap_or(0) as u16,
                Int4 => {
                    let zero = stored.zero_points.as_mut().map_or(0, |all| {
                        all[group] = (group % 7) as i8 - 3;
                        all[group]
                    });
                    (code as i8 + zero) as u16 & 15
                }
                _ => to_bits(DType::E4M3, value / row_scale) as u16,
            };
            match format {
                Bf16 => {}
                Nvfp4 | Int4 if stored.scales[group].is_nan() => {}
                Nvfp4 | Int4 => stored.scales[group] = scale,
                _ => stored.scales[group] = row_scale,
            }
        }
    }
    stored
}
