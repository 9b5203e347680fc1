//! Weight-only weights on the host, with the oracle's own reading of them.

use rand::Rng;

use crate::conformance::numbers::{E2M1, E4M3, bell, rng};
use crate::conformance::placed::{FLOATS, rounded, to_bits, values_of};
use crate::conformance::{Outcome, Rig};
use crate::format::WeightOnly;
use crate::ops::WeightFormat::{self, Bf16, Fp8Row, Int4, Nvfp4};
use crate::{DType, View, bf16};

#[derive(Clone)]
pub struct Stored {
    pub format: WeightFormat,
    /// `[matrices, n, k]`.
    pub shape: [usize; 3],
    /// The bits of each code.
    pub codes: Vec<u16>,
    /// Each is exact in `scale_type`.
    pub scales: Vec<f64>,
    pub scale_type: DType,
    pub zero_points: Option<Vec<i8>>,
    pub tensor_scales: Vec<f32>,
    pub group: usize,
}

impl Stored {
    /// Codes of 0 and scales of 1. The variant chooses among INT4's groups, scale types and zero
    /// points, and 24 in a row have every combination.
    pub fn zeros(
        format: WeightFormat,
        shape @ [matrices, n, k]: [usize; 3],
        variant: usize,
    ) -> Self {
        let (group, scale_type) = match format {
            Nvfp4 => (16, DType::E4M3),
            Int4 => ([32, 64, 128, k][variant / 2 % 4], FLOATS[variant % 3]),
            _ => (k, DType::F32),
        };
        let groups = matrices * n * k.div_ceil(group);
        Self {
            format,
            shape,
            codes: vec![0; matrices * n * k],
            scales: vec![1.0; groups],
            scale_type,
            zero_points: (format == Int4 && variant % 2 == 1).then(|| vec![0; groups]),
            tensor_scales: vec![1.0; matrices],
            group,
        }
    }

    /// With no NaN. INT4's scales have three significant bits, so that its values are exact in BF16.
    pub fn random(format: WeightFormat, shape: [usize; 3], variant: usize) -> Self {
        let (mut stored, rng) = (Self::zeros(format, shape, variant), &mut rng(variant as u64));
        stored.codes.fill_with(|| match format {
            Bf16 => bf16::from_f32(bell(rng)).to_bits(),
            Fp8Row => rng.random_range(0..0x7F) | rng.random::<u16>() & 0x80,
            _ => rng.random_range(0..16),
        });
        stored.scales.fill_with(|| match format {
            Bf16 => 1.0,
            Nvfp4 => E4M3[rng.random_range(0x28..0x50)],
            Int4 => f64::from(rng.random_range(-7..8)) / f64::from(1 << rng.random_range(3..8)),
            _ => rounded(DType::F32, rng.random_range(0.001..0.01)),
        });
        stored.zero_points.iter_mut().flatten().for_each(|zero| *zero = rng.random_range(-8..=8));
        if format == Nvfp4 {
            stored.tensor_scales.fill_with(|| rng.random_range(0.001..0.01));
        }
        stored
    }

    pub fn code_type(&self) -> DType {
        match self.format {
            Bf16 => DType::Bf16,
            Nvfp4 => DType::E2M1,
            Int4 => DType::I4,
            _ => DType::E4M3,
        }
    }

    pub fn groups(&self) -> usize {
        self.shape[2].div_ceil(self.group)
    }

    /// Where the scale of the code at `at` is.
    pub fn scale_index(&self, at: usize) -> usize {
        at / self.shape[2] * self.groups() + at % self.shape[2] / self.group
    }

    pub fn values(&self) -> Vec<f64> {
        let value = |(at, &bits): (usize, &u16)| {
            let code = match self.code_type() {
                DType::Bf16 => bf16::from_bits(bits).to_f64(),
                DType::E2M1 => E2M1[usize::from(bits)],
                DType::I4 => f64::from(bits ^ 8) - 8.0,
                _ => E4M3[usize::from(bits)],
            };
            let (group, matrix) = (self.scale_index(at), at / (self.shape[1] * self.shape[2]));
            let zero = self.zero_points.as_ref().map_or(0, |all| all[group]);
            (code - f64::from(zero)) * self.scales[group] * f64::from(self.tensor_scales[matrix])
        };
        self.codes.iter().enumerate().map(value).collect()
    }

