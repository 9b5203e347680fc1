//! The layer's gradients in `f64`. Inputs are quantized as the op does it. Every later rounding would
//! not come out the same after any small difference, so it goes into the variance.

use super::noisy::{Gradient, Noisy, Product};
use crate::DType;
use crate::conformance::layer::model::{Matrices, Model, Route};
use crate::conformance::placed::{Rows, rounded};
use crate::conformance::{quantize, swiglu};
use crate::format::ScaleBlock;
use crate::ops::Activation;

/// Arrays are in the order gate, up, down.
pub struct Gradients {
    pub states: Gradient,
    pub weights: Gradient,
    pub experts: [Gradient; 3],
    pub biases: [Gradient; 3],
    pub shared: Option<[Gradient; 3]>,
    pub shared_gate: Gradient,
}

pub struct Inputs<'a> {
    pub model: &'a Model,
    pub states: &'a [f64],
    pub routes: &'a [Route],
    pub out_gradient: &'a [f64],
}

/// One expert, and the slots that chose it.
struct Expert<'a> {
    matrices: &'a [Matrices; 3],
    index: usize,
    biases: Option<&'a [Vec<f64>; 3]>,
    activation: Activation,
    weights_input: bool,
    tokens: Vec<usize>,
    weights: Vec<f64>,
}

/// What one expert gives.
struct Parts {
    /// Through the gate and through the up, with a row for each slot.
    rows: [Product; 2],
    routing: Product,
    weights: [Product; 3],
    biases: [Product; 3],
}

const NAMES: [&str; 3] = ["gate", "up", "down"];

fn of_weights(owner: &str, matrices: &[Matrices; 3], count: usize) -> [Gradient; 3] {
    [0, 1, 2].map(|at| {
        let [_, outputs, inputs] = matrices[at].shape;
        Gradient::zeros(format!("{owner}.{}", NAMES[at]), count * outputs, inputs)
    })
}

