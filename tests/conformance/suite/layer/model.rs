//! A layer's parameters on the host and on the device, and its oracle.

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{ExpertBiases, ExpertWeights, MoeConfig, MoeWeights, Weight};
use moekit::{DType, Tensor, View};
use rand::Rng;
use rand::rngs::SmallRng;

use super::Spec;
use crate::suite::numbers::{E4M3, rng};
use crate::suite::placed::*;
use crate::suite::{Outcome, Rig, quantize, router, swiglu};

/// `[experts, outputs, inputs]` in block FP8.
pub struct Matrices {
    shape: [usize; 3],
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
}

impl Matrices {
    /// Outputs have a deviation of about `gain` times that of the inputs.
    fn random(rng: &mut SmallRng, shape: [usize; 3], gain: f32) -> Self {
        let code = |_| {
            let bits: u8 = rng.random();
            (bits & 0x80) | (0x28 + bits % 24)
        };
        let codes = (0..shape.iter().product()).map(code).collect();
        let blocks = ScaleBlock::Tile.scale_shape(&shape).iter().product();
        let scale = |_| rng.random_range(0.5..1.5) * gain / (shape[2] as f32).sqrt();
        Self { shape, codes, scales: (0..blocks).map(scale).collect() }
    }

    /// Each output, and the sum of the squares of its terms.
    fn apply(&self, expert: usize, input: &[f64]) -> Vec<(f64, f64)> {
        let ([_, outputs, inputs], values) = (self.shape, &*E4M3);
        let output = |row: usize| {
            let codes = &self.codes[(expert * outputs + row) * inputs..][..inputs];
            let scales =
                &self.scales[(expert * outputs.div_ceil(128) + row / 128) * inputs.div_ceil(128)..];
            let term =
                |k: usize| input[k] * values[usize::from(codes[k])] * f64::from(scales[k / 128]);
            (0..inputs).map(term).fold((0.0, 0.0), |(sum, squares), t| (sum + t, squares + t * t))
        };
        (0..outputs).map(output).collect()
    }

    fn upload(&self, rig: &Rig, shared: bool) -> Outcome<Fp8> {
        let (shape, block) = (&self.shape[usize::from(shared)..], ScaleBlock::Tile);
        let codes = rig.stream.upload_bytes(&self.codes, DType::E4M3, shape)?;
        Ok(Fp8::new(codes, rig.stream.upload(&self.scales, &block.scale_shape(shape))?, block))
    }
}

/// Arrays are in the order gate, up, down.
pub struct Model {
    pub spec: Spec,
    pub router: router::Parameters,
    pub experts: [Matrices; 3],
    pub shared: Option<[Matrices; 3]>,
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
        let (rng, MoeConfig { experts, hidden, intermediate, shared, .. }) =
            (&mut rng(14), spec.config());
        let mut three = |count, width| {
            let shapes = [
                ([count, width, hidden], 6.0),
                ([count, width, hidden], 6.0),
                ([count, hidden, width], 0.1),
            ];
            shapes.map(|(shape, gain)| Matrices::random(rng, shape, gain))
        };
        let (routed, shared) =
            (three(experts, intermediate), shared.map(|s| three(1, s.intermediate)));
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
        Ok(OnDevice {
            router: self.router.upload(rig)?,
            experts: three(&self.experts, false)?,
            shared: self.shared.as_ref().map(|shared| three(shared, true)).transpose()?,
            biases: self.biases.iter().flatten().map(bias).collect::<Outcome<_>>()?,
            held: self.spec.held(),
        })
    }

    /// It quantizes the input as the layer does. The activations' quantization would not come out
    /// the same after any rounding difference, so it goes into the variance instead.
    pub fn token(&self, state: &[f64], route: &Route) -> Vec<Estimate> {
        let (config, held) = (self.spec.config(), self.spec.held());
        let rows = quantize::Spec::new(Rows::matrix(1, state.len()), ScaleBlock::Row);
        let rows = quantize::Spec { dtype: DType::F32, scales: config.input_scales, ..rows };
        let (codes, scales) = quantize::oracle(&rows, state);
        let input = quantize::dequantized(&rows, &codes, &scales);

        let mut output = vec![Estimate::default(); state.len()];
        let mut add =
            |matrices: &[Matrices; 3], expert, biases: Option<&[Vec<f64>; 3]>, weight: f64| {
                let project = |which: usize, input: &[f64]| {
                    let mut outputs = matrices[which].apply(expert, input);
                    let bias = biases
                        .iter()
                        .flat_map(|biases| &biases[which][expert * matrices[which].shape[1]..]);
                    outputs.iter_mut().zip(bias).for_each(|((sum, _), bias)| *sum += bias);
                    outputs
                };
                let pairs = project(0, &input).into_iter().zip(project(1, &input));
                let activated: Vec<_> =
                    pairs.map(|(g, u)| swiglu::oracle(config.activation, g.0, u.0)).collect();
                for (estimate, (sum, squares)) in output.iter_mut().zip(project(2, &activated)) {
                    estimate.value += weight * sum;
                    // E4M3 errs evenly within a step of at most 1/8 of a value, and BF16 within 1/128.
                    estimate.variance +=
                        weight * weight * (squares / 64.0 + sum * sum / 16384.0) / 12.0;
                }
            };
        for &(expert, weight) in route {
            if let Some(expert) = expert.filter(|expert| held.contains(expert)) {
                add(&self.experts, expert, self.biases.as_ref(), weight);
            }
        }
        self.shared.iter().for_each(|shared| add(shared, 0, None, 1.0));
        output
    }
}

pub struct OnDevice {
    router: router::OnDevice,
    experts: [Fp8<Tensor>; 3],
    shared: Option<[Fp8<Tensor>; 3]>,
    biases: Vec<Placed>,
    held: std::ops::Range<usize>,
}

impl OnDevice {
    pub fn view(&self) -> MoeWeights<View<'_>> {
        let held = |all| View::narrow(all, 0, self.held.clone()).expect("experts that exist");
        let [gate, up, down] = self.experts.each_ref().map(|all| {
            Weight::from(Fp8::new(held(all.codes.view()), held(all.scales.view()), all.block))
        });
        let shared =
            self.shared.as_ref().map(|[g, u, d]| ExpertWeights::new(g.view(), u.view(), d.view()));
        let biases = match &self.biases[..] {
            [g, u, d] => Some(ExpertBiases::new(held(g.view()), held(u.view()), held(d.view()))),
            _ => None,
        };
        MoeWeights::new(ExpertWeights::new(gate, up, down))
            .router(self.router.view())
            .shared(shared)
            .biases(biases)
    }
}
