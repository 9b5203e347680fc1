//! Which kernels the router launches, alone and in a layer.

use moekit::ops::{MoeConfig, MoeLayer, Router, WeightFormat};
use moekit::{DType, PlanOptions, Result};

use crate::driver::Driver;
use crate::layer::{States, weights};
use crate::rig::Rig;

#[test]
fn the_portable_kernels_can_be_forced() -> Result<()> {
    let driver = Driver::take_turn();
    let (device, op) = (driver.device(0), Router::new(100, 8, 256, 7168));
    assert!(device.plan(op)?.alternatives().iter().all(|name| name.starts_with("sm90_router_")));
    for name in ["router_logits_16", "router_logits_32", "router_logits_64"] {
        assert_eq!(device.plan_with(op, &PlanOptions::new().kernel(name))?.kernel(), name);
    }
    Ok(())
}

#[test]
fn the_workspace_never_shrinks_as_the_tokens_grow() -> Result<()> {
    let driver = Driver::take_turn();
    for (target, ordinal) in driver.built_targets() {
        let bytes = |tokens| driver.device(ordinal).plan(Router::new(tokens, 8, 256, 7168));
        let sizes = (0..16).map(|power| Ok(bytes(1 << power)?.workspace_bytes()));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        assert!(sizes.is_sorted(), "{target}: {sizes:?}");
    }
    Ok(())
}

#[test]
fn extreme_shapes_are_launched() -> Result<()> {
    let driver = Driver::take_turn();
    let rig = Rig::new(&driver, 0)?;
    for sizes in [[1, 32, 512, 128], [1 << 22, 32, 33, 136], [3, 1, 1, 1 << 30], [9, 2, 513, 256]] {
        rig.router(sizes, DType::Bf16)?;
    }
    Ok(())
}

#[test]
fn a_layer_reads_its_tokens_once() -> Result<()> {
    let driver = Driver::take_turn();
    let stream = driver.device(0).stream()?;
    // A shared expert of the routed experts' width runs in their two GEMMs.
    for (shared_width, launches) in [(256, 6), (512, 8)] {
        let config = MoeConfig::new(256, 8, 7168, 256).shared(shared_width, WeightFormat::Fp8);
        let (weights, mut states) =
            (weights(&stream, &config)?, States::new(&stream, &config, 4096)?);
        let plan = stream.device().plan(MoeLayer::new(config, 4096))?;
        let mut workspace = stream.workspace(plan.workspace_bytes())?;
        driver.take_launches();
        plan.run(&stream, states.args(&weights), workspace.view_mut())?;
        let kernels: Vec<_> = driver.take_launches().into_iter().map(|one| one.kernel).collect();
        assert_eq!(kernels.len(), launches, "{kernels:?}");
        assert!(!kernels.iter().any(|name| name.contains("sort")), "{kernels:?}");
    }
    Ok(())
}

#[test]
fn a_shared_expert_of_the_same_format_joins_the_gemv_kernels() -> Result<()> {
    let driver = Driver::take_turn();
    for (target, ordinal) in driver.built_targets() {
        let stream = driver.device(ordinal).stream()?;
        let kernel = if target == "sm90" { "sm90_direct_fp8" } else { "sm80_direct_fp8" };
        for (format, launches) in [(WeightFormat::Fp8, 4), (WeightFormat::Bf16, 6)] {
            let config = MoeConfig::new(256, 8, 7168, 256).shared(384, format);
            let (weights, mut states) =
                (weights(&stream, &config)?, States::new(&stream, &config, 1)?);
            let options = PlanOptions::new().kernel(kernel);
            let plan = stream.device().plan_with(MoeLayer::new(config, 1), &options)?;
            let mut workspace = stream.workspace(plan.workspace_bytes())?;
            driver.take_launches();
            plan.run(&stream, states.args(&weights), workspace.view_mut())?;
            assert_eq!(driver.take_launches().len(), launches, "{target}, {format}");
        }
    }
    Ok(())
}
