//! The ops on MX tensors, and the checks that they share.

pub(crate) mod fp8_fp4;
pub(crate) mod gemm;
pub(crate) mod quantize;
pub(crate) mod shuffle;

use super::batch::Batch;
use super::check_dtype;
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::format::{MX_BLOCK, MX_STEP, Mx, MxLayout, Tile};
use crate::tensor::Operand;
use crate::{DType, Result, View, ViewMut};

/// The bytes that rows of codes, and of a GEMM's output, are aligned to.
const ALIGNMENT: usize = 16;

/// The scales of one step along `k`. A GEMM reads them as one word, so their rows are aligned to it.
const STEP_SCALES: usize = MX_STEP / MX_BLOCK;

/// An MX matrix or a stack of them, as it is before any padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MxSpec {
    pub matrices: Option<usize>,
    pub rows: usize,
    pub k: usize,
    pub codes: DType,
    pub layout: MxLayout,
}

/// The codes or the scales of a checked MX tensor. Sizes include the padding, and count bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plane {
    pub address: usize,
    pub matrix_stride: usize,
    pub row_stride: usize,
    pub rows: usize,
    pub row_bytes: usize,
    pub tile: Tile,
}

impl Plane {
    /// The last two axes of `operand` are the matrix.
    pub fn of(operand: &Operand, tile: Tile) -> Self {
        let (dtype, operand) = (operand.dtype, operand.with_rank(3));
        let [matrix_stride, row_stride] = [0, 1].map(|axis| dtype.bytes(operand.strides()[axis]));
        let (rows, row_bytes) = (operand.shape()[1], dtype.bytes(operand.shape()[2]));
        Self { address: operand.address, matrix_stride, row_stride, rows, row_bytes, tile }
    }

    /// The address of a byte of a row. Aligned runs of 16 code bytes are adjacent in every layout.
    pub fn locate(&self, matrix: usize, row: usize, byte: usize) -> *mut u8 {
        let (down, along) = (row & (self.tile.rows - 1), byte & (self.tile.bytes - 1));
        let tile = (row - down) * self.row_stride + (byte - along) * self.tile.rows;
        let offset = matrix * self.matrix_stride + tile + down * self.tile.bytes + along;
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }
}

impl MxSpec {
    fn new(codes: DType, rows: usize, k: usize, layout: MxLayout) -> Self {
        Self { matrices: None, rows, k, codes, layout }
    }

    pub fn count(&self) -> usize {
        self.matrices.unwrap_or(1)
    }

    fn validate(&self, op: &'static str) -> Result<()> {
        self.batch().validate(op)?;
        require!(self.k.is_multiple_of(MX_BLOCK), op, "k", "be a multiple of {MX_BLOCK}", self.k);
        check_dtype(op, "codes", self.codes, &[DType::E4M3, DType::E2M1])?;
        let fits = self.layout != MxLayout::ShuffledA || self.codes == DType::E4M3;
        require!(fits, op, "codes", "be E4M3 in the layout ShuffledA", self.codes);
        Ok(())
    }

    /// The values that it stands for.
    pub fn batch(&self) -> Batch {
        Batch { matrices: self.matrices, rows: self.rows, columns: self.k }
    }

    pub fn read(
        &self,
        name: &'static str,
        given: Mx<View<'_>>,
        binder: &mut Binder<'_>,
    ) -> Result<Mx<Plane>> {
        self.read_aligned(name, given, self.layout.scale_tile().bytes, binder)
    }

    fn write(
        &self,
        name: &'static str,
        given: Mx<ViewMut<'_>>,
        binder: &mut Binder<'_>,
    ) -> Result<Mx<Plane>> {
        self.read(name, Mx::new(given.codes.0, given.scales.0, given.layout), binder)
    }

    fn read_aligned(
        &self,
        name: &'static str,
        given: Mx<View<'_>>,
        scale_alignment: usize,
        binder: &mut Binder<'_>,
    ) -> Result<Mx<Plane>> {
        let (layout, matrix) = (self.layout, [self.rows, self.k]);
        require!(
            given.layout == layout,
            binder.op,
            name,
            "be in the layout {layout:?}",
            given.layout
        );
        let mut plane = |part, view, dtype: DType, [rows, columns]: [usize; 2], tile, alignment| {
            let (name, shape) = (format_args!("{name}.{part}"), [self.count(), rows, columns]);
            let operand = binder.read(
                name,
                view,
                Expected::rows(dtype, self.batch().given(&shape), alignment),
            )?;
            require!(
                tile == Tile::NONE || operand.is_dense(),
                binder.op,
                name,
                "be contiguous",
                view
            );
            Ok(Plane::of(&operand, tile))
        };
        let (codes, scales) = (layout.code_matrix(matrix), layout.scale_matrix(matrix));
        Ok(Mx::new(
            plane("codes", given.codes, self.codes, codes, layout.code_tile(), ALIGNMENT)?,
            plane(
                "scales",
                given.scales,
                DType::E8M0,
                scales,
                layout.scale_tile(),
                scale_alignment,
            )?,
            layout,
        ))
    }
}
