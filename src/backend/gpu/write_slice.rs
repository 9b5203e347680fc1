//! Plans `write_slice.cu`. Strides and addresses are known only at run time, so the unit is chosen
//! then.

use std::ptr;
use std::sync::Arc;

use super::params::write_slice::*;
use super::{Entry, GpuDriver, Launch};
use crate::backend::{Kernel, Transfer};
use crate::ops::WriteSlice;
use crate::ops::write_slice::{Slab, SlabAxis};
use crate::{Result, Stream};

const PARTS: usize = WRITE_SLICE_PARTS as usize;

/// Keeps the grid's threads within 32 bits, as HIP requires. The kernel loops over the rest.
const MAX_BLOCKS: u64 = (u32::MAX / WRITE_SLICE_THREADS) as u64;

pub(super) struct WriteSliceKernel {
    /// By the logarithm of the unit.
    entries: Vec<Entry<WriteSliceParams>>,
}

impl WriteSliceKernel {
    pub fn new(driver: &Arc<dyn GpuDriver>) -> Result<Self> {
        let load = |unit| Entry::load(driver, "write_slice", &format!("write_slice_{unit}"));
        Ok(Self { entries: [1, 2, 4, 8, 16].into_iter().map(load).collect::<Result<_>>()? })
    }
}

impl Kernel<WriteSlice> for WriteSliceKernel {
    unsafe fn enqueue(&self, stream: &Stream, slab: &Option<Slab>, _: usize) -> Result<()> {
        let Some(slab) = slab else { return Ok(()) };
        if let ([run], None) = (slab.axes(), slab.position) {
            let (from, to, bytes) = (slab.from, slab.to, run.size * slab.unit);
            let copy = Transfer::OnDevice { from, to, bytes };
            // SAFETY: `bind` checked both runs, which are not empty, and `dest` is exclusive.
            return unsafe { stream.device().backend().transfer(stream.raw(), copy) };
        }
        let params = params(slab);
        let blocks = params.places.div_ceil(WRITE_SLICE_THREADS.into()).min(MAX_BLOCKS);
        let launch = Launch::new(blocks as u32, WRITE_SLICE_THREADS);
        // SAFETY: `bind` checked the slab, whose unit divides every address in it, and the kernel
        // bounds the position.
        unsafe { self.entries[slab.unit.ilog2() as usize].launch(stream, &launch, &params) }
    }
}

fn params(slab: &Slab) -> WriteSliceParams {
    let axes = match slab.axes() {
        [SlabAxis { size: 1, .. }, outer @ ..] if !outer.is_empty() => outer,
        all => all,
    };
    // Cutting an outer axis leaves neighbouring threads on neighbouring units. It has to be long
    // enough for most parts to be full.
    let long = |axis: &SlabAxis| axis.size.is_multiple_of(PARTS) || axis.size >= 4 * PARTS;
    let cut_axis = axes.iter().rposition(long).unwrap_or(axes.len() - 1);
    let cut = axes[cut_axis];
    let part_size = cut.size.div_ceil(PARTS);
    let listed = |field: fn(&SlabAxis) -> usize| {
        std::array::from_fn(|axis| axes.get(axis).map_or(1, field) as u64)
    };
    let mut sizes = listed(|axis| axis.size);
    sizes[cut_axis] = part_size as u64;
    let position = slab.position;
    WriteSliceParams {
        to: ptr::with_exposed_provenance_mut(slab.to),
        from: ptr::with_exposed_provenance(slab.from),
        position: position.map_or(ptr::null(), |position| position.value.as_ptr()),
        last_position: position.map_or(0, |position| position.last as u64),
        position_step: position.map_or(0, |position| position.step as u64),
        position_shift: position.map_or(0, |position| position.shift),
        position_bytes: position.map_or(0, |position| position.value.bytes() as u32),
        places: sizes.iter().product(),
        rank: axes.len() as i32,
        cut_axis: cut_axis as i32,
        cut_size: cut.size as u64,
        part_size: part_size as u64,
        part_to: (part_size * cut.to) as u64,
        part_from: (part_size * cut.from) as u64,
        sizes,
        to_strides: listed(|axis| axis.to),
        from_strides: listed(|axis| axis.from),
    }
}
