//! Matrices of exact values, with the variance that rounding gives each at most.

use crate::DType;
use crate::conformance::Outcome;
use crate::conformance::placed::shown;

/// What a GEMM may err by, as a share of the root of the sum of its squared products.
const GEMM_ERROR: f64 = 1.0 / 256.0;

/// Rounding to nearest shrinks values by about a twelfth of the squared step, since smaller ones are
/// more common. That is less than 2^-10 for each of two E4M3 factors.
const BIAS: f64 = 1.0 / 512.0;

#[derive(Clone)]
pub struct Noisy {
    pub columns: usize,
    pub values: Vec<f64>,
    pub variances: Vec<f64>,
}

impl Noisy {
    pub fn exact(columns: usize, values: Vec<f64>) -> Self {
        Self { columns, variances: vec![0.0; values.len()], values }
    }

    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self::exact(columns, vec![0.0; rows * columns])
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.columns
    }

    /// It has at least one row.
    pub fn transposed(&self) -> Self {
        let rows = self.rows();
        let turn = |all: &[f64]| {
            (0..all.len()).map(|at| all[at % rows * self.columns + at / rows]).collect()
        };
        Self { columns: rows, values: turn(&self.values), variances: turn(&self.variances) }
    }

    /// An error is even within a step, which is at most this share of the value.
    pub fn rounded(mut self, dtype: DType) -> Self {
        let (step, least) = match dtype {
            DType::Bf16 => (2f64.powi(-7), 0.0),
            DType::F16 => (2f64.powi(-10), 2f64.powi(-24)),
            _ => (2f64.powi(-23), 0.0),
        };
        for (variance, &value) in self.variances.iter_mut().zip(&self.values) {
            if value != 0.0 || *variance != 0.0 {
                *variance += (value.abs() * step).max(least).powi(2) / 12.0;
            }
        }
        self
    }

    /// E4M3 with scales along the rows. Its step is at most 1/8 of a value, or else 1/512 of the
    /// scale, which as a power of two may be twice the row's largest value over 448.
    pub fn quantized(mut self) -> Self {
        let rows = self.values.chunks(self.columns).zip(self.variances.chunks_mut(self.columns));
        for (values, variances) in rows {
            let least =
                values.iter().fold(0.0, |most, value| value.abs().max(most)) / 224.0 / 512.0;
            for (variance, value) in variances.iter_mut().zip(values) {
                *variance += (value.abs() / 8.0).max(least).powi(2) / 12.0;
            }
        }
        self
    }

    /// `self * other^T`.
    pub fn times(&self, other: &Self) -> Product {
        let (n, k) = (other.rows(), self.columns);
        let mut result = Self::zeros(self.rows(), n);
        // How much each factor's error moves the result along the result itself.
        let [mut by_a, mut by_b] = [self, other].map(|factor| vec![0.0; factor.values.len()]);
        for at in 0..result.values.len() {
            let (i, j) = (at / n * k, at % n * k);
            let (a, b) = (&self.values[i..i + k], &other.values[j..j + k]);
            let variances = self.variances[i..].iter().zip(&other.variances[j..]);
            let (mut sum, mut variance) = (0.0, 0.0);
            for ((a, b), (of_a, of_b)) in a.iter().zip(b).zip(variances) {
                sum += a * b;
                variance +=
                    of_a * (b * b + of_b) + of_b * a * a + (a * b * GEMM_ERROR).powi(2) / 3.0;
            }
            (result.values[at], result.variances[at]) = (sum, variance);
            by_a[i..].iter_mut().zip(b).for_each(|(total, b)| *total += sum * b);
            by_b[j..].iter_mut().zip(a).for_each(|(total, a)| *total += sum * a);
        }
        let each = by_a.iter().zip(&self.variances).chain(by_b.iter().zip(&other.variances));
        Product { result, shared: each.map(|(by, variance)| by * by * variance).sum() }
    }
}

pub struct Product {
    pub result: Noisy,
    /// Elements that share a factor do not err independently. This is the variance that the factors
    /// give to the product of the result's error and the result.
    pub shared: f64,
}

/// One output of the backward pass, as a sum of parts.
pub struct Gradient {
    pub name: String,
    pub total: Noisy,
    parts: Vec<Part>,
}

/// What one expert adds through one product.
struct Part {
    terms: Vec<(usize, f64)>,
    shared: f64,
}

impl Gradient {
    pub fn zeros(name: impl Into<String>, rows: usize, columns: usize) -> Self {
        Self { name: name.into(), total: Noisy::zeros(rows, columns), parts: Vec::new() }
    }

    /// `place` gives each row of the product its row here, and a factor.
    pub fn add(&mut self, product: &Product, place: impl Fn(usize) -> (usize, f64)) {
        let (Noisy { columns, values, variances }, mut terms) = (&product.result, Vec::new());
        let mut largest = 0f64;
        for (at, (value, variance)) in values.iter().zip(variances).enumerate() {
            let (row, factor) = place(at / columns);
            let to = row * columns + at % columns;
            self.total.values[to] += factor * value;
            self.total.variances[to] += factor * factor * variance;
            terms.push((to, factor * value));
            largest = largest.max(factor.abs());
        }
        self.parts.push(Part { terms, shared: product.shared * largest.powi(4) });
    }

    /// Each element is within 6 deviations, so one that nothing adds to is exactly 0. The errors of
    /// many elements average out, so the size of each part is also held to 6 of its own deviations.
    pub fn compare(&self, dtype: DType, got: &[f64]) -> Outcome {
        let (name, Noisy { columns, values, variances }) =
            (&self.name, self.total.clone().rounded(dtype));
        ensure!(got.len() == values.len(), "{name} has {} values, not {}", got.len(), values.len());
        for (at, (&got, value)) in got.iter().zip(&values).enumerate() {
            let deviation = variances[at].sqrt();
            ensure!(
                (got - value).abs() <= 6.0 * deviation,
                "{name}[{}, {}] is {}, not {value:e} +- {deviation:e}",
                at / columns,
                at % columns,
                shown(got)
            );
        }
        for (index, Part { terms, shared }) in self.parts.iter().enumerate() {
            let sum = |of: &dyn Fn(usize, f64) -> f64| -> f64 {
                terms.iter().map(|&(at, term)| of(at, term)).sum()
            };
            let error = sum(&|at, term| (got[at] - values[at]) * term);
            let variance = shared + sum(&|at, term| variances[at] * term * term);
            let size = sum(&|_, term| term * term);
            let allowed = 6.0 * variance.sqrt() + BIAS * size;
            ensure!(
                error.abs() <= allowed,
                "part {index} of {name} is off by {:e} of its size, and not by at most {:e}",
                error / size,
                allowed / size
            );
        }
        Ok(())
    }
}
