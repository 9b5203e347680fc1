//! Operands as `f64` on the host, placed on the device with poison around every row.

use rand::rngs::SmallRng;

use super::numbers::{E4M3, bell};
use super::{Guarded, Outcome, Rig};
use crate::{DType, View, ViewMut, bf16, f16};

pub const FLOATS: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];

/// What an element reads as if it still holds the poison. It is a NaN that no conversion makes.
pub const UNTOUCHED: f64 = f64::from_bits(u64::MAX);

pub fn is_untouched(value: f64) -> bool {
    value.to_bits() == UNTOUCHED.to_bits()
}

/// The elements before and after each row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Margins(pub usize, pub usize);

impl Margins {
    pub const NONE: Self = Self(0, 0);
    pub const ALIGNED: Self = Self(16, 32);
    pub const ODD: Self = Self(1, 2);
    pub const ALL: [Self; 3] = [Self::NONE, Self::ALIGNED, Self::ODD];
}

pub struct Placed {
    memory: Guarded,
    columns: usize,
    margins: Margins,
}

impl Placed {
    pub fn output(rig: &Rig, dtype: DType, shape: &[usize], margins: Margins) -> Outcome<Self> {
        let (&columns, outer) = shape.split_last().ok_or("no axes")?;
        let memory = rig.output(dtype, &[outer, &[margins.0 + columns + margins.1]].concat())?;
        Ok(Self { memory, columns, margins })
    }

    /// `values` are exact in `dtype`, or [`UNTOUCHED`].
    pub fn input(
        rig: &Rig,
        values: &[f64],
        dtype: DType,
        shape: &[usize],
        margins: Margins,
    ) -> Outcome<Self> {
        let mut placed = Self::output(rig, dtype, shape, margins)?;
        let size = dtype.bits() / 8;
        let mut bytes = vec![0xFF; placed.memory.view().shape().iter().product::<usize>() * size];
        let rows = bytes.chunks_mut((placed.row_stride() * size).max(1));
        for (row, values) in rows.zip(values.chunks(placed.columns.max(1))) {
            for (element, &value) in row.chunks_mut(size).skip(margins.0).zip(values) {
                element.copy_from_slice(&to_bits(dtype, value).to_le_bytes()[..size]);
            }
        }
        rig.stream.write_bytes(placed.memory.view_mut(), &bytes)?;
        Ok(placed)
    }

    pub fn view(&self) -> View<'_> {
        let (whole, start) = (self.memory.view(), self.margins.0);
        whole.narrow(whole.shape().len() - 1, start..start + self.columns).expect("within a row")
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let (axis, start) = (self.memory.view().shape().len() - 1, self.margins.0);
        self.memory.view_mut().narrow(axis, start..start + self.columns).expect("within a row")
    }

    /// Checks the guards and the margins, and downloads the rest.
    pub fn read(&self, rig: &Rig) -> Outcome<Vec<f64>> {
        let all = values_of(self.memory.view().dtype(), &self.memory.read_bytes(rig)?);
        let mut values = Vec::new();
        for row in all.chunks(self.row_stride().max(1)) {
            let (before, rest) = row.split_at(self.margins.0);
            let (inside, after) = rest.split_at(self.columns);
            let clean = before.iter().chain(after).all(|&value| is_untouched(value));
            ensure!(clean, "the gap between rows of {:?} was written", self.view());
            values.extend(inside);
        }
        Ok(values)
    }

    fn row_stride(&self) -> usize {
        self.margins.0 + self.columns + self.margins.1
    }
}

pub fn to_bits(dtype: DType, value: f64) -> u32 {
    match dtype {
        _ if is_untouched(value) => u32::MAX,
        DType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::E4M3 => nearest_e4m3(value).into(),
        _ => (value as f32).to_bits(),
    }
}

fn from_bits(dtype: DType, bits: u32) -> f64 {
    match dtype {
        DType::Bf16 => bf16::from_bits(bits as u16).to_f64(),
        DType::F16 => f16::from_bits(bits as u16).to_f64(),
        DType::E4M3 => E4M3[bits as usize],
        _ => f32::from_bits(bits).into(),
    }
}

pub fn values_of(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    let value = |element: &[u8]| match element.iter().all(|&byte| byte == 0xFF) {
        true => UNTOUCHED,
        false => from_bits(dtype, element.iter().rfold(0, |bits, &b| bits << 8 | u32::from(b))),
    };
    bytes.chunks(dtype.bits() / 8).map(value).collect()
}

/// By a search of the table of values, with ties to the even code.
fn nearest_e4m3(value: f64) -> u8 {
    if value.is_nan() {
        return 0x7F;
    }
    let above = E4M3[..0x7E].partition_point(|&known| known < value.abs());
    let below = above.saturating_sub(1);
    let (up, down) = (E4M3[above] - value.abs(), value.abs() - E4M3[below]);
    let code = if up < down || (up == down && above % 2 == 0) { above } else { below };
    code as u8 | u8::from(value.is_sign_negative()) << 7
}

/// Rounds to FP32, and then to `dtype`.
pub fn rounded(dtype: DType, value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { from_bits(dtype, to_bits(dtype, value)) }
}

/// Roughly normal values that are exact in `dtype`.
pub fn random(rng: &mut SmallRng, dtype: DType, len: usize, deviation: f64) -> Vec<f64> {
    (0..len).map(|_| rounded(dtype, f64::from(bell(rng)) * deviation)).collect()
}

