//! The kernel against a scalar model of its order of summation, bit for bit. The conformance cases
//! see only the processor's best instruction set, so these run every one that it has.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::DType;
use crate::format::{self, MX_BLOCK, Mx, MxLayout, e4m3, mx_block};
use crate::ops::mx::Plane;

/// A row-major MX matrix.
struct Matrix {
    dtype: DType,
    rows: usize,
    k: usize,
    codes: Vec<u8>,
    /// In words, which keeps them aligned.
    scales: Vec<u32>,
}

impl Matrix {
    /// `code` and `scale` are given a row, and a byte's place in it.
    fn new(
        dtype: DType,
        [rows, k]: [usize; 2],
        mut code: impl FnMut(usize, usize) -> u8,
        scale: impl Fn(usize, usize) -> u8,
    ) -> Self {
        let (bytes, blocks) = (dtype.bytes(k), k / MX_BLOCK);
        let codes = (0..rows * bytes).map(|at| code(at / bytes, at % bytes)).collect();
        let scales: Vec<_> = (0..rows * blocks).map(|at| scale(at / blocks, at % blocks)).collect();
        Self { dtype, rows, k, codes, scales: bytemuck::pod_collect_to_vec(&scales) }
    }

    /// With no NaN.
    fn random(dtype: DType, shape: [usize; 2], rng: &mut SmallRng) -> Self {
        let code = |_, _| rng.random_range(0..0x7F) | rng.random::<u8>() & 0x80;
        Self::new(dtype, shape, code, |row, block| 120 + ((3 * row + block) % 11) as u8)
    }

    /// Each row has one byte of codes that is not zero.
    fn diagonal(dtype: DType, code: impl Fn(u8) -> u8, scale: impl Fn(u8) -> u8) -> Self {
        let code = |row, at| if at == row % dtype.bytes(STEP) { code(row as u8) } else { 0 };
        Self::new(dtype, [256, STEP], code, |row, _| scale(row as u8))
    }

    fn planes(&self) -> Mx<Plane> {
        let plane = |bytes: &[u8]| {
            let (address, row_bytes) =
                (bytes.as_ptr().expose_provenance(), bytes.len() / self.rows);
            let (rows, tile) = (self.rows, format::Tile::NONE);
            Plane { address, matrix_stride: 0, row_stride: row_bytes, rows, row_bytes, tile }
        };
        Mx::new(plane(&self.codes), plane(bytemuck::cast_slice(&self.scales)), MxLayout::RowMajor)
    }

    fn values(&self) -> Vec<f32> {
        let codes = self.codes.iter().map(|&code| usize::from(code));
        let values: Vec<f32> = match self.dtype {
            DType::E2M1 => codes.flat_map(|pair| mx_block::e2m1_pairs()[pair]).collect(),
            _ => codes.map(|code| e4m3::values()[code]).collect(),
        };
        let scales: &[u8] = bytemuck::cast_slice(&self.scales);
        let scaled = |(at, value)| value * mx_block::scale_value(scales[at / MX_BLOCK]);
        values.into_iter().enumerate().map(scaled).collect()
    }
}

/// Each level, and whether it fuses a multiplication with its addition.
fn levels() -> Vec<(Level, bool)> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let levels = [
        best.as_avx512().map(|simd| (simd.level(), true)),
        best.as_avx2().map(|simd| (Level::Avx2(simd), true)),
        best.as_sse4_2().map(|simd| (Level::Sse4_2(simd), false)),
        best.as_sse2().map(|simd| (Level::Sse2(simd), false)),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let levels = [Some((best, cfg!(target_arch = "aarch64")))];
    levels.into_iter().flatten().collect()
}

fn model(a: &[f32], b: &[f32], fused: bool) -> f32 {
    let add = |sum, (a, b): (&f32, &f32)| if fused { a.mul_add(*b, sum) } else { a * b + sum };
    let steps = a.chunks(STEP).zip(b.chunks(STEP)).map(|(a, b)| a.iter().zip(b).fold(0.0, add));
    steps.fold(0.0, |total, sum| total + sum)
}

fn check(a: &Matrix, b: &Matrix) {
    let (a_planes, b_planes, k) = (a.planes(), b.planes(), a.k);
    let tile = Tile {
        a: Factor::mx(&a_planes, a.dtype, 0),
        b: Factor::mx(&b_planes, b.dtype, 0),
        rows: 0..a.rows,
        columns: 0..b.rows,
        depth: 0..k,
    };
    let (a_values, b_values, buffers) = (a.values(), b.values(), &mut Buffers::default());
    for (level, fused) in levels() {
        let compare = |buffers: &Buffers| {
            for (row, a) in a_values.chunks(k).enumerate() {
                let sums = buffers.sums[row * tile.sums_stride()..].as_flattened();
                for (column, b) in b_values.chunks(k).enumerate() {
                    let (got, wanted) = (sums[column], model(a, b, fused));
                    let same = got.to_bits() == wanted.to_bits() || got.is_nan() && wanted.is_nan();
                    assert!(same, "{level:?}: [{row}, {column}] is {got:e}, not {wanted:e}");
                }
            }
        };
        // SAFETY: the matrices are in host memory, and are whole panels and steps.
        assert_eq!(unsafe { tile.multiply(level, buffers) }.count(), a.rows);
        compare(buffers);

        // AVX-512's wider strips, which need none of its instructions.
        buffers.sums.fill([0.0; LANES]);
        // SAFETY: as above.
        dispatch!(level, simd => unsafe { tile.add_products::<_, 2>(simd, buffers) });
        compare(buffers);
    }
}

#[test]
fn every_strip_sums_in_one_order() {
    let rng = &mut SmallRng::seed_from_u64(1);
    for dtype in [DType::E4M3, DType::E2M1] {
        let b = Matrix::random(dtype, [3 * LANES, 3 * STEP], rng);
        // The last has more rows than are kept decoded at this depth.
        for rows in (1..=2 * STRIP_ROWS + 1).chain([DECODED_BYTES / 4 / b.k + 1]) {
            check(&Matrix::random(DType::E4M3, [rows, b.k], rng), &b);
        }
    }
}

#[test]
fn every_code_and_scale_has_its_value() {
    const ONE: u8 = 0x38;
    let every = |dtype| {
        [Matrix::diagonal(dtype, |row| row, |_| 127), Matrix::diagonal(dtype, |_| ONE, |row| row)]
    };
    let weights =
        |rows| Matrix::new(DType::E4M3, [rows, STEP], |_, at| ONE + at as u8 % 7, |_, _| 127);
    for b in [DType::E4M3, DType::E2M1].into_iter().flat_map(every) {
        check(&weights(1), &b);
        check(&weights(2), &b);
    }
    for a in every(DType::E4M3) {
        check(&a, &weights(LANES));
    }
}
