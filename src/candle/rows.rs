//! Seeing a tensor with any leading axes as one matrix.

use candle_core::Tensor;

use crate::tensor::Operand;
use crate::{Error, Result, View};

/// The tensor itself if [`matrix`] takes its view, and otherwise a contiguous copy.
pub(super) fn evenly_spaced(tensor: &Tensor) -> candle_core::Result<Tensor> {
    match row_stride(tensor.dims(), tensor.stride()) {
        Some(_) => Ok(tensor.clone()),
        None => tensor.contiguous(),
    }
}

/// The number of rows. An absurd one saturates, so that planning refuses it.
pub(super) fn count(shape: &[usize]) -> usize {
    shape.iter().rev().skip(1).fold(1, |count, &size| count.saturating_mul(size))
}

/// Merges all axes but the last.
pub(super) fn matrix<'a>(op: &'static str, view: View<'a>) -> Result<View<'a>> {
    let (shape, Operand { address, dtype, .. }) = (view.shape(), view.operand);
    let (Some(stride), Some(&width)) = (row_stride(shape, view.strides()), shape.last()) else {
        return Err(Error::invalid(op, "tensor", "have evenly spaced rows", view));
    };
    let operand = Operand::strided(op, address, dtype, &[count(shape), width], &[stride, 1])?;
    Ok(View { operand, ..view })
}

/// The distance between rows, if each is a run of its own and they are evenly spaced.
fn row_stride(shape: &[usize], strides: &[usize]) -> Option<usize> {
    let ((&width, outer), &step) = (shape.split_last()?, strides.last()?);
    if shape.contains(&0) {
        return Some(width);
    }
    let mut long = outer.iter().zip(strides).rev().filter(|(size, _)| **size > 1).peekable();
    let stride = long.peek().map_or(width, |(_, stride)| **stride);
    long.try_fold(stride, |expected, (&size, &stride)| {
        (stride == expected).then(|| stride.saturating_mul(size))
    })?;
    ((step == 1 || width == 1) && stride >= width).then_some(stride)
}

/// Whether the last axis is a run, and no two rows share an element, as every op needs of a matrix.
pub(super) fn are_runs(tensor: &Tensor) -> bool {
    tensor.stride().last() == Some(&1) && !tensor.layout().has_internal_overlap()
}
