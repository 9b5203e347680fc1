//! A small call of every kernel that reads ids, counts or offsets from device memory. Plans and
//! inputs are shared, so any stream on any thread can make them. The values of these ops have
//! oracles elsewhere; here a call is compared with itself under other circumstances.

use std::sync::Arc;

use super::numbers::{bell, rng};
use super::{Guarded, Outcome, Rig};
use crate::format::{Fp8, Mx, MxLayout, ScaleBlock};
use crate::ops::*;
use crate::{BackendKind, DType, Frozen, Op, Result, Stream, Tensor, View, ViewMut, bf16};

const GROUPS: usize = 4;
const ROWS: usize = 160;
const WIDTH: usize = 128;
const TOKENS: usize = 9;
const MANY_TOKENS: usize = 4100;
const TOP_K: usize = 2;
const COUNTS: [i32; GROUPS] = [3, 0, 33, 1];

type Enqueue = dyn Fn(&Stream, View<'_>, Vec<ViewMut<'_>>, ViewMut<'_>) -> Result<()> + Send + Sync;

pub struct Call {
    pub name: String,
    /// Values that make sense. None is negative, and not all are 0.
    pub indices: Vec<i32>,
    outputs: Vec<(DType, Vec<usize>)>,
    workspace_bytes: usize,
    enqueue: Box<Enqueue>,
}

/// The outputs of one call, and its workspace.
pub struct Buffers {
    outputs: Vec<Guarded>,
    pub workspace: Guarded,
}

impl Call {
    pub fn buffers(&self, rig: &Rig) -> Outcome<Buffers> {
        let outputs = self.outputs.iter().map(|(dtype, shape)| rig.output(*dtype, shape));
        let workspace = rig.output(DType::U8, &[self.workspace_bytes])?;
        Ok(Buffers { outputs: outputs.collect::<Outcome<_>>()?, workspace })
    }

    /// Queues the op and nothing before it, and returns the bytes of each output.
    pub fn run_in(&self, rig: &Rig, indices: View<'_>, mut to: Buffers) -> Outcome<Vec<Vec<u8>>> {
        let mut run = || -> Outcome<_> {
            let outputs = to.outputs.iter_mut().map(Guarded::view_mut).collect();
            (self.enqueue)(&rig.stream, indices, outputs, to.workspace.view_mut())?;
            to.workspace.check_guards(rig)?;
            to.outputs.iter().map(|output| output.read_bytes(rig)).collect()
        };
        run().map_err(|error| format!("{}: {error}", self.name).into())
    }

    pub fn run_with(&self, rig: &Rig, indices: &[i32]) -> Outcome<Vec<Vec<u8>>> {
        let indices = rig.stream.upload(indices, &[indices.len()])?;
        self.run_in(rig, indices.view(), self.buffers(rig)?)
    }

    pub fn run(&self, rig: &Rig) -> Outcome<Vec<Vec<u8>>> {
        let outputs = self.run_with(rig, &self.indices)?;
        let is_written = |bytes: &Vec<u8>| bytes.iter().any(|&byte| byte != 0xFF);
        ensure!(outputs.iter().all(is_written), "{} left an output untouched", self.name);
        Ok(outputs)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Family {
    RowWise,
    Routing,
    Gemms,
    Layers,
    Backward,
}

pub const FAMILIES: [Family; 5] =
    [Family::RowWise, Family::Routing, Family::Gemms, Family::Layers, Family::Backward];

pub fn all(rig: &Rig) -> Outcome<Vec<Call>> {
    of(rig, &FAMILIES)
}

/// Plans the calls, and runs none of them.
pub fn of(rig: &Rig, families: &[Family]) -> Outcome<Vec<Call>> {
    let mut list = List { rig, inputs: Arc::new(Inputs::new(rig)?), calls: Vec::new() };
    for family in families {
        match family {
            Family::RowWise => list.row_wise_ops()?,
            Family::Routing => list.routing_ops()?,
            Family::Gemms => list.gemms()?,
            Family::Layers => list.layers()?,
            Family::Backward => list.backward_passes()?,
        }
    }
    Ok(list.calls)
}

struct Inputs {
    /// BF16 `[MANY_TOKENS, WIDTH]`, whose first elements stand in for any smaller shape.
    floats: Frozen,
    /// FP32, enough for a weight for each slot.
    weights: Frozen,
    /// The rows of a few slots.
    slot_rows: Frozen,
    /// `[GROUPS, ROWS, WIDTH]`.
    fp8_rows: Fp8<Frozen>,
    mx_rows: Mx<Frozen>,
    /// `[GROUPS, WIDTH, WIDTH]`.
    fp8_weights: Fp8<Frozen>,
    fp4_weights: Mx<Frozen>,
}

/// The leading elements of a contiguous view, in another shape.
fn leading<'a>(view: View<'a>, shape: &[usize]) -> Result<View<'a>> {
    let flat = view.reinterpret(view.dtype(), &[view.shape().iter().product()])?;
    flat.narrow(0, 0..shape.iter().product())?.reinterpret(view.dtype(), shape)
}

impl Inputs {
    fn new(rig @ Rig { device, stream }: &Rig) -> Outcome<Self> {
        let mut rng = rng(21);
        let mut draw = |len| (0..len).map(|_| bell(&mut rng)).collect::<Vec<_>>();
        let floats = draw(MANY_TOKENS * WIDTH).into_iter().map(bf16::from_f32);
        let floats: Tensor = stream.upload(&Vec::from_iter(floats), &[MANY_TOKENS, WIDTH])?;
        let fp8 = |rows, block| -> Outcome<_> {
            let shape = [GROUPS, rows, WIDTH];
            let mut out = Fp8::zeros(stream, &shape, block)?;
            let args = QuantizeArgs::new(leading(floats.view(), &shape)?, out.view_mut());
            rig.run(&device.plan(Quantize::new(rows, WIDTH, block).batch(GROUPS))?, args)?;
            Ok(out.freeze(stream)?)
        };
        let mx = |codes, rows, layout| -> Outcome<_> {
            let shape = [GROUPS, rows, WIDTH];
            let mut out = Mx::zeros(stream, codes, &shape, layout)?;
            let op = MxQuantize::new(codes, rows, WIDTH).batch(GROUPS).layout(layout);
            let args = MxQuantizeArgs::new(leading(floats.view(), &shape)?, out.view_mut());
            rig.run(&device.plan(op)?, args)?;
            Ok(out.freeze(stream)?)
        };
        Ok(Self {
            weights: stream.freeze(stream.upload(&draw(4 * MANY_TOKENS), &[4 * MANY_TOKENS])?)?,
            slot_rows: stream
                .freeze(stream.upload(&cycle(TOKENS * TOP_K, ROWS), &[TOKENS * TOP_K])?)?,
            fp8_rows: fp8(ROWS, ScaleBlock::Row)?,
            mx_rows: mx(DType::E4M3, ROWS, MxLayout::ShuffledScales)?,
            fp8_weights: fp8(WIDTH, ScaleBlock::Tile)?,
            fp4_weights: mx(DType::E2M1, WIDTH, MxLayout::ShuffledB)?,
            floats: stream.freeze(floats)?,
        })
    }

    fn floats(&self, shape: &[usize]) -> Result<View<'_>> {
        leading(self.floats.view(), shape)
    }

    /// `axes` are those of the codes.
    fn fp8_rows(&self, axes: &[usize]) -> Result<Fp8<View<'_>>> {
        let Fp8 { codes, scales, block, .. } = self.fp8_rows.view();
        Ok(Fp8::new(leading(codes, axes)?, leading(scales, &block.scale_shape(axes))?, block))
    }

    fn mx_rows(&self, axes: &[usize]) -> Result<Mx<View<'_>>> {
        let Mx { codes, scales, layout, .. } = self.mx_rows.view();
        Ok(Mx::new(leading(codes, axes)?, leading(scales, &layout.scale_shape(axes))?, layout))
    }
}

