//! The counting sort, and the copy of rows.

use std::ptr;

use super::Workers;
use crate::Result;
use crate::ops::Permute;
use crate::ops::permute::{BoundPermute, BoundSort, Sort};
use crate::tensor::Operand;

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn run(op: &Permute, bound: &BoundPermute, workers: &Workers<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    let row_slots = unsafe { sort(&op.sort, &bound.sort) };
    let bytes = op.dtype.bytes(op.hidden);
    let start_of = |matrix: &Operand, row: usize| {
        matrix.as_ptr::<u8>().wrapping_add(op.dtype.bytes(row * matrix.strides()[0]))
    };
    if bytes == 0 {
        return Ok(());
    }
    let copy = |row: usize| {
        let to = start_of(&bound.rows, row);
        // SAFETY: no routing needs more rows than the capacity that `bind` checked, and each row is
        // one task's.
        unsafe {
            match row_slots[row] {
                Some(slot) => {
                    let from = start_of(&bound.hidden_states, slot / op.sort.top_k);
                    ptr::copy_nonoverlapping(from, to, bytes);
                }
                None => ptr::write_bytes(to, 0, bytes),
            }
        }
    };
    workers.for_ranges(row_slots.len(), op.hidden, &|rows| rows.for_each(copy))
}

/// Writes the indices, and returns the slot of each row up to the end of the last expert's padding.
///
/// # Safety
/// The operands were bound for this sort on the CPU.
unsafe fn sort(op: &Sort, bound: &BoundSort) -> Vec<Option<usize>> {
    let expert_of = |slot| {
        // SAFETY: `bind` checked an id for each slot.
        let id = unsafe { bound.ids.index_below(slot, op.first_expert + op.experts) };
        id?.checked_sub(op.first_expert)
    };
    let mut counts = vec![0usize; op.experts];
    (0..op.slots()).filter_map(expert_of).for_each(|expert| counts[expert] += 1);
    let padded = || counts.iter().map(|count| count.next_multiple_of(op.block_m));
    let mut next_rows: Vec<_> = running_sums(padded()).collect();
    let mut row_slots = vec![None; next_rows[op.experts]];
    // SAFETY: `bind` checked each output as a contiguous vector of the type that is written.
    unsafe {
        write(&bound.offsets, running_sums(counts.iter().copied()).map(|sum| sum as i64));
        write(&bound.padded_offsets, next_rows.iter().map(|&row| row as i32));
        write(&bound.padded_sizes, padded().map(|size| size as i32));
        let place = |slot| {
            let next = &mut next_rows[expert_of(slot)?];
            row_slots[*next] = Some(slot);
            *next += 1;
            Some(*next - 1)
        };
        write_indices(&bound.slot_rows, (0..op.slots()).map(place));
        if let Some(out) = &bound.row_slots {
            write_indices(out, row_slots.iter().copied());
        }
        if let Some(out) = &bound.row_experts {
            write_indices(out, row_slots.iter().map(|slot| expert_of((*slot)?)));
        }
    }
    row_slots
}

/// 0, and then the sum through each value.
fn running_sums(values: impl Iterator<Item = usize>) -> impl Iterator<Item = usize> {
    [0].into_iter().chain(values).scan(0, |sum, value| {
        *sum += value;
        Some(*sum)
    })
}

/// Writes -1 for `None`, and after the last index.
///
/// # Safety
/// As for [`write`], with `i32`.
unsafe fn write_indices(out: &Operand, indices: impl Iterator<Item = Option<usize>>) {
    let values = indices.map(|index| index.map_or(-1, |index| index as i32));
    // SAFETY: the caller's promise.
    unsafe { write(out, values.chain(std::iter::repeat(-1))) }
}

/// Writes as many values as fit.
///
/// # Safety
/// `out` is a contiguous vector of `T`, bound for writing on the CPU.
unsafe fn write<T>(out: &Operand, values: impl Iterator<Item = T>) {
    for (position, value) in (0..out.len()).zip(values) {
        // SAFETY: the caller's promise.
        unsafe { out.as_ptr::<T>().add(position).write(value) };
    }
}
