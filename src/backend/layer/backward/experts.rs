//! The backward pass of a set of experts, from the sort to each sorted row's gradient.
//!
//! As in SonicMoE, the experts' results are never needed: a routing weight's gradient is the product
//! of the activations and their gradient, which the pass has anyway.

use super::products::{InputGradient, RowProduct, WeightGradients};
use crate::backend::layer::experts::ExpertsShape;
use crate::backend::layer::parts::{Buffer, Parts};
use crate::backend::layer::projection::{Projection, Shape, SortedRows};
use crate::backend::layer::run::Run;
use crate::format::Fp8Operand;
use crate::ops::backward::steps::*;
use crate::ops::layer::Scaling;
use crate::ops::{
    ExpertBiases, ExpertWeights, MoeConfig, MoeLayerBackward, Permute, PermuteArgs, Permuted,
    Weight,
};
use crate::tensor::Operand;
use crate::{DType, Plan, Result, ViewMut};

/// Arrays are in the order gate, up, down. Each of the last four is written if it is there.
pub(super) struct ExpertsOperands {
    pub ids: Operand,
    /// Without them, every slot's is 1.
    pub routing_weights: Option<Operand>,
    pub weights: ExpertWeights<Operand>,
    pub biases: Option<ExpertBiases<Operand>>,
    pub out_gradient: Operand,
    pub routing_gradient: Option<Operand>,
    pub weight_gradients: Option<[Operand; 3]>,
    pub bias_gradients: Option<[Operand; 3]>,
    pub ones: Option<Operand>,
}

pub(super) struct ExpertsBackward {
    config: MoeConfig,
    weights_input: bool,
    sort: Sort,
    inward: Inward,
    through_down: InputGradient<1>,
    through_gate_up: InputGradient<2>,
    weight_gradients: Option<WeightGradients>,
    gather: Plan<Step<Gather>>,
    activation: Plan<Step<ActivationGradient>>,
    products: Plan<Step<SlotProducts>>,
    sum: Plan<Step<SumRows>>,
    gate_up: Buffer,
    incoming: Buffer,
    results: Buffer,
}

/// The gate and up projections, as the forward pass computes them.
enum Inward {
    /// The gather quantizes the rows itself.
    Fp8(Box<RowProduct>),
    /// It leaves floats in the buffer.
    Other(Box<Projection>, Buffer),
}

impl ExpertsBackward {
    pub fn plan(op: &MoeLayerBackward, shape: ExpertsShape, parts: &mut Parts<'_>) -> Result<Self> {
        let (layer, is_routed) = (op.layer, shape.groups.is_some());
        let (top_k, held) = if is_routed { (layer.config.top_k, layer.held()) } else { (1, 0..1) };
        // The rows have no columns, since the gather moves them.
        let permute = Permute::new(layer.tokens, top_k, held.len(), 0);
        let permute = permute.first_expert(held.start).block_m(op.block_m());
        let (rows, hidden, width) = (permute.capacity(), layer.config.hidden, shape.intermediate);
        let mut shape = ExpertsShape { groups: Some(held.len()), rows, ..shape };
        if !is_routed {
            shape.layer.config.experts = 1;
            shape.layer.config.activation = layer.config.activation.of_shared_expert();
        }
        let inward = match shape.format.scaling() {
            Scaling::Tile => Inward::Fp8(RowProduct::plan(&shape, [width, hidden], parts)?.into()),
            Scaling::Mx(_) | Scaling::WeightOnly(_) => {
                let shape = Shape { experts: shape, inputs: hidden, outputs: width };
                let projection = Projection::plan(shape, layer.dtype, parts)?;
                Inward::Other(Box::new(projection), parts.buffer(layer.dtype, &[rows, hidden])?)
            }
        };
        let results = match &inward {
            Inward::Other(_, floats) => floats.reused_as(0, DType::Bf16, &[rows, hidden])?,
            Inward::Fp8(_) => parts.buffer(DType::Bf16, &[rows, hidden])?,
        };
        let weight_gradients = op.trainable.map(|to| WeightGradients::plan(&shape, to, parts));
        Ok(Self {
            config: shape.layer.config,
            weights_input: is_routed && layer.config.weight_on_input,
            weight_gradients: weight_gradients.transpose()?,
            sort: Sort::plan(permute, parts)?,
            through_down: InputGradient::plan(&shape, [hidden, width], parts)?,
            through_gate_up: InputGradient::plan(&shape, [width, hidden], parts)?,
            gather: parts.plan(Step::default())?,
            activation: parts.plan(Step::default())?,
            products: parts.plan(Step::default())?,
            sum: parts.plan(Step::default())?,
            gate_up: parts.buffer(DType::Bf16, &[rows, 2 * width])?,
            incoming: parts.buffer(DType::Bf16, &[rows, width])?,
            inward,
            results,
        })
    }

