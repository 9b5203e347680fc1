//! Random operands on the host, and their copies on the device in whichever layout a case asks for.

use std::ops::Range;
use std::sync::LazyLock;

use rand::{Rng, RngCore};
use rayon::prelude::*;

use super::oracle::Decode;
use super::spec::Spec;
use crate::conformance::numbers::{E4M3, bell, rng};
use crate::conformance::split::Split;
use crate::conformance::{Outcome, Rig};
use crate::format::{Fp8, ScaleBlock};
use crate::{DType, Tensor, View};

/// `[matrices, rows, k]` codes, with a scale for each `block_rows` by 128.
pub struct Quantized {
    rows: usize,
    k: usize,
    block_rows: usize,
    group_axis: Option<usize>,
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
}

/// The codes of 256 normal values, scaled as a quantizer would.
static BELL_CODES: LazyLock<[u8; 256]> = LazyLock::new(|| {
    let mut rng = rng(1);
    std::array::from_fn(|_| {
        let value = f64::from(bell(&mut rng)) * 128.0;
        let distance = |code: &u8| (E4M3[usize::from(*code)] - value).abs();
        let finite = (0..=u8::MAX).filter(|code| code & 0x7F != 0x7F);
        finite.min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0)
    })
});

impl Quantized {
    pub fn random(
        seed: u64,
        group_axis: Option<usize>,
        rows: usize,
        k: usize,
        block_rows: usize,
    ) -> Self {
        let matrices = group_axis.unwrap_or(1);
        let mut codes = vec![0; matrices * rows * k];
        codes.par_chunks_mut(1 << 16).enumerate().for_each(|(index, chunk)| {
            let table = &*BELL_CODES;
            rng(seed << 32 | index as u64).fill_bytes(chunk);
            chunk.iter_mut().for_each(|code| *code = table[usize::from(*code)]);
        });
        let (mut rng, count) = (rng(!seed), matrices * rows.div_ceil(block_rows) * k.div_ceil(128));
        let scales = (0..count).map(|_| rng.random_range(0.5..2.0) / 128.0).collect();
        Self { rows, k, block_rows, group_axis, codes, scales }
    }

    fn scale_rows(&self) -> usize {
        self.rows.div_ceil(self.block_rows)
    }

    /// Fills rows of 1x128 blocks with NaN, which must not reach any other row.
    pub fn spoil(&mut self, matrix: usize, rows: &Range<usize>) {
        let span = |width| {
            (matrix * self.rows + rows.start) * width..(matrix * self.rows + rows.end) * width
        };
        self.codes[span(self.k)].fill(0x7F);
        self.scales[span(self.k.div_ceil(128))].fill(f32::NAN);
    }

    pub fn upload(&self, rig: &Rig, spec: &Spec, k_first: bool) -> Outcome<OnDevice> {
        let (mut codes, mut windows) = (&self.codes, spec.windows);
        let packed: Vec<u8>;
        if matches!(spec.split, Split::Depth { .. }) && !k_first {
            packed = self.parts_in_turn(spec);
            (codes, windows) = (&packed, false);
        }
        // Codes stored with `k` first need no alignment; the others keep rows 16 bytes apart.
        let margin = usize::from(windows) * if k_first { 3 } else { 16 };
        let scale_shape = [self.scale_rows(), self.k.div_ceil(128)];
        let place =
            |margin, transposed| Placement { group_axis: self.group_axis, margin, transposed };
        let scales = place(spec.windows.into(), k_first != spec.column_major_scales);
        Ok(OnDevice {
            codes: place(margin, k_first).upload(rig, DType::E4M3, codes, [self.rows, self.k])?,
            scales: scales.upload(rig, DType::F32, &self.scales, scale_shape)?,
            column_major_scales: spec.column_major_scales,
            block: match (self.block_rows, k_first) {
                (1, false) => ScaleBlock::Row,
                (1, true) => ScaleBlock::Column,
                _ => ScaleBlock::Tile,
            },
        })
    }

    fn parts_in_turn(&self, spec: &Spec) -> Vec<u8> {
        let mut packed = Vec::with_capacity(self.codes.len());
        for depth in (0..spec.split.groups()).map(|group| spec.depth_of(group)) {
            (0..self.rows)
                .for_each(|row| packed.extend(&self.codes[row * self.k..][depth.clone()]));
        }
        packed.resize(self.codes.len(), 0x7F);
        packed
    }
}

