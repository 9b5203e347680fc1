//! What the layer promises besides its values.

use std::collections::HashMap;

use super::model::{Model, NAN_CODE};
use super::{GivenRoutes, Spec, compare, run};
use crate::conformance::placed::*;
use crate::conformance::runtime::NO_GRAPHS;
use crate::conformance::swiglu::{ACTIVATIONS, AT_THE_LIMITS};
use crate::conformance::{Case, Outcome, Rig, expect_invalid};
use crate::format::{MxLayout, ScaleBlock};
use crate::ops::WeightFormat::{Bf16, Fp8Row, Int4, Mxfp4, Mxfp8, Nvfp4};
use crate::ops::{MoeLayer, MoeLayerArgs, Weight, WeightFormat};
use crate::{BackendKind, DType, PlanOptions};

pub fn cases(format: WeightFormat) -> Vec<Case> {
    let small = |name, body: fn(&Rig, WeightFormat) -> Outcome| {
        Case::small(format!("layer::{name}"), move |rig| body(rig, format))
    };
    vec![
        small("bad_tokens", bad_tokens),
        small("bad_weight", bad_weight),
        small("batch_invariance", |rig, format| batch_invariance(rig, format, 384, &[1, 5, 33])),
        Case::model_sized("layer::batch_invariance_at_scale", move |rig| {
            batch_invariance(rig, format, 2048, &[1, 31, 32, 33, 129, 4096])
        }),
        small("activation_limits", activation_limits),
        small("far_scales", far_scales),
        small("graph", graph).skipped_on(BackendKind::Cpu, NO_GRAPHS),
        small("profile", profile),
        Case::model_sized("layer::overlap", move |rig| overlap(rig, format)),
        small("workspace", workspace),
        small(
            "weights_from_floats",
            match format {
                WeightFormat::Fp8 | Mxfp8 | Mxfp4 => weights_from_floats,
                Bf16 | Fp8Row | Nvfp4 | Int4 => crate::conformance::weight_only::from_floats,
            },
        ),
        small("bad_operands", bad_operands),
        Case::model_sized("layer::large_offsets", move |rig| large_offsets(rig, format)),
    ]
}