impl Inputs<'_> {
    pub fn gradients(&self) -> Gradients {
        let (model, tokens) = (self.model, self.routes.len());
        let (config, held) = (model.spec.config(), model.spec.held());
        let (hidden, top_k) = (config.hidden, config.top_k);
        let bias = |at: usize| {
            Gradient::zeros(format!("biases.{}", NAMES[at]), held.len(), model.experts[at].shape[1])
        };
        let mut all = Gradients {
            states: Gradient::zeros("hidden_states", tokens, hidden),
            weights: Gradient::zeros("weights", tokens * top_k, 1),
            experts: of_weights("experts", &model.experts, held.len()),
            biases: [0, 1, 2].map(bias),
            shared: model.shared.as_ref().map(|shared| of_weights("shared", shared, 1)),
            shared_gate: Gradient::zeros("shared_gate", 1, hidden),
        };
        let choices = self.routes.concat();
        for (place, index) in held.enumerate() {
            let slots = (0..choices.len()).filter(|&slot| choices[slot].0 == Some(index));
            let slots: Vec<_> = slots.collect();
            let expert = Expert {
                matrices: &model.experts,
                index,
                biases: model.biases.as_ref(),
                activation: config.activation,
                weights_input: config.weight_on_input,
                tokens: slots.iter().map(|slot| slot / top_k).collect(),
                weights: slots.iter().map(|&slot| choices[slot].1).collect(),
            };
            let Some(parts) = self.through(&expert) else { continue };
            let factor = |row: usize| if expert.weights_input { expert.weights[row] } else { 1.0 };
            for rows in &parts.rows {
                all.states.add(rows, |row| (expert.tokens[row], factor(row)));
            }
            all.weights.add(&parts.routing, |row| (slots[row], 1.0));
            for at in 0..3 {
                let outputs = model.experts[at].shape[1];
                all.experts[at].add(&parts.weights[at], |row| (place * outputs + row, 1.0));
                all.biases[at].add(&parts.biases[at], |_| (place, 1.0));
            }
        }
        self.add_shared(&mut all);
        all
    }

    fn add_shared(&self, all: &mut Gradients) {
        let (model, config) = (self.model, self.model.spec.config());
        let Some((matrices, to)) = model.shared.as_ref().zip(all.shared.as_mut()) else { return };
        let score = |state: &[f64]| {
            let logit = |gate: &Vec<f64>| gate.iter().zip(state).map(|(w, x)| w * x).sum::<f64>();
            model.shared_gate.as_ref().map_or(1.0, |gate| 1.0 / (1.0 + (-logit(gate)).exp()))
        };
        let expert = Expert {
            matrices,
            index: 0,
            biases: None,
            activation: match config.activation {
                Activation::ClampedSilu { shared_limit, .. } => {
                    Activation::ClampedSilu { limit: shared_limit, shared_limit }
                }
                same => same,
            },
            weights_input: false,
            tokens: (0..self.routes.len()).collect(),
            weights: self.states.chunks(config.hidden).map(score).collect(),
        };
        let Some(parts) = self.through(&expert) else { return };
        parts.rows.iter().for_each(|rows| all.states.add(rows, |row| (row, 1.0)));
        to.iter_mut().zip(&parts.weights).for_each(|(to, part)| to.add(part, |row| (row, 1.0)));
        let Some(gate) = &model.shared_gate else { return };
        let mut logits = parts.routing.result;
        for (token, score) in expert.weights.iter().enumerate() {
            logits.values[token] *= score * (1.0 - score);
            logits.variances[token] *= (score * (1.0 - score)).powi(2);
        }
        let states = Noisy::exact(config.hidden, self.states.to_vec());
        all.shared_gate.add(&logits.transposed().times(&states.transposed()), |_| (0, 1.0));
        let through_gate = in_bf16(logits.times(&Noisy::exact(1, gate.clone())));
        all.states.add(&through_gate, |row| (row, 1.0));
    }

    /// Returns `None` for an expert with no tokens.
    fn through(&self, expert: &Expert<'_>) -> Option<Parts> {
        let (config, dtype) = (self.model.spec.config(), self.model.spec.router.dtype);
        let (hidden, count) = (config.hidden, expert.tokens.first().map(|_| expert.tokens.len())?);
        let width = expert.matrices[0].shape[1];
        let rows_of = |all: &[f64], change: &dyn Fn(usize, &[f64]) -> Vec<f64>| {
            let rows = expert.tokens.iter().map(|token| &all[token * hidden..][..hidden]);
            Noisy::exact(hidden, rows.enumerate().flat_map(|(at, row)| change(at, row)).collect())
        };
        let (before, after) = match expert.weights_input {
            true => (expert.weights.clone(), vec![1.0; count]),
            false => (vec![1.0; count], expert.weights.clone()),
        };
        let weighted = |at: usize, row: &[f64]| -> Vec<f64> {
            row.iter().map(|value| rounded(dtype, value * before[at])).collect()
        };
        let [states, out_gradient] =
            [self.states, self.out_gradient].map(|all| rows_of(all, &|_, row| row.to_vec()));
        let input = rows_of(self.states, &|at, row| {
            expert.matrices[0].quantized_input(&weighted(at, row), config.input_scales)
        });
        let gradient = rows_of(self.out_gradient, &|_, row| {
            let spec = quantize::Spec::new(Rows::matrix(1, hidden), ScaleBlock::Row);
            let spec = quantize::Spec { dtype: DType::F32, scales: config.input_scales, ..spec };
            let (codes, scales) = quantize::oracle(&spec, row);
            quantize::dequantized(&spec, &codes, &scales)
        });
        // The model's weights are exact in block FP8, so transposing them rounds nothing.
        let weights = expert.matrices.each_ref().map(|matrices| {
            let [_, outputs, inputs] = matrices.shape;
            let rows = (expert.index * outputs..).take(outputs);
            Noisy::exact(inputs, rows.flat_map(|row| matrices.row(row)).collect())
        });
        let bias = |which: usize, at: usize| {
            expert.biases.map_or(0.0, |all| all[which][expert.index * weights[which].rows() + at])
        };

        let [gates, ups] = [0, 1].map(|which| in_bf16(input.times(&weights[which])).result);
        let incoming = in_bf16(gradient.times(&weights[2].transposed())).result;
        // The gate's gradient, the up's, and the weighted activations.
        let mut narrow = [(); 3].map(|()| Noisy::zeros(count, width));
        let mut routing = Noisy::zeros(count, 1);
        for at in 0..count * width {
            let (row, column) = (at / width, at % width);
            let point = [gates.values[at] + bias(0, column), ups.values[at] + bias(1, column)];
            // Two even errors add up to no more than this.
            let reach = [&gates, &ups].map(|it| (6.0 * it.variances[at]).sqrt());
            let [by_gate, by_up, value] = slopes(expert.activation, point, reach);
            let times_incoming = |[value, variance]: [f64; 2]| {
                let (other, its_variance) = (incoming.values[at], incoming.variances[at]);
                [
                    value * other,
                    variance * other * other + its_variance * (value * value + variance),
                ]
            };
            let each = [times_incoming(by_gate), times_incoming(by_up), value];
            for (to, [value, variance]) in narrow.iter_mut().zip(each) {
                (to.values[at], to.variances[at]) =
                    (value * after[row], variance * after[row].powi(2));
            }
            let [product, variance] = times_incoming(value);
            routing.values[row] += product;
            routing.variances[row] += variance;
        }
        let narrow = narrow.map(|it| it.rounded(DType::Bf16));
        let quantized = [0, 1].map(|which| narrow[which].clone().quantized());
        let rows =
            [0, 1].map(|which| in_bf16(quantized[which].times(&weights[which].transposed())));

        if expert.weights_input {
            routing = Noisy::zeros(count, 1);
            for which in 0..2 {
                let projected = states.times(&weights[which]).result;
                add_row_products(&mut routing, &rows[which].result, &states, true);
                add_row_products(&mut routing, &quantized[which], &projected, false);
            }
        } else if expert.biases.is_some() {
            let down = (0..count * hidden).map(|at| bias(2, at % hidden)).collect();
            let down = Noisy::exact(hidden, down).rounded(DType::F16);
            add_row_products(&mut routing, &down, &out_gradient, true);
        }
        let columns = |rows: &Noisy| rows.transposed().quantized();
        let inputs = columns(&rows_of(self.states, &weighted));
        let sum = |factors: &[f64], rows: &Noisy| {
            Noisy::exact(count, factors.to_vec()).times(&rows.transposed())
        };
        let ones = vec![1.0; count];
        Some(Parts {
            routing: Product { result: routing, shared: 0.0 },
            weights: [
                columns(&narrow[0]).times(&inputs),
                columns(&narrow[1]).times(&inputs),
                columns(&out_gradient).times(&columns(&narrow[2])),
            ],
            biases: [sum(&ones, &narrow[0]), sum(&ones, &narrow[1]), sum(&after, &out_gradient)],
            rows,
        })
    }
}

