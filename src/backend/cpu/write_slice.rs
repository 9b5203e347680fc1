//! `WriteSlice`: one copy for each contiguous run, with large slabs divided among the threads.

use std::ptr;

use super::workers::{Workers, piece};
use crate::Result;
use crate::ops::WriteSlice;
use crate::ops::write_slice::{Position, Slab, SlabAxis};

/// Below this, handing work to another thread costs more than it saves.
const BYTES_PER_TASK: usize = 1 << 20;

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn run(_: &WriteSlice, slab: &Option<Slab>, workers: &Workers<'_>) -> Result<()> {
    let Some(slab) = slab else { return Ok(()) };
    // SAFETY: the position was bound on the CPU.
    let moved = slab.position.map_or(Some(0), |position| unsafe { bytes_moved(&position) });
    let Some(moved) = moved else { return Ok(()) };

    // A task has the inner axes whole, a piece of the next one, and one index of each outer one.
    let (axes, mut whole, mut bytes) = (slab.axes(), 0, slab.unit);
    while whole + 1 < axes.len() && bytes * axes[whole].size <= BYTES_PER_TASK {
        bytes *= axes[whole].size;
        whole += 1;
    }
    let (inner, cut, outer) = (&axes[..whole], axes[whole], &axes[whole + 1..]);
    let size = BYTES_PER_TASK.div_ceil(bytes);
    let pieces = cut.size.div_ceil(size);
    workers.for_each(outer.iter().fold(pieces, |count, axis| count * axis.size), &|index| {
        let (part, mut rest) = (piece(0..cut.size, size, index % pieces), index / pieces);
        let mut to = slab.to + moved + part.start * cut.to;
        let mut from = slab.from + part.start * cut.from;
        for axis in outer {
            to += rest % axis.size * axis.to;
            from += rest % axis.size * axis.from;
            rest /= axis.size;
        }
        // SAFETY: `bind` checked the slab, and `bytes_moved` keeps its window inside `dest`. The
        // tasks divide it, and no two indices of `dest` share an element.
        unsafe { copy(to, from, SlabAxis { size: part.len(), ..cut }, inner, slab.unit) }
    })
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
    if let Some((&next, inner)) = inner.split_last() {
        for (to, from) in (0..outermost.size).map(at) {
            // SAFETY: the index is within the axis.
            unsafe { copy(to, from, next, inner, unit) }
        }
    } else {
        let (to, from) = (ptr::with_exposed_provenance_mut(to), ptr::with_exposed_provenance(from));
        // SAFETY: the innermost axis is contiguous on both sides, and `dest` is exclusive.
        unsafe { ptr::copy_nonoverlapping::<u8>(from, to, unit * outermost.size) }
    }
}
