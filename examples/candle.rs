//! Runs a layer on candle tensors, and compares it with the same layer in plain candle.
//!
//! With the feature `candle-cuda` it runs on a usable GPU if there is one. `MOEKIT_DEVICE=cuda`
//! insists on that.

use candle_core::{D, DType, Device, Module, Result, Tensor, bail};
use moekit::BackendKind;
use moekit::candle::{Layer, quantize, with_views};
use moekit::ops::*;

const EXPERTS: usize = 8;
const TOP_K: usize = 2;
const HIDDEN: usize = 256;
const INTERMEDIATE: usize = 128;
const TOKENS: usize = 32;

fn main() -> Result<()> {
    let best = moekit::Device::auto()?.id();
    let device = match best.backend {
        BackendKind::Cuda if cfg!(feature = "candle-cuda") => Device::new_cuda(best.ordinal)?,
        _ => Device::Cpu,
    };
    let random = |shape: &[usize]| Tensor::randn(0f32, 0.1, shape, &device);
    let gate = random(&[EXPERTS, INTERMEDIATE, HIDDEN])?;
    let up = random(&[EXPERTS, INTERMEDIATE, HIDDEN])?;
    let down = random(&[EXPERTS, HIDDEN, INTERMEDIATE])?;
    let router = random(&[EXPERTS, HIDDEN])?;
    // A window of a larger tensor, which is read where it lies.
    let x = random(&[TOKENS + 1, 2 * HIDDEN])?.to_dtype(DType::BF16)?;
    let x = x.narrow(0, 1, TOKENS)?.narrow(1, HIDDEN, HIDDEN)?;

    // One op: the router.
    let plan =
        moekit::candle::device(&device)?.plan(Router::new(TOKENS, TOP_K, EXPERTS, HIDDEN))?;
    let mut ids = Tensor::zeros((TOKENS, TOP_K), DType::U32, &device)?;
    let mut shares = Tensor::zeros((TOKENS, TOP_K), DType::F32, &device)?;
    with_views([&x, &router], [&mut ids, &mut shares], |queue, [x, router], [ids, shares]| {
        queue.run(&plan, RouterArgs::new(x, RouterWeights::new(router), ids, shares))
    })?;
    let expected = in_plain_candle(&x, [&gate, &up, &down], &ids, &shares)?;

    // The whole layer. Its error is that of the format.
    let formats =
        [(WeightFormat::Fp8, 0.08), (WeightFormat::Mxfp8, 0.08), (WeightFormat::Mxfp4, 0.25)];
    for (format, limit) in formats {
        let config = MoeConfig::new(EXPERTS, TOP_K, HIDDEN, INTERMEDIATE).format(format);
        let [gate, up, down] = [&gate, &up, &down].map(|weight| quantize(weight, format));
        let weights = MoeWeights::new(ExpertWeights::new(gate?, up?, down?))
            .router(RouterWeights::new(router.clone()));
        let y = Layer::new(config, weights)?.forward(&x)?;

        let error = norm(&(y.to_dtype(DType::F32)? - &expected)?)? / norm(&expected)?;
        println!("{:?}, {format:?}: relative error {error:.3}", device.location());
        if error.is_nan() || error > limit {
            bail!("the error is above {limit}");
        }
    }
    Ok(())
}

/// Runs every expert on every token in FP32, and keeps those that were chosen.
fn in_plain_candle(
    x: &Tensor,
    [gate, up, down]: [&Tensor; 3],
    ids: &Tensor,
    shares: &Tensor,
) -> Result<Tensor> {
    let project = |x: &Tensor, weight: &Tensor| x.broadcast_matmul(&weight.t()?);
    let x = x.to_dtype(DType::F32)?;
    let results = project(&(project(&x, gate)?.silu()? * project(&x, up)?)?, down)?;
    let none = Tensor::zeros((TOKENS, EXPERTS), DType::F32, x.device())?;
    let shares = none.scatter_add(ids, shares, 1)?;
    results.broadcast_mul(&shares.t()?.unsqueeze(D::Minus1)?)?.sum(0)
}

fn norm(tensor: &Tensor) -> Result<f32> {
    tensor.sqr()?.sum_all()?.sqrt()?.to_scalar()
}
