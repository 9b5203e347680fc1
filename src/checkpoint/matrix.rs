//! One weight matrix as a checkpoint stores it: float values, or codes with a grid of scales.

use std::ops::{Deref, Range};

use memmap2::Mmap;
use safetensors::Dtype;

use super::file::StoredTensor;
use super::finite;
use super::storage::{MX_RUN, Scales, Storage, TILE, grid};
use crate::format::mx_block::{e2m1_pairs, scale_value};
use crate::format::{MX_BLOCK, e4m3};
use crate::{DType, Error, Result, bf16, f16};

pub(super) const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];
/// Byte `b` of these means `2^(b - 127)`.
const EXPONENTS: [Dtype; 2] = [Dtype::F8_E8M0, Dtype::U8];
/// Two E2M1 codes to a byte. `F4` counts the codes in its shape, and the others the bytes.
const PACKED: [Dtype; 3] = [Dtype::U8, Dtype::I8, Dtype::F4];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Codes {
    Float(Dtype),
    E4M3,
    E2M1,
}

impl Codes {
    pub fn of(tensor: &StoredTensor) -> Result<Self> {
        if tensor.dtype == Dtype::I32 {
            return Err(unsupported(tensor, "packed integers, such as INT4"));
        }
        tensor.expect_dtype(&[&FLOATS[..], &[Dtype::F8_E4M3], &PACKED].concat())?;
        Ok(match tensor.dtype {
            Dtype::F8_E4M3 => Self::E4M3,
            dtype if PACKED.contains(&dtype) => Self::E2M1,
            dtype => Self::Float(dtype),
        })
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::Float(Dtype::BF16) => DType::Bf16,
            Self::Float(Dtype::F16) => DType::F16,
            Self::Float(_) => DType::F32,
            Self::E4M3 => DType::E4M3,
            Self::E2M1 => DType::E2M1,
        }
    }
}

fn unsupported(tensor: &StoredTensor, format: &str) -> Error {
    tensor.problem(format!("has type {}, and moekit does not support {format}", tensor.dtype))
}

/// A tensor of matrices whose shapes have been checked.
#[derive(Clone, Debug)]
pub(super) struct Stack {
    values: StoredTensor,
    codes: Codes,
    /// The scales, and the rows and columns that each one covers.
    scales: Option<(StoredTensor, [usize; 2])>,
    /// Rows (outputs) and columns (inputs) of each matrix.
    extent: [usize; 2],
    /// Whether the values, and the scales too, are stored as inputs by outputs.
    transposed: bool,
}

impl Stack {
    /// `values` has one of [`FLOATS`], and `leading` is the shape of the axes before the matrix.
    pub fn floats(
        values: StoredTensor,
        leading: &[usize],
        extent: [usize; 2],
        transposed: bool,
    ) -> Result<Self> {
        values.expect_shape(&[leading, &oriented(extent, transposed)].concat())?;
        Ok(Self { codes: Codes::Float(values.dtype), values, scales: None, extent, transposed })
    }

