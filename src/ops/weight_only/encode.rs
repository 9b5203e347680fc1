//! Rounding floats to a weight-only format. It is done once, when weights load, and so on the host.

use half::bf16;

use super::Encoding;
use crate::format::mx_block::e2m1_code;
use crate::format::{Fp8Scales, INT4_GROUP, NVFP4_GROUP, WeightOnly, e4m3};
use crate::ops::batch::Batch;
use crate::ops::{WriteSlice, WriteSliceArgs};
use crate::{DType, Result, Stream, Tensor, View};

const E2M1_MAX: f32 = 6.0;

/// The values that are on the host at once.
const BAND: usize = 1 << 22;

/// The largest magnitude, or NaN if a value is not finite.
pub(crate) fn largest(values: &[f32]) -> f32 {
    let bits = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    Some(f32::from_bits(bits)).filter(|largest| largest.is_finite()).unwrap_or(f32::NAN)
}

/// NVFP4's factor for a matrix, under which its largest finite magnitude has the largest code and scale.
pub(crate) fn tensor_scale(largest_finite: f32) -> f32 {
    // Under this, the smallest scale times the factor is still a normal number.
    (largest_finite / (E2M1_MAX * e4m3::MAX)).max(512.0 * f32::MIN_POSITIVE)
}

impl Encoding {
    /// The type of the scales that [`Encoding::encode`] writes, and the codes under each.
    pub fn encoded_scales(self, k: usize) -> Option<(DType, usize)> {
        match self {
            Self::Bf16 => None,
            Self::Fp8Row => Some((DType::F32, k)),
            Self::Nvfp4 => Some((DType::E4M3, NVFP4_GROUP)),
            Self::Int4 => Some((DType::Bf16, INT4_GROUP)),
        }
    }

    /// Returns the bytes of the codes and of the scales of whole rows of `k` values. A value that is
    /// not finite makes its scale NaN. Only NVFP4 reads `tensor_scale`.
    pub fn encode(self, values: &[f32], k: usize, tensor_scale: f32) -> [Vec<u8>; 2] {
        let (mut codes, mut scales) = (Vec::new(), Vec::new());
        let group = self.encoded_scales(k).map_or(k, |(_, group)| group);
        for values in values.chunks(group) {
            let pairs = values.as_chunks().0.iter();
            match self {
                Self::Bf16 => {
                    codes.extend(values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()));
                }
                Self::Fp8Row => {
                    let scale = Fp8Scales::F32.for_block(largest(values).to_bits());
                    codes.extend(values.iter().map(|x| e4m3::encode(x / scale)));
                    scales.extend(scale.to_le_bytes());
                }
                Self::Nvfp4 => {
                    let code = e4m3::encode(largest(values) / E2M1_MAX / tensor_scale);
                    let scale = e4m3::values()[usize::from(code)] * tensor_scale;
                    let round = |x| if scale > 0.0 { e2m1_code(x / scale) } else { 0 };
                    codes.extend(pairs.map(|&[low, high]| round(low) | round(high) << 4));
                    scales.push(code);
                }
                Self::Int4 => {
                    // The codes' range is 15 steps, which compressed-tensors spreads likewise.
                    let scale = bf16::from_f32(largest(values) / 7.5);
                    let steps = |x: f32| (x / scale.to_f32()).round_ties_even().clamp(-8.0, 7.0);
                    let round = |x| steps(x) as i8 as u8 & 0xF;
                    codes.extend(pairs.map(|&[low, high]| round(low) | round(high) << 4));
                    scales.extend(scale.to_le_bytes());
                }
            }
        }
        [codes, scales]
    }

    /// Encodes `x`, which holds floats of this `shape`, with rows of whole groups.
    pub fn quantize(self, stream: &Stream, x: View<'_>, shape: Batch) -> Result<WeightOnly> {
        let Batch { rows, columns: k, .. } = shape;
        let x = View { operand: x.operand.with_rank(3), ..x };
        let (mut codes, mut scales, mut factors) = (Vec::new(), Vec::new(), Vec::new());
        for matrix in 0..shape.count() {
            let bands = || {
                let band = move |row| {
                    let end = rows.min(row + BAND.div_ceil(k));
                    floats(stream, x.narrow(0, matrix..matrix + 1)?.narrow(1, row..end)?)
                };
                (0..rows).step_by(BAND.div_ceil(k)).map(band)
            };
            let mut most = 0.0f32;
            if self == Self::Nvfp4 {
                for band in bands() {
                    let finite = band?.into_iter().filter(|value| value.is_finite());
                    most = finite.fold(most, |most, value| most.max(value.abs()));
                }
            }
            factors.push(tensor_scale(most));
            for band in bands() {
                let [more_codes, more_scales] = self.encode(&band?, k, factors[matrix]);
                codes.extend(more_codes);
                scales.extend(more_scales);
            }
        }
        let upload = |bytes: &[u8], dtype, columns| -> Result<Tensor> {
            stream.upload_bytes(bytes, dtype, shape.given(&[shape.count(), rows, columns]))
        };
        let codes = upload(&codes, self.codes(), k)?;
        let Some((dtype, group)) = self.encoded_scales(k) else {
            return Ok(WeightOnly::bf16(codes));
        };
        let factors = (self == Self::Nvfp4).then(|| stream.upload(&factors, &[factors.len()]));
        Ok(WeightOnly {
            tensor_scales: factors.transpose()?,
            ..WeightOnly::int4(codes, upload(&scales, dtype, k / group)?, group)
        })
    }
}

/// The values of a view with any strides.
fn floats(stream: &Stream, x: View<'_>) -> Result<Vec<f32>> {
    let mut dense = stream.zeros(x.dtype(), x.shape())?;
    let whole: Vec<_> = x.shape().iter().map(|&size| 0..size).collect();
    let copy = stream.device().plan(WriteSlice::new(x.dtype(), x.shape(), &whole))?;
    copy.run(stream, WriteSliceArgs::new(dense.view_mut(), x), None)?;
    Ok(match x.dtype() {
        DType::Bf16 => stream.download(dense.view())?.into_iter().map(bf16::to_f32).collect(),
        DType::F16 => stream.download(dense.view())?.into_iter().map(half::f16::to_f32).collect(),
        _ => stream.download(dense.view())?,
    })
}