fn in_bf16(product: Product) -> Product {
    Product { result: product.result.rounded(DType::Bf16), ..product }
}

/// Adds the variance of each pair of rows' product, and with `counts` that product too.
fn add_row_products(sums: &mut Noisy, noisy: &Noisy, exact: &Noisy, counts: bool) {
    for (at, other) in exact.values.iter().enumerate() {
        sums.values[at / noisy.columns] += f64::from(counts) * noisy.values[at] * other;
        sums.variances[at / noisy.columns] += noisy.variances[at] * other * other;
    }
}

/// The activation's derivatives by the gate and the up, by central differences, and its value.
pub fn differences(activation: Activation, gate: f64, up: f64) -> [f64; 3] {
    const STEP: f64 = 1e-6;
    let at = |g: f64, u: f64| swiglu::oracle(activation, gate + g * STEP, up + u * STEP);
    [
        (at(1.0, 0.0) - at(-1.0, 0.0)) / STEP / 2.0,
        (at(0.0, 1.0) - at(0.0, -1.0)) / STEP / 2.0,
        at(0.0, 0.0),
    ]
}

/// Each of the [`differences`], and for its variance the square of the most that it changes within
/// `reach` of the point. That covers a limit, or a ReLU's bend, which rounding moves a value across.
fn slopes(activation: Activation, [gate, up]: [f64; 2], reach: [f64; 2]) -> [[f64; 2]; 3] {
    let mut each = differences(activation, gate, up).map(|value| [value, 0.0]);
    for [g, u] in [[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]] {
        let corner = differences(activation, gate + g * reach[0], up + u * reach[1]);
        for ([value, variance], other) in each.iter_mut().zip(corner) {
            *variance = (other - *value).powi(2).max(*variance);
        }
    }
    each
}
