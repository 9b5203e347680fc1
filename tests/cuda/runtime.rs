//! Threads, devices, contexts, captures and failures.

use std::{ptr, thread};

use moekit::ops::{MoeConfig, MoeLayer, MoeWeights};
use moekit::{DType, Device, Error, Plan, PlanOptions, Result, Stream};

use crate::driver::{Driver, SLICE, current_context, with_context};
use crate::layer::{States, weights};

/// Too many for the direct kernels.
const TOKENS: usize = 80;

/// Its GEMMs need far more than the default 48 KB of shared memory.
fn config() -> MoeConfig {
    MoeConfig::new(8, 2, 256, 128)
}

fn plan(device: Device) -> Result<Plan<MoeLayer>> {
    device.plan(MoeLayer::new(config(), TOKENS))
}

fn run(stream: &Stream, plan: &Plan<MoeLayer>, weights: &MoeWeights) -> Result<()> {
    let mut states = States::new(stream, &config(), TOKENS)?;
    plan.run(stream, states.args(weights), stream.workspace(plan.workspace_bytes())?.view_mut())
}

/// The new thread starts with no context, and has to end with none.
fn on_a_new_thread<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    let checked = || (action(), assert_eq!(current_context(), None)).0;
    thread::scope(|scope| scope.spawn(checked).join().unwrap())
}

#[test]
fn created_launched_and_dropped_on_three_threads() -> Result<()> {
    let driver = Driver::take_turn();
    let device = driver.device(1);
    let (stream, plan, weights, mut states, mut workspace) = on_a_new_thread(|| -> Result<_> {
        let (stream, plan) = (device.stream()?, plan(device)?);
        let (weights, states) =
            (weights(&stream, &config())?, States::new(&stream, &config(), TOKENS)?);
        let workspace = stream.workspace(plan.workspace_bytes())?;
        Ok((stream, plan, weights, states, workspace))
    })?;
    let (stream, graph) = on_a_new_thread(|| -> Result<_> {
        let stream = stream;
        let mut run = || plan.run(&stream, states.args(&weights), workspace.view_mut());
        run()?;
        let graph = stream.capture(run)?;
        Ok((stream, graph))
    })?;
    assert_eq!(driver.take_launches().len(), 6);
    on_a_new_thread(|| drop((stream, plan, weights, states, workspace, graph)));
    Ok(())
}

#[test]
fn without_pdl_no_launch_may_overlap_the_one_before() -> Result<()> {
    let driver = Driver::take_turn();
    let (device, op) = (driver.device(0), MoeLayer::new(config(), TOKENS));
    let stream = device.stream()?;
    let weights = weights(&stream, &config())?;
    for kernel in device.plan(op)?.alternatives() {
        for pdl in [true, false] {
            let plan = device.plan_with(op, &PlanOptions::new().kernel(&kernel).pdl(pdl))?;
            driver.take_launches();
            run(&stream, &plan, &weights)?;
            let launches = driver.take_launches();
            assert!(!launches.is_empty());
            assert!(launches.iter().all(|launch| launch.pdl == pdl), "{kernel}: {launches:?}");
        }
    }
    Ok(())
}

#[test]
fn devices_take_turns_whichever_context_is_current() -> Result<()> {
    let driver = Driver::take_turn();
    let launches_on = |ordinal| -> Result<_> {
        let (stream, before) = (driver.device(ordinal).stream()?, current_context());
        run(&stream, &plan(stream.device())?, &weights(&stream, &config())?)?;
        drop(stream);
        assert_eq!(current_context(), before);
        Ok(driver.take_launches())
    };
    let first = launches_on(0)?;
    assert_eq!(first.len(), 6);
    for (selected, ordinal) in [(0, 1), (1, 0), (0, 0), (1, 1)] {
        assert_eq!(with_context(selected, || launches_on(ordinal))?, first);
    }
    Ok(())
}

