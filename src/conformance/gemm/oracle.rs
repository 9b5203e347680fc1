//! Compares a product with `f64` arithmetic on the dequantized operands.

use std::ops::Range;

use rayon::prelude::*;

use crate::conformance::Outcome;

/// Hopper sums each 128 products with about 13 bits below the largest, so an element may be off by
/// a small share of the root of the sum of its squared terms. A lost term is several times that.
pub const ACCUMULATION: f64 = 1.0 / 256.0;

/// The elements of one checksum. Few enough that a single wrong one stands out of their rounding.
const SEGMENT: usize = 128;

/// An operand on the host.
pub trait Decode: Sync {
    fn rows(&self) -> usize;

    /// The values of part of a row of `group`'s matrix.
    fn decode(&self, group: usize, row: usize, depth: &Range<usize>) -> Vec<f64>;
}

/// Some rows of one group's product.
pub struct Product<'a> {
    pub a: &'a dyn Decode,
    pub b: &'a dyn Decode,
    pub group: usize,
    pub rows: Range<usize>,
    pub depth: Range<usize>,
    /// The largest relative error of rounding to the output's type.
    pub rounding: f64,
}

/// An element of the output, and what the product was added to there, by row and column.
pub type Observed<'a> = &'a (dyn Fn(usize, usize) -> (f64, f64) + Sync);

impl Product<'_> {
    pub fn check_elements(
        &self,
        rows: impl IntoIterator<Item = usize>,
        observed: Observed<'_>,
    ) -> Outcome {
        let rows: Vec<_> = rows.into_iter().map(|row| (row, self.a_row(row))).collect();
        (0..self.b.rows()).into_par_iter().try_for_each(|column| {
            let b = self.b_row(column);
            for (row, a) in &rows {
                let terms = a.iter().zip(&b).map(|(a, b)| a * b);
                let (sum, squares) =
                    terms.fold((0.0, 0.0), |(sum, squares), t| (sum + t, squares + t * t));
                let (got, addend) = observed(*row, column);
                let want = sum + addend;
                let allowed = self.rounding * want.abs() + ACCUMULATION * squares.sqrt();
                ensure!(
                    (got - want).abs() <= allowed,
                    "[{row}, {column}] is {got}, not {want} within {allowed}"
                );
            }
            Ok(())
        })
    }

    /// Covers every element twice at a small part of the cost, in the sums along each row and along
    /// each column of every 128 by 128 block. A few rows are compared element by element as well.
    pub fn check_sums(&self, observed: Observed<'_>) -> Outcome {
        let (a, b) = (|row| self.a_row(row), |column| self.b_row(column));
        let (rows, columns) = (self.rows.clone(), 0..self.b.rows());
        self.check_segments((&a, rows.clone()), (&b, columns.clone()), observed)
            .map_err(|error| format!("row {error}"))?;
        self.check_segments((&b, columns), (&a, rows.clone()), &|column, row| {
            observed(row, column)
        })
        .map_err(|error| format!("column {error}"))?;
        self.check_elements([rows.start, rows.start + rows.len() / 2, rows.end - 1], observed)
    }

    fn check_segments(
        &self,
        (line, lines): Lines<'_>,
        (other, others): Lines<'_>,
        observed: Observed<'_>,
    ) -> Outcome {
        let starts = others.clone().into_par_iter().step_by(SEGMENT);
        let segments: Vec<_> = starts
            .map(|start| Segment::sum(other, start..others.end.min(start + SEGMENT)))
            .collect();
        lines.into_par_iter().try_for_each(|index| {
            let values = line(index);
            let mean_square = dot(&values, &values) / values.len().max(1) as f64;
            for Segment { span, sum, squares } in &segments {
                let (mut got, mut got_squares) = (0.0, 0.0);
                for (value, addend) in span.clone().map(|other| observed(index, other)) {
                    (got, got_squares) = (got + value - addend, got_squares + value * value);
                }
                let want = dot(&values, sum);
                // Independent errors add in squares, and these bounds are ten of their deviations.
                let allowed = 4.0 * self.rounding * f64::sqrt(got_squares)
                    + ACCUMULATION * (mean_square * squares).sqrt();
                let close = (got - want).abs() <= allowed && allowed.is_finite();
                ensure!(close, "{index} sums to {got} over {span:?}, not {want} within {allowed}");
            }
            Ok(())
        })
    }

    fn a_row(&self, row: usize) -> Vec<f64> {
        self.a.decode(self.group, row, &self.depth)
    }

    fn b_row(&self, column: usize) -> Vec<f64> {
        self.b.decode(self.group, column, &self.depth)
    }
}

type Line<'a> = &'a (dyn Fn(usize) -> Vec<f64> + Sync);
type Lines<'a> = (Line<'a>, Range<usize>);

/// The sum of adjacent rows of one operand.
struct Segment {
    span: Range<usize>,
    sum: Vec<f64>,
    squares: f64,
}

impl Segment {
    fn sum(line: Line<'_>, span: Range<usize>) -> Self {
        let (mut sum, mut squares) = (Vec::new(), 0.0);
        for values in span.clone().map(line) {
            sum.resize(values.len(), 0.0);
            sum.iter_mut().zip(&values).for_each(|(sum, value)| *sum += value);
            squares += dot(&values, &values);
        }
        Self { span, sum, squares }
    }
}

/// Lengths are multiples of 16. Several running sums keep the adder busy.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let mut sums = [0.0; 4];
    for (a, b) in a.as_chunks::<4>().0.iter().zip(b.as_chunks::<4>().0) {
        sums = [
            sums[0] + a[0] * b[0],
            sums[1] + a[1] * b[1],
            sums[2] + a[2] * b[2],
            sums[3] + a[3] * b[3],
        ];
    }
    sums.iter().sum()
}
