//! The layer gives the bits of the same op on moekit's own tensors, for every layout of its input.

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor};
use moekit::candle::{Layer, quantize};
use moekit::format::{Fp8, Mx, MxLayout, MxScaleRule, ScaleBlock};
use moekit::ops::*;

use crate::{assert_refused, device, full, random, tensor, values};

const EXPERTS: usize = 4;
pub const HIDDEN: usize = 160;
const INTERMEDIATE: usize = 128;
const FORMATS: [WeightFormat; 3] = [WeightFormat::Fp8, WeightFormat::Mxfp8, WeightFormat::Mxfp4];

pub struct Model {
    projections: [Tensor; 3],
    router: Tensor,
}

fn config(format: WeightFormat) -> MoeConfig {
    MoeConfig::new(EXPERTS, 2, HIDDEN, INTERMEDIATE).format(format)
}

impl Model {
    /// No weight is contiguous from the start of its storage.
    pub fn new(device: &Device) -> Result<Self> {
        let fused = random(1, (EXPERTS, 2 * INTERMEDIATE, HIDDEN), DType::F32, device)?;
        let half = |first| fused.narrow(1, first, INTERMEDIATE);
        let down = random(2, (EXPERTS, INTERMEDIATE, HIDDEN), DType::F32, device)?.t()?;
        let router = random(3, (EXPERTS, 2, HIDDEN), DType::F32, device)?.narrow(1, 1, 1)?;
        Ok(Self { projections: [half(0)?, half(INTERMEDIATE)?, down], router: router.squeeze(1)? })
    }

    fn weights(&self, format: WeightFormat) -> Result<MoeWeights<Tensor>> {
        let [gate, up, down] = self.projections.each_ref().map(|weight| quantize(weight, format));
        let experts = ExpertWeights::new(gate?, up?, down?);
        Ok(MoeWeights::new(experts).router(RouterWeights::new(self.router.clone())))
    }

    pub fn layer(&self, format: WeightFormat) -> Result<Layer> {
        Layer::new(config(format), self.weights(format)?)
    }

    /// The output for FP32 states, by way of the host and with no use of the bridge.
    fn without_candle(&self, format: WeightFormat, x: &Tensor) -> Result<Vec<f32>> {
        use moekit::DType::{E2M1, E4M3, F32};
        let home = moekit::candle::device(x.device())?;
        let stream = home.stream()?;
        let upload = |tensor: &Tensor| -> Result<_> {
            Ok(stream.freeze(stream.upload(&values(tensor)?, tensor.dims())?)?)
        };
        let quantized = |weight: &Tensor| -> Result<Weight> {
            let (floats, (experts, rows, k)) = (upload(weight)?, weight.dims3()?);
            if format == WeightFormat::Fp8 {
                let op = Quantize::new(rows, k, ScaleBlock::Tile).batch(experts).input(F32);
                let (plan, mut out) =
                    (home.plan(op)?, Fp8::zeros(&stream, weight.dims(), ScaleBlock::Tile)?);
                let args = QuantizeArgs::new(floats.view(), out.view_mut());
                plan.run(&stream, args, stream.workspace(plan.workspace_bytes())?.view_mut())?;
                return Ok(out.freeze(&stream)?.into());
            }
            let (codes, rule) = match format {
                WeightFormat::Mxfp4 => (E2M1, MxScaleRule::Even),
                _ => (E4M3, MxScaleRule::RoundUp),
            };
            let op = MxQuantize::new(codes, rows, k).input(F32).batch(experts).rule(rule);
            let mut out = Mx::zeros(&stream, codes, weight.dims(), MxLayout::ShuffledB)?;
            let args = MxQuantizeArgs::new(floats.view(), out.view_mut());
            home.plan(op.layout(MxLayout::ShuffledB))?.run(&stream, args, None)?;
            Ok(out.freeze(&stream)?.into())
        };
        let [gate, up, down] = self.projections.each_ref().map(quantized);
        let weights = MoeWeights::new(ExpertWeights::new(gate?, up?, down?))
            .router(RouterWeights::new(upload(&self.router)?));
        let plan = home.plan(MoeLayer::new(config(format), x.dim(0)?).dtype(F32))?;
        let (mut out, x) = (stream.zeros(F32, x.dims())?, upload(x)?);
        let args = MoeLayerArgs::new(x.view(), weights.view(), out.view_mut());
        plan.run(&stream, args, stream.workspace(plan.workspace_bytes())?.view_mut())?;
        Ok(stream.download(out.view())?)
    }
}

