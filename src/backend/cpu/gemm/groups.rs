//! Reads a grouping into spans of rows.

use std::ops::Range;

use crate::ops::Grouping;
use crate::ops::grouping::{BoundGroups, PADDING_BLOCK};

/// Rows that are multiplied by one group's weights, or zeroed if there is no group.
pub(super) struct Span {
    pub group: Option<usize>,
    pub rows: Range<usize>,
}

/// The spans that are not empty, each within `0..m`. They may overlap.
///
/// # Safety
/// `bound` was bound on the CPU.
pub(super) unsafe fn spans(bound: &BoundGroups) -> Vec<Span> {
    if bound.first.is_empty() {
        return Vec::new();
    }
    // SAFETY: `Grouping::bind` checked both as contiguous vectors of `i32`.
    let (first, second) = unsafe { (bound.first.row::<i32>(&[]), bound.second.row::<i32>(&[])) };
    let cut = |row: i64| row.clamp(0, bound.m as i64) as usize;
    let rows_of = |group: usize| {
        let value = i64::from(first[group]);
        match bound.grouping {
            Grouping::Spans => cut(value)..cut(value + i64::from(second[group])),
            Grouping::PrefixSums(alignment) => {
                let previous = group.checked_sub(1).map_or(0, |before| cut(first[before].into()));
                previous.next_multiple_of(alignment)..cut(value)
            }
            _ => 0..cut(value),
        }
    };
    if bound.grouping == Grouping::RowIds {
        return runs(first, bound.groups);
    }
    let all = (0..bound.groups).map(|group| Span { group: Some(group), rows: rows_of(group) });
    all.filter(|span| !span.rows.is_empty()).collect()
}

fn runs(ids: &[i32], groups: usize) -> Vec<Span> {
    let group_of = |id: i32| usize::try_from(id).ok().filter(|&group| group < groups);
    let mut spans: Vec<Span> = Vec::new();
    for (block, ids) in ids.chunks(PADDING_BLOCK).enumerate() {
        if ids.iter().all(|&id| group_of(id).is_none()) {
            continue;
        }
        for (row, &id) in (block * PADDING_BLOCK..).zip(ids) {
            match spans.last_mut() {
                Some(last) if last.group == group_of(id) && last.rows.end == row => {
                    last.rows.end += 1
                }
                _ => spans.push(Span { group: group_of(id), rows: row..row + 1 }),
            }
        }
    }
    spans
}
