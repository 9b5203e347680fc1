//! The host's side of `packs.cuh` and `tiles.cuh`.

use std::ptr;
use std::sync::Arc;

use super::params::rows::*;
use super::{Entry, GpuDriver, Launch};
use crate::backend::Planning;
use crate::ops::batch::Batch;
use crate::tensor::Operand;
use crate::{DType, Op, Result, Stream};

pub(crate) const WAVE: u32 = 32;

/// Keeps a grid's threads within 32 bits, as HIP requires.
pub(super) const MAX_BLOCKS: usize = 1 << 23;

/// The grid when only the device knows how much work there is. It is a multiple of the usual
/// numbers of resident blocks, so that the last round of them is full.
const MASKED_BLOCKS_PER_UNIT: usize = 12;

impl Matrices {
    pub fn of(operand: &Operand) -> Self {
        let (dtype, operand) = (operand.dtype, operand.with_rank(3));
        let [matrix_stride, row_stride] = [0, 1].map(|axis| match operand.shape()[axis] {
            0 | 1 => 0,
            _ => dtype.bytes(operand.strides()[axis]),
        });
        let alignment = dtype.bytes(PACK as usize).min(16);
        let aligned = (operand.address | matrix_stride | row_stride).is_multiple_of(alignment);
        Self {
            address: operand.as_ptr(),
            matrix_stride: matrix_stride as i64,
            row_stride: row_stride as i64,
            kind: match dtype {
                DType::F32 => KIND_F32,
                DType::F16 => KIND_F16,
                _ => KIND_BF16,
            },
            wide: (aligned && operand.shape()[2].is_multiple_of(PACK as usize)).into(),
        }
    }

    pub fn optional(operand: Option<&Operand>) -> Self {
        let address = ptr::null_mut();
        operand
            .map_or(Self { address, matrix_stride: 0, row_stride: 0, kind: 0, wide: 1 }, Self::of)
    }
}

impl Integers {
    pub fn optional(operand: Option<&Operand>) -> Self {
        let bytes_each = operand.map_or(0, |operand| operand.dtype.bytes(1) as i32);
        Self { address: pointer(operand), bytes_each }
    }
}

/// Null for an operand that was not given.
pub(super) fn pointer<T>(operand: Option<&Operand>) -> *mut T {
    operand.map_or(ptr::null_mut(), Operand::as_ptr)
}

/// The grid of a kernel that uses `row_packs.cuh`.
pub(super) fn row_packs(rows: usize, columns: usize) -> Launch {
    let waves = rows.saturating_mul(columns.div_ceil(WAVE as usize * PACK as usize));
    Launch::new(waves.div_ceil((ROW_THREADS / WAVE) as usize).min(MAX_BLOCKS) as u32, ROW_THREADS)
}

/// Who takes one tile, of these rows and columns.
#[derive(Clone, Copy)]
pub(crate) enum TileShape {
    Wave(i32, i32),
    Block(i32, i32),
}

/// The kernels of one `TYPED_KERNELS` for one type, and their grid.
pub(crate) struct TiledKernel<P> {
    wide: Entry<P>,
    narrow: Entry<P>,
    batch: Batch,
    tiles: usize,
    blocks: usize,
    masked_blocks: usize,
}

impl<P> TiledKernel<P> {
    pub fn new<O: Op>(
        driver: &Arc<dyn GpuDriver>,
        planning: &Planning<'_>,
        [module, name]: [&str; 2],
        dtype: DType,
        batch: Batch,
        shape: TileShape,
    ) -> Result<Self> {
        let dtype = format!("{dtype:?}").to_lowercase();
        let load = |access| Entry::load(driver, module, &format!("{name}_{dtype}_{access}"));
        Self::with_entries::<O>(load, planning, batch, shape)
    }

    /// `load` is asked for the `"wide"` kernel and the `"narrow"` one.
    pub fn with_entries<O: Op>(
        load: impl Fn(&'static str) -> Result<Entry<P>>,
        planning: &Planning<'_>,
        batch: Batch,
        shape: TileShape,
    ) -> Result<Self> {
        let (rows, columns, per_block) = match shape {
            TileShape::Wave(rows, columns) => (rows, columns, ROW_THREADS / WAVE),
            TileShape::Block(rows, columns) => (rows, columns, 1),
        };
        let in_matrix = batch
            .rows
            .div_ceil(rows as usize)
            .saturating_mul(batch.columns.div_ceil(columns as usize));
        let tiles = in_matrix.saturating_mul(batch.count());
        if tiles.max(batch.rows) > i32::MAX as usize {
            return Err(
                planning.unsupported::<O>(format_args!("{tiles} tiles are too many; split it"))
            );
        }
        let blocks = tiles.div_ceil(per_block as usize).min(MAX_BLOCKS);
        let masked_blocks =
            blocks.min(MASKED_BLOCKS_PER_UNIT * planning.device.info().compute_units);
        Ok(Self {
            wide: load("wide")?,
            narrow: load("narrow")?,
            batch,
            tiles,
            blocks,
            masked_blocks,
        })
    }

    /// `params` makes the kernel's parameters. `packed` are the operands that it accesses as `WIDE`.
    ///
    /// # Safety
    /// As for [`Entry::launch`], given any tile of the planned batch. `valid_rows` has a count for
    /// each matrix.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        valid_rows: Option<&Operand>,
        packed: &[Matrices],
        params: impl FnOnce(Tiling) -> P,
    ) -> Result<()> {
        let [matrices, rows, columns] = self.batch.shape().map(|size| size as i32);
        let counts = Integers::optional(valid_rows);
        let params = params(Tiling { counts, matrices, rows, columns, tiles: self.tiles as u32 });
        let entry = if packed.iter().all(|m| m.wide != 0) { &self.wide } else { &self.narrow };
        let blocks = if valid_rows.is_some() { self.masked_blocks } else { self.blocks };
        // SAFETY: the caller's promise; the wide kernel only gets operands that `of` found aligned.
        unsafe { entry.launch(stream, &Launch::new(blocks as u32, ROW_THREADS), &params) }
    }
}