/// The same values, contiguous from the start of a storage of their own.
fn fresh(original: &Tensor) -> Result<Tensor> {
    tensor(&values(original)?, original.shape(), original.dtype(), original.device())
}

#[test]
fn it_is_the_op() -> Result<()> {
    let device = device()?;
    let (model, x) = (Model::new(&device)?, random(4, (5, HIDDEN), DType::F32, &device)?);
    for format in FORMATS {
        let got = values(&model.layer(format)?.forward(&x)?)?;
        assert!(got.iter().all(|value| value.is_normal()), "{format:?}");
        assert_eq!(got, model.without_candle(format, &x)?, "{format:?}");
    }
    Ok(())
}

#[test]
fn every_layout_of_the_hidden_states_gives_the_same_bits() -> Result<()> {
    let device = device()?;
    let layer = Model::new(&device)?.layer(WeightFormat::Fp8)?;
    for dtype in [DType::BF16, DType::F16, DType::F32] {
        let plain = random(5, (3, 4, HIDDEN), dtype, &device)?;
        let wide = random(6, (3, 4, HIDDEN + 9), dtype, &device)?;
        let layouts = [
            plain.narrow(0, 1, 2)?,
            plain.narrow(1, 3, 1)?,
            plain.narrow(1, 1, 2)?,
            plain.i((2, 3))?,
            plain.transpose(0, 1)?,
            plain.i((1, 2))?.broadcast_as((3, HIDDEN))?,
            wide.narrow(2, 3, HIDDEN)?,
            wide.narrow(2, 0, 1)?.broadcast_as((3, 4, HIDDEN))?,
            random(7, (HIDDEN, 3), dtype, &device)?.t()?,
            plain.narrow(0, 3, 0)?,
            wide.narrow(1, 2, 0)?.narrow(2, 9, HIDDEN)?,
        ];
        for x in layouts {
            let (got, expected) = (layer.forward(&x)?, layer.forward(&fresh(&x)?)?);
            assert_eq!((got.shape(), got.dtype()), (x.shape(), dtype));
            assert!(values(&got)?.chunks(HIDDEN).all(|row| row != [0.0; HIDDEN]));
            assert_eq!(values(&got)?, values(&expected)?, "{dtype:?} {:?}", x.layout());
        }
    }
    Ok(())
}

#[test]
fn given_routes_are_followed() -> Result<()> {
    let device = device()?;
    let model = Model::new(&device)?;
    let (layer, x) =
        (model.layer(WeightFormat::Fp8)?, random(8, (1, 3, HIDDEN), DType::F32, &device)?);
    let routed = values(&layer.forward(&x)?)?;

    // The router's own choice, made by candle, and narrowed out of all four ranks.
    let logits = x.broadcast_matmul(&model.router.contiguous()?.t()?)?;
    let (best, ids) = logits.sort_last_dim(false)?;
    let (best, ids) = (best.narrow(2, 0, 2)?.exp()?, ids.narrow(2, 0, 2)?);
    assert_eq!(values(&layer.forward_ids(&x, &ids)?)?, routed);
    let shares = best.broadcast_div(&best.sum_keepdim(2)?)?;
    let doubled = values(&layer.forward_routes(&x, &ids, &(shares * 2.0)?)?)?;
    let largest = routed.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    assert!(doubled.iter().zip(&routed).all(|(a, b)| (a - 2.0 * b).abs() < 1e-4 * largest));

    // Narrowed from row 1, after which only the second token has an expert.
    let ids = Tensor::new(&[[0i64, 1], [-1, 4], [2, -1], [-1, -1]], &device)?.narrow(0, 1, 3)?;
    let ones = full(1.0, (), DType::F32, &device)?.broadcast_as((3, 2))?;
    let out = values(&layer.forward_routes(&x.squeeze(0)?, &ids, &ones)?)?;
    let used: Vec<_> = out.chunks(HIDDEN).map(|row| row.iter().any(|&v| v != 0.0)).collect();
    assert_eq!(used, [false, true, false]);
    Ok(())
}