    /// FP8 scales are in `declared` blocks, or else in any usual ones that fit their shape.
    pub fn quantized(
        values: StoredTensor,
        scales: StoredTensor,
        leading: &[usize],
        extent @ [rows, columns]: [usize; 2],
        transposed: bool,
        declared: Option<[usize; 2]>,
    ) -> Result<Self> {
        let codes = Codes::of(&values)?;
        let transposed = transposed && codes == Codes::E4M3;
        let (mut stored, blocks) =
            (oriented(extent, transposed).to_vec(), declared.map(|block| vec![block]));
        let blocks = if codes == Codes::E2M1 {
            if scales.dtype == Dtype::F8_E4M3 {
                return Err(unsupported(&scales, "NVFP4"));
            }
            if FLOATS.contains(&scales.dtype) {
                return Err(unsupported(&scales, "INT8, INT4 or FP4 under float scales"));
            }
            if !columns.is_multiple_of(MX_BLOCK) {
                let text = format!("holds MXFP4, but its {columns} columns are no multiple of 32");
                return Err(values.problem(text));
            }
            scales.expect_dtype(&EXPONENTS)?;
            let per_item = if values.dtype == Dtype::F4 { 1 } else { 2 };
            // gpt-oss gives each run of 32 an axis of its own.
            let in_runs = values.shape.len() == leading.len() + 3;
            stored = if in_runs {
                vec![rows, columns / MX_BLOCK, MX_BLOCK / per_item]
            } else {
                vec![rows, columns / per_item]
            };
            vec![MX_RUN]
        } else {
            scales.expect_dtype(&[&FLOATS[..], &EXPONENTS].concat())?;
            blocks.unwrap_or_else(|| vec![TILE, MX_RUN, [1, columns], extent])
        };
        values.expect_shape(&[leading, &stored].concat())?;

        let shape_for =
            |&block: &[usize; 2]| [leading, &oriented(grid(extent, block), transposed)].concat();
        let squeezed = |shape: &[usize]| -> Vec<usize> {
            shape.iter().copied().filter(|&size| size != 1).collect()
        };
        let fits = |block: &&[usize; 2]| shape_for(block) == scales.shape;
        let nearly = |block: &&[usize; 2]| squeezed(&shape_for(block)) == squeezed(&scales.shape);
        // A whole stack may have one scale.
        let single = blocks.iter().find(|&&block| block == extent && scales.shape.is_empty());
        let Some(&block) = blocks.iter().find(fits).or(blocks.iter().find(nearly)).or(single)
        else {
            let (found, block, needed) = (&scales.shape, blocks[0], shape_for(&blocks[0]));
            return Err(scales.problem(format!(
                "has shape {found:?}, but a {extent:?} matrix in {block:?} blocks needs {needed:?}"
            )));
        };
        Ok(Self { values, codes, scales: Some((scales, block)), extent, transposed })
    }

    pub fn matrix(&self, index: usize) -> Matrix {
        Matrix { stack: self.clone(), index, first: 0, step: 1, rows: self.extent[0] }
    }
}

fn oriented([rows, columns]: [usize; 2], transposed: bool) -> [usize; 2] {
    if transposed { [columns, rows] } else { [rows, columns] }
}

/// Rows `first`, `first + step` and so on of one matrix of a [`Stack`].
#[derive(Clone, Debug)]
pub(super) struct Matrix {
    stack: Stack,
    index: usize,
    first: usize,
    step: usize,
    rows: usize,
}