/// A bad token is also routed differently, which moves the other tokens' rows.
fn bad_tokens(rig: &Rig, format: WeightFormat) -> Outcome {
    const HIDDEN: usize = 544;
    for tokens in [3, 41] {
        let spec =
            Spec { shared: Some(64), ..Spec::sized([tokens, 2, 4, HIDDEN, 160]).in_format(format) };
        let spec = Spec {
            router: super::router::Spec { dtype: DType::F32, ..spec.router.clone() },
            ..spec
        };
        let (model, states) = (Model::random(&spec), spec.states());
        rig.each_kernel(spec.op(tokens), |plan| {
            let clean = run(rig, plan, &model, &states)?;
            for bad in [f64::NAN, f64::INFINITY, 0.0, 1000.0] {
                let (mut changed, row) = (states.clone(), HIDDEN..2 * HIDDEN);
                changed[row.clone()].fill(bad);
                let mut got = run(rig, plan, &model, &changed)?;
                let fits = |&value: &f64| match bad {
                    0.0 => value == 0.0,
                    _ => value.is_finite() == bad.is_finite() && !is_untouched(value),
                };
                ensure!(
                    got[row.clone()].iter().all(fits),
                    "a token of {bad} gave {:?}",
                    &got[row][..4]
                );
                got[row.clone()].copy_from_slice(&clean[row]);
                expect_same(&format!("beside {bad}, out"), &got, &clean)?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// One weight of expert 1's down projection is NaN. That reaches one output of the tokens that chose it.
fn bad_weight(rig: &Rig, format: WeightFormat) -> Outcome {
    const HIDDEN: usize = 160;
    const WIDTH: usize = 288;
    const OUTPUT: usize = 43;
    let ids = [0, 2, 1, 0, 2, -1, 2, 1];
    let mut spec =
        Spec { given_weights: true, ..Spec::sized([4, 2, 3, HIDDEN, WIDTH]).in_format(format) };
    spec.router.given_ids = Some(Integers::i32(ids));
    let (clean, states) = (Model::random(&spec), spec.states());
    let mut bad = clean.clone();
    bad.experts[2].codes[(HIDDEN + OUTPUT) * WIDTH + 165] = NAN_CODE;
    rig.each_kernel(spec.op(4), |plan| {
        let (wanted, mut got) = (run(rig, plan, &clean, &states)?, run(rig, plan, &bad, &states)?);
        for at in [1, 3].map(|token| token * HIDDEN + OUTPUT) {
            ensure!(got[at].is_nan() && !is_untouched(got[at]), "output {at} is {}", got[at]);
            got[at] = wanted[at];
        }
        expect_same("beside the NaN, out", &got, &wanted)
    })
}

/// One token comes first, in the middle and last among others that are 1024 times as large. The
/// composed layer rounds more often than the fused ones, so it is compared only with itself.
fn batch_invariance(rig: &Rig, format: WeightFormat, hidden: usize, sizes: &[usize]) -> Outcome {
    let sized = |tokens| Spec {
        shared: Some(32),
        ..Spec::sized([tokens, 8, 9, hidden, 64]).in_format(format)
    };
    let (mut model, token) = (Model::random(&sized(1)), sized(1).states());
    let (options, mut alone) = (PlanOptions::new().batch_invariant(true), HashMap::new());
    for &tokens in sizes {
        model.spec = sized(tokens);
        let mut states: Vec<_> = model.spec.states().iter().map(|value| -1024.0 * value).collect();
        let places = [0, tokens / 2, tokens - 1].map(|place| place * hidden..(place + 1) * hidden);
        places.iter().for_each(|place| states[place.clone()].copy_from_slice(&token));
        rig.each_kernel_with(model.spec.op(tokens), &options, |plan| {
            let out = run(rig, plan, &model, &states)?;
            let alone = alone.entry(plan.kernel() == "composed").or_insert(out[..hidden].to_vec());
            let name = format!("among {tokens} tokens, out");
            places.iter().try_for_each(|place| expect_same(&name, &out[place.clone()], alone))
        })?;
    }
    Ok(())
}

/// Gate reads the first input and up the second, and down passes the result to the first output.
fn activation_limits(rig: &Rig, format: WeightFormat) -> Outcome {
    let state = |(pair, _): ([f64; 2], _)| [&pair[..], &[0.0; 30]].concat();
    let states: Vec<_> = AT_THE_LIMITS.into_iter().flat_map(state).collect();
    for (index, activation) in ACTIVATIONS.into_iter().enumerate() {
        let mut model = Model::random(&Spec {
            activation,
            shared: Some(32),
            ..Spec::sized([4, 1, 1, 32, 32]).in_format(format)
        });
        for expert in model.shared.iter_mut().chain([&mut model.experts]) {
            for (matrix, column) in expert.iter_mut().zip([0, 1, 0]) {
                matrix.scales.fill(1.0);
                matrix.codes.fill(0);
                matrix.codes[column] = 0x38;
            }
        }
        rig.each_kernel(model.spec.op(4), |plan| {
            for (got, (pair, known)) in
                run(rig, plan, &model, &states)?.chunks(32).zip(AT_THE_LIMITS)
            {
                let both = 2.0 * known[index];
                // An FP32 scale keeps the one activation exact, and a power of two does not.
                let step = match format {
                    WeightFormat::Fp8 => 128.0,
                    Mxfp8 | Mxfp4 => 15.0,
                    Bf16 | Fp8Row | Nvfp4 | Int4 => 128.0,
                };
                let close = (got[0] - both).abs() <= both.abs() / step;
                ensure!(close, "{activation:?} of {pair:?} gave {:e}, not {both:e}", got[0]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The scales along a row of weights lie up to 2^40 apart, and the row's inputs make up for that.
fn far_scales(rig: &Rig, format: WeightFormat) -> Outcome {
    const WIDTH: usize = 512;
    const BLOCKS: usize = WIDTH / 128;
    // Where a row's codes or its E4M3 scales have to span them, they can be only so far apart.
    let powers = if matches!(format, Fp8Row | Nvfp4) { [2, 0, 3, 1] } else { [20, 0, 40, 29] };
    let factor = |block: usize| 2f32.powi(powers[block % BLOCKS]);
    let mut model = Model::random(&Spec::sized([70, 2, 3, WIDTH, WIDTH]).in_format(format));
    for (projection, matrices) in model.experts.iter_mut().enumerate() {
        for (index, scale) in matrices.scales.iter_mut().enumerate() {
            // The activations are proportional to up.
            *scale *= factor(index) / if projection == 1 { factor(index / BLOCKS) } else { 1.0 };
        }
    }
    for tokens in [70, 7] {
        model.spec.router.tokens = tokens;
        let states = model.spec.states().into_iter().enumerate();
        let states: Vec<_> =
            states.map(|(at, value)| value / f64::from(factor(at / 128))).collect();
        rig.each_kernel(model.spec.op(tokens), |plan| {
            compare(&model, &states, &run(rig, plan, &model, &states)?)
        })?;
    }
    Ok(())
}

/// The plan's first run is the captured one, and a larger run comes between it and the replays.
fn graph(rig: &Rig, format: WeightFormat) -> Outcome {
    let (stream, shape) = (&rig.stream, [4, 128]);
    for given in [None, Some(Integers::i32([0, 1, 0, 1, 1, 0, 0, 1]))] {
        let mut spec = Spec {
            shared: Some(32),
            given_weights: true,
            ..Spec::sized([4, 2, 6, 128, 64]).in_format(format)
        };
        spec.router.given_ids = given;
        let (mut model, plan) = (Model::random(&spec), rig.device.plan(spec.op(4))?);
        let (weights, mut routes) = (model.upload(rig)?, GivenRoutes::upload(rig, &spec)?);
        let (mut input, mut out) = (
            stream.zeros(DType::Bf16, &shape)?,
            Placed::output(rig, DType::Bf16, &shape, Margins::NONE)?,
        );
        let mut workspace = rig.output(DType::U8, &[plan.workspace_bytes()])?;
        let args = routes.add_to(MoeLayerArgs::new(input.view(), weights.view(), out.view_mut()));
        let graph = stream.capture(|| plan.run(stream, args, workspace.view_mut()))?;
        super::check(rig, &Spec::sized([200, 2, 6, 128, 64]).in_format(format))?;
        // These would take the place of any memory that the graph still points at and has lost.
        let canaries = (8..18).map(|bits| rig.output(DType::U8, &[1 << bits]));
        let canaries = canaries.collect::<Outcome<Vec<_>>>()?;

        for (sign, new_ids) in [(1.0, [5, 4, 3, 2, 2, 2, 0, 5]), (-1.0, [3, -1, 3, 1, 9, 3, 3, 4])]
        {
            let states: Vec<_> = spec.states().iter().map(|value| sign * value).collect();
            stream.copy(
                input.view_mut(),
                Placed::input(rig, &states, DType::Bf16, &shape, Margins::NONE)?.view(),
            )?;
            if let Some(ids) = &mut routes.ids {
                stream.write(ids.view_mut(), &new_ids)?;
                model.spec.router.given_ids = Some(Integers::i32(new_ids));
            }
            graph.replay(stream)?;
            let replayed = out.read(rig)?;
            compare(&model, &states, &replayed)?;
            expect_same("the replay", &replayed, &run(rig, &plan, &model, &states)?)?;
        }
        workspace.check_guards(rig)?;
        for canary in canaries {
            let intact = canary.read_bytes(rig)?.iter().all(|&byte| byte == 0xFF);
            ensure!(intact, "a replay wrote to memory that was allocated after the capture");
        }
    }
    Ok(())
}

/// On Hopper the second GEMM starts before the first has ended, and soonest if there are idle
/// multiprocessors. A profile keeps them apart, so it has the right bits. Two batches take turns in
/// one workspace, so whatever is read too early, or from a cache, belongs to the other.
fn overlap(rig: &Rig, format: WeightFormat) -> Outcome {
    const HIDDEN: usize = 2048;
    const ALL: usize = usize::MAX;
    let mut model = Model::random(&Spec::sized([1, 4, 48, HIDDEN, 384]).in_format(format));
    let weights = model.upload(rig)?;
    for (tokens, units) in [(1, ALL), (40, 6), (40, 50), (900, 24), (900, 96), (3100, ALL)] {
        model.spec.router.tokens = tokens;
        let (shape, states) = ([tokens, HIDDEN], model.spec.states());
        let reversed: Vec<_> = states.iter().rev().copied().collect();
        let upload = |states| Placed::input(rig, states, DType::Bf16, &shape, Margins::NONE);
        let batches = [upload(&states)?, upload(&reversed)?];
        let options = PlanOptions::new().max_compute_units(units);
        rig.each_kernel_with(model.spec.op(tokens), &options, |plan| {
            let outs = (0..8).map(|_| rig.output(DType::Bf16, &shape));
            let mut outs = outs.collect::<Outcome<Vec<_>>>()?;
            let mut workspace = rig.stream.workspace(plan.workspace_bytes())?;
            for (turn, out) in outs.iter_mut().enumerate() {
                let args =
                    MoeLayerArgs::new(batches[turn % 2].view(), weights.view(), out.view_mut());
                match turn {
                    0 | 1 => drop(plan.profile(&rig.stream, args, workspace.view_mut())?),
                    _ => plan.run(&rig.stream, args, workspace.view_mut())?,
                }
            }
            let outs = outs.iter().map(|out| out.read_bytes(rig)).collect::<Outcome<Vec<_>>>()?;
            let same = outs.chunks(2).all(|pair| pair == &outs[..2]);
            ensure!(same && outs[0] != outs[1], "{tokens} tokens on {units} units differ");
            Ok(())
        })?;
    }
    Ok(())
}

/// Five slots are kept, on two of the experts.
fn profile(rig: &Rig, format: WeightFormat) -> Outcome {
    let mut spec = Spec {
        shared: Some(32),
        given_weights: true,
        ..Spec::sized([3, 2, 64, 256, 128]).in_format(format)
    };
    spec.router.given_ids = Some(Integers::i32([7, 9, 9, -1, 7, 9]));
    let (model, states, plan) = (Model::random(&spec), spec.states(), rig.device.plan(spec.op(3))?);
    let (weights, routes) = (model.upload(rig)?, GivenRoutes::upload(rig, &spec)?);
    let input = Placed::input(rig, &states, DType::Bf16, &[3, 256], Margins::NONE)?;
    let mut out = Placed::output(rig, DType::Bf16, &[3, 256], Margins::NONE)?;
    let args = routes.add_to(MoeLayerArgs::new(input.view(), weights.view(), out.view_mut()));
    let stages =
        plan.profile(&rig.stream, args, rig.stream.workspace(plan.workspace_bytes())?.view_mut())?;
    compare(&model, &states, &out.read(rig)?)?;
    let flops: u64 = stages.iter().map(|stage| stage.flops).sum();
    ensure!(flops == 6 * 256 * (5 * 128 + 3 * 32), "{flops} FLOPs in {stages:?}");
    // MX pads the 32 inputs of the shared expert's down projection, and has a scale byte for 32.
    let weight_bytes = match format {
        WeightFormat::Fp8 => 256 * (6 * 128 + 3 * 32),
        WeightFormat::Mxfp8 => 256 * (7 * 128 + 2 * 32) / 32 * 33,
        WeightFormat::Mxfp4 => 256 * (7 * 128 + 2 * 32) / 32 * 17,
        Bf16 => 256 * (6 * 128 + 3 * 32) * 2,
        Fp8Row => 256 * (6 * 128 + 3 * 32),
        Nvfp4 | Int4 => 256 * (6 * 128 + 3 * 32) / 16 * 9,
    };
    let bytes: u64 = stages.iter().map(|stage| stage.bytes).sum();
    let plausible = weight_bytes..weight_bytes + (54 << 10);
    ensure!(plausible.contains(&bytes), "{bytes} bytes in {stages:?}");
    ensure!(stages.iter().any(|stage| !stage.time.is_zero()), "no time in {stages:?}");
    Ok(())
}

fn workspace(rig: &Rig, format: WeightFormat) -> Outcome {
    let bytes = |tokens, experts| -> Outcome<_> {
        Ok(rig
            .device
            .plan(Spec::sized([tokens, 8, experts, 2048, 768]).in_format(format).op(tokens))?
            .workspace_bytes())
    };
    let (base, more_tokens, more_experts) =
        (bytes(1000, 32)?, bytes(10_000, 32)?, bytes(1000, 512)?);
    ensure!(more_tokens <= 10 * base, "{base} bytes became {more_tokens} for 10 times the tokens");
    ensure!(
        more_experts <= base * 21 / 20,
        "{base} bytes became {more_experts} for 16 times the experts"
    );
    Ok(())
}

/// The floats are the second half of fused rows. Their magnitudes tell the MX scale rules apart.
fn weights_from_floats(Rig { stream, .. }: &Rig, format: WeightFormat) -> Outcome {
    let row = |value| [[f32::NAN; 128], [value; 128]].concat();
    let values = [row(6.5).repeat(32), row(-7.5).repeat(32)].concat();
    let fused = stream.upload(&values, &[2, 32, 256])?;
    let routed = fused.view().narrow(2, 128..256)?;
    let shared = fused.view().reinterpret(DType::F32, &[64, 256])?.narrow(1, 128..256)?;
    // For each of the two values: a byte of codes, and the bytes of a scale.
    let wanted = match format {
        WeightFormat::Fp8 => [(0x7E, 6.5f32), (0xFE, 7.5)]
            .map(|(code, largest)| (code, (largest / 448.0).to_le_bytes().to_vec())),
        WeightFormat::Mxfp8 => [(0x7D, vec![121]), (0xF7, vec![122])],
        WeightFormat::Mxfp4 => [(0x77, vec![127]), (0xEE, vec![128])],
        Bf16 | Fp8Row | Nvfp4 | Int4 => {
            return Err("the case is for formats with block scales".into());
        }
    };
    for (x, wanted) in [(routed, &wanted[..]), (shared.narrow(0, 0..32)?, &wanted[..1])] {
        let (codes, scales) = match Weight::quantize(stream, x, format)? {
            Weight::Fp8(fp8) if fp8.block == ScaleBlock::Tile => (fp8.codes, fp8.scales),
            Weight::Mx(mx) if mx.layout == MxLayout::ShuffledB => (mx.codes, mx.scales),
            other => return Err(format!("the layer cannot take {other:?}").into()),
        };
        ensure!(codes.view().shape() == x.shape(), "{x:?} became {codes:?}");
        let (codes, scales) =
            (stream.download_bytes(codes.view())?, stream.download_bytes(scales.view())?);
        let [codes, scales] = [&codes, &scales].map(|all| all.chunks(all.len() / wanted.len()));
        for ((codes, scales), (code, scale)) in codes.zip(scales).zip(wanted) {
            ensure!(codes.iter().all(|got| got == code), "codes {:x?}", &codes[..4]);
            ensure!(scales.chunks(scale.len()).all(|got| got == scale), "scales {scales:?}");
        }
    }
    let quantize = |dtype, shape: &[usize]| {
        Weight::quantize(stream, stream.zeros(dtype, shape)?.view(), format)
    };
    expect_invalid(quantize(DType::F32, &[128]), "x", "2 or 3 axes", "[128]")?;
    expect_invalid(quantize(DType::I32, &[32, 128]), "x", "one of", "I32")?;
    expect_invalid(
        Weight::quantize(stream, shared.transpose(0, 1)?, format),
        "x",
        "stride 1",
        "256",
    )
}

fn bad_operands(rig: &Rig, format: WeightFormat) -> Outcome {
    let (Rig { device, stream }, spec) = (rig, Spec::sized([3, 2, 4, 128, 64]).in_format(format));
    let plan_sized = |sizes| device.plan(Spec::sized(sizes).op(3));
    expect_invalid(plan_sized([3, 5, 4, 128, 64]), "top_k", "4 eligible", "5")?;
    expect_invalid(plan_sized([3, 2, 4, 100, 64]), "hidden", "multiple of 16", "100")?;
    expect_invalid(plan_sized([3, 2, 4, 128, 0]), "intermediate", "1..=", "0")?;
    expect_invalid(device.plan(spec.op(3).held_experts(2..5)), "held_experts", "0..4", "2..5")?;
    expect_invalid(device.plan(spec.op(usize::MAX)), "tokens", "at most", "1844")?;

    let on_device = Model::random(&spec).upload(rig)?;
    let (weights, input) = (on_device.view(), stream.zeros(DType::Bf16, &[3, 128])?);
    let mut out = Placed::output(rig, DType::Bf16, &[3, 128], Margins::NONE)?;
    let mut workspace = stream.workspace(1 << 20)?;
    let mut run = |op: MoeLayer, weights, bytes| {
        let args = MoeLayerArgs::new(input.view(), weights, out.view_mut());
        device.plan(op)?.run(stream, args, workspace.view_mut().narrow(0, 0..bytes)?)
    };
    let (op, all) = (spec.op(3), 1 << 20);
    expect_invalid(run(spec.op(2), weights, all), "hidden_states", "[2, 128]", "[3, 128]")?;
    expect_invalid(run(op, weights, 256), "workspace", "hold", "256")?;
    expect_invalid(run(op, weights.router(None), all), "router", "be given", "None")?;
    expect_invalid(run(op, weights.shared(weights.experts), all), "shared", "None", "Some")?;
    let mut swapped = weights;
    swapped.experts.down = weights.experts.up;
    expect_invalid(run(op, swapped, all), "experts.down.codes", "[4, 128, ", "[4, 64, 128]")?;
    expect_same("out after refusals", &out.read(rig)?, &[UNTOUCHED; 3 * 128])
}

/// The sorted rows have more than 2^31 elements. Tokens repeat, and so must their outputs.
fn large_offsets(rig: &Rig, format: WeightFormat) -> Outcome {
    const PERIOD: usize = 11;
    let (tokens, hidden) = (37_450, 7168);
    let spec = Spec::sized([PERIOD, 8, 12, hidden, 128]).in_format(format);
    let (model, states) = (Model::random(&spec), spec.states());
    let pattern = Placed::input(rig, &states, DType::Bf16, &[PERIOD, hidden], Margins::NONE)?;
    let (input, weights) = (repeated(rig, pattern.view(), tokens)?, model.upload(rig)?);
    let mut out = rig.output(DType::Bf16, &[tokens, hidden])?;
    rig.run(
        &rig.device.plan(spec.op(tokens))?,
        MoeLayerArgs::new(input.view(), weights.view(), out.view_mut()),
    )?;
    let first = rig.stream.download_bytes(out.view().narrow(0, 0..PERIOD)?)?;
    compare(&model, &states, &values_of(DType::Bf16, &first))?;
    expect_rows(rig, out.view(), |token| &first[token % PERIOD * 2 * hidden..][..2 * hidden])?;
    out.check_guards(rig)
}
