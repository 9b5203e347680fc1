//! Dividing a GEMM's output into tiles, one for each task.

use std::cell::RefCell;
use std::ops::Range;

use fearless_simd::Level;

use super::factor::Factor;
use super::groups::{self, Span};
use super::kernel::{Buffers, STRIP_COLUMNS, STRIP_ROWS, Tile};
use crate::Result;
use crate::backend::cpu::pool;
use crate::backend::cpu::workers::{TASK_ELEMENTS, Workers, piece, pieces};
use crate::ops::grouping::BoundGroups;

/// A tile decodes its own rows of `a` and of `b`, which costs less the larger it is. The sums of
/// the largest still fit in most processors' L2.
const TILE_ROWS: usize = 32 * STRIP_ROWS;
const TILE_COLUMNS: usize = 512;

/// Enough that little time is left over when the first thread runs out of tiles.
const TILES_PER_THREAD: usize = 8;

/// The most multiplications between two chances to interrupt, unless a tile is one strip wide.
const TILE_PRODUCTS: usize = 1 << 30;

/// One matrix product.
pub(super) struct Product {
    pub group: usize,
    pub rows: Range<usize>,
    pub depth: Range<usize>,
}

impl Product {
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

/// Is given a product, a row, a first column, and the sums from there on.
type Store<'a> = dyn Fn(&Product, usize, usize, &mut [f32]) + Sync + 'a;

/// Multiplies each product's `factors`, and calls `store` for each row of each tile. Two calls never
/// run at once on the same outputs, given that each product has a matrix of its own exactly if
/// `own_matrices`.
///
/// # Safety
/// The factors were bound together on the CPU. `a` has the product's rows, `b` has `n` rows, and
/// the product's depth is whole scale blocks of both.
pub(super) unsafe fn multiply<'a>(
    workers: &Workers<'_>,
    products: &[Product],
    n: usize,
    own_matrices: bool,
    factors: &(dyn Fn(&Product) -> [Factor<'a>; 2] + Sync),
    store: &Store<'_>,
) -> Result<()> {
    thread_local!(static BUFFERS: RefCell<Buffers> = RefCell::default());
    let together = |products: &[Product]| {
        let bands: Vec<_> = products
            .iter()
            .flat_map(|product| {
                pieces(product.rows.clone(), TILE_ROWS).map(move |rows| (product, rows))
            })
            .collect();
        let width = tile_width(&bands, n);
        let across = n.div_ceil(width);
        workers.for_each(bands.len() * across, &|index| {
            let (product, rows) = bands[index / across].clone();
            let ([a, b], columns) = (factors(product), piece(0..n, width, index % across));
            let tile = Tile { a, b, rows, columns, depth: product.depth.clone() };
            BUFFERS.with_borrow_mut(|buffers| {
                // SAFETY: the caller's promise; `validate` checked that `n` is whole panels.
                let sums = unsafe { tile.multiply(Level::new(), buffers) };
                for (row, sums) in tile.rows.clone().zip(sums) {
                    store(product, row, tile.columns.start, sums);
                }
            });
        })
    };
    // Spans in device memory may overlap, and two threads must not write one row.
    if own_matrices || products.is_sorted_by(|first, next| first.rows.end <= next.rows.start) {
        together(products)
    } else {
        products.chunks(1).try_for_each(together)
    }
}

/// The columns of the tiles that these bands of rows are cut into.
fn tile_width(bands: &[(&Product, Range<usize>)], n: usize) -> usize {
    let codes = bands.iter().map(|(product, rows)| rows.len() * product.depth.len());
    let per_column = codes.max().unwrap_or(0).max(1);
    let across = (TILES_PER_THREAD * pool::threads()).div_ceil(bands.len().max(1));
    let worth_a_task = (n / across).max(2 * STRIP_COLUMNS).max(TASK_ELEMENTS / per_column);
    worth_a_task
        .min(TILE_COLUMNS)
        .min(TILE_PRODUCTS / per_column)
        .max(1)
        .next_multiple_of(STRIP_COLUMNS)
}