#[test]
fn what_belongs_to_another_device_is_refused() -> Result<()> {
    let driver = Driver::take_turn();
    let (here, there) = (driver.device(0).stream()?, driver.device(1).stream()?);
    let (ours, theirs) = (weights(&here, &config())?, weights(&there, &config())?);
    let (mut near, far) = (here.zeros(DType::U8, &[8])?, there.zeros(DType::U8, &[8])?);
    let outcomes = [
        ("experts.gate.codes", run(&here, &plan(here.device())?, &theirs)),
        ("stream", run(&here, &plan(there.device())?, &ours)),
        ("from", here.copy(near.view_mut(), far.view())),
        ("to", here.hand_over(&mut near, &there)),
        ("stream", here.capture(|| here.fill(near.view_mut(), 1))?.replay(&there)),
    ];
    for (name, outcome) in outcomes {
        let refused = matches!(&outcome, Err(Error::Invalid { operand, .. }) if operand == name);
        assert!(refused, "`{name}`: {outcome:?}");
    }
    assert_eq!(driver.take_launches(), []);
    Ok(())
}

#[test]
fn the_device_works_after_running_out_of_memory() -> Result<()> {
    let driver = Driver::take_turn();
    for ordinal in [0, SLICE] {
        let stream = driver.device(ordinal).stream()?;
        let most = stream.device().info().memory_bytes.unwrap() / 4 * 3;
        let first = stream.workspace(most)?;
        let second = stream.workspace(most);
        assert!(matches!(second, Err(Error::OutOfMemory { bytes, .. }) if bytes == most));
        drop(first);
        let _third = stream.workspace(most)?;
        run(&stream, &plan(stream.device())?, &weights(&stream, &config())?)?;
        assert_eq!(driver.take_launches().len(), 6);
    }
    Ok(())
}

#[test]
fn other_work_goes_on_during_a_capture() -> Result<()> {
    let driver = Driver::take_turn();
    for ordinal in [0, SLICE] {
        let device = driver.device(ordinal);
        let (stream, other) = (device.stream()?, device.stream()?);
        let (weights, mut states) =
            (weights(&stream, &config())?, States::new(&stream, &config(), TOKENS)?);
        let mut workspace = stream.workspace(1 << 20)?;
        let (unused, frozen) = (stream.workspace(1)?, stream.freeze(stream.workspace(1)?)?);
        let graph = stream.capture(|| {
            let plan = plan(device)?;
            on_a_new_thread(|| drop((unused, frozen)));
            run(&other, &plan, &weights)?;
            other.synchronize()?;
            assert!(matches!(stream.workspace(1), Err(Error::Invalid { .. })));
            assert!(matches!(stream.download_bytes(states.0.view()), Err(Error::Invalid { .. })));
            plan.run(&stream, states.args(&weights), workspace.view_mut())?;
            stream.copy(states.0.view_mut(), states.1.view())
        })?;
        let eager = driver.take_launches();
        drop((weights, states, workspace));
        graph.replay(&stream)?;
        assert_eq!((eager.len(), driver.take_launches()), (6, eager));
    }
    Ok(())
}

#[test]
fn a_free_that_was_held_back_outlives_a_borrowed_stream() -> Result<()> {
    let driver = Driver::take_turn();
    let (capturing, owner) = (driver.device(0).stream()?, driver.device(0).stream()?);
    // SAFETY: `owner` is dropped after both this and its tensor.
    let borrowed = unsafe { Stream::from_raw(owner.device(), owner.as_raw()) };
    let tensor = borrowed.workspace(1)?;
    // The driver's turn fails if a destroyed stream is used, or if memory is left over.
    let graph = capturing.capture(|| {
        drop((tensor, borrowed, owner));
        Ok(())
    });
    graph.map(drop)
}

