//! One weight matrix as a checkpoint stores it: float values, or codes with a grid of scales.

use std::ops::{Deref, Range};
use std::sync::Arc;

use memmap2::Mmap;

use super::file::StoredTensor;
use super::finite;
use super::floats::{dtype_of, to_floats};
use super::int4::{self, Packing};
use super::stack::{Codes, Stack};
use super::storage::{Scales, Storage, grid};
use crate::format::e4m3;
use crate::format::mx_block::e2m1_pairs;
use crate::{Error, Result};

/// Rows `first`, `first + step` and so on of one matrix of a [`Stack`].
#[derive(Clone, Debug)]
pub(super) struct Matrix {
    stack: Arc<Stack>,
    index: usize,
    first: usize,
    step: usize,
    rows: usize,
}

impl Matrix {
    pub fn new(stack: &Arc<Stack>, index: usize) -> Self {
        Self { stack: Arc::clone(stack), index, first: 0, step: 1, rows: stack.extent[0] }
    }

    pub fn extent(&self) -> [usize; 2] {
        [self.rows, self.stack.extent[1]]
    }

    pub fn codes(&self) -> Codes {
        self.stack.codes
    }

    pub fn tensor(&self) -> &StoredTensor {
        &self.stack.values
    }

    /// The size of its codes or values in the file.
    pub fn stored_bytes(&self) -> u64 {
        (self.rows * self.row_bytes()) as u64
    }

    fn row_bytes(&self) -> usize {
        self.codes().dtype().bytes(self.stack.extent[1])
    }

    pub fn narrow(&self, rows: Range<usize>) -> Self {
        Self { first: self.first + rows.start * self.step, rows: rows.len(), ..self.clone() }
    }

    /// Its even rows, and its odd rows.
    pub fn deinterleave(&self) -> [Self; 2] {
        let (step, rows) = (2 * self.step, self.rows / 2);
        [0, self.step].map(|skip| Self { first: self.first + skip, step, rows, ..self.clone() })
    }

    pub fn storage(&self) -> Storage {
        let scales = self.stack.scales.as_ref().map(|&(ref tensor, block)| Scales {
            block,
            dtype: dtype_of(tensor.dtype),
            zero_points: self.stack.zero_points.is_some(),
        });
        let Self { first, step, .. } = *self;
        Storage { codes: self.codes().dtype(), scales, extent: self.stack.extent, first, step }
    }

    /// Its codes or values, dense and row-major. They are all finite, and INT4 is signed.
    pub fn bytes(&self) -> Result<Bytes> {
        let bytes = self.unchecked_bytes()?;
        let fault = match self.codes() {
            Codes::Float(dtype) => finite::in_floats(dtype, &bytes),
            Codes::E4M3 => finite::in_e4m3(&bytes),
            Codes::E2M1 => None,
            Codes::Int4(_) => {
                let mut codes = bytes.to_vec();
                int4::flip_signs(&mut codes);
                return Ok(Bytes::Owned(codes));
            }
        };
        fault.map_or(Ok(bytes), |(at, value)| Err(self.not_finite("holds", at, value)))
    }

    /// `at` counts the elements of these rows.
    pub fn not_finite(&self, verb: &str, at: usize, value: f32) -> Error {
        let columns = self.extent()[1];
        let place = [self.first + at / columns * self.step, at % columns];
        self.refusal(self.tensor(), verb, place, value)
    }

    fn refusal(&self, tensor: &StoredTensor, verb: &str, place: [usize; 2], value: f32) -> Error {
        let [output, input] = place;
        let stacked = self.tensor().shape.len() > 2;
        let expert = if stacked { format!(" of expert {}", self.index) } else { String::new() };
        tensor.problem(format!("{verb} {value} for output {output} and input {input}{expert}"))
    }

    fn unchecked_bytes(&self) -> Result<Bytes> {
        let (all_rows, row_bytes) = (self.stack.extent[0], self.row_bytes());
        let start = self.index * all_rows * row_bytes;
        if self.step == 1 && !self.stack.transposed {
            let start = start + self.first * row_bytes;
            return Ok(Bytes::Mapped(self.tensor().map(start..start + self.rows * row_bytes)?));
        }
        let whole = self.tensor().map(start..start + all_rows * row_bytes)?;
        let mut dense = Vec::with_capacity(self.rows * row_bytes);
        if self.stack.transposed {
            dense.resize(self.rows * row_bytes, 0);
            match self.codes() {
                Codes::Int4(Packing::Awq) => self.in_strips(&mut dense, |row, bytes, to| {
                    int4::gather_awq(&whole, all_rows, row, bytes, to);
                }),
                Codes::E4M3 | Codes::E2M1 => self.transpose::<1>(&whole, &mut dense),
                Codes::Float(dtype) if dtype.bitsize() == 16 => {
                    self.transpose::<2>(&whole, &mut dense);
                }
                Codes::Float(_) | Codes::Int4(_) => self.transpose::<4>(&whole, &mut dense),
            }
        } else {
            let rows = self.stored_rows();
            rows.for_each(|row| dense.extend_from_slice(&whole[row * row_bytes..][..row_bytes]));
        }
        Ok(Bytes::Owned(dense))
    }

    fn stored_rows(&self) -> impl Iterator<Item = usize> {
        (self.first..).step_by(self.step).take(self.rows)
    }

