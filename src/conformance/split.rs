//! How a case divides a GEMM among groups, and what that makes of each row of the output.

use std::iter::repeat_n;
use std::ops::Range;

use super::{Outcome, Rig};
use crate::ops::{GroupRows, Grouping};
use crate::{Tensor, View};

#[derive(Clone, Debug)]
pub enum Split {
    Dense,
    RowIds { groups: usize, ids: Vec<i32> },
    Spans { starts: Vec<i32>, counts: Vec<i32> },
    PrefixSums { alignment: usize, ends: Vec<i32> },
    Masked { counts: Vec<i32> },
    Depth { parts: Vec<i32> },
}

/// What becomes of a row of the output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Untouched,
    Zeroed,
    Group(usize),
    /// In more than one span.
    Unspecified,
}

/// Adjacent rows of one output matrix that have the same fate.
pub struct Run {
    pub matrix: usize,
    pub rows: Range<usize>,
    pub fate: Fate,
}

impl Fate {
    /// Whether the row's input may hold anything.
    pub fn is_idle(self) -> bool {
        matches!(self, Self::Untouched | Self::Zeroed)
    }
}

impl Split {
    /// From each group's first row and count.
    pub fn spans(spans: impl IntoIterator<Item = (i32, i32)>) -> Self {
        let (starts, counts) = spans.into_iter().unzip();
        Self::Spans { starts, counts }
    }

    pub fn grouping(&self) -> Option<Grouping> {
        match *self {
            Self::RowIds { .. } => Some(Grouping::RowIds),
            Self::Spans { .. } => Some(Grouping::Spans),
            Self::PrefixSums { alignment, .. } => Some(Grouping::PrefixSums(alignment)),
            Self::Masked { .. } => Some(Grouping::Masked),
            Self::Dense | Self::Depth { .. } => None,
        }
    }

    pub fn groups(&self) -> usize {
        match self {
            Self::Dense => 1,
            Self::RowIds { groups, .. } => *groups,
            Self::Spans { counts: each, .. }
            | Self::PrefixSums { ends: each, .. }
            | Self::Masked { counts: each }
            | Self::Depth { parts: each } => each.len(),
        }
    }

    /// The size of the group axis of `a`, `b` and the output, where they have one.
    pub fn group_axes(&self) -> [Option<usize>; 3] {
        let masked = matches!(self, Self::Masked { .. });
        let by_depth = matches!(self, Self::Depth { .. });
        [masked, self.grouping().is_some(), masked || by_depth]
            .map(|has| has.then(|| self.groups()))
    }

    /// Covers every row of every output matrix.
    pub fn runs(&self, m: usize) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for matrix in 0..self.group_axes()[2].unwrap_or(1) {
            for row in 0..m {
                let fate = self.fate(matrix, row);
                match runs.last_mut() {
                    Some(run) if row > 0 && run.fate == fate => run.rows.end += 1,
                    _ => runs.push(Run { matrix, rows: row..row + 1, fate }),
                }
            }
        }
        runs
    }

    /// The fate of each row, of all matrices in turn.
    pub fn fates(&self, m: usize) -> Vec<Fate> {
        self.runs(m).into_iter().flat_map(|run| repeat_n(run.fate, run.rows.len())).collect()
    }

    pub fn upload(&self, rig: &Rig) -> Outcome<Vectors> {
        let (first, second): (&[i32], &[i32]) = match self {
            Self::Dense => (&[], &[]),
            Self::Spans { starts, counts } => (starts, counts),
            Self::RowIds { ids: one, .. }
            | Self::PrefixSums { ends: one, .. }
            | Self::Masked { counts: one }
            | Self::Depth { parts: one } => (one, &[]),
        };
        let upload = |values: &[i32]| rig.stream.upload(values, &[values.len()]);
        Ok(Vectors { grouping: self.grouping(), first: upload(first)?, second: upload(second)? })
    }

    fn fate(&self, matrix: usize, row: usize) -> Fate {
        let among = |holds: &dyn Fn(usize) -> Range<i64>| {
            let mut owners =
                (0..self.groups()).filter(|&group| holds(group).contains(&(row as i64)));
            match (owners.next(), owners.next()) {
                (None, _) => Fate::Untouched,
                (Some(group), None) => Fate::Group(group),
                _ => Fate::Unspecified,
            }
        };
        match self {
            Self::Dense | Self::Depth { .. } => Fate::Group(matrix),
            Self::Masked { counts } if (row as i64) < counts[matrix].into() => Fate::Group(matrix),
            Self::Masked { .. } => Fate::Untouched,
            Self::RowIds { groups, ids } => {
                let exists = |id: &i32| (0..*groups as i32).contains(id);
                match exists(&ids[row]) {
                    true => Fate::Group(ids[row] as usize),
                    false if ids[row / 128 * 128..].iter().take(128).any(exists) => Fate::Zeroed,
                    false => Fate::Untouched,
                }
            }
            Self::Spans { starts, counts } => among(&|group| {
                starts[group].into()..i64::from(starts[group]) + i64::from(counts[group])
            }),
            Self::PrefixSums { alignment, ends } => among(&|group| {
                let previous = if group == 0 { 0 } else { ends[group - 1].max(0) as usize };
                previous.next_multiple_of(*alignment) as i64..ends[group].into()
            }),
        }
    }
}

/// The vectors of a [`Split`], on the device.
pub struct Vectors {
    grouping: Option<Grouping>,
    first: Tensor,
    second: Tensor,
}

impl Vectors {
    pub fn rows(&self) -> Option<GroupRows<'_>> {
        let first = self.first.view();
        self.grouping.map(|grouping| match grouping {
            Grouping::RowIds => GroupRows::RowIds(first),
            Grouping::Spans => GroupRows::Spans(first, self.second.view()),
            Grouping::Masked => GroupRows::Masked(first),
            _ => GroupRows::PrefixSums(first),
        })
    }

    /// Those of [`Split::Depth`].
    pub fn parts(&self) -> View<'_> {
        self.first.view()
    }
}
