//! The GEMMs. Each op says where its factors are, and all of them share the tiles and the kernel.

mod codes;
mod factor;
mod groups;
mod kernel;
mod panel;
mod tiles;
mod weight_only;

use self::factor::Factor;
use self::tiles::Product;
use super::Workers;
use super::simd::vectorized;
use crate::Result;
use crate::format::BLOCK;
use crate::ops::batch::Batch;
use crate::ops::gemm::{BoundGemm, BoundSplit, GemmOp, Problem};
use crate::ops::grouping::BoundGroups;
use crate::ops::mx::fp8_fp4::BoundFp8Fp4Gemm;
use crate::ops::mx::gemm::BoundMxGemm;
use crate::ops::weight_only::gemm::BoundWeightOnlyGemm;
use crate::ops::{Fp8Fp4Gemm, GemmLayout, MxGemm, WeightOnlyGemm};
use crate::tensor::Operand;

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn fp8<O: GemmOp>(
    op: &O,
    bound: &BoundGemm,
    workers: &Workers<'_>,
) -> Result<()> {
    let problem = op.problem();
    if bound.out.is_empty() {
        return Ok(());
    }
    let matrices =
        |product: &Product| problem.matrices().map(|count| count.map_or(0, |_| product.group));
    let packed = matches!(bound.split, BoundSplit::Depth(_)) && problem.layout == GemmLayout::Nt;
    let factors = |product: &Product| {
        let [in_a, in_b, _] = matrices(product);
        let factors = [Factor::fp8(&bound.a, in_a), Factor::fp8(&bound.b, in_b)];
        factors.map(|factor| if packed { factor.packed_part(&product.depth) } else { factor })
    };
    let store = |product: &Product, row, column, sums: &mut [f32]| {
        let index = [matrices(product)[2], row, column];
        // SAFETY: tiles are disjoint and within `out`, and `bind` checked the types and the last
        // strides.
        unsafe { store(sums, bound.c.as_ref(), &bound.out, &index) }
    };
    // SAFETY: the caller's promise; `products` cuts the ranges to the bound shapes.
    unsafe {
        let (products, own_matrices) =
            (products(problem, &bound.split), problem.matrices()[2].is_some());
        tiles::multiply(workers, &products, problem.n, own_matrices, &factors, &store)
    }
}

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn mx(op: &MxGemm, bound: &BoundMxGemm, workers: &Workers<'_>) -> Result<()> {
    let factors = |matrix, group| {
        [Factor::mx(&bound.a, op.a.codes, matrix), Factor::mx(&bound.b, op.b.codes, group)]
    };
    // SAFETY: the caller's promise.
    unsafe { by_rows(factors, op.a.batch(), &bound.out, bound.rows.as_ref(), workers) }
}

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn fp8_fp4(
    op: &Fp8Fp4Gemm,
    bound: &BoundFp8Fp4Gemm,
    workers: &Workers<'_>,
) -> Result<()> {
    let factors =
        |matrix, group| [Factor::fp8(&bound.a, matrix), Factor::mx(&bound.b, op.b.codes, group)];
    // SAFETY: the caller's promise.
    unsafe { by_rows(factors, op.a(), &bound.out, bound.rows.as_ref(), workers) }
}

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn weight_only(
    op: &WeightOnlyGemm,
    bound: &BoundWeightOnlyGemm,
    workers: &Workers<'_>,
) -> Result<()> {
    let factors =
        |matrix, group| [Factor::floats(&bound.a, matrix), Factor::weight_only(&bound.b, group)];
    // SAFETY: the caller's promise.
    unsafe { by_rows(factors, op.a(), &bound.out, bound.rows.as_ref(), workers) }
}

/// `factors` is given the matrix of `a`, which has this `shape`, and that of `b`.
///
/// # Safety
/// The operands and `groups` were bound together on the CPU.
unsafe fn by_rows<'a>(
    factors: impl Fn(usize, usize) -> [Factor<'a>; 2] + Sync,
    shape: Batch,
    out: &Operand,
    groups: Option<&BoundGroups>,
    workers: &Workers<'_>,
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let matrix = |product: &Product| shape.matrices.map_or(0, |_| product.group);
    let factors = |product: &Product| factors(matrix(product), product.group);
    // SAFETY: tiles are disjoint and within `out`, and `bind` checked its type and last stride.
    let store = |product: &Product, row, column, sums: &mut [f32]| unsafe {
        store(sums, None, out, &[matrix(product), row, column])
    };
    // SAFETY: spans are cut to the bound shapes, and `validate` checked that `k` is whole blocks.
    unsafe {
        let products = Product::by_rows(groups, shape.rows, shape.columns);
        tiles::multiply(
            workers,
            &products,
            out.shape()[2],
            shape.matrices.is_some(),
            &factors,
            &store,
        )
    }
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

/// Adds `c` to `sums`, and rounds them into `out` from `index` on. `c` may be `out`.
///
/// # Safety
/// Both operands have `sums.len()` adjacent floats there, and no other thread uses those of `out`.
unsafe fn store(sums: &mut [f32], c: Option<&Operand>, out: &Operand, index: &[usize; 3]) {
    // SAFETY: the caller's promise.
    vectorized(
        #[inline(always)]
        || unsafe {
            if let Some(c) = c {
                c.add_floats(index, sums);
            }
            out.store_floats(index, sums);
        },
    );
}