impl Matrix {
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
            exponents: EXPONENTS.contains(&tensor.dtype),
        });
        let Self { first, step, .. } = *self;
        Storage { codes: self.codes().dtype(), scales, extent: self.stack.extent, first, step }
    }

    /// Its codes or values, dense and row-major. They are all finite.
    pub fn bytes(&self) -> Result<Bytes> {
        let bytes = self.unchecked_bytes()?;
        let fault = match self.codes() {
            Codes::Float(dtype) => finite::in_floats(dtype, &bytes),
            Codes::E4M3 => finite::in_e4m3(&bytes),
            Codes::E2M1 => None,
        };
        fault.map_or(Ok(bytes), |(at, value)| Err(self.not_finite("holds", at, value)))
    }

    /// `at` counts the elements of these rows.
    fn not_finite(&self, verb: &str, at: usize, value: f32) -> Error {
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
        let ([all_rows, columns], row_bytes) = (self.stack.extent, self.row_bytes());
        let start = self.index * all_rows * row_bytes;
        let rows = (self.first..).step_by(self.step).take(self.rows);
        if self.step == 1 && !self.stack.transposed {
            let start = start + self.first * row_bytes;
            return Ok(Bytes::Mapped(self.tensor().map(start..start + self.rows * row_bytes)?));
        }
        let whole = self.tensor().map(start..start + all_rows * row_bytes)?;
        let mut dense = Vec::with_capacity(self.rows * row_bytes);
        if self.stack.transposed {
            dense.resize(self.rows * row_bytes, 0);
            match row_bytes / columns {
                1 => self.transpose::<1>(&whole, &mut dense),
                2 => self.transpose::<2>(&whole, &mut dense),
                _ => self.transpose::<4>(&whole, &mut dense),
            }
        } else {
            rows.for_each(|row| dense.extend_from_slice(&whole[row * row_bytes..][..row_bytes]));
        }
        Ok(Bytes::Owned(dense))
    }

    /// Gathers these rows from a matrix that is stored column by column, a few columns at a time so
    /// that they stay in the cache.
    fn transpose<const SIZE: usize>(&self, whole: &[u8], dense: &mut [u8]) {
        const STRIP: usize = 16;
        let [all_rows, columns] = self.stack.extent;
        let (whole, dense) = (whole.as_chunks::<SIZE>().0, dense.as_chunks_mut::<SIZE>().0);
        for start in (0..columns).step_by(STRIP) {
            for (row, to) in (self.first..).step_by(self.step).zip(dense.chunks_exact_mut(columns))
            {
                for column in start..columns.min(start + STRIP) {
                    to[column] = whole[column * all_rows + row];
                }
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

    /// The value of every element.
    pub fn values(&self) -> Result<Vec<f32>> {
        let bytes = self.bytes()?;
        let mut values: Vec<_> = match self.codes() {
            Codes::Float(dtype) => return Ok(to_floats(dtype, &bytes)),
            Codes::E4M3 => bytes.iter().map(|&code| e4m3::values()[usize::from(code)]).collect(),
            Codes::E2M1 => bytes.iter().flat_map(|&pair| e2m1_pairs()[usize::from(pair)]).collect(),
        };
        let (columns, run) = (self.extent()[1], self.storage().scales.map_or(1, |it| it.block[1]));
        let runs = values.chunks_mut(columns).flat_map(|row| row.chunks_mut(run));
        for (run, scale) in runs.zip(self.scales([1, run])?) {
            run.iter_mut().for_each(|value| *value *= scale);
        }
        let overflow = finite::in_values(&values);
        overflow.map_or(Ok(values), |(at, value)| Err(self.not_finite("is scaled to", at, value)))
    }
}

/// Reads a whole float tensor of a known shape, whose values must be finite.
pub(super) fn read_floats(tensor: &StoredTensor, shape: &[usize]) -> Result<Vec<f32>> {
    read_floats_where(tensor, shape, f32::is_finite)
}

/// Likewise for a router's bias, in which minus infinity switches an expert off.
pub(super) fn read_router_bias(tensor: &StoredTensor, experts: usize) -> Result<Vec<f32>> {
    // ERNIE's is a matrix of one row.
    let shape = if tensor.shape.len() == 2 { &[1, experts][..] } else { &[experts] };
    read_floats_where(tensor, shape, |value| value < f32::INFINITY)
}

fn read_floats_where(
    tensor: &StoredTensor,
    shape: &[usize],
    allowed: fn(f32) -> bool,
) -> Result<Vec<f32>> {
    tensor.expect_dtype(&FLOATS)?;
    tensor.expect_shape(shape)?;
    let values = to_floats(tensor.dtype, &tensor.map(0..tensor.bytes)?);
    match values.iter().position(|&value| !allowed(value)) {
        Some(at) => Err(tensor.problem(format!("holds {} in element {at}", values[at]))),
        None => Ok(values),
    }
}

/// `dtype` is one of [`FLOATS`] or [`EXPONENTS`]. A tensor need not be aligned in its file.
pub(super) fn to_floats(dtype: Dtype, bytes: &[u8]) -> Vec<f32> {
    fn each<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
        bytes.as_chunks().0.iter().copied().map(convert).collect()
    }
    match dtype {
        Dtype::F32 => each(bytes, f32::from_le_bytes),
        Dtype::F16 => each(bytes, |bits| f16::from_le_bytes(bits).to_f32()),
        Dtype::BF16 => each(bytes, |bits| bf16::from_le_bytes(bits).to_f32()),
        _ => each(bytes, |[byte]| scale_value(byte)),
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
