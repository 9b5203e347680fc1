//! Sharing an op's tasks among threads, and stopping between them.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::convert::valid_rows;
use super::helpers::with_help;
use super::pool;
use crate::tensor::Operand;
use crate::{Error, Result, Stream};

/// The elements that a task converts. With fewer, waking another thread costs more than it saves.
pub(super) const TASK_ELEMENTS: usize = 1 << 16;

/// The calling thread and its helpers, for one run of an op.
pub(super) struct Workers<'a> {
    pub op: &'static str,
    pub stream: &'a Stream,
}

impl Workers<'_> {
    /// Runs `task` once for each index below `count`, unless the stream is interrupted. No task is
    /// running when it returns.
    ///
    /// The calling thread works too: it needs no waking, and only it may ask the stream.
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let next = AtomicUsize::new(0);
        let take = || Some(next.fetch_add(1, Relaxed)).filter(|&index| index < count);
        let lead = || {
            while let Some(index) = take() {
                if self.stream.is_interrupted() {
                    next.store(count, Relaxed);
                    return Err(Error::Interrupted { op: self.op });
                }
                task(index);
            }
            Ok(())
        };
        match count.min(pool::threads()) {
            0 | 1 => lead(),
            threads => with_help(threads - 1, &|| std::iter::from_fn(take).for_each(task), lead),
        }
    }

    /// Cuts `0..count` into ranges that are worth a task, if each item has this many elements.
    pub fn for_ranges(
        &self,
        count: usize,
        elements: usize,
        task: &(dyn Fn(Range<usize>) + Sync),
    ) -> Result<()> {
        let size = items_per_task(elements);
        self.for_each(count.div_ceil(size), &|index| task(piece(0..count, size, index)))
    }

    /// Calls `task(matrix, rows)` for the valid rows of a stack of matrices, cut at multiples of
    /// `height`.
    ///
    /// # Safety
    /// `counts` was bound on the CPU with an entry for each matrix.
    pub unsafe fn for_valid_rows(
        &self,
        [matrices, rows, columns]: [usize; 3],
        counts: Option<&Operand>,
        height: usize,
        task: &(dyn Fn(usize, Range<usize>) + Sync),
    ) -> Result<()> {
        let size = items_per_task(columns).next_multiple_of(height);
        let pieces = rows.div_ceil(size);
        self.for_ranges(matrices * pieces, size.min(rows) * columns, &|indices| {
            for (matrix, index) in indices.map(|index| (index / pieces, index % pieces)) {
                // SAFETY: the caller's promise.
                let rows = piece(0..unsafe { valid_rows(counts, matrix, rows) }, size, index);
                if !rows.is_empty() {
                    task(matrix, rows);
                }
            }
        })
    }
}

fn items_per_task(elements: usize) -> usize {
    TASK_ELEMENTS.div_ceil(elements.max(1))
}

/// One of the pieces of `size` items that `whole` is cut into. It is empty beyond the last.
pub(super) fn piece(whole: Range<usize>, size: usize, index: usize) -> Range<usize> {
    let start = whole.start + index * size;
    start..whole.end.min(start + size)
}

/// `whole`, cut into pieces of `size` items.
pub(super) fn pieces(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..whole.len().div_ceil(size)).map(move |index| piece(whole.clone(), size, index))
}
