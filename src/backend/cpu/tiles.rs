//! What every GEMM does on the CPU: each task decodes panels of `a` and `b` to `f32`, and sums their
//! products for one tile of the output.

use std::cell::RefCell;
use std::ops::Range;

use super::gemm::add_product;
use super::groups::{self, Span};
use super::workers::{Workers, piece, pieces};
use crate::Result;
use crate::format::BLOCK;
use crate::ops::grouping::BoundGroups;

const TILE_ROWS: usize = 256;
const TILE_COLUMNS: usize = 128;
const PANEL_DEPTH: usize = 4 * BLOCK;

/// One matrix product.
pub(super) struct Product {
    pub group: usize,
    pub rows: Range<usize>,
    pub depth: Range<usize>,
}

impl Product {
    fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// One for each span of rows, or just one without groups. Rows that are zeroed have no depth.
    ///
    /// # Safety
    /// `groups` was bound on the CPU.
    pub unsafe fn by_rows(groups: Option<&BoundGroups>, m: usize, k: usize) -> Vec<Self> {
        let product = |Span { group, rows }| Self {
            group: group.unwrap_or(0),
            rows,
            depth: 0..group.map_or(0, |_| k),
        };
        // SAFETY: the caller's promise.
        let spans = groups.map(|groups| unsafe { groups::spans(groups) });
        spans
            .unwrap_or_else(|| vec![Span { group: Some(0), rows: 0..m }])
            .into_iter()
            .map(product)
            .collect()
    }
}

/// Calls `decode(product, [rows, columns, depth], a, b)` to fill both panels, and
/// `store(product, row, column, sums)` for each row of each tile. Ranges lie within the product and
/// `0..n`, and depths are cut at multiples of 128. Two calls of `store` never run at once on the
/// same outputs, given that each product has a matrix of its own exactly if `own_matrices`.
pub(super) fn multiply(
    workers: &Workers<'_>,
    products: &[Product],
    n: usize,
    own_matrices: bool,
    decode: impl Fn(&Product, [&Range<usize>; 3], &mut Vec<f32>, &mut Vec<f32>) + Sync,
    store: impl Fn(&Product, usize, usize, &[f32]) + Sync,
) -> Result<()> {
    thread_local!(static BUFFERS: RefCell<[Vec<f32>; 3]> = RefCell::default());
    let tile = |product: &Product, rows: Range<usize>, columns: Range<usize>| {
        BUFFERS.with_borrow_mut(|[a, b, sums]| {
            sums.clear();
            sums.resize(rows.len() * columns.len(), 0.0);
            for start in product.depth.clone().step_by(PANEL_DEPTH) {
                let depth = start..product.depth.end.min(start + PANEL_DEPTH);
                decode(product, [&rows, &columns, &depth], a, b);
                add_product(sums, a, b, [rows.len(), columns.len(), depth.len()]);
            }
            for (row, sums) in rows.zip(sums.chunks_exact(columns.len())) {
                store(product, row, columns.start, sums);
            }
        });
    };
    let together = |products: &[Product]| {
        let bands =
            |product| pieces(Product::rows(product), TILE_ROWS).map(move |rows| (product, rows));
        let (bands, across) =
            (Vec::from_iter(products.iter().flat_map(bands)), n.div_ceil(TILE_COLUMNS));
        workers.for_each(bands.len() * across, &|index| {
            let (product, rows) = &bands[index / across];
            tile(product, rows.clone(), piece(0..n, TILE_COLUMNS, index % across));
        })
    };
    // Spans in device memory may overlap, and two threads must not write one row.
    if own_matrices || products.is_sorted_by(|first, next| first.rows.end <= next.rows.start) {
        together(products)
    } else {
        products.chunks(1).try_for_each(together)
    }
}
