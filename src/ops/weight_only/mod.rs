//! The formats whose weights multiply BF16 activations: their checks, their GEMM and their encoder.

pub(crate) mod encode;
pub(crate) mod gemm;

use super::batch::{Batch, FLOATS};
use super::check_dtype;
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::format::{INT4_GROUP, NVFP4_GROUP, WeightOnly};
use crate::tensor::Operand;
use crate::{DType, Error, Result, View};

/// Of rows of codes, in bytes.
const ALIGNMENT: usize = 16;

/// One of the formats of [`WeightOnly`] weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Encoding {
    Bf16,
    Fp8Row,
    Nvfp4,
    Int4,
}

impl Encoding {
    pub const fn codes(self) -> DType {
        match self {
            Self::Bf16 => DType::Bf16,
            Self::Fp8Row => DType::E4M3,
            Self::Nvfp4 => DType::E2M1,
            Self::Int4 => DType::I4,
        }
    }

    /// Rows of codes are whole runs of 16 bytes, and kernels take at least 16 of `k` at once.
    pub fn k_multiple(self) -> usize {
        (8 * ALIGNMENT / self.codes().bits()).max(16)
    }

    /// The codes and scales of one row. INT4 is taken to have its smallest groups, and BF16 scales.
    pub fn row_bytes(self, k: usize) -> usize {
        let scales = match self {
            Self::Bf16 => 0,
            Self::Fp8Row => DType::F32.bytes(1),
            Self::Nvfp4 => k / NVFP4_GROUP,
            Self::Int4 => DType::Bf16.bytes(k / INT4_GROUP),
        };
        self.codes().bytes(k) + scales
    }

    /// The types that scales may have, and the bytes that their rows are aligned to at least.
    fn scales(self) -> Option<(&'static [DType], usize)> {
        match self {
            Self::Bf16 => None,
            Self::Fp8Row => Some((&[DType::F32], 1)),
            Self::Nvfp4 => Some((&[DType::E4M3], 2)),
            Self::Int4 => Some((FLOATS, 1)),
        }
    }

    fn check_group(
        self,
        op: &'static str,
        name: &'static str,
        group: usize,
        k: usize,
    ) -> Result<()> {
        let (valid, rule) = match self {
            Self::Bf16 | Self::Fp8Row => (group >= k, "be at least `k`"),
            Self::Nvfp4 => (group == NVFP4_GROUP, "be 16"),
            Self::Int4 => (
                group >= k.max(1) || group >= INT4_GROUP && group.is_power_of_two(),
                "be a power of two from 32 up, or at least `k`",
            ),
        };
        require!(valid, op, format_args!("{name}.group"), "{rule}", group);
        Ok(())
    }

    /// Checks weights whose values have this `shape`.
    pub fn bind(
        self,
        name: &'static str,
        given: WeightOnly<View<'_>>,
        shape: Batch,
        binder: &mut Binder<'_>,
    ) -> Result<WeightOnly<Operand>> {
        let (op, WeightOnly { codes, scales, zero_points, tensor_scales, group }) =
            (binder.op, given);
        let all = shape.shape();
        let expected = Expected::rows(self.codes(), shape.given(&all), ALIGNMENT);
        let codes = binder.read(format_args!("{name}.codes"), codes, expected)?;
        self.check_group(op, name, group, shape.columns)?;
        let groups = [shape.count(), shape.rows, shape.columns.div_ceil(group.max(1))];
        let (groups, matrices) = (shape.given(&groups), [shape.count()]);

        let scale_rows = self.scales().map(|(types, alignment)| -> Result<_> {
            let dtype = scales.map_or(types[0], |scales| scales.dtype());
            check_dtype(op, format_args!("{name}.scales"), dtype, types)?;
            Ok(Expected::rows(dtype, groups, alignment.max(dtype.bytes(1))))
        });
        let zero_rows = Expected::rows(DType::I8, groups, 1);
        let zero_rows = (self == Self::Int4 && zero_points.is_some()).then_some(zero_rows);
        let factors = (self == Self::Nvfp4).then_some(Expected::dense(DType::F32, &matrices));
        let mut read = |part, view: Option<View<'_>>, expected: Option<Expected<'_>>| {
            let name = format_args!("{name}.{part}");
            match (view, expected) {
                (None, None) => Ok(None),
                (Some(view), Some(expected)) => binder.read(name, view, expected).map(Some),
                (None, Some(_)) => Err(Error::invalid(op, name, "be given in this format", view)),
                (Some(_), None) => Err(Error::invalid(op, name, "be absent in this format", view)),
            }
        };
        Ok(WeightOnly {
            codes,
            scales: read("scales", scales, scale_rows.transpose()?)?,
            zero_points: read("zero_points", zero_points, zero_rows)?,
            tensor_scales: read("tensor_scales", tensor_scales, factors)?,
            group,
        })
    }
}