#[test]
fn weights_are_shared_and_may_share_a_storage() -> Result<()> {
    let device = device()?;
    let model = Model::new(&device)?;
    let Weight::Fp8(fused) =
        quantize(&Tensor::cat(&model.projections[..2], 1)?, WeightFormat::Fp8)?
    else {
        panic!("FP8 was asked for");
    };
    let half = |index: usize| -> Result<_> {
        let codes = fused.codes.narrow(1, index * INTERMEDIATE, INTERMEDIATE)?;
        Ok(Fp8::new(codes, fused.scales.narrow(1, index, 1)?, fused.block))
    };
    let mut weights = model.weights(WeightFormat::Fp8)?;
    (weights.experts.gate, weights.experts.up) = (half(0)?.into(), half(1)?.into());
    let layer = Layer::new(config(WeightFormat::Fp8), weights)?;
    let x = random(9, (3, HIDDEN), DType::F32, &device)?;
    assert_eq!(values(&layer.forward(&x)?)?, model.without_candle(WeightFormat::Fp8, &x)?);

    fused.scales.zero_set()?;
    assert_eq!(values(&layer.forward(&x)?)?, [0.0; 3 * HIDDEN]);
    Ok(())
}

#[test]
fn a_shared_expert_is_quantized_from_matrices() -> Result<()> {
    let device = device()?;
    let (model, x) = (Model::new(&device)?, random(10, (2, HIDDEN), DType::F32, &device)?);
    let ones = full(1.0, (2, 2), DType::F32, &device)?;
    let run = |layer: Layer, expert| {
        let ids = Tensor::new(&[[expert, -1i64]; 2], &device)?;
        values(&layer.forward_routes(&x, &ids, &ones)?)
    };
    for format in FORMATS {
        let [gate, up, down] = model.projections.each_ref().map(|all| quantize(&all.i(3)?, format));
        let weights = model.weights(format)?.shared(ExpertWeights::new(gate?, up?, down?));
        let with_shared = Layer::new(config(format).shared(INTERMEDIATE, format), weights)?;
        let (got, expected) = (run(with_shared, -1)?, run(model.layer(format)?, 3)?);
        let close = |(a, b): (&f32, &f32)| (a - b).abs() < b.abs() / 128.0;
        assert!(got.iter().zip(&expected).all(close), "{format:?}");
    }
    Ok(())
}

#[test]
fn options_replace_the_plans_that_were_made() -> Result<()> {
    let device = device()?;
    let layer = Model::new(&device)?.layer(WeightFormat::Fp8)?;
    let x = random(11, (2, HIDDEN), DType::BF16, &device)?;
    layer.forward(&x)?;
    let layer = layer.options(moekit::PlanOptions::new().kernel("no_such_kernel"));
    assert_refused(layer.forward(&x), "no_such_kernel");
    Ok(())
}

