//! What the layer launches for operands in the forms that engines use, and for expert parallelism.

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::*;
use moekit::{DType, Plan, Result, Tensor};

use crate::driver::Driver;
use crate::layer::{States, weights};
use crate::rig::Rig;

const HIDDEN: usize = 2048;

fn qwen() -> MoeConfig {
    MoeConfig::new(128, 8, HIDDEN, 768)
}

fn launched(
    driver: &Driver,
    rig: &Rig<'_>,
    plan: &Plan<MoeLayer>,
    args: MoeLayerArgs<'_>,
) -> Result<Vec<String>> {
    let mut workspace = rig.stream.workspace(plan.workspace_bytes())?;
    driver.take_launches();
    plan.run(&rig.stream, args, workspace.view_mut())?;
    Ok(driver.take_launches().into_iter().map(|launch| launch.kernel).collect())
}

/// The ids and the weights of `tokens`, with a column to spare.
fn routes(rig: &Rig<'_>, tokens: usize) -> Result<[Tensor; 2]> {
    Ok([rig.zeros(DType::I64, &[tokens, 9])?, rig.zeros(DType::Bf16, &[tokens, 9])?])
}

#[test]
fn other_routes_take_one_more_launch_before_the_same_kernels() -> Result<()> {
    let driver = Driver::take_turn();
    let (rig, config) = (Rig::new(&driver, 0)?, qwen());
    let (weights, map) = (weights(&rig.stream, &config)?, rig.zeros(DType::I32, &[128])?);
    for tokens in [1, 16, 300, 8192] {
        let plan = rig.stream.device().plan(MoeLayer::new(config, tokens))?;
        let mut states = States::new(&rig.stream, &config, tokens)?;
        let dense = [rig.zeros(DType::I32, &[tokens, 8])?, rig.zeros(DType::F32, &[tokens, 8])?];
        let args = states.args(&weights).routes(dense[0].view(), dense[1].view());
        let plain = launched(&driver, &rig, &plan, args)?;

        let [ids, floats] = &routes(&rig, tokens)?;
        let args = MoeLayerArgs::in_place(states.0.view_mut(), weights.view())
            .routes(ids.view().narrow(1, 0..8)?, floats.view().narrow(1, 1..9)?);
        let adapted = launched(&driver, &rig, &plan, args.expert_map(map.view()))?;
        assert_eq!(adapted, [&["local_routes".to_owned()], &plain[..]].concat());

        // Neither a fused choice of experts nor the router's counts would see the map.
        let mapped = launched(&driver, &rig, &plan, states.args(&weights).expert_map(map.view()))?;
        assert!(mapped[0].contains("router") && mapped[2] == "local_routes", "{mapped:?}");
        assert!(!mapped.iter().any(|name| name.contains("place_slots")), "{mapped:?}");
    }
    Ok(())
}

#[test]
fn fp8_input_takes_the_place_of_the_decode_layers_first_kernel() -> Result<()> {
    let driver = Driver::take_turn();
    let (rig, config) = (Rig::new(&driver, 0)?, qwen());
    let (weights, [ids, floats]) = (weights(&rig.stream, &config)?, &routes(&rig, 16)?);
    let input = Fp8::zeros(&rig.stream, &[16, HIDDEN], ScaleBlock::Row)?;
    let mut out = rig.zeros(DType::Bf16, &[16, HIDDEN])?;
    let plan = rig.stream.device().plan(MoeLayer::new(config, 16).fp8_input(true))?;
    let args = MoeLayerArgs::from_fp8(input.view(), weights.view(), out.view_mut())
        .routes(ids.view().narrow(1, 0..8)?, floats.view().narrow(1, 0..8)?);
    let wanted =
        ["local_routes", "copy_fp8", "sm90_decode_gated_fp8_16", "sm90_decode_down_fp8_16"];
    assert_eq!(launched(&driver, &rig, &plan, args)?, wanted);
    Ok(())
}

