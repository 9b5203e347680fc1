//! The MX formats as the oracles see them: one code per byte, with no padding.

pub mod convert;
pub mod fp8_fp4;
mod fp8_fp4_models;
pub mod gemm;
mod gemm_faults;

use rand::Rng;

use super::numbers::{E2M1, E4M3, rng};
use super::{Case, Guarded, Outcome, Rig};
use crate::format::{Mx, MxLayout};
use crate::{DType, View, ViewMut};

pub const BLOCK: usize = 32;
pub const FORMATS: [DType; 2] = [DType::E4M3, DType::E2M1];
const ONE_SCALE: u8 = 127;

pub fn cases() -> Vec<Case> {
    let gemms = gemm::cases().into_iter().chain(gemm_faults::cases());
    convert::cases().into_iter().chain(fp8_fp4::cases()).chain(gemms).collect()
}

pub fn layouts(codes: DType) -> Vec<MxLayout> {
    let mut layouts = vec![MxLayout::RowMajor, MxLayout::ShuffledScales, MxLayout::ShuffledB];
    layouts.extend((codes == DType::E4M3).then_some(MxLayout::ShuffledA));
    layouts
}

fn code_value(codes: DType, code: u8) -> f64 {
    match codes {
        DType::E2M1 => E2M1[usize::from(code & 15)],
        _ => E4M3[usize::from(code)],
    }
}

/// The first code with this value.
fn code_of(codes: DType, value: f64) -> u8 {
    (0..=255).find(|&code| code_value(codes, code) == value).expect("a value of the format")
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub matrices: Option<usize>,
    pub rows: usize,
    pub k: usize,
}

impl Shape {
    pub const fn matrix(rows: usize, k: usize) -> Self {
        Self { matrices: None, rows, k }
    }

    pub fn axes(self) -> Vec<usize> {
        self.matrices.into_iter().chain([self.rows, self.k]).collect()
    }

    fn elements(self) -> usize {
        self.axes().iter().product()
    }
}

#[derive(Clone)]
struct HostMx {
    dtype: DType,
    shape: Shape,
    codes: Vec<u8>,
    scales: Vec<u8>,
}

impl HostMx {
    fn filled(dtype: DType, shape: Shape, value: f64) -> Self {
        let codes = vec![code_of(dtype, value); shape.elements()];
        Self { dtype, shape, scales: vec![ONE_SCALE; codes.len() / BLOCK], codes }
    }

    /// Any finite codes, with scales close enough that every block counts in a sum.
    fn random(dtype: DType, shape: Shape, seed: u64) -> Self {
        let (mut rng, mut mx) = (rng(seed), Self::filled(dtype, shape, 0.0));
        let finite = |code: u8| if code & 0x7F == 0x7F { code & 0x80 } else { code };
        mx.codes.fill_with(|| finite(rng.random::<u8>() >> (8 - dtype.bits())));
        mx.scales.fill_with(|| rng.random_range(ONE_SCALE - 3..=ONE_SCALE + 3));
        mx
    }

    fn values(&self) -> Vec<f64> {
        let scale =
            |byte: u8| if byte == 0xFF { f64::NAN } else { 2f64.powi(i32::from(byte) - 127) };
        let blocks = self.codes.chunks(BLOCK).zip(self.scales.iter().map(|&byte| scale(byte)));
        let value = |code: u8, scale: f64| code_value(self.dtype, code) * scale;
        blocks
            .flat_map(|(codes, scale)| codes.iter().map(move |&code| value(code, scale)))
            .collect()
    }

    /// The bytes of the codes and of the scales in a layout, padding included.
    fn stored(&self, layout: MxLayout) -> [Vec<u8>; 2] {
        let packed = match self.dtype {
            DType::E2M1 => self.codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect(),
            _ => self.codes.clone(),
        };
        let code_tile = match layout {
            MxLayout::RowMajor => return [packed, self.scales.clone()],
            MxLayout::ShuffledA => [2, 128],
            MxLayout::ShuffledB => [16, 16],
            _ => [1, 1],
        };
        let widths = [self.shape.k, self.shape.k.next_multiple_of(128)];
        [
            self.tiled(&packed, widths.map(|k| k * self.dtype.bits() / 8), code_tile, 0),
            self.tiled(&self.scales, widths.map(|k| k / BLOCK), [32, 4], ONE_SCALE),
        ]
    }

    fn tiled(
        &self,
        plain: &[u8],
        [width, padded]: [usize; 2],
        tile: [usize; 2],
        pad: u8,
    ) -> Vec<u8> {
        let mut stored = Vec::new();
        for matrix in plain.chunks((self.shape.rows * width).max(1)) {
            for top in (0..self.shape.rows).step_by(tile[0]) {
                for left in (0..padded).step_by(tile[1]) {
                    for row in top..top + tile[0] {
                        let byte =
                            |column| matrix.get(row * width + column).filter(|_| column < width);
                        stored.extend((left..left + tile[1]).map(|at| *byte(at).unwrap_or(&pad)));
                    }
                }
            }
        }
        stored
    }

    fn upload(&self, rig: &Rig, layout: MxLayout) -> Outcome<Mx> {
        let ([codes, scales], axes) = (self.stored(layout), self.shape.axes());
        let codes = rig.stream.upload_bytes(&codes, self.dtype, &layout.code_shape(&axes))?;
        let scales = rig.stream.upload_bytes(&scales, DType::E8M0, &layout.scale_shape(&axes))?;
        Ok(Mx::new(codes, scales, layout))
    }
}

/// An MX output, poisoned and guarded.
struct MxOutput(Mx<Guarded>);

impl MxOutput {
    fn new(rig: &Rig, codes: DType, shape: Shape, layout: MxLayout) -> Outcome<Self> {
        let codes = rig.output(codes, &layout.code_shape(&shape.axes()))?;
        let scales = rig.output(DType::E8M0, &layout.scale_shape(&shape.axes()))?;
        Ok(Self(Mx::new(codes, scales, layout)))
    }

    fn view(&self) -> Mx<View<'_>> {
        Mx::new(self.0.codes.view(), self.0.scales.view(), self.0.layout)
    }

    fn view_mut(&mut self) -> Mx<ViewMut<'_>> {
        Mx::new(self.0.codes.view_mut(), self.0.scales.view_mut(), self.0.layout)
    }

    fn expect(&self, rig: &Rig, wanted: &HostMx) -> Outcome {
        let (layout, parts) =
            (self.0.layout, [("codes", &self.0.codes), ("scales", &self.0.scales)]);
        for ((name, part), wanted) in parts.into_iter().zip(wanted.stored(layout)) {
            let got = part.read_bytes(rig)?;
            ensure!(got.len() == wanted.len(), "{layout:?} {name}: {} bytes", got.len());
            if let Some(at) = (0..got.len()).find(|&at| got[at] != wanted[at]) {
                let (got, wanted) = (got[at], wanted[at]);
                return Err(format!("{layout:?} {name}[{at}] is {got:#x}, not {wanted:#x}").into());
            }
        }
        Ok(())
    }
}