    pub fn rows(&self) -> usize {
        self.sort.permute.op().capacity()
    }

    /// Whether the rows that [`ExpertsBackward::run`] returns still lack their routing weights.
    pub fn weights_input(&self) -> bool {
        self.weights_input
    }

    /// Returns the gradient of each sorted row of the input.
    pub fn run(&self, run: &Run<'_>, args: &ExpertsOperands) -> Result<(Operand, Order)> {
        let order = self.sort.run(run, &args.ids)?;
        let [gate_up, incoming, results] =
            [self.gate_up, self.incoming, self.results].map(|it| run.at(&it));
        let width = incoming.shape()[1];
        let halves = [gate_up.narrow(1, 0..width)?, gate_up.narrow(1, width..2 * width)?];
        let (before, after) = match self.weights_input {
            true => (args.routing_weights, None),
            false => (None, args.routing_weights),
        };
        let tokens = |floats, weights| Sorted { order, floats, by_token: true, weights };
        let sorted = |floats| Sorted { order, floats, by_token: false, weights: None };
        let scales = self.config.input_scales;
        let gather = |source, rows, columns| {
            run.part(&self.gather, Gather { source, scales, floats: None, rows, columns })
        };
        let training = self.weight_gradients.as_ref().zip(args.weight_gradients);
        let columns = training.map(|(gradients, _)| gradients.factors(run)).transpose()?;
        let [states_columns, gradient_columns, narrow_columns] =
            columns.map_or([None; 3], |each| each.map(Some));

        let states = run.args.hidden_states;
        self.project(run, tokens(states, before), states_columns, &args.weights, halves)?;
        let down_rows = self.through_down.rows(run, 0)?;
        gather(tokens(args.out_gradient, None), Some(down_rows), gradient_columns)?;
        self.through_down.multiply(run, &order, [args.weights.down], incoming)?;
        let step = ActivationGradient {
            order,
            activation: self.config.activation,
            biases: args.biases.map(|biases| [biases.gate, biases.up]),
            weights: after,
            gate_up,
            incoming,
            keeps_activations: training.is_some(),
            weights_gradient: args.routing_gradient.filter(|_| !self.weights_input),
            ones: args.ones,
        };
        run.part(&self.activation, step)?;

        for (projection, floats) in [halves[0], halves[1], incoming].into_iter().enumerate() {
            let rows = (projection < 2).then(|| self.through_gate_up.rows(run, projection));
            if rows.is_some() || training.is_some() {
                gather(sorted(floats), rows.transpose()?, narrow_columns)?;
            }
            if let Some((gradients, out)) = training {
                gradients.multiply(run, &order, projection < 2, out[projection])?;
            }
        }
        let inward = [args.weights.gate, args.weights.up];
        self.through_gate_up.multiply(run, &order, inward, results)?;

        let product = match self.weights_input {
            true => Some((states, results, false)),
            false => args.biases.map(|biases| (args.out_gradient, biases.down, true)),
        };
        if let Some(((tokens, others, by_expert), out)) = product.zip(args.routing_gradient) {
            run.part(&self.products, SlotProducts { order, tokens, others, by_expert, out })?;
        }
        let of_biases = [sorted(halves[0]), sorted(halves[1]), tokens(args.out_gradient, after)];
        for (rows, out) in of_biases.into_iter().zip(args.bias_gradients.into_iter().flatten()) {
            run.part(&self.sum, SumRows { terms: Terms::ByExpert(rows), accumulates: false, out })?;
        }
        Ok((results, order))
    }