fn cycle(len: usize, bound: usize) -> Vec<i32> {
    (0..len).map(|at| (at * 7 % bound) as i32).collect()
}

fn group_rows(grouping: Grouping, indices: View<'_>) -> Result<GroupRows<'_>> {
    Ok(match grouping {
        Grouping::RowIds => GroupRows::RowIds(indices),
        Grouping::Masked => GroupRows::Masked(indices),
        Grouping::Spans => {
            GroupRows::Spans(indices.narrow(0, 0..GROUPS)?, indices.narrow(0, GROUPS..2 * GROUPS)?)
        }
        _ => GroupRows::PrefixSums(indices),
    })
}

struct List<'r> {
    rig: &'r Rig,
    inputs: Arc<Inputs>,
    calls: Vec<Call>,
}

impl List<'_> {
    fn has_every_gemm(&self) -> bool {
        self.rig.device.id().backend != BackendKind::Rocm
    }

    /// Adds a call of each kernel that can run `op`.
    fn add<O: Op, const N: usize>(
        &mut self,
        op: O,
        indices: &[i32],
        outputs: [(DType, &[usize]); N],
        args: impl for<'a> Fn(&'a Inputs, View<'a>, [ViewMut<'a>; N]) -> Result<O::Args<'a>>
        + Copy
        + Send
        + Sync
        + 'static,
    ) -> Outcome {
        self.rig.each_kernel(op, |plan| {
            let (plan, inputs) = (plan.clone(), Arc::clone(&self.inputs));
            self.calls.push(Call {
                name: format!("{plan:?}"),
                indices: indices.to_vec(),
                outputs: outputs.map(|(dtype, shape)| (dtype, shape.to_vec())).into(),
                workspace_bytes: plan.workspace_bytes(),
                enqueue: Box::new(move |stream, indices, outputs, workspace| {
                    let outputs = outputs.try_into().expect("`buffers` makes one of each");
                    plan.run(stream, args(&inputs, indices, outputs)?, workspace)
                }),
            });
            Ok(())
        })
    }

    fn row_wise_ops(&mut self) -> Outcome {
        const SHAPE: [usize; 3] = [GROUPS, ROWS, WIDTH];
        let (floats, codes) = ((DType::Bf16, &SHAPE[..]), (DType::E4M3, &SHAPE[..]));
        let op = SwiGlu::new(ROWS, WIDTH).batch(GROUPS);
        self.add(op, &COUNTS, [floats], |inputs, counts, [out]| {
            Ok(SwiGluArgs::new(inputs.floats(&[GROUPS, ROWS, 2 * WIDTH])?, out).valid_rows(counts))
        })?;
        let (op, out) = (SwiGlu::new(TOKENS, WIDTH), (DType::Bf16, &[TOKENS, WIDTH][..]));
        self.add(op, &cycle(TOKENS, GROUPS), [out], |inputs, ids, [out]| {
            let bias = inputs.floats(&[GROUPS, WIDTH])?;
            let args = SwiGluArgs::new(inputs.floats(&[TOKENS, 2 * WIDTH])?, out);
            Ok(args.biases(bias, bias).row_experts(ids))
        })?;
        let op = Quantize::new(ROWS, WIDTH, ScaleBlock::Row).batch(GROUPS);
        let scales = (DType::F32, &[GROUPS, ROWS, 1][..]);
        self.add(op, &COUNTS, [codes, scales], |inputs, counts, [codes, scales]| {
            let out = Fp8::new(codes, scales, ScaleBlock::Row);
            Ok(QuantizeArgs::new(inputs.floats(&SHAPE)?, out).valid_rows(counts))
        })?;
        let op = Dequantize::new(ROWS, WIDTH, ScaleBlock::Row).batch(GROUPS).output(DType::Bf16);
        self.add(op, &COUNTS, [floats], |inputs, counts, [out]| {
            Ok(DequantizeArgs::new(inputs.fp8_rows.view(), out).valid_rows(counts))
        })?;
        let layout = MxLayout::ShuffledA;
        let op = MxQuantize::new(DType::E4M3, ROWS, WIDTH).batch(GROUPS).layout(layout);
        let scales = (DType::E8M0, &layout.scale_shape(&SHAPE)[..]);
        self.add(op, &COUNTS, [codes, scales], move |inputs, counts, [codes, scales]| {
            let out = Mx::new(codes, scales, layout);
            Ok(MxQuantizeArgs::new(inputs.floats(&SHAPE)?, out).valid_rows(counts))
        })?;
        let op = WriteSlice::new(DType::Bf16, &SHAPE, &[0..GROUPS, 0..2, 0..WIDTH]).moving_along(1);
        self.add(op, &[77], [floats], |inputs, position, [out]| {
            Ok(WriteSliceArgs::new(out, inputs.floats(&[GROUPS, 2, WIDTH])?).position(position))
        })
    }

    fn routing_ops(&mut self) -> Outcome {
        const SLOTS: [usize; 2] = [TOKENS, TOP_K];
        const STATES: [usize; 2] = [TOKENS, WIDTH];
        let ids = cycle(TOKENS * TOP_K, GROUPS);
        let op = Router::new(TOKENS, TOP_K, GROUPS, WIDTH);
        self.add(op, &ids, [(DType::F32, &SLOTS)], |inputs, ids, [out]| {
            let router = RouterWeights::new(inputs.floats(&[GROUPS, WIDTH])?);
            Ok(RouterArgs::for_ids(inputs.floats(&STATES)?, router, leading(ids, &SLOTS)?, out))
        })?;

        let op = Permute::new(TOKENS, TOP_K, GROUPS, WIDTH).block_m(8);
        let outputs: [(_, &[_]); 5] = [
            (DType::Bf16, &[op.capacity(), WIDTH]),
            (DType::I32, &[GROUPS]),
            (DType::I32, &[GROUPS]),
            (DType::I64, &[GROUPS + 1]),
            (DType::I32, &[TOKENS * TOP_K]),
        ];
        self.add(op, &ids, outputs, |inputs, ids, outputs| {
            let [rows, padded_offsets, padded_sizes, offsets, slot_rows] = outputs;
            let out = Permuted { rows, padded_offsets, padded_sizes, offsets, slot_rows };
            Ok(PermuteArgs::new(inputs.floats(&STATES)?, leading(ids, &SLOTS)?, out))
        })?;

        fn combine<'a>(
            of: &'a Inputs,
            rows: View<'a>,
            out: ViewMut<'a>,
        ) -> Result<CombineArgs<'a>> {
            let weights = leading(of.weights.view(), &SLOTS)?;
            Ok(CombineArgs::new(of.floats(&[ROWS, WIDTH])?, rows, weights, out))
        }
        let (op, out) = (Combine::new(TOKENS, TOP_K, ROWS, WIDTH), [(DType::Bf16, &STATES[..])]);
        self.add(op, &cycle(TOKENS * TOP_K, ROWS), out, |of, rows, [out]| combine(of, rows, out))?;
        self.add(op, &cycle(ROWS, GROUPS), out, |inputs, row_experts, [out]| {
            let bias = inputs.floats(&[GROUPS, WIDTH])?;
            Ok(combine(inputs, inputs.slot_rows.view(), out)?.bias(bias, row_experts))
        })
    }

    fn backward_passes(&mut self) -> Outcome {
        const SLOTS: [usize; 2] = [TOKENS, TOP_K];
        const STATES: [usize; 2] = [TOKENS, WIDTH];
        let (ids, states) = (cycle(TOKENS * TOP_K, GROUPS), (DType::Bf16, &STATES[..]));
        let op = RouterBackward::new(Router::new(TOKENS, TOP_K, GROUPS, WIDTH));
        self.add(op, &ids, [states], |inputs, ids, [out]| {
            let router = RouterWeights::new(inputs.floats(&[GROUPS, WIDTH])?);
            let (ids, given) = (leading(ids, &SLOTS)?, leading(inputs.weights.view(), &SLOTS)?);
            let args = RouterBackwardArgs::new(inputs.floats(&STATES)?, router, ids, given);
            Ok(args.hidden_states_gradient(out))
        })?;
        if self.rig.device.id().backend == BackendKind::Rocm {
            return Ok(());
        }
        let op = MoeLayerBackward::new(MoeConfig::new(GROUPS, TOP_K, WIDTH, WIDTH), TOKENS);
        let each = (DType::F32, &[GROUPS, WIDTH, WIDTH][..]);
        let outputs = [states, (DType::F32, &SLOTS), each, each, each];
        self.add(op.trainable(DType::F32), &ids, outputs, |inputs, ids, outputs| {
            let [states, by_slot, gate, up, down] = outputs;
            let to = MoeGradients::new(states, by_slot).experts(gate, up, down);
            let (x, each) = (inputs.floats(&STATES)?, inputs.fp8_weights.view());
            let experts = MoeWeights::new(ExpertWeights::new(each, each, each));
            let (ids, weights) = (leading(ids, &SLOTS)?, leading(inputs.weights.view(), &SLOTS)?);
            Ok(MoeLayerBackwardArgs::new(x, experts, ids, weights, x, to))
        })
    }

    fn gemms(&mut self) -> Outcome {
        let runs: Vec<_> = (0..ROWS as i32).map(|row| row / 50).collect();
        let groupings: [(_, &[i32]); 4] = [
            (Grouping::RowIds, &runs),
            (Grouping::Spans, &[0, 3, 20, 150, 3, 0, 33, 1]),
            (Grouping::PrefixSums(8), &[3, 8, 41, 49]),
            (Grouping::Masked, &COUNTS),
        ];
        for (grouping, indices) in groupings {
            let axes = &[GROUPS, ROWS, WIDTH][usize::from(grouping != Grouping::Masked)..];
            let out = [(DType::Bf16, axes)];
            let op = MxGemm::new(DType::E2M1, ROWS, WIDTH, WIDTH).grouped(grouping, GROUPS);
            self.add(op, indices, out, move |inputs, indices, [out]| {
                let args = MxGemmArgs::new(inputs.mx_rows(axes)?, inputs.fp4_weights.view(), out);
                Ok(args.rows(group_rows(grouping, indices)?))
            })?;
            let op = GroupedGemm::new(grouping, GROUPS, ROWS, WIDTH, WIDTH);
            self.add(op, indices, out, move |inputs, indices, [out]| {
                let (a, b) = (inputs.fp8_rows(axes)?, inputs.fp8_weights.view());
                Ok(GroupedGemmArgs::new(a, b, group_rows(grouping, indices)?, out))
            })?;
            if !self.has_every_gemm() {
                continue;
            }
            let op = Fp8Fp4Gemm::new(ROWS, WIDTH, WIDTH).b_layout(MxLayout::ShuffledB);
            self.add(op.grouped(grouping, GROUPS), indices, out, move |inputs, indices, [out]| {
                let (a, b) = (inputs.fp8_rows(axes)?, inputs.fp4_weights.view());
                Ok(Fp8Fp4GemmArgs::new(a, b, out).rows(group_rows(grouping, indices)?))
            })?;
        }
        if self.has_every_gemm() {
            let op = KGroupedGemm::new(GROUPS, 32, 32, 512).layout(GemmLayout::Nt);
            let out = [(DType::F32, &[GROUPS, 32, 32][..])];
            self.add(op, &[128, 0, 256, 128], out, |inputs, parts, [out]| {
                let both = inputs.fp8_rows(&[32, 512])?;
                Ok(KGroupedGemmArgs::new(both, both, parts, out))
            })?;
        }
        Ok(())
    }

    /// The portable sort takes several blocks for more than 16,384 slots. Most of those are dropped here.
    fn layers(&mut self) -> Outcome {
        let mut kinds =
            vec![(WeightFormat::Mxfp4, TOKENS, GROUPS), (WeightFormat::Fp8, TOKENS, GROUPS)];
        // The model of AMD's wave would take minutes over these.
        if self.rig.device.id().backend != BackendKind::Rocm {
            kinds.push((WeightFormat::Fp8, MANY_TOKENS, 799));
        }
        kinds.into_iter().try_for_each(|(format, tokens, id_bound)| {
            let op = MoeLayer::new(MoeConfig::new(GROUPS, 4, WIDTH, WIDTH).format(format), tokens);
            let out = [(DType::Bf16, &[tokens, WIDTH][..])];
            self.add(op, &cycle(4 * tokens, id_bound), out, move |inputs, ids, [out]| {
                let each = match format {
                    WeightFormat::Fp8 => Weight::from(inputs.fp8_weights.view()),
                    _ => Weight::from(inputs.fp4_weights.view()),
                };
                let experts = MoeWeights::new(ExpertWeights::new(each, each, each));
                let weights = leading(inputs.weights.view(), &[tokens, 4])?;
                let args = MoeLayerArgs::new(inputs.floats(&[tokens, WIDTH])?, experts, out);
                Ok(args.routes(leading(ids, &[tokens, 4])?, weights))
            })
        })
    }
}
