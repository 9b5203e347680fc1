//! Plans `layer_inputs.cu`.

use std::sync::Arc;

use super::params::layer_inputs::*;
use super::params::rows::{Integers, Matrices, ROW_THREADS};
use super::rows::{pointer, row_packs};
use super::{Entry, GpuDriver, Launch};
use crate::backend::{Kernel, Planning};
use crate::ops::MoeLayer;
use crate::ops::layer::{CopyFp8, CopyFp8Args, LocalRoutes, LocalRoutesArgs, RouteSource};
use crate::tensor::Operand;
use crate::{Result, Stream};

const MODULE: &str = "layer_inputs";

pub(super) struct LocalRoutesKernel(MoeLayer, Entry<LocalRoutesParams>);

pub(super) fn plan_routes(
    driver: &Arc<dyn GpuDriver>,
    op: &LocalRoutes,
    _: &Planning<'_>,
) -> Result<LocalRoutesKernel> {
    Ok(LocalRoutesKernel(op.0, Entry::load(driver, MODULE, "local_routes")?))
}

/// Those of the last `N` axes.
fn strides<const N: usize>(operand: &Operand) -> [i64; N] {
    let all = operand.strides();
    std::array::from_fn(|axis| all[all.len() - N + axis] as i64)
}

impl Kernel<LocalRoutes> for LocalRoutesKernel {
    unsafe fn enqueue(&self, stream: &Stream, args: &LocalRoutesArgs, _: usize) -> Result<()> {
        let Self(layer, entry) = self;
        let (ids, weights, map, counts) = match &args.source {
            RouteSource::Ids { ids, weights, map } => {
                (Some(ids), weights.as_ref(), map.as_ref(), None)
            }
            RouteSource::Counts(counts) => (None, None, None, Some(counts)),
        };
        let params = LocalRoutesParams {
            ids: Integers::optional(ids),
            weights: Matrices::optional(weights),
            id_strides: ids.map_or([0; 2], strides),
            weight_strides: weights.map_or([0; 2], strides),
            map: Integers::optional(map),
            counts: Integers::optional(counts),
            out_ids: args.ids.as_ptr(),
            out_weights: args.weights.as_ptr(),
            slots: args.ids.len() as i32,
            top_k: layer.config.top_k as i32,
            experts: layer.config.experts as i32,
            first_expert: layer.held().start as i32,
            held: layer.held().len() as i32,
        };
        let launch = Launch::new((params.slots as u32).div_ceil(ROW_THREADS), ROW_THREADS);
        // SAFETY: the layer's `bind` checked the source, and the kernel bounds the ids that it maps.
        unsafe { entry.launch(stream, &launch, &params) }
    }
}

pub(super) struct CopyFp8Kernel(Entry<CopyFp8Params>);

pub(super) fn plan_copy(
    driver: &Arc<dyn GpuDriver>,
    _: &CopyFp8,
    _: &Planning<'_>,
) -> Result<CopyFp8Kernel> {
    Entry::load(driver, MODULE, "copy_fp8").map(CopyFp8Kernel)
}

impl Kernel<CopyFp8> for CopyFp8Kernel {
    unsafe fn enqueue(&self, stream: &Stream, args: &CopyFp8Args, _: usize) -> Result<()> {
        let CopyFp8Args { from, to, .. } = args;
        let params = CopyFp8Params {
            from_codes: Matrices::of(&from.codes),
            from_scales: from.scales.as_ptr(),
            from_scale_strides: strides(&from.scales),
            codes: to.codes.as_ptr(),
            scales: to.scales.as_ptr(),
            code_strides: args.code_strides().map(|stride| stride as i64),
            scale_strides: strides(&to.scales),
            slot_rows: pointer(args.slot_rows.as_ref()),
            slots: args.slots() as i32,
            top_k: (args.slots() / args.tokens().max(1)) as i32,
            matrix_rows: from.codes.shape()[1] as i32,
            rows: to.scales.shape()[1] as i32,
            columns: from.codes.shape()[2] as i32,
            written_columns: args.written_columns() as i32,
            swizzled: args.swizzled.into(),
        };
        // SAFETY: the layer checked both sides, and the kernel bounds the rows.
        unsafe { self.0.launch(stream, &row_packs(args.slots(), args.written_columns()), &params) }
    }
}
