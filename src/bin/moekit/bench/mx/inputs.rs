//! Synthetic operands. Any row can be drawn again from the seed, so the host never holds all of B.

use std::f64::consts::TAU;
use std::ops::Range;

use anyhow::Result;
use clap::ValueEnum;
use microfloat::{f4e2m1fn, f8e4m3fn};
use moekit::format::{Mx, MxLayout};
use moekit::ops::{MxShuffle, MxShuffleArgs};
use moekit::{DType, Stream};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

const BLOCK: usize = 32;
/// Rows are uploaded in bands of about this many elements.
pub const BAND_ELEMENTS: usize = 1 << 27;
/// A distribution is a table of this many codes.
const TABLE: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DataInit {
    /// 0.5
    Constant,
    /// U(-6, 6), or U(-3, 3) for FP4
    Uniform,
    /// N(0, 1)
    Gaussian,
    /// 2 sin(0.017 i + phase)
    Trig,
    /// Any code but NaN
    Random,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ScaleInit {
    /// The same as pow2_binomial
    Auto,
    /// 2^(Binomial(21, 0.5) - 11)
    #[value(name = "pow2_binomial")]
    Pow2Binomial,
    /// 2^-2 to 2^2
    Random,
    /// 1
    Constant,
}

pub struct Synthetic {
    pub codes: DType,
    pub rows: usize,
    pub k: usize,
    data: DataInit,
    scales: ScaleInit,
    seed: u64,
    table: Vec<u8>,
    /// Of each code.
    values: [f32; 256],
}

impl Synthetic {
    pub fn new(
        codes: DType,
        [rows, k]: [usize; 2],
        data: DataInit,
        scales: ScaleInit,
        seed: u64,
    ) -> Self {
        let fp4 = codes == DType::E2M1;
        let encode = |value: f64| match fp4 {
            true => f4e2m1fn::from_f32(value as f32).to_bits(),
            false => f8e4m3fn::from_f32(value as f32).to_bits(),
        };
        let entry = |index: usize| {
            let quantile = (index as f64 + 0.5) / TABLE as f64;
            match data {
                DataInit::Constant => encode(0.5),
                DataInit::Uniform => encode((2.0 * quantile - 1.0) * if fp4 { 3.0 } else { 6.0 }),
                // Box and Muller's transform, with angles spread evenly by the golden ratio.
                DataInit::Gaussian => encode(
                    (-2.0 * quantile.ln()).sqrt() * (TAU * 0.618_033_988_75 * index as f64).cos(),
                ),
                DataInit::Trig => encode(2.0 * (TAU * quantile).sin()),
                DataInit::Random if fp4 => index as u8 & 0x0F,
                DataInit::Random if index & 0x7F == 0x7F => index as u8 & 0x80,
                DataInit::Random => index as u8,
            }
        };
        let values = std::array::from_fn(|code| match fp4 {
            true => f4e2m1fn::from_bits(code as u8 & 0x0F).to_f32(),
            false => f8e4m3fn::from_bits(code as u8).to_f32(),
        });
        let (table, seed) =
            ((0..TABLE).map(entry).collect(), SmallRng::seed_from_u64(seed).random());
        Self { codes, rows, k, data, scales, seed, table, values }
    }

    /// One code for each element, and the scales.
    fn row(&self, row: usize) -> (Vec<u8>, Vec<u8>) {
        let mut rng = SmallRng::seed_from_u64(self.seed ^ row as u64);
        let mut entries = vec![0u16; self.k];
        if self.data == DataInit::Trig {
            // In turns, as a 64-bit fraction. The seed serves as the phase.
            let step = (0.017 / TAU * 2f64.powi(64)) as u64;
            let angle = |index: usize| step.wrapping_mul(index as u64).wrapping_add(self.seed);
            entries
                .iter_mut()
                .zip(row * self.k..)
                .for_each(|(entry, at)| *entry = (angle(at) >> 48) as u16);
        } else {
            rng.fill(&mut entries[..]);
        }
        let scale = |_| match self.scales {
            ScaleInit::Auto | ScaleInit::Pow2Binomial => {
                116 + (rng.random::<u32>() >> 11).count_ones() as u8
            }
            ScaleInit::Random => rng.random_range(125..=129),
            ScaleInit::Constant => 127,
        };
        let codes = entries.into_iter().map(|entry| self.table[usize::from(entry)]).collect();
        (codes, (0..self.k / BLOCK).map(scale).collect())
    }

    /// The values of some rows, row-major.
    pub fn values(&self, rows: Range<usize>) -> Vec<f32> {
        let mut values = Vec::with_capacity(rows.len() * self.k);
        for (codes, scales) in rows.map(|row| self.row(row)) {
            for (codes, scale) in codes.chunks(BLOCK).zip(scales) {
                let scale = 2f32.powi(i32::from(scale) - 127);
                values.extend(codes.iter().map(|&code| self.values[usize::from(code)] * scale));
            }
        }
        values
    }

    fn store(&self, row: usize, packed: &mut [u8], scales: &mut [u8]) {
        let (codes, drawn) = self.row(row);
        scales.copy_from_slice(&drawn);
        if self.codes == DType::E2M1 {
            let pairs = packed.iter_mut().zip(codes.as_chunks().0);
            pairs.for_each(|(byte, [low, high])| *byte = low | high << 4);
        } else {
            packed.copy_from_slice(&codes);
        }
    }

    /// Shuffles band by band on the device, so that it never holds the operand twice.
    pub fn upload(&self, stream: &Stream, layout: MxLayout) -> Result<Mx> {
        let mut whole = Mx::zeros(stream, self.codes, &[self.rows, self.k], layout)?;
        // Whole tiles of every layout.
        let height = (BAND_ELEMENTS / self.k).max(1).next_multiple_of(32);
        let (row_bytes, blocks) = (self.k * self.codes.bits() / 8, self.k / BLOCK);
        let [mut codes, mut scales] =
            [row_bytes, blocks].map(|bytes| vec![0; height.min(self.rows) * bytes]);
        for top in (0..self.rows).step_by(height) {
            let rows = height.min(self.rows - top);
            let (codes, scales) = (&mut codes[..rows * row_bytes], &mut scales[..rows * blocks]);
            let band = codes.par_chunks_mut(row_bytes).zip(scales.par_chunks_mut(blocks));
            band.zip(top..top + rows)
                .for_each(|((codes, scales), row)| self.store(row, codes, scales));
            let plain = Mx::new(
                stream.upload_bytes(codes, self.codes, &[rows, self.k])?,
                stream.upload_bytes(scales, DType::E8M0, &[rows, blocks])?,
                MxLayout::RowMajor,
            );
            let band = Mx::new(
                whole
                    .codes
                    .view_mut()
                    .narrow(0, top..top + layout.code_shape(&[rows, self.k])[0])?,
                whole
                    .scales
                    .view_mut()
                    .narrow(0, top..top + layout.scale_shape(&[rows, self.k])[0])?,
                layout,
            );
            let shuffle = MxShuffle::new(self.codes, rows, self.k, plain.layout, layout);
            stream.device().plan(shuffle)?.run(
                stream,
                MxShuffleArgs::new(plain.view(), band),
                None,
            )?;
        }
        Ok(whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(codes: DType, data: DataInit, scales: ScaleInit, seed: u64) -> Vec<f32> {
        Synthetic::new(codes, [64, 4096], data, scales, seed).values(0..64)
    }

    /// The mean, the standard deviation and the largest magnitude.
    fn moments(values: impl Iterator<Item = f32> + Clone) -> [f64; 3] {
        let mean = |of: fn(f64) -> f64| {
            values.clone().map(|value| of(value.into())).sum::<f64>()
                / values.clone().count() as f64
        };
        let largest = values.clone().fold(0.0, |largest, value| value.abs().max(largest));
        [mean(|x| x), (mean(|x| x * x) - mean(|x| x).powi(2)).sqrt(), largest.into()]
    }

    #[test]
    fn distributions_have_their_moments() {
        for (codes, data, wanted) in [
            (DType::E2M1, DataInit::Constant, [0.5, 0.0, 0.5]),
            (DType::E4M3, DataInit::Uniform, [0.0, 12f64.sqrt(), 6.0]),
            (DType::E2M1, DataInit::Uniform, [0.0, 1.75, 3.0]),
            (DType::E4M3, DataInit::Gaussian, [0.0, 1.0, 5.0]),
            (DType::E4M3, DataInit::Trig, [0.0, 2f64.sqrt(), 2.0]),
            (DType::E2M1, DataInit::Random, [0.0, 2.93, 6.0]),
        ] {
            let got = moments(draw(codes, data, ScaleInit::Constant, 0).into_iter());
            assert!(
                got.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 0.03),
                "{got:?}, not {wanted:?}"
            );
        }
        for (scales, wanted) in [(ScaleInit::Auto, [-0.5, 2.29]), (ScaleInit::Random, [0.0, 1.41])]
        {
            let halves = draw(DType::E4M3, DataInit::Constant, scales, 0);
            let got = moments(halves.iter().map(|half| half.log2() + 1.0));
            assert!(
                got.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 0.08),
                "{got:?}, not {wanted:?}"
            );
        }
    }

    #[test]
    fn the_seed_decides_the_values() {
        let draw = |seed| draw(DType::E4M3, DataInit::Random, ScaleInit::Random, seed);
        assert!(draw(1) == draw(1) && draw(1) != draw(2));
    }
}
