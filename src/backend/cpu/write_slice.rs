//! `WriteSlice`: one copy for each contiguous run, with large slabs halved among the threads.

use std::ptr;

use crate::ops::WriteSlice;
use crate::ops::write_slice::{Position, Slab, SlabAxis};

/// Below this, handing work to another thread costs more than it saves.
const BYTES_PER_TASK: usize = 1 << 20;

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn run(_: &WriteSlice, slab: &Option<Slab>) {
    let Some(slab) = slab else { return };
    // SAFETY: the position was bound on the CPU.
    let moved = slab.position.map_or(Some(0), |position| unsafe { bytes_moved(&position) });
    let (Some(moved), Some((&outermost, inner))) = (moved, slab.axes().split_last()) else {
        return;
    };
    // SAFETY: `bind` checked the slab, and `bytes_moved` keeps its window inside `dest`.
    unsafe { copy(slab.to + moved, slab.from, outermost, inner, slab.unit) }
}

/// # Safety
/// `position` was bound on the CPU.
unsafe fn bytes_moved(&Position { value, last, shift, step }: &Position) -> Option<usize> {
    // SAFETY: `bind_position` checked that it is one integer of either type.
    let value = usize::try_from(unsafe { value.integer(0) }).ok()?;
    (value <= last && value.is_multiple_of(1 << shift)).then(|| (value >> shift) * step)
}

/// # Safety
/// The axes, `outermost` after `inner`, are part of a checked slab that starts at these addresses.
unsafe fn copy(to: usize, from: usize, outermost: SlabAxis, inner: &[SlabAxis], unit: usize) {
    let at = |index: usize| (to + index * outermost.to, from + index * outermost.from);
    let bytes = inner.iter().fold(unit * outermost.size, |bytes, axis| bytes * axis.size);
    if bytes > BYTES_PER_TASK && outermost.size > 1 {
        let part = |first, size| {
            let (to, from) = at(first);
            // SAFETY: the two parts divide the axis, and no two indices of `dest` share an element.
            unsafe { copy(to, from, SlabAxis { size, ..outermost }, inner, unit) }
        };
        let half = outermost.size / 2;
        rayon::join(|| part(0, half), || part(half, outermost.size - half));
    } else if let Some((&next, inner)) = inner.split_last() {
        for (to, from) in (0..outermost.size).map(at) {
            // SAFETY: the index is within the axis.
            unsafe { copy(to, from, next, inner, unit) }
        }
    } else {
        let (to, from) = (ptr::with_exposed_provenance_mut(to), ptr::with_exposed_provenance(from));
        // SAFETY: the innermost axis is contiguous on both sides, and `dest` is exclusive.
        unsafe { ptr::copy_nonoverlapping::<u8>(from, to, bytes) }
    }
}