#[test]
fn every_candidate_takes_fp8_input_and_batches() -> Result<()> {
    let driver = Driver::take_turn();
    let rig = Rig::new(&driver, 0)?;
    let (stream, counts) = (&rig.stream, rig.zeros(DType::I32, &[4])?);
    for format in WeightFormat::all() {
        let plain = MoeConfig::new(4, 2, 288, 64).format(format);
        for (config, capacity) in
            [plain, plain.shared(64, format), plain.shared(96, WeightFormat::Fp8)]
                .into_iter()
                .flat_map(|config| [0, 1, 300].map(|capacity| (config, capacity)))
        {
            let (weights, tokens) = (weights(stream, &config)?, 4 * capacity);
            let (op, shape) = match config.shared {
                None => (MoeLayer::batched(config, capacity), vec![4, capacity, 288]),
                Some(_) => (MoeLayer::new(config, tokens), vec![tokens, 288]),
            };
            let input = Fp8::zeros(stream, &shape, ScaleBlock::Row)?;
            let mut out = rig.zeros(DType::Bf16, &shape)?;
            rig.each_kernel(op.fp8_input(true), tokens > 0, |plan, workspace| {
                let args = MoeLayerArgs::from_fp8(input.view(), weights.view(), out.view_mut());
                let args = if config.shared.is_none() { args.counts(counts.view()) } else { args };
                plan.run(stream, args, workspace)
            })?;
        }
    }
    // These quantize their own input, so they would round the codes again.
    let requantizes =
        |launch: &crate::driver::Launch| launch.kernel.starts_with("sm90_direct_fp8_g");
    assert!(!rig.launches.borrow().iter().any(requantizes));
    Ok(())
}

impl Rig<'_> {
    /// It launches every kernel that only these forms need.
    pub fn engine_operands(&self) -> Result<()> {
        let (config, shape) = (MoeConfig::new(4, 2, 128, 64), [4, 3, 128]);
        let (weights, counts) = (weights(&self.stream, &config)?, self.zeros(DType::I32, &[4])?);
        let input = Fp8::zeros(&self.stream, &shape, ScaleBlock::Row)?;
        let mut out = self.zeros(DType::Bf16, &shape)?;
        self.each_kernel(MoeLayer::batched(config, 3).fp8_input(true), true, |plan, workspace| {
            let args = MoeLayerArgs::from_fp8(input.view(), weights.view(), out.view_mut());
            plan.run(&self.stream, args.counts(counts.view()), workspace)
        })?;
        self.dispatch([3, 2, 128, 2, 3])
    }

    fn dispatch(&self, [tokens, top_k, hidden, ranks, capacity]: [usize; 5]) -> Result<()> {
        let (rows, zeros) = (ranks * capacity, |dtype, shape: &[usize]| self.zeros(dtype, shape));
        let (states, owners) = (zeros(DType::Bf16, &[tokens, hidden])?, zeros(DType::I32, &[9])?);
        let pair = |rows| -> Result<_> {
            Ok((zeros(DType::I32, &[rows, top_k])?, zeros(DType::F32, &[rows, top_k])?))
        };
        let (given, mut sent, mut slots) = (pair(tokens)?, pair(rows)?, pair(tokens)?);
        let mut codes = Fp8::zeros(&self.stream, &[rows, hidden], ScaleBlock::Row)?;
        let mut most = zeros(DType::I32, &[ranks])?;
        self.each_kernel(
            Dispatch::new(tokens, top_k, 9, hidden, ranks, capacity),
            true,
            |plan, _| {
                let out = Dispatched::new(
                    codes.view_mut(),
                    sent.0.view_mut(),
                    sent.1.view_mut(),
                    slots.0.view_mut().reinterpret(DType::I32, &[tokens * top_k])?,
                    slots.1.view_mut(),
                    most.view_mut(),
                );
                let (ids, weights) = (given.0.view(), given.1.view());
                plan.run(
                    &self.stream,
                    DispatchArgs::new(states.view(), ids, weights, owners.view(), out),
                    None,
                )
            },
        )
    }
}

#[test]
fn a_dispatch_is_two_launches_at_any_size() -> Result<()> {
    let driver = Driver::take_turn();
    let rig = Rig::new(&driver, 0)?;
    for sizes in [[16, 8, HIDDEN, 1, 16], [1 << 22, 8, 7168, 1 << 10, 1 << 10]] {
        rig.dispatch(sizes)?;
        let kernels: Vec<_> = rig.launches.take().into_iter().map(|one| one.kernel).collect();
        assert_eq!(kernels, ["dispatch_assign", "dispatch_send"]);
    }
    Ok(())
}
