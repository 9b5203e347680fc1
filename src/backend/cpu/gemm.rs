//! FP8 GEMMs, and the product of two decoded panels.

use std::ops::Range;

use half::bf16;

use super::Workers;
use super::tiles::{self, Product};
use crate::format::{BLOCK, Fp8Operand, e4m3};
use crate::ops::GemmLayout;
use crate::ops::gemm::{BoundGemm, BoundSplit, GemmOp, Problem};
use crate::tensor::Operand;
use crate::{DType, Result};

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn run<O: GemmOp>(
    op: &O,
    bound: &BoundGemm,
    workers: &Workers<'_>,
) -> Result<()> {
    let problem = op.problem();
    if bound.out.is_empty() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let products = unsafe { products(problem, &bound.split) };
    let matrices =
        |product: &Product| problem.matrices().map(|count| count.map_or(0, |_| product.group));
    let packed = matches!(bound.split, BoundSplit::Depth(_)) && problem.layout == GemmLayout::Nt;
    tiles::multiply(
        workers,
        &products,
        problem.n,
        problem.matrices()[2].is_some(),
        |product, [rows, columns, depth], a, b| {
            let ([in_a, in_b, _], part) = (matrices(product), packed.then_some(&product.depth));
            // SAFETY: `products` cut the ranges to the bound shapes.
            unsafe {
                Source { operand: &bound.a, matrix: in_a, part }.decode(rows, depth, a);
                Source { operand: &bound.b, matrix: in_b, part }.decode(columns, depth, b);
            }
        },
        |product, row, column, sums| {
            let index = [matrices(product)[2], row, column];
            // SAFETY: as above, and tiles are disjoint; `bind` checked the type and the last stride.
            unsafe { store(sums, bound.c.as_ref(), &bound.out, &index) };
        },
    )
}

/// # Safety
/// `split` was bound on the CPU.
unsafe fn products(problem: &Problem, split: &BoundSplit) -> Vec<Product> {
    let &Problem { m, k, .. } = problem;
    match split {
        // SAFETY: there are no groups to read.
        BoundSplit::None => unsafe { Product::by_rows(None, m, k) },
        // SAFETY: the caller's promise.
        BoundSplit::Rows(rows) => unsafe { Product::by_rows(Some(rows), m, k) },
        BoundSplit::Depth(parts) => {
            let mut end = 0;
            let product = |(group, &part): (usize, &i32)| {
                let start = end;
                end = k.min(start + part.max(0) as usize / BLOCK * BLOCK);
                Product { group, rows: 0..m, depth: start..end }
            };
            // SAFETY: `bind` checked a contiguous `i32` for each group, and `out` has a group.
            unsafe { parts.row::<i32>(&[]) }.iter().enumerate().map(product).collect()
        }
    }
}

/// `sums[m, n] += a[m, k] * b[n, k]^T`, for an `n` of 16 or more. A row's bits do not depend on `m`.
pub(super) fn add_product(sums: &mut [f32], a: &[f32], b: &[f32], [m, n, k]: [usize; 3]) {
    const FEW_ROWS: usize = 16;
    assert!(sums.len() == m * n && a.len() == m * k && b.len() == n * k);
    if m > FEW_ROWS {
        return multiply(sums, [n, 1], a, [k, 1], b, [m, n, k]);
    }
    // `gemm` would add so few rows in another order. Column-major they keep the order, and spare it
    // the packing of `b`.
    let column_major = |rows: &[f32], width: usize| {
        let mut columns = vec![[0.0; FEW_ROWS]; width];
        for (row, values) in rows.chunks_exact(width).enumerate() {
            columns.iter_mut().zip(values).for_each(|(column, value)| column[row] = *value);
        }
        columns.into_flattened()
    };
    let (mut totals, strides) = (column_major(sums, n), [1, FEW_ROWS]);
    multiply(&mut totals, strides, &column_major(a, k), strides, b, [FEW_ROWS, n, k]);
    for (row, sums) in sums.chunks_exact_mut(n).enumerate() {
        let totals = totals.chunks_exact(FEW_ROWS).map(|column| column[row]);
        sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum = total);
    }
}

