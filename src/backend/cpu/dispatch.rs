//! Packing tokens for an all-to-all exchange of fixed size.

use super::Workers;
use crate::Result;
use crate::format::{BLOCK, e4m3};
use crate::ops::Dispatch;
use crate::ops::dispatch::BoundDispatch;

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn run(op: &Dispatch, args: &BoundDispatch, workers: &Workers<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { assign_rows(op, args) };
    workers.for_ranges(op.tokens, op.top_k.saturating_mul(op.hidden), &|tokens| {
        // SAFETY: `assign_rows` gave each token rows of its own.
        tokens.for_each(|token| unsafe { send(op, args, token) });
    })
}

/// Writes all but the tokens' values.
///
/// # Safety
/// See [`Function`](super::Function).
unsafe fn assign_rows(op: &Dispatch, args: &BoundDispatch) {
    let (out, mut used) = (&args.out, vec![0; op.ranks]);
    // SAFETY: `bind` checked every shape, `index_below` bounds the ids and the ranks, and a rank's
    // rows are bounded by the capacity.
    unsafe {
        for row in 0..op.ranks * op.capacity {
            for choice in 0..op.top_k {
                *out.ids.element(&[row, choice]) = -1i32;
                *out.weights.element(&[row, choice]) = 0f32;
            }
        }
        // The latest token that went to each rank.
        let mut latest = vec![None; op.ranks];
        for slot in 0..op.tokens * op.top_k {
            let at @ [token, choice] = [slot / op.top_k, slot % op.top_k];
            *out.slot_rows.element(&[slot]) = -1i32;
            *out.slot_weights.element(&at) = 1f32;
            let Some(id) = args.ids.index_below(slot, op.experts) else { continue };
            let Some(rank) = args.owners.index_below(id, op.ranks) else { continue };
            let is_first = latest[rank].replace(token) != Some(token);
            used[rank] += usize::from(is_first);
            let row = rank * op.capacity + used[rank].min(op.capacity) - 1;
            if is_first {
                *out.slot_rows.element(&[slot]) = row as i32;
            }
            if used[rank] <= op.capacity {
                *out.ids.element(&[row, choice]) = id as i32;
                *out.weights.element::<f32>(&[row, choice]) = *args.weights.element(&at);
            } else if is_first {
                *out.slot_weights.element(&at) = f32::NAN;
            }
        }
        for (rank, used) in used.into_iter().enumerate() {
            let most = out.most_rows.element::<i32>(&[rank]);
            *most = (*most).max(used as i32);
        }
    }
}

/// # Safety
/// The token exists, and no other thread writes its rows.
unsafe fn send(op: &Dispatch, args: &BoundDispatch, token: usize) {
    let (out, mut values, mut codes) = (&args.out, [0.0; BLOCK], [0; BLOCK]);
    for column in (0..op.hidden).step_by(BLOCK) {
        let width = BLOCK.min(op.hidden - column);
        // SAFETY: the caller's promise, and `index_below` bounds the rows.
        unsafe {
            args.hidden_states.load_floats(&[token, column], &mut values[..width]);
            let magnitudes = values[..width].iter().map(|value| value.abs().to_bits());
            let scale = op.scales.for_block(magnitudes.fold(0, u32::max));
            for (code, value) in codes.iter_mut().zip(&values) {
                *code = e4m3::encode(value * (1.0 / scale));
            }
            for choice in 0..op.top_k {
                let fits = *out.slot_weights.element::<f32>(&[token, choice]) == 1.0;
                let row =
                    out.slot_rows.index_below(token * op.top_k + choice, op.ranks * op.capacity);
                let Some(row) = row.filter(|_| fits) else { continue };
                out.rows.codes.row_mut(&[row])[column..][..width].copy_from_slice(&codes[..width]);
                *out.rows.scales.element(&[row, column / BLOCK]) = scale;
            }
        }
    }
}