    /// Gathers these rows from a matrix that is stored column by column, in items of `SIZE` bytes.
    fn transpose<const SIZE: usize>(&self, whole: &[u8], dense: &mut [u8]) {
        let (whole, all_rows) = (whole.as_chunks::<SIZE>().0, self.stack.extent[0]);
        self.in_strips(dense, |row, bytes, to| {
            let to = to.as_chunks_mut::<SIZE>().0;
            for item in bytes.start / SIZE..bytes.end / SIZE {
                to[item] = whole[item * all_rows + row];
            }
        });
    }

    /// Has `fill` write a few bytes of each row of `dense` at a time, so that the stored columns which
    /// they come from stay in the cache. It gets the stored row's index, and the whole dense row.
    fn in_strips(&self, dense: &mut [u8], fill: impl Fn(usize, Range<usize>, &mut [u8])) {
        const STRIP: usize = 32;
        let row_bytes = self.row_bytes();
        for start in (0..row_bytes).step_by(STRIP) {
            for (row, to) in self.stored_rows().zip(dense.chunks_exact_mut(row_bytes)) {
                fill(row, start..row_bytes.min(start + STRIP), to);
            }
        }
    }

    /// The stored scale at the start of each `block`, which is finite. Float values have scales of 1.
    pub fn scales(&self, block: [usize; 2]) -> Result<Vec<f32>> {
        let [rows, columns] = grid(self.extent(), block);
        let Some((tensor, stored_block)) = &self.stack.scales else {
            return Ok(vec![1.0; rows * columns]);
        };
        let [stored_rows, stored_columns] = grid(self.stack.extent, *stored_block);
        let size = stored_rows * stored_columns * tensor.dtype.bitsize() / 8;
        let start = if tensor.shape.is_empty() { 0 } else { self.index * size };
        let whole = tensor.map(start..start + size)?;
        let (row_bytes, transposed) = (size / stored_rows, self.stack.transposed);
        let by_columns = transposed.then(|| to_floats(tensor.dtype, &whole));
        let mut scales = Vec::with_capacity(rows * columns);
        for row in 0..rows {
            let stored_row = (self.first + row * block[0] * self.step) / stored_block[0];
            let stored = match &by_columns {
                Some(all) => all[stored_row..].iter().step_by(stored_rows).copied().collect(),
                None => to_floats(tensor.dtype, &whole[stored_row * row_bytes..][..row_bytes]),
            };
            if let Some((column, scale)) = finite::in_values(&stored) {
                let place = [stored_row * stored_block[0], column * stored_block[1]];
                return Err(self.refusal(tensor, "holds", place, scale));
            }
            scales.extend((0..columns).map(|column| stored[column * block[1] / stored_block[1]]));
        }
        Ok(scales)
    }

    /// Likewise the zero points, for blocks of one row. They are 0 if none are stored.
    pub fn zero_points(&self, group: usize) -> Result<Vec<i8>> {
        let (stack, groups) = (&*self.stack, self.extent()[1].div_ceil(group));
        let (Some(tensor), Some((_, block)), Codes::Int4(packing)) =
            (&stack.zero_points, &stack.scales, stack.codes)
        else {
            return Ok(vec![0; self.rows * groups]);
        };
        let shape = grid(stack.extent, *block);
        let size = shape[0] * shape[1] / 2;
        let words = &*tensor.map(self.index * size..(self.index + 1) * size)?;
        let of_row = |row| {
            (0..groups)
                .map(move |at| packing.zero_point(words, shape, [row, at * group / block[1]]))
        };
        Ok(self.stored_rows().flat_map(of_row).collect())
    }

    /// What NVFP4 multiplies the whole matrix by, which is finite. It is 1 in other formats.
    pub fn tensor_scale(&self) -> Result<f32> {
        let Some((tensor, divides)) = &self.stack.tensor_scales else { return Ok(1.0) };
        let all = to_floats(tensor.dtype, &tensor.map(0..tensor.bytes)?);
        let stored = all[self.index % all.len()];
        let factor = if *divides { stored.recip() } else { stored };
        if stored.is_finite() && factor.is_finite() {
            return Ok(factor);
        }
        let rule =
            if *divides { "a divisor must be finite, and not 0" } else { "it must be finite" };
        Err(tensor.problem(format!("holds {stored}, but {rule}")))
    }

    /// The value of every element.
    pub fn values(&self) -> Result<Vec<f32>> {
        let bytes = self.bytes()?;
        let integers = |&pair: &u8| [(pair << 4) as i8 >> 4, pair as i8 >> 4].map(f32::from);
        let mut values: Vec<_> = match self.codes() {
            Codes::Float(dtype) => return Ok(to_floats(dtype, &bytes)),
            Codes::E4M3 => bytes.iter().map(|&code| e4m3::values()[usize::from(code)]).collect(),
            Codes::E2M1 => bytes.iter().flat_map(|&pair| e2m1_pairs()[usize::from(pair)]).collect(),
            Codes::Int4(_) => bytes.iter().flat_map(integers).collect(),
        };
        let (columns, run) = (self.extent()[1], self.storage().scales.map_or(1, |it| it.block[1]));
        let runs = values.chunks_mut(columns).flat_map(|row| row.chunks_mut(run));
        let factor = self.tensor_scale()?;
        for ((run, scale), zero) in runs.zip(self.scales([1, run])?).zip(self.zero_points(run)?) {
            run.iter_mut().for_each(|value| *value = (*value - f32::from(zero)) * scale * factor);
        }
        let overflow = finite::in_values(&values);
        overflow.map_or(Ok(values), |(at, value)| Err(self.not_finite("is scaled to", at, value)))
    }
}

pub(super) enum Bytes {
    Mapped(Mmap),
    Owned(Vec<u8>),
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Owned(bytes) => bytes,
        }
    }
}