/// Whether `got` is the rounding to `dtype` of some number within `slack` of `exact`.
pub fn rounds_from(dtype: DType, got: f64, exact: f64, slack: f64) -> bool {
    match exact {
        _ if is_untouched(exact) || is_untouched(got) => got.to_bits() == exact.to_bits(),
        _ if exact.is_nan() => got.is_nan(),
        _ if exact.is_infinite() => got == exact,
        _ => (rounded(dtype, exact - slack)..=rounded(dtype, exact + slack)).contains(&got),
    }
}

/// Checks for equal bits, but takes any written NaN for another.
pub fn expect_same(name: &str, got: &[f64], expected: &[f64]) -> Outcome {
    ensure!(got.len() == expected.len(), "{name}: {} values, not {}", got.len(), expected.len());
    let written_nan = |value: f64| value.is_nan() && !is_untouched(value);
    for (index, (&got, &expected)) in got.iter().zip(expected).enumerate() {
        let same = got.to_bits() == expected.to_bits() || written_nan(got) && written_nan(expected);
        ensure!(same, "{name}[{index}] is {}, not {}", shown(got), shown(expected));
    }
    Ok(())
}

pub fn shown(value: f64) -> String {
    if is_untouched(value) { "untouched".to_owned() } else { format!("{value:e}") }
}

/// Ids or counts, and the width to pass them in.
#[derive(Clone, Debug)]
pub struct Integers(pub DType, pub Vec<i64>);

impl Integers {
    pub fn i32(values: impl IntoIterator<Item = i32>) -> Self {
        Self(DType::I32, values.into_iter().map(i64::from).collect())
    }

    pub fn i64(values: impl IntoIterator<Item = i64>) -> Self {
        Self(DType::I64, values.into_iter().collect())
    }

    pub fn upload(&self, rig: &Rig, shape: &[usize]) -> Outcome<crate::Tensor> {
        let narrowed: Vec<_> = self.1.iter().map(|&value| value as i32).collect();
        Ok(match self.0 {
            DType::I64 => rig.stream.upload(&self.1, shape)?,
            _ => rig.stream.upload(&narrowed, shape)?,
        })
    }

    /// The value at `position`, if it is in `0..bound`.
    pub fn below(&self, position: usize, bound: usize) -> Option<usize> {
        usize::try_from(self.1[position]).ok().filter(|&value| value < bound)
    }
}

/// The shape of a row-wise op, and which of its rows are in use.
#[derive(Clone, Debug)]
pub struct Rows {
    pub matrices: Option<usize>,
    pub rows: usize,
    pub columns: usize,
    pub counts: Option<Integers>,
}

impl Rows {
    pub fn matrix(rows: usize, columns: usize) -> Self {
        Self { matrices: None, rows, columns, counts: None }
    }

    pub fn masked(counts: Integers, rows: usize, columns: usize) -> Self {
        Self { matrices: Some(counts.1.len()), rows, columns, counts: Some(counts) }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.matrices.into_iter().chain([self.rows, self.columns]).collect()
    }

    pub fn all_rows(&self) -> usize {
        self.matrices.unwrap_or(1) * self.rows
    }

    /// `row` counts through all matrices.
    pub fn is_valid(&self, row: usize) -> bool {
        let count = |counts: &Integers| counts.1[row / self.rows];
        self.counts.as_ref().is_none_or(|counts| ((row % self.rows) as i64) < count(counts))
    }

    /// Poisons the rows that are not in use.
    pub fn mask(&self, values: &mut [f64]) {
        let rows = values.chunks_mut((values.len() / self.all_rows().max(1)).max(1));
        rows.enumerate()
            .filter(|(row, _)| !self.is_valid(*row))
            .for_each(|(_, r)| r.fill(UNTOUCHED));
    }

    pub fn upload_counts(&self, rig: &Rig) -> Outcome<Option<crate::Tensor>> {
        self.counts.as_ref().map(|counts| counts.upload(rig, &[counts.1.len()])).transpose()
    }
}

/// Counts that no caller should pass, among some that are fine, for more matrices than a wave has lanes.
pub fn garbage_counts() -> Integers {
    let values = [3, -1, i64::MAX, 0, 1 << 32, i64::MIN, (1 << 32) + 1, 1, -(1 << 32) + 2, 0];
    Integers::i64(
        (0..70).map(|matrix| if (20..64).contains(&matrix) { 0 } else { values[matrix % 10] }),
    )
}

/// A matrix of `rows` rows that goes through those of a contiguous one again and again.
pub fn repeated(rig: &Rig, pattern: View<'_>, rows: usize) -> Outcome<crate::Tensor> {
    let (period, columns) = (pattern.shape()[0], pattern.shape()[1]);
    let mut matrix = rig.stream.zeros(pattern.dtype(), &[rows, columns])?;
    for start in (0..rows).step_by(period) {
        let count = period.min(rows - start);
        rig.stream.copy(
            matrix.view_mut().narrow(0, start..start + count)?,
            pattern.narrow(0, 0..count)?,
        )?;
    }
    Ok(matrix)
}

/// Checks each row of a large contiguous matrix against the bytes that `expected` has for it.
pub fn expect_rows<'a>(
    rig: &Rig,
    matrix: View<'_>,
    expected: impl Fn(usize) -> &'a [u8],
) -> Outcome {
    const ROWS_AT_ONCE: usize = 1024;
    let rows = matrix.shape()[0];
    for start in (0..rows).step_by(ROWS_AT_ONCE) {
        let part = start..rows.min(start + ROWS_AT_ONCE);
        let bytes = rig.stream.download_bytes(matrix.narrow(0, part.clone())?)?;
        for (got, row) in bytes.chunks(bytes.len() / part.len()).zip(part) {
            ensure!(got == expected(row), "row {row} of {matrix:?} is wrong");
        }
    }
    Ok(())
}