#[test]
fn bad_weights_are_refused_at_once() -> Result<()> {
    let device = device()?;
    let (model, fp8) = (Model::new(&device)?, WeightFormat::Fp8);
    let with = |config| Layer::new(config, model.weights(fp8)?);
    assert_refused(
        with(config(WeightFormat::Mxfp4)),
        "`experts.gate` must be in the planned format",
    );
    assert_refused(
        with(MoeConfig::new(5, 2, HIDDEN, INTERMEDIATE)),
        "must have shape [5, 128, 160]",
    );
    assert_refused(with(MoeConfig::new(EXPERTS, 5, HIDDEN, INTERMEDIATE)), "top_k");
    assert_refused(with(config(fp8).shared(128, fp8)), "`shared` must match");

    let ones = |shape: &[usize], dtype| full(1.0, shape, dtype, &device);
    assert_refused(quantize(&ones(&[32], DType::F32)?, fp8), "must have 2 or 3 axes");
    assert_refused(quantize(&ones(&[16, 32], DType::I64)?, fp8), "but got I64");
    assert_refused(quantize(&ones(&[16, 48], DType::F32)?, WeightFormat::Mxfp4), "multiple of 32");
    Ok(())
}

#[test]
fn bad_batches_are_refused() -> Result<()> {
    let device = device()?;
    let model = Model::new(&device)?;
    let layer = model.layer(WeightFormat::Fp8)?;
    let ones = |shape: &[usize], dtype| full(1.0, shape, dtype, &device);
    for shape in [&[][..], &[2, 80], &[HIDDEN, 1], &[0]] {
        assert_refused(layer.forward(&ones(shape, DType::BF16)?), "must have shape [.., 160]");
    }
    assert_refused(layer.forward(&ones(&[2, HIDDEN], DType::F64)?), "but got F64");
    let endless = ones(&[HIDDEN], DType::BF16)?.broadcast_as((1 << 40, 1 << 40, HIDDEN))?;
    assert_refused(layer.forward(&endless), "`tokens` must be at most");

    let (x, ids) = (ones(&[2, 3, HIDDEN], DType::BF16)?, ones(&[2, 3, 2], DType::U32)?);
    assert_refused(layer.forward_ids(&x, &ids.transpose(0, 1)?), "`ids` must have shape [2, 3, 2]");
    assert_refused(layer.forward_ids(&x, &ones(&[2, 3, 2], DType::F32)?), "`ids` must be one of");
    let doubles = ones(&[2, 3, 2], DType::F64)?;
    assert_refused(layer.forward_routes(&x, &ids, &doubles), "`weights` must be one of");
    let unrouted = Layer::new(*layer.config(), model.weights(WeightFormat::Fp8)?.router(None))?;
    assert_refused(unrouted.forward(&x), "`router` must be given");
    Ok(())
}

/// The samples' outputs are transformers'.
#[test]
#[cfg(feature = "checkpoint")]
fn it_loads_checkpoints() -> Result<()> {
    let device = device()?;
    for name in ["fp8", "mxfp8", "mxfp4"] {
        let folder = format!("tests/fixtures/format-1/{name}");
        let stored = moekit::checkpoint::Checkpoint::open(&folder)?.layer(1)?;
        let sample =
            candle_core::safetensors::load(format!("{folder}/sample.safetensors"), &device)?;
        let (layer, x) = (Layer::load(&stored, &device)?, &sample["hidden_states"]);
        assert_eq!(stored.token_table().is_some(), name == "mxfp8");
        let got = match stored.token_table() {
            None => layer.forward(x)?,
            Some(table) => {
                assert_refused(layer.forward(x), "`ids` must be given to a hash-routed layer");
                let ids = table.experts_of(&sample["input_ids"].flatten_all()?.to_vec1()?)?;
                let shape = [&x.dims()[..x.rank() - 1], &[layer.config().top_k]].concat();
                layer.forward_ids(x, &Tensor::from_vec(ids, shape, &device)?)?
            }
        };
        let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
        let [got, expected] = [&got, &sample["output"]].map(|it| it.to_device(&Device::Cpu));
        let (got, expected) = (got?, expected?);
        let error = norm(&(got - &expected)?)? / norm(&expected)?;
        assert!(error < 0.085, "{name}: {error}");
    }
    Ok(())
}
