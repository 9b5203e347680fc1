//! What a GEMM case asks for.

use std::ops::Range;

use crate::DType;
use crate::conformance::split::Split;
use crate::ops::{GemmLayout, ScaleRecipe};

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Addend {
    None,
    InPlace,
    Elsewhere,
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

    /// Whether it multiplies activations by weights, each stored with `k` last.
    pub fn is_forward(&self) -> bool {
        self.layout == GemmLayout::Nt && self.recipe == ScaleRecipe::RowByTile
    }

    pub fn depth_of(&self, group: usize) -> Range<usize> {
        let Split::Depth { parts } = &self.split else { return 0..self.k };
        let through = |count: usize| {
            let whole_blocks = parts[..count].iter().map(|&part| part.max(0) as usize / 128);
            self.k.min(128 * whole_blocks.sum::<usize>())
        };
        through(group)..through(group + 1)
    }
}
