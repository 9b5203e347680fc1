//! A layer's parameters on the host and on the device, and its oracle.

use rand::Rng;
use rand::rngs::SmallRng;

use super::{Spec, weight_only};
use crate::conformance::numbers::{E4M3, rng};
use crate::conformance::placed::*;
use crate::conformance::{Outcome, Rig, quantize, router, swiglu};
use crate::format::{Fp8, Fp8Scales, Mx, MxLayout, ScaleBlock};
use crate::ops::WeightFormat::{Bf16, Fp8Row, Int4, Mxfp4, Mxfp8, Nvfp4};
use crate::ops::*;
use crate::{DType, Tensor, View};

pub const NAN_CODE: u8 = 0x7F;

/// `[experts, outputs, inputs]` as block FP8, with values that are exact in `format`.
#[derive(Clone)]
pub struct Matrices {
    pub format: WeightFormat,
    pub shape: [usize; 3],
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
}

impl Matrices {
    /// Outputs have a deviation of about `gain` times that of the inputs.
    fn random(rng: &mut SmallRng, format: WeightFormat, shape: [usize; 3], gain: f32) -> Self {
        const ALSO_E2M1: [u8; 7] = [0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C];
        const INTEGERS: [u8; 4] = [0x38, 0x40, 0x44, 0x48];
        let fp8 = format == WeightFormat::Fp8;
        let code = |_| {
            let bits: u8 = rng.random();
            let magnitude = match format {
                WeightFormat::Fp8 => 0x28 + bits % 24,
                Bf16 | Fp8Row => 0x38 + bits % 24,
                Mxfp8 | Mxfp4 | Nvfp4 => ALSO_E2M1[usize::from(bits % 7)],
                Int4 => INTEGERS[usize::from(bits % 4)],
            };
            (bits & 0x80) | magnitude
        };
        let codes = (0..shape.iter().product()).map(code).collect();
        let blocks = ScaleBlock::Tile.scale_shape(&shape).iter().product();
        let scale = |_| {
            let scale = rng.random_range(0.5..1.5) * gain / (shape[2] as f32).sqrt();
            if fp8 { scale } else { 2f32.powi(scale.log2().round() as i32 - 2) }
        };
        Self { format, shape, codes, scales: (0..blocks).map(scale).collect() }
    }

    /// One row, counting through all experts.
    pub fn row(&self, row: usize) -> impl Iterator<Item = f64> {
        let ([_, outputs, inputs], values) = (self.shape, &*E4M3);
        let block_row = row / outputs * outputs.div_ceil(128) + row % outputs / 128;
        let scales = &self.scales[block_row * inputs.div_ceil(128)..];
        let codes = self.codes[row * inputs..][..inputs].iter().enumerate();
        codes.map(|(k, &code)| values[usize::from(code)] * f64::from(scales[k / 128]))
    }

    fn apply(&self, expert: usize, input: &[f64], biases: Option<&[f64]>) -> Vec<Projected> {
        let output = |row| {
            let terms = self.row(row).zip(input).map(|(w, x)| w * x);
            let (product, squares) =
                terms.fold((0.0, 0.0), |(sum, squares), term| (sum + term, squares + term * term));
            Projected { product, squares, bias: biases.map_or(0.0, |biases| biases[row]) }
        };
        (expert * self.shape[1]..).take(self.shape[1]).map(output).collect()
    }

    /// The values that the layer multiplies these weights by.
    pub fn quantized_input(&self, state: &[f64], fp8_scales: Fp8Scales) -> Vec<f64> {
        // MXFP8 is block FP8 on rows of 32, with powers of two for scales.
        let (rows, scales) = match self.format {
            WeightFormat::Fp8 => (Rows::matrix(1, state.len()), fp8_scales),
            Mxfp8 | Mxfp4 => (Rows::matrix(state.len() / 32, 32), Fp8Scales::PowerOfTwo),
            Bf16 | Fp8Row | Nvfp4 | Int4 => {
                return state.iter().map(|&value| rounded(DType::Bf16, value)).collect();
            }
        };
        let spec = quantize::Spec {
            dtype: DType::F32,
            scales,
            ..quantize::Spec::new(rows, ScaleBlock::Row)
        };
        let (codes, scales) = quantize::oracle(&spec, state);
        quantize::dequantized(&spec, &codes, &scales)
    }

