//! The steps that adapt a caller's routes and FP8 input to the layer.

use half::{bf16, f16};

use super::Workers;
use super::convert::valid_rows;
use crate::format::BLOCK;
use crate::ops::layer::{CopyFp8, CopyFp8Args, LocalRoutes, LocalRoutesArgs, RouteSource};
use crate::tensor::Operand;
use crate::{DType, Result};

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn local_routes(
    LocalRoutes(layer): &LocalRoutes,
    args: &LocalRoutesArgs,
    workers: &Workers<'_>,
) -> Result<()> {
    let (held, top_k) = (layer.held(), layer.config.top_k);
    workers.for_ranges(layer.tokens * top_k, 1, &|slots| {
        for slot in slots {
            let at = [slot / top_k, slot % top_k];
            // SAFETY: the layer's `bind` checked an id and a weight for each slot, and an entry of
            // the map or a count for each expert. The slot is this task's alone.
            unsafe {
                let (expert, weight) = match &args.source {
                    RouteSource::Ids { ids, weights, map } => {
                        let id = usize::try_from(id_at(ids, &at)).ok();
                        let id = id.filter(|&id| id < layer.config.experts);
                        let expert = map
                            .map_or(id, |map| Some(held.start + map.index_below(id?, held.len())?));
                        (expert, weights.map(|weights| weight_at(&weights, &at)))
                    }
                    RouteSource::Counts(counts) => {
                        let capacity = layer.tokens / held.len();
                        let (expert, row) = (slot / capacity, slot % capacity);
                        let is_used = row < valid_rows(Some(counts), expert, capacity);
                        (is_used.then_some(expert), Some(1.0))
                    }
                };
                *args.ids.element(&at) = expert.map_or(-1, |expert| expert as i32);
                weight.into_iter().for_each(|weight| *args.weights.element(&at) = weight);
            }
        }
    })
}

/// # Safety
/// `ids` holds `I32` or `I64` on the CPU, and has this index.
unsafe fn id_at(ids: &Operand, at: &[usize]) -> i64 {
    // SAFETY: the caller's promise.
    unsafe {
        match ids.dtype {
            DType::I64 => *ids.element(at),
            _ => (*ids.element::<i32>(at)).into(),
        }
    }
}

/// # Safety
/// `weights` holds floats on the CPU, and has this index.
unsafe fn weight_at(weights: &Operand, at: &[usize]) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        match weights.dtype {
            DType::F32 => *weights.element(at),
            DType::F16 => (*weights.element::<f16>(at)).to_f32(),
            _ => (*weights.element::<bf16>(at)).to_f32(),
        }
    }
}

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn copy_fp8(
    _: &CopyFp8,
    args: &CopyFp8Args,
    workers: &Workers<'_>,
) -> Result<()> {
    const PIECE: usize = 16;
    let (from, to, [row_stride, block_stride]) = (&args.from, &args.to, args.code_strides());
    let (top_k, matrix_rows) = (args.slots() / args.tokens().max(1), from.codes.shape()[1]);
    workers.for_ranges(args.slots(), args.written_columns(), &|slots| {
        for slot in slots {
            let (token, rows) = (slot / top_k, to.scales.shape()[1]);
            let (matrix, source) = (token / matrix_rows, token % matrix_rows);
            // SAFETY: the layer checked both sides, the row is bounded here, and its sort gives no
            // two slots the same one.
            unsafe {
                let own = Some(token).filter(|&token| token < rows);
                let row = args.slot_rows.map_or(own, |given| given.index_below(slot, rows));
                let Some(row) = row else { continue };
                let codes = from.codes.row::<u8>(&[matrix, source]).as_chunks::<PIECE>().0;
                let swizzle = if args.swizzled { row % 8 * PIECE } else { 0 };
                for column in (0..args.written_columns()).step_by(PIECE) {
                    let block = column / BLOCK;
                    let offset =
                        row * row_stride + block * block_stride + ((column % BLOCK) ^ swizzle);
                    *to.codes.as_ptr::<u8>().add(offset).cast() =
                        codes.get(column / PIECE).copied().unwrap_or_default();
                    *to.scales.element::<f32>(&[0, row, block]) =
                        *from.scales.element(&[matrix, source, block]);
                }
            }
        }
    })
}