impl Decode for Quantized {
    fn rows(&self) -> usize {
        self.rows
    }

    fn decode(&self, group: usize, row: usize, depth: &Range<usize>) -> Vec<f64> {
        let matrix = self.group_axis.map_or(0, |_| group);
        let codes = &self.codes[(matrix * self.rows + row) * self.k..][depth.clone()];
        let scale_row = matrix * self.scale_rows() + row / self.block_rows;
        let scales = &self.scales[scale_row * self.k.div_ceil(128) + depth.start.div_ceil(128)..];
        let (table, mut values) = (&*E4M3, Vec::with_capacity(codes.len()));
        for (block, &scale) in codes.chunks(128).zip(scales) {
            values.extend(block.iter().map(|&code| table[usize::from(code)] * f64::from(scale)));
        }
        values
    }
}

pub struct OnDevice {
    codes: Window,
    scales: Window,
    column_major_scales: bool,
    block: ScaleBlock,
}

impl OnDevice {
    pub fn view(&self) -> Outcome<Fp8<View<'_>>> {
        let mut scales = self.scales.view()?;
        if self.column_major_scales {
            let rank = scales.shape().len();
            scales = scales.transpose(rank - 2, rank - 1)?;
        }
        Ok(Fp8::new(self.codes.view()?, scales, self.block))
    }
}

/// How host matrices are laid out on the device.
#[derive(Clone, Copy)]
pub struct Placement {
    pub group_axis: Option<usize>,
    /// Rows and columns of all-ones bytes on each side of each matrix.
    pub margin: usize,
    pub transposed: bool,
}

impl Placement {
    /// The shape of the tensor around matrices of `[rows, columns]`, as they are stored.
    pub fn outer_shape(&self, stored: [usize; 2]) -> Vec<usize> {
        self.group_axis.into_iter().chain(stored.map(|size| size + 2 * self.margin)).collect()
    }

    /// The axes of that tensor that have margins, and what lies between them.
    pub fn inner(&self, outer: &[usize]) -> [(usize, Range<usize>); 2] {
        [outer.len() - 2, outer.len() - 1]
            .map(|axis| (axis, self.margin..outer[axis] - self.margin))
    }

    pub fn lay_out<T: bytemuck::Pod + Send + Sync>(
        &self,
        values: &[T],
        [rows, columns]: [usize; 2],
    ) -> (Vec<T>, Vec<usize>) {
        let stored = if self.transposed { [columns, rows] } else { [rows, columns] };
        let (shape, margin) = (self.outer_shape(stored), self.margin);
        let [height, width] = stored.map(|size| size + 2 * margin);
        let ones = bytemuck::pod_read_unaligned(&[0xFF; 8][..size_of::<T>()]);
        let mut outer = vec![ones; shape.iter().product()];
        outer.par_chunks_mut(width.max(1)).enumerate().for_each(|(line, out)| {
            let Some(i) = (line % height).checked_sub(margin).filter(|&i| i < stored[0]) else {
                return;
            };
            let (matrix, out) =
                (&values[line / height * rows * columns..], &mut out[margin..width - margin]);
            match self.transposed {
                true => {
                    out.iter_mut().enumerate().for_each(|(j, out)| *out = matrix[j * columns + i])
                }
                false => out.copy_from_slice(&matrix[i * columns..][..columns]),
            }
        });
        (outer, shape)
    }

    pub fn upload<T: bytemuck::Pod + Send + Sync>(
        self,
        rig: &Rig,
        dtype: DType,
        values: &[T],
        shape: [usize; 2],
    ) -> Outcome<Window> {
        let (outer, shape) = self.lay_out(values, shape);
        let tensor = rig.stream.upload_bytes(bytemuck::cast_slice(&outer), dtype, &shape)?;
        Ok(Window { tensor, placement: self })
    }
}

pub struct Window {
    tensor: Tensor,
    placement: Placement,
}

impl Window {
    pub fn whole(&self) -> View<'_> {
        self.tensor.view()
    }

    pub fn view(&self) -> Outcome<View<'_>> {
        let [(row_axis, rows), (column_axis, columns)] = self.placement.inner(self.tensor.shape());
        Ok(self.tensor.view().narrow(row_axis, rows)?.narrow(column_axis, columns)?)
    }
}