    /// Computes the gate and up values again. `columns` gets the input too, if it is there.
    fn project(
        &self,
        run: &Run<'_>,
        source: Sorted,
        columns: Option<Fp8Operand>,
        weights: &ExpertWeights<Operand>,
        out: [Operand; 2],
    ) -> Result<()> {
        let (scales, order) = (self.config.input_scales, &source.order);
        let gather = Gather { source, scales, floats: None, rows: None, columns };
        let mut each = [weights.gate, weights.up].into_iter().zip(out);
        match &self.inward {
            Inward::Fp8(product) => {
                run.part(&self.gather, Gather { rows: Some(product.rows.at(run)?), ..gather })?;
                each.try_for_each(|(weight, out)| match weight {
                    Weight::Fp8(weight) => product.multiply(run, order, weight, out),
                    _ => unreachable!("`bind` checked the weights against the planned format"),
                })
            }
            Inward::Other(projection, floats) => {
                run.part(&self.gather, Gather { floats: Some(run.at(floats)), ..gather })?;
                let ([first, counts], input) =
                    (order.spans.map(|it| run.view(&it)), run.read(floats));
                let total = run.read(&self.sort.offsets);
                let total = total.narrow(0, order.experts()..order.experts() + 1)?;
                let rows = SortedRows { first, counts, total };
                // With padding, the rows in use are not the leading ones.
                projection.quantize(
                    run,
                    input,
                    self.weight_gradients.is_none().then_some(&rows),
                )?;
                each.try_for_each(|(weight, out)| {
                    let out = ViewMut(run.view(&out));
                    projection.multiply(run, input, &weight, Some(&rows), out).map(drop)
                })
            }
        }
    }
}

/// A permute that only orders the slots.
struct Sort {
    permute: Plan<Permute>,
    /// Its source and its result, which are empty.
    no_rows: [Buffer; 2],
    offsets: Buffer,
    /// As in [`Order`].
    indices: [Buffer; 5],
}

impl Sort {
    fn plan(op: Permute, parts: &mut Parts<'_>) -> Result<Self> {
        let (sort, rows) = (op.sort, op.capacity());
        let mut vector = |len| parts.buffer(DType::I32, &[len]);
        let [slots, experts] = [sort.slots(), sort.experts];
        Ok(Self {
            indices: [
                vector(slots)?,
                vector(rows)?,
                vector(rows)?,
                vector(experts)?,
                vector(experts)?,
            ],
            no_rows: [
                parts.buffer(DType::Bf16, &[sort.tokens, 0])?,
                parts.buffer(DType::Bf16, &[rows, 0])?,
            ],
            offsets: parts.buffer(DType::I64, &[experts + 1])?,
            permute: parts.plan(op)?,
        })
    }

    fn run(&self, run: &Run<'_>, ids: &Operand) -> Result<Order> {
        let [slot_rows, row_slots, row_experts, padded_offsets, padded_sizes] =
            self.indices.map(|it| run.write(&it));
        let (rows, offsets) = (run.write(&self.no_rows[1]), run.write(&self.offsets));
        let out = Permuted { rows, padded_offsets, padded_sizes, offsets, slot_rows };
        let args = PermuteArgs::new(run.read(&self.no_rows[0]), run.view(ids), out);
        run.part(&self.permute, args.row_slots(row_slots).row_experts(row_experts))?;
        let [slot_rows, row_slots, row_experts, first, counts] = self.indices.map(|it| run.at(&it));
        let top_k = self.permute.op().sort.top_k;
        Ok(Order { top_k, slot_rows, row_slots, row_experts, spans: [first, counts] })
    }
}
