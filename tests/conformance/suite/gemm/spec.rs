//! What a GEMM case asks for, and which rows and parts of `k` that gives to each group.

use std::ops::Range;

use moekit::DType;
use moekit::ops::{GemmLayout, Grouping, ScaleRecipe};

#[derive(Clone, Debug)]
pub struct Spec {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub split: Split,
    pub layout: GemmLayout,
    pub recipe: ScaleRecipe,
    pub output: DType,
    pub addend: Addend,
    /// Every operand is a window of a larger tensor that is otherwise NaN.
    pub windows: bool,
    pub column_major_scales: bool,
    pub expected_rows: Option<usize>,
    pub max_compute_units: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Split {
    Dense,
    RowIds { groups: usize, ids: Vec<i32> },
    Spans { starts: Vec<i32>, counts: Vec<i32> },
    PrefixSums { alignment: usize, ends: Vec<i32> },
    Masked { counts: Vec<i32> },
    Depth { parts: Vec<i32> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Addend {
    None,
    InPlace,
    Elsewhere,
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

impl Spec {
    pub fn new(split: Split, m: usize, n: usize, k: usize) -> Self {
        let by_depth = matches!(split, Split::Depth { .. });
        Self {
            m,
            n,
            k,
            split,
            layout: GemmLayout::Nt,
            recipe: if by_depth { ScaleRecipe::RowByRow } else { ScaleRecipe::RowByTile },
            output: if by_depth { DType::F32 } else { DType::Bf16 },
            addend: Addend::None,
            windows: false,
            column_major_scales: false,
            expected_rows: None,
            max_compute_units: None,
        }
    }

    pub fn dense(m: usize, n: usize, k: usize) -> Self {
        Self::new(Split::Dense, m, n, k)
    }

    pub fn grouping(&self) -> Option<Grouping> {
        match self.split {
            Split::RowIds { .. } => Some(Grouping::RowIds),
            Split::Spans { .. } => Some(Grouping::Spans),
            Split::PrefixSums { alignment, .. } => Some(Grouping::PrefixSums(alignment)),
            Split::Masked { .. } => Some(Grouping::Masked),
            Split::Dense | Split::Depth { .. } => None,
        }
    }

    pub fn groups(&self) -> usize {
        match &self.split {
            Split::Dense => 1,
            Split::RowIds { groups, .. } => *groups,
            Split::Spans { counts: each, .. }
            | Split::PrefixSums { ends: each, .. }
            | Split::Masked { counts: each }
            | Split::Depth { parts: each } => each.len(),
        }
    }

    /// The size of the group axis of `a`, `b` and the output, where they have one.
    pub fn group_axes(&self) -> [Option<usize>; 3] {
        let masked = matches!(self.split, Split::Masked { .. });
        let by_depth = matches!(self.split, Split::Depth { .. });
        [masked, self.grouping().is_some(), masked || by_depth]
            .map(|has| has.then(|| self.groups()))
    }

    pub fn depth_of(&self, group: usize) -> Range<usize> {
        let Split::Depth { parts } = &self.split else { return 0..self.k };
        let through = |count: usize| {
            let whole_blocks = parts[..count].iter().map(|&part| part.max(0) as usize / 128);
            self.k.min(128 * whole_blocks.sum::<usize>())
        };
        through(group)..through(group + 1)
    }

    /// Covers every row of every output matrix.
    pub fn runs(&self) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for matrix in 0..self.group_axes()[2].unwrap_or(1) {
            for row in 0..self.m {
                let fate = self.fate(matrix, row);
                match runs.last_mut() {
                    Some(run) if row > 0 && run.fate == fate => run.rows.end += 1,
                    _ => runs.push(Run { matrix, rows: row..row + 1, fate }),
                }
            }
        }
        runs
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
        match &self.split {
            Split::Dense | Split::Depth { .. } => Fate::Group(matrix),
            Split::Masked { counts } if (row as i64) < counts[matrix].into() => Fate::Group(matrix),
            Split::Masked { .. } => Fate::Untouched,
            Split::RowIds { groups, ids } => {
                let exists = |id: &i32| (0..*groups as i32).contains(id);
                match exists(&ids[row]) {
                    true => Fate::Group(ids[row] as usize),
                    false if ids[row / 128 * 128..].iter().take(128).any(exists) => Fate::Zeroed,
                    false => Fate::Untouched,
                }
            }
            Split::Spans { starts, counts } => among(&|group| {
                starts[group].into()..i64::from(starts[group]) + i64::from(counts[group])
            }),
            Split::PrefixSums { alignment, ends } => among(&|group| {
                let previous = if group == 0 { 0 } else { ends[group - 1].max(0) as usize };
                previous.next_multiple_of(*alignment) as i64..ends[group].into()
            }),
        }
    }
}