    /// `shape` may lack the first axis.
    pub fn upload(&self, rig: &Rig, shape: &[usize]) -> Outcome<WeightOnly> {
        self.upload_with_margins(rig, shape, false)
    }

    /// Each row follows bytes of NaN, as few as its alignment allows. [`Stored::inside`] skips them.
    pub fn upload_with_margins(
        &self,
        rig: &Rig,
        shape: &[usize],
        margins: bool,
    ) -> Outcome<WeightOnly> {
        let upload = |bytes: &[u8], dtype: DType, columns: usize, margin: usize| {
            let (margin, width) = (margin * usize::from(margins), columns * dtype.bits() / 8);
            let poison = vec![0xFF; margin * dtype.bits() / 8];
            let rows: Vec<_> =
                bytes.chunks(width).flat_map(|row| [&poison, row].concat()).collect();
            let shape = [&shape[..shape.len() - 1], &[margin + columns]].concat();
            rig.stream.upload_bytes(&rows, dtype, &shape)
        };
        let codes: Vec<u8> = match self.code_type().bits() {
            4 => self.codes.chunks(2).map(|pair| (pair[0] | pair[1] << 4) as u8).collect(),
            8 => self.codes.iter().map(|&code| code as u8).collect(),
            _ => bytemuck::cast_slice(&self.codes).to_vec(),
        };
        let codes = upload(&codes, self.code_type(), self.shape[2], 128 / self.code_type().bits())?;
        let size = self.scale_type.bits() / 8;
        let bytes = |&scale| to_bits(self.scale_type, scale).to_le_bytes().into_iter().take(size);
        let scales: Vec<_> = self.scales.iter().flat_map(bytes).collect();
        let scales = upload(&scales, self.scale_type, self.groups(), 2usize.div_ceil(size))?;
        let zero_points = self.zero_points.as_ref();
        let zero_points =
            zero_points.map(|all| upload(bytemuck::cast_slice(all), DType::I8, self.groups(), 1));
        Ok(match self.format {
            Bf16 => WeightOnly::bf16(codes),
            Nvfp4 => {
                let factors = rig.stream.upload(&self.tensor_scales, &self.shape[..1])?;
                WeightOnly::nvfp4(codes, scales, factors)
            }
            Int4 => {
                WeightOnly::int4(codes, scales, self.group).zero_points(zero_points.transpose()?)
            }
            _ => WeightOnly::fp8_row(codes, scales),
        })
    }

    pub fn inside<'a>(&self, mut outer: WeightOnly<View<'a>>) -> Outcome<WeightOnly<View<'a>>> {
        let last = |view: View<'a>, columns: usize| {
            let (axis, width) = (view.shape().len() - 1, view.shape()[view.shape().len() - 1]);
            view.narrow(axis, width - columns..width)
        };
        outer.codes = last(outer.codes, self.shape[2])?;
        for part in [&mut outer.scales, &mut outer.zero_points].into_iter().flatten() {
            *part = last(*part, self.groups())?;
        }
        Ok(outer)
    }

    /// From contiguous weights of this shape, with no zero points.
    pub fn download(
        rig: &Rig,
        format: WeightFormat,
        shape: [usize; 3],
        from: WeightOnly<View<'_>>,
    ) -> Outcome<Self> {
        let mut stored = Self { group: from.group.min(shape[2]), ..Self::zeros(format, shape, 0) };
        let bytes = rig.stream.download_bytes(from.codes)?;
        stored.codes = match from.codes.dtype().bits() {
            4 => bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(u16::from).collect(),
            8 => bytes.into_iter().map(u16::from).collect(),
            _ => bytemuck::pod_collect_to_vec(&bytes),
        };
        if let Some(scales) = from.scales {
            stored.scales = values_of(scales.dtype(), &rig.stream.download_bytes(scales)?);
        }
        if let Some(factors) = from.tensor_scales {
            stored.tensor_scales = rig.stream.download(factors)?;
        }
        Ok(stored)
    }
}