    fn upload(&self, rig: &Rig, shared: bool) -> Outcome<Weight<Tensor>> {
        let (stream, shape) = (&rig.stream, &self.shape[usize::from(shared)..]);
        let codes = match self.format {
            WeightFormat::Fp8 => {
                let codes = stream.upload_bytes(&self.codes, DType::E4M3, shape)?;
                let scales = stream.upload(&self.scales, &ScaleBlock::Tile.scale_shape(shape))?;
                return Ok(Fp8::new(codes, scales, ScaleBlock::Tile).into());
            }
            Bf16 | Fp8Row | Nvfp4 | Int4 => {
                return Ok(weight_only::stored(self).upload(rig, shape)?.into());
            }
            Mxfp8 => DType::E4M3,
            Mxfp4 => DType::E2M1,
        };
        let ([experts, outputs, inputs], layout) = (self.shape, MxLayout::ShuffledB);
        // Quantizing turns a NaN into a NaN scale. MXFP8 has a code for it, which is put back below.
        let keeps_nans = codes == DType::E4M3 && self.codes.contains(&NAN_CODE);
        let values = (0..experts * outputs).flat_map(|row| self.row(row));
        let values =
            values.map(|value| if keeps_nans && value.is_nan() { 0.0 } else { value as f32 });
        let values = stream.upload(&values.collect::<Vec<_>>(), shape)?;
        let mut mx = Mx::zeros(stream, codes, shape, layout)?;
        let op = MxQuantize::new(codes, outputs, inputs).input(DType::F32).layout(layout);
        let plan = rig.device.plan(if shared { op } else { op.batch(experts) })?;
        rig.run(&plan, MxQuantizeArgs::new(values.view(), mx.view_mut()))?;
        if keeps_nans {
            let mut bytes = stream.download_bytes(mx.codes.view())?;
            for (at, _) in self.codes.iter().enumerate().filter(|(_, code)| **code == NAN_CODE) {
                let (row, k, padded) = (at / inputs, at % inputs, inputs.next_multiple_of(128));
                bytes[row / 16 * 16 * padded + k / 16 * 256 + row % 16 * 16 + k % 16] = NAN_CODE;
            }
            stream.write_bytes(mx.codes.view_mut(), &bytes)?;
        }
        Ok(mx.into())
    }
}

/// One output of a projection.
pub struct Projected {
    pub product: f64,
    /// The sum of the squares of the product's terms.
    pub squares: f64,
    bias: f64,
}

impl Projected {
    pub fn value(&self) -> f64 {
        self.product + self.bias
    }
}

/// What one expert adds to one token's output.
pub struct Term<'a> {
    pub matrices: &'a [Matrices; 3],
    pub weight: f64,
    pub activated: Vec<f64>,
    pub down: Vec<Projected>,
}

/// Arrays are in the order gate, up, down.
#[derive(Clone)]
pub struct Model {
    pub spec: Spec,
    pub router: router::Parameters,
    pub experts: [Matrices; 3],
    pub shared: Option<[Matrices; 3]>,
    pub shared_gate: Option<Vec<f64>>,
    pub biases: Option<[Vec<f64>; 3]>,
}

/// A token's experts and their weights.
pub type Route = Vec<(Option<usize>, f64)>;

/// The exact value of an output, and the variance that rounding gives it at most.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub value: f64,
    pub variance: f64,
}

impl Model {
    /// Gate and up values reach the limits of the clamped activations.
    pub fn random(spec: &Spec) -> Self {
        let (rng, MoeConfig { experts, hidden, intermediate, format, shared, .. }) =
            (&mut rng(14), spec.config());
        let mut three = |format, count, width| {
            let shapes = [
                ([count, width, hidden], 6.0),
                ([count, width, hidden], 6.0),
                ([count, hidden, width], 0.1),
            ];
            shapes.map(|(shape, gain)| Matrices::random(rng, format, shape, gain))
        };
        let (routed, shared) = (
            three(format, experts, intermediate),
            shared.map(|s| three(s.format, 1, s.intermediate)),
        );
        let biases = |dtype| {
            [intermediate, intermediate, hidden].map(|n| random(rng, dtype, experts * n, 2.0))
        };
        let router = router::Parameters::random(&spec.router);
        Self {
            spec: spec.clone(),
            router,
            experts: routed,
            shared,
            biases: spec.biases.map(biases),
            shared_gate: (spec.gated && spec.shared.is_some())
                .then(|| random(rng, DType::Bf16, hidden, (hidden as f64).powf(-0.5))),
        }
    }

    pub fn upload(&self, rig: &Rig) -> Outcome<OnDevice> {
        let three = |[gate, up, down]: &[Matrices; 3], shared| -> Outcome<_> {
            Ok([gate.upload(rig, shared)?, up.upload(rig, shared)?, down.upload(rig, shared)?])
        };
        let (experts, margins) = (self.spec.router.experts, self.spec.router.margins);
        let bias = |values: &Vec<f64>| {
            let dtype = self.spec.biases.unwrap_or(DType::F32);
            Placed::input(rig, values, dtype, &[experts, values.len() / experts], margins)
        };
        let gate = |row: &Vec<f64>| Placed::input(rig, row, DType::Bf16, &[1, row.len()], margins);
        Ok(OnDevice {
            shared_gate: self.shared_gate.as_ref().map(gate).transpose()?,
            router: self.router.upload(rig)?,
            experts: three(&self.experts, false)?,
            shared: self.shared.as_ref().map(|shared| three(shared, true)).transpose()?,
            biases: self.biases.iter().flatten().map(bias).collect::<Outcome<_>>()?,
            held: self.spec.held(),
        })
    }

