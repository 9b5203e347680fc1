//! The backward passes: what they launch, in a graph and outside one, and what they can plan.

use moekit::ops::*;
use moekit::{DType, Error, Result};

use crate::driver::Driver;
use crate::layer::weights;
use crate::rig::{Rig, stacked};

/// Between them, these launch every kernel of the backward passes.
pub fn small_problems(rig: &Rig) -> Result<()> {
    let config = MoeConfig::new(4, 2, 160, 96).weight_on_input(true).activation(Activation::GeGlu);
    layer(rig, MoeConfig::new(4, 2, 160, 96), (5, DType::Bf16), true)?;
    layer(rig, config, (5, DType::Bf16), false)?;
    layer(rig, config.format(WeightFormat::Mxfp4), (5, DType::F16), false)?;
    router(rig, 8192, false)
}

fn layer(rig: &Rig, config: MoeConfig, input: (usize, DType), trainable: bool) -> Result<()> {
    let (tokens, dtype) = input;
    let by_token = || rig.zeros(dtype, &[tokens, config.hidden]);
    let MoeConfig { experts, top_k, hidden, intermediate, .. } = config;
    let floats = |shape: &[usize]| rig.zeros(DType::Bf16, shape);
    let three = |count, width| -> Result<_> {
        let inward = || floats(&stacked(count, [width, hidden]));
        Ok([inward()?, inward()?, floats(&stacked(count, [hidden, width]))?])
    };
    let (weights, states) = (weights(&rig.stream, &config)?, by_token()?);
    let by_slot = |dtype| rig.zeros(dtype, &[tokens, top_k]);
    let (ids, scores) = (by_slot(DType::I32)?, by_slot(DType::F32)?);
    let (mut to_states, mut to_scores) = (by_token()?, by_slot(DType::F32)?);
    let mut to_experts = three(Some(experts), intermediate)?;
    let mut to_shared = config.shared.map(|it| three(None, it.intermediate)).transpose()?;
    let op = MoeLayerBackward::new(config, tokens).dtype(dtype);
    rig.each_kernel(
        if trainable { op.trainable(DType::Bf16) } else { op },
        tokens > 0,
        |plan, workspace| {
            let mut to = MoeGradients::new(to_states.view_mut(), to_scores.view_mut());
            if trainable {
                let [gate, up, down] = &mut to_experts;
                to = to.experts(gate.view_mut(), up.view_mut(), down.view_mut());
                if let Some([gate, up, down]) = &mut to_shared {
                    to = to.shared(gate.view_mut(), up.view_mut(), down.view_mut());
                }
            }
            let (x, ids, scores) = (states.view(), ids.view(), scores.view());
            plan.run(
                &rig.stream,
                MoeLayerBackwardArgs::new(x, weights.view(), ids, scores, x, to),
                workspace,
            )
        },
    )
}

fn router(rig: &Rig, tokens: usize, renormalize: bool) -> Result<()> {
    let floats = |rows| rig.zeros(DType::Bf16, &[rows, 2048]);
    let (states, weight, mut to_states, mut to_weight) =
        (floats(tokens)?, floats(60)?, floats(tokens)?, floats(60)?);
    let (ids, given) = (rig.zeros(DType::I32, &[tokens, 4])?, rig.zeros(DType::F32, &[tokens, 4])?);
    let forward =
        Router::new(tokens, 4, 60, 2048).routing(Routing::default().renormalize(renormalize));
    rig.each_kernel(RouterBackward::new(forward), true, |plan, workspace| {
        let router = RouterWeights::new(weight.view());
        let args = RouterBackwardArgs::new(states.view(), router, ids.view(), given.view());
        let args = args.hidden_states_gradient(to_states.view_mut());
        plan.run(&rig.stream, args.weight_gradient(to_weight.view_mut()), workspace)
    })
}

#[test]
fn layers_launch_within_the_drivers_limits() -> Result<()> {
    let driver = Driver::take_turn();
    let rig = Rig::new(&driver, 0)?;
    for format in WeightFormat::all() {
        let configs = [
            MoeConfig::new(128, 8, 2048, 768),
            MoeConfig::new(256, 8, 7168, 256).shared(256, format),
            MoeConfig::new(4, 2, 160, 96).gated_shared(32, format).weight_on_input(true),
        ];
        for (config, tokens) in configs.into_iter().flat_map(|it| [0, 1, 8192].map(|n| (it, n))) {
            layer(&rig, config.format(format), (tokens, DType::Bf16), false)?;
            layer(&rig, config.format(format), (tokens, DType::Bf16), true)?;
        }
    }
    Ok(())
}

#[test]
fn routers_launch_within_the_drivers_limits() -> Result<()> {
    let driver = Driver::take_turn();
    let rig = Rig::new(&driver, 0)?;
    for (tokens, renormalize) in [(0, false), (1, true), (8192, false), (8192, true)] {
        router(&rig, tokens, renormalize)?;
    }
    Ok(())
}

/// No memory holds most of these, but planning must not overflow on them.
#[test]
fn absurd_sizes_are_planned_or_refused() {
    const SIZES: [usize; 5] = [0, 128, 1 << 15, 1 << 29, usize::MAX];
    let driver = Driver::take_turn();
    let (device, mut planned) = (driver.device(0), 0);
    for index in 0..SIZES.len().pow(4) {
        let [g, m, n, k] = [0, 1, 2, 3].map(|at| SIZES[index / SIZES.len().pow(at) % SIZES.len()]);
        let op = MoeLayerBackward::new(
            MoeConfig::new(g, 2, n, k).gated_shared(k, WeightFormat::Mxfp4),
            m,
        );
        let router = Router::new(m, 2, g, n).routing(Routing::default().renormalize(false));
        let layers = [op, op.trainable(DType::F32)].map(|op| device.plan(op).map(drop));
        for outcome in
            layers.into_iter().chain([device.plan(RouterBackward::new(router)).map(drop)])
        {
            match outcome {
                Ok(()) => planned += 1,
                Err(Error::Invalid { .. } | Error::Unsupported { .. }) => {}
                Err(other) => panic!("{:?}: {other}", [g, m, n, k]),
            }
        }
    }
    assert!(planned > 50, "only {planned} were planned");
}