#[test]
fn eight_threads_share_a_plan_and_its_weights() -> Result<()> {
    const ROUNDS: usize = 50;
    let driver = Driver::take_turn();
    let device = driver.device(0);
    let (plan, weights) = (plan(device)?, weights(&device.stream()?, &config())?);
    let work = || (0..ROUNDS).try_for_each(|_| uses_every_call(device, &plan, &weights));
    thread::scope(|scope| {
        let threads = [(); 8].map(|()| scope.spawn(work));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    assert_eq!(driver.take_launches().len(), 8 * ROUNDS * 2 * 6);
    Ok(())
}

fn uses_every_call(device: Device, plan: &Plan<MoeLayer>, weights: &MoeWeights) -> Result<()> {
    let (stream, other) = (device.stream()?, device.stream()?);
    stream.time(|| run(&stream, plan, weights))?;
    let mut states = States::new(&stream, &config(), TOKENS)?;
    let mut workspace = stream.workspace(plan.workspace_bytes())?;
    stream
        .capture(|| plan.run(&stream, states.args(weights), workspace.view_mut()))?
        .replay(&stream)?;

    let (values, mut copy) = (stream.upload(&[7, 8], &[2])?, stream.zeros(DType::I32, &[2])?);
    stream.copy(copy.view_mut(), values.view())?;
    stream.hand_over(&mut copy, &other)?;
    other.fill(copy.view_mut().narrow(0, 0..1)?, 0)?;
    let frozen = other.freeze(copy)?;
    assert_eq!(stream.download::<i32>(frozen.view())?, [0, 8]);
    // Nothing waits for this last use before `frozen` is dropped.
    other.copy(other.zeros(DType::I32, &[2])?.view_mut(), frozen.view())
}

#[test]
fn each_call_can_fail_and_leave_nothing_behind() {
    let driver = Driver::take_turn();
    // No other test uses this device, so the first sweep also fails the loading of kernels.
    let device = driver.device(2);
    let attempt =
        || uses_every_call(device, &plan(device)?, &weights(&device.stream()?, &config())?);
    let mut failed = std::collections::BTreeSet::new();
    for _ in 0..2 {
        for nth in 1.. {
            driver.fail_call(nth);
            let outcome = with_context(0, attempt);
            assert!(driver.live_objects().is_empty(), "{outcome:?} left objects");
            match (outcome, driver.fail_call(0)) {
                (Ok(()), 1..) => break,
                (Err(Error::Driver { call, code: 999, .. }), 0) => failed.insert(call),
                other => panic!("call {nth}: {other:?}"),
            };
        }
    }
    for call in ["cuModuleLoadData", "cuTensorMapEncodeTiled", "cuGraphInstantiateWithFlags"] {
        assert!(failed.contains(call), "{call} is not among {failed:?}");
    }
}

#[test]
fn the_default_stream_runs_but_cannot_capture() -> Result<()> {
    let driver = Driver::take_turn();
    // SAFETY: null is the default stream, which lives for ever.
    let stream = unsafe { Stream::from_raw(driver.device(1), ptr::null_mut()) };
    assert!(matches!(stream.capture(|| Ok(())), Err(Error::Driver { code: 900, .. })));
    with_context(0, || run(&stream, &plan(stream.device())?, &weights(&stream, &config())?))?;
    assert_eq!(driver.take_launches().len(), 6);
    Ok(())
}

#[cfg(feature = "checkpoint")]
#[test]
fn checkpoints_load_in_every_format() -> Result<()> {
    let driver = Driver::take_turn();
    let stream = driver.device(1).stream()?;
    for stored in ["fp8", "mxfp8", "mxfp4"] {
        let checkpoint =
            moekit::checkpoint::Checkpoint::open(format!("tests/fixtures/format-1/{stored}"))?;
        for format in
            ["fp8", "mxfp8", "mxfp4"].map(|name| name.parse::<moekit::ops::WeightFormat>().unwrap())
        {
            let layer = checkpoint.layer(1)?.format(format).load(&stream)?;
            let plan = stream.device().plan(MoeLayer::new(layer.config, TOKENS))?;
            let mut states = States::new(&stream, &layer.config, TOKENS)?;
            let mut workspace = stream.workspace(plan.workspace_bytes())?;
            let stages =
                plan.profile(&stream, states.args(&layer.weights), workspace.view_mut())?;
            assert!(stages.iter().any(|stage| stage.name == "down"), "{stages:?}");
        }
    }
    Ok(())
}