    /// The input is quantized as the layer does it, and nothing else is rounded.
    pub fn terms<'a>(&'a self, state: &[f64], route: &Route) -> Vec<Term<'a>> {
        let (config, held) = (self.spec.config(), self.spec.held());
        let term = |matrices: &'a [Matrices; 3],
                    (expert, activation),
                    biases: Option<&[Vec<f64>; 3]>,
                    weight,
                    state: &[f64]| {
            let project = |which: usize, input: &[f64]| {
                matrices[which].apply(expert, input, biases.map(|biases| &biases[which][..]))
            };
            let input = matrices[0].quantized_input(state, config.input_scales);
            let pairs = project(0, &input).into_iter().zip(project(1, &input));
            let activated: Vec<_> =
                pairs.map(|(g, u)| swiglu::oracle(activation, g.value(), u.value())).collect();
            Term { matrices, weight, down: project(2, &activated), activated }
        };
        let routed = route.iter().filter_map(|&(expert, weight)| {
            let expert = expert.filter(|expert| held.contains(expert))?;
            let (before, after) =
                if config.weight_on_input { (weight, 1.0) } else { (1.0, weight) };
            let weighted =
                |x: &f64| rounded(self.spec.router.dtype, rounded(DType::F32, x * before));
            let state: Vec<_> = state.iter().map(weighted).collect();
            Some(term(
                &self.experts,
                (expert, config.activation),
                self.biases.as_ref(),
                after,
                &state,
            ))
        });
        let gate = self.shared_gate.as_ref().map_or(1.0, |gate| {
            let logit: f64 = gate.iter().zip(state).map(|(w, x)| w * x).sum();
            1.0 / (1.0 + (-logit).exp())
        });
        let activation = match config.activation {
            Activation::ClampedSilu { shared_limit, .. } => {
                Activation::ClampedSilu { limit: shared_limit, shared_limit }
            }
            other => other,
        };
        let shared = |shared| term(shared, (0, activation), None, gate, state);
        routed.chain(self.shared.iter().map(shared)).collect()
    }

    /// On random data the activations' quantization would not come out the same after any rounding
    /// difference, so it goes into the variance.
    pub fn token(&self, state: &[f64], route: &Route) -> Vec<Estimate> {
        let mut output = vec![Estimate::default(); state.len()];
        for Term { matrices, weight, down, .. } in self.terms(state, route) {
            // E4M3 errs evenly within a step of at most 1/8 of a value, and BF16 within 1/128. Where
            // activations are not quantized, gate, up and their product may each be rounded.
            let step: f64 = match matrices[0].format {
                WeightFormat::Fp8 | Mxfp8 | Mxfp4 => 1.0 / 8.0,
                Bf16 | Fp8Row | Nvfp4 | Int4 => 1.0 / 32.0,
            };
            for (estimate, down) in output.iter_mut().zip(down) {
                let sum = down.value();
                estimate.value += weight * sum;
                estimate.variance +=
                    weight * weight * (down.squares * step * step + sum * sum / 16384.0) / 12.0;
            }
        }
        output
    }
}

pub struct OnDevice {
    router: router::OnDevice,
    experts: [Weight<Tensor>; 3],
    shared: Option<[Weight<Tensor>; 3]>,
    shared_gate: Option<Placed>,
    biases: Vec<Placed>,
    held: std::ops::Range<usize>,
}

impl OnDevice {
    pub fn view(&self) -> MoeWeights<View<'_>> {
        let held = |all| View::narrow(all, 0, self.held.clone()).expect("experts that exist");
        let shared = self.shared.as_ref().map(|shared| borrow(shared, |all| all));
        let biases = match &self.biases[..] {
            [g, u, d] => Some(ExpertBiases::new(held(g.view()), held(u.view()), held(d.view()))),
            _ => None,
        };
        MoeWeights::new(borrow(&self.experts, held))
            .router(self.router.view())
            .shared(shared)
            .shared_gate(self.shared_gate.as_ref().map(Placed::view))
            .biases(biases)
    }
}

fn borrow<'a>(
    three: &'a [Weight<Tensor>; 3],
    part: impl Fn(View<'a>) -> View<'a>,
) -> ExpertWeights<View<'a>> {
    let [gate, up, down] = three.each_ref().map(|weight| match weight {
        Weight::Fp8(w) => {
            Weight::from(Fp8::new(part(w.codes.view()), part(w.scales.view()), w.block))
        }
        Weight::Mx(w) => {
            Weight::from(Mx::new(part(w.codes.view()), part(w.scales.view()), w.layout))
        }
        Weight::WeightOnly(w) => Weight::from(w.map(|each| part(each.view()))),
    });
    ExpertWeights::new(gate, up, down)
}