/// [`add_product`], with strides for the rows and the columns of `sums` and `a`.
fn multiply(
    sums: &mut [f32],
    sum_strides: [usize; 2],
    a: &[f32],
    a_strides: [usize; 2],
    b: &[f32],
    [m, n, k]: [usize; 3],
) {
    let last = |[row, column]: [usize; 2], width: usize| (m - 1) * row + (width - 1) * column;
    assert!(last(sum_strides, n) < sums.len() && last(a_strides, k) < a.len() && b.len() == n * k);
    let [[sum_row, sum_column], [a_row, a_column]] =
        [sum_strides, a_strides].map(|strides| strides.map(|stride| stride as isize));
    let (sums, a, b, serial) = (sums.as_mut_ptr(), a.as_ptr(), b.as_ptr(), gemm::Parallelism::None);
    // SAFETY: the assertion gives each matrix the size that these strides cover.
    unsafe {
        gemm::gemm(
            m, n, k, sums, sum_column, sum_row, true, a, a_column, a_row, b, k as isize, 1, 1.0,
            1.0, false, false, false, serial,
        );
    }
}

/// One matrix of `a` or `b`.
pub(super) struct Source<'a> {
    pub operand: &'a Fp8Operand,
    pub matrix: usize,
    /// The part of `k` whose codes are stored as a matrix of their own.
    pub part: Option<&'a Range<usize>>,
}

impl Source<'_> {
    /// # Safety
    /// The ranges lie within the operand, and `depth` starts on a scale block, within `part`.
    pub unsafe fn decode(&self, rows: &Range<usize>, depth: &Range<usize>, out: &mut Vec<f32>) {
        let Fp8Operand { codes, scales, block } = self.operand;
        let (values, step) = (e4m3::values(), codes.strides()[2]);
        out.resize(rows.len() * depth.len(), 0.0);
        for (row, out) in rows.clone().zip(out.chunks_exact_mut(depth.len())) {
            for (k, out) in depth.clone().step_by(BLOCK).zip(out.chunks_mut(BLOCK)) {
                let first: *const u8 = match self.part {
                    None => codes.element(&[self.matrix, row, k]),
                    Some(part) => {
                        let offset =
                            codes.shape()[1] * part.start + row * part.len() + k - part.start;
                        codes.as_ptr::<u8>().wrapping_add(offset)
                    }
                };
                // SAFETY: the caller's promise; `bind` checked the scales' shape against the codes'.
                unsafe {
                    let scale: f32 =
                        *scales.element(&[self.matrix, row / block.extent()[0], k / BLOCK]);
                    for (i, out) in out.iter_mut().enumerate() {
                        *out = values[usize::from(*first.add(i * step))] * scale;
                    }
                }
            }
        }
    }
}

/// Adds `c` to `sums`, and rounds them into `out` from `index` on.
///
/// # Safety
/// Both operands have `sums.len()` adjacent elements there, and no other thread uses those of `out`.
unsafe fn store(sums: &[f32], c: Option<&Operand>, out: &Operand, index: &[usize]) {
    // SAFETY: the caller's promise. `c` may be `out`, so neither becomes a slice.
    unsafe {
        if out.dtype == DType::F32 {
            let (c, out) = (c.map(|c| c.element::<f32>(index)), out.element::<f32>(index));
            for (i, sum) in sums.iter().enumerate() {
                *out.add(i) = c.map_or(*sum, |c| sum + *c.add(i));
            }
        } else {
            let (c, out) = (c.map(|c| c.element::<bf16>(index)), out.element::<bf16>(index));
            for (i, sum) in sums.iter().enumerate() {
                *out.add(i) = bf16::from_f32(c.map_or(*sum, |c| sum + (*c.add(i)).to_f32()));
            }
        }
    }
}
