//! Every op and the layer, at sizes that strain the driver's limits.

use std::collections::BTreeSet;

use moekit::format::{MxLayout, ScaleBlock};
use moekit::ops::GemmLayout::{Nn, Nt, Tn, Tt};
use moekit::ops::Grouping::{Masked, PrefixSums, RowIds, Spans};
use moekit::ops::ScaleRecipe::{RowByRow, RowByTile};
use moekit::ops::*;
use moekit::{DType, Device, Error, Op, PlanOptions, Result};

use crate::driver::{Driver, SLICE};
use crate::rig::Rig;

const MAX: usize = 1 << 30;
const FLOATS: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];
const GROUPINGS: [Grouping; 4] = [RowIds, Spans, PrefixSums(128), Masked];

fn fp8_gemms(rig: &Rig, groups: usize, sizes @ [m, n, k]: [usize; 3]) -> Result<()> {
    for layout in [Nt, Nn, Tn, Tt] {
        rig.gemm(sizes, layout, RowByTile, DType::Bf16)?;
        rig.gemm(sizes, layout, RowByRow, DType::F32)?;
    }
    for grouping in GROUPINGS {
        rig.grouped_gemm((grouping, groups), sizes, Nt)?;
        rig.grouped_gemm((grouping, groups), sizes, Nn)?;
    }
    let sizes = [groups, m, n, k.next_multiple_of(128)];
    rig.k_grouped_gemm(sizes, Nt)?;
    rig.k_grouped_gemm(sizes, Tn)
}

fn mixed_gemms(rig: &Rig, groups: usize, sizes: [usize; 3]) -> Result<()> {
    for groups in GROUPINGS.map(|grouping| Some((grouping, groups))).into_iter().chain([None]) {
        rig.mx_gemm(groups, sizes, DType::E4M3, MxLayout::ShuffledA)?;
        rig.mx_gemm(groups, sizes, DType::E2M1, MxLayout::RowMajor)?;
        rig.fp8_fp4_gemm(groups, sizes, MxLayout::RowMajor)?;
        rig.fp8_fp4_gemm(groups, sizes, MxLayout::ShuffledB)?;
        WeightFormat::all().try_for_each(|format| rig.weight_only_gemm(groups, sizes, format))?;
    }
    Ok(())
}

fn layers(rig: &Rig, config: MoeConfig, tokens: usize) -> Result<()> {
    let layer = |format| rig.layer(config.format(format).shared(96, format), tokens);
    WeightFormat::all().try_for_each(layer)
}

fn row_ops(rig: &Rig, batch: usize, rows: usize, columns: usize) -> Result<()> {
    for dtype in FLOATS {
        rig.fp8_conversions([batch, rows, columns], dtype)?;
        rig.mx_conversions([rows, columns.next_multiple_of(32), columns % 8], dtype)?;
        rig.swiglu([batch, rows, columns], dtype)?;
        rig.router([rows, batch, 2 * batch, columns], dtype)?;
        rig.permute_and_combine([rows, batch, 2 * batch, columns], dtype)?;
    }
    rig.write_slice(rows, columns)
}

fn small_problems(rig: &Rig) -> Result<()> {
    for (groups, [m, n, k]) in [(1, [1, 16, 16]), (3, [3, 576, 144]), (33, [131, 272, 2880])] {
        fp8_gemms(rig, groups, [m, n, k])?;
        mixed_gemms(rig, groups, [m, n, k.next_multiple_of(128)])?;
    }
    for columns in [1, 2, 4, 8, 144, 1027] {
        row_ops(rig, 3, 1000, columns)?;
    }
    rig.router([5, 2, 8, 128], DType::Bf16)?;
    rig.engine_operands()?;
    crate::backward::small_problems(rig)?;
    layers(rig, MoeConfig::new(1, 1, 32, 32), 1)?;
    rig.layer(MoeConfig::new(8, 8, 128, 32), 2100)?;
    layers(rig, MoeConfig::new(1, 1, 32, 32).weight_on_input(true), 1)?;
    layers(rig, MoeConfig::new(32, 4, 2880, 2880), 513)
}

#[test]
fn small_problems_launch_every_kernel() -> Result<()> {
    let driver = Driver::take_turn();
    for (target, ordinal) in driver.built_targets() {
        let embedded = driver.embedded_kernels(target);
        let rig = Rig::new(&driver, ordinal)?;
        small_problems(&rig)?;
        let launched: BTreeSet<_> = rig.launches.take().into_iter().map(|one| one.kernel).collect();
        assert_eq!(launched, embedded, "{target}");
    }
    Ok(())
}

#[test]
fn a_slice_has_no_pools_and_small_clusters() -> Result<()> {
    let driver = Driver::take_turn();
    let rig = Rig::new(&driver, SLICE)?;
    small_problems(&rig)?;
    let kernels = rig.stream.device().plan(Gemm::new(1, 16, 16))?.alternatives();
    let splits = |blocks| kernels.iter().any(|name| name.ends_with(&format!("split{blocks}")));
    assert_eq!([4, 6, 8].map(splits), [true, false, false]);
    Ok(())
}

/// A gated GEMM would weight the results, or apply another activation.
#[test]
fn gated_gemms_are_offered_only_what_they_compute() -> Result<()> {
    let driver = Driver::take_turn();
    let rig = Rig::new(&driver, 0)?;
    for format in WeightFormat::all() {
        let plain = MoeConfig::new(8, 2, 256, 128).format(format);
        for (config, suits) in [
            (plain.gated_shared(128, format), true),
            (plain.weight_on_input(true), false),
            (plain.activation(Activation::GeGlu), false),
        ] {
            for tokens in [1, 16, 5000] {
                let plan = rig.stream.device().plan(MoeLayer::new(config, tokens))?;
                let offered = plan.alternatives().iter().any(|name| name.contains("_gated"));
                assert_eq!(offered, suits, "{config:?}");
                assert_eq!(plan.kernel() == "composed", !suits && tokens == 5000, "{config:?}");
                rig.layer(config, tokens)?;
            }
        }
    }
    Ok(())
}

#[test]
fn gemms_keep_to_their_multiprocessors() -> Result<()> {
    let driver = Driver::take_turn();
    let mut rig = Rig::new(&driver, 0)?;
    for units in [1, 5, 100] {
        rig.options = PlanOptions::new().max_compute_units(units);
        rig.gemm([4096; 3], Nt, RowByTile, DType::Bf16)?;
        rig.mx_gemm(None, [4096; 3], DType::E2M1, MxLayout::ShuffledScales)?;
        let gemms = rig.launches.take().into_iter().filter(|one| one.kernel != "nv_expand");
        assert_eq!(gemms.map(|one| one.blocks).max(), Some(units));
    }
    Ok(())
}

/// Each was the fastest of the grouped kernels on an H200, by 2% or more.
#[test]
fn mxfp4_layers_use_fp8_tensor_cores_where_that_is_faster() -> Result<()> {
    let driver = Driver::take_turn();
    let (gpt_oss, mixtral) = (MoeConfig::new(32, 4, 2880, 2880), MoeConfig::new(8, 2, 4096, 14336));
    for (config, tokens, fastest) in [
        (gpt_oss, 16, "sm90_mxfp4_32x256_gated"),
        (gpt_oss, 64, "sm90_mxfp4_32x256_gated"),
        (gpt_oss, 256, "sm90_mxfp4_fp8_96x256_gated"),
        (gpt_oss, 1024, "sm90_mxfp4_fp8_288x128_gated_permuted"),
        (gpt_oss, 2048, "sm90_mxfp4_fp8_288x128_gated_permuted"),
        (gpt_oss, 8192, "sm90_mxfp4_fp8_288x128_gated_permuted"),
        (mixtral, 16, "sm90_mxfp4_32x256_gated"),
        (mixtral, 64, "sm90_mxfp4_fp8_96x256_gated"),
        (mixtral, 1024, "sm90_mxfp4_fp8_288x128_gated_permuted"),
    ] {
        let op = MoeLayer::new(config.format(WeightFormat::Mxfp4), tokens);
        assert_eq!(driver.device(0).plan(op)?.kernel(), fastest, "{tokens} tokens");
        let invariant =
            driver.device(0).plan_with(op, &PlanOptions::new().batch_invariant(true))?;
        assert!(invariant.alternatives().iter().all(|name| !name.contains("_fp8_")));
    }
    Ok(())
}

/// On an H200 each was faster than the other kinds of kernel, by 1% or more.
#[test]
fn block_fp8_layers_choose_by_their_rows_and_their_routes() -> Result<()> {
    let driver = Driver::take_turn();
    let (qwen, mixtral) = (MoeConfig::new(128, 8, 2048, 768), MoeConfig::new(8, 2, 4096, 14336));
    for (config, tokens, has_routes, fastest) in [
        (qwen, 1, true, "sm90_decode_"),
        (qwen, 16, false, "sm90_decode_"),
        (qwen, 16, true, "sm90_fp8_"),
        (qwen, 128, true, "sm90_fp8_"),
        (qwen, 512, false, "sm90_fp8_"),
        (qwen, 2048, false, "sm90_128x256_"),
        (mixtral, 256, true, "sm90_128x256_"),
    ] {
        let op = MoeLayer::new(config, tokens).expect_routes(has_routes);
        let plan = driver.device(0).plan(op)?;
        assert!(plan.kernel().starts_with(fastest), "{tokens} tokens: {}", plan.kernel());
        let invariant =
            driver.device(0).plan_with(op, &PlanOptions::new().batch_invariant(true))?;
        assert!(invariant.alternatives().iter().all(|name| !name.contains("_fp8_")));
    }
    // That kernel cannot divide `k` among groups, nor scale each row of `b`.
    let plan = driver.device(0).plan(KGroupedGemm::new(4, 16, 256, 512))?;
    assert!(plan.alternatives().iter().all(|name| !name.contains("_fp8_")));
    Ok(())
}

#[test]
fn empty_problems() -> Result<()> {
    let driver = Driver::take_turn();
    let rig = Rig::new(&driver, 0)?;
    for [groups, m, n, k] in [[0, 5, 16, 128], [2, 0, 16, 128], [2, 5, 0, 128], [2, 5, 16, 0]] {
        fp8_gemms(&rig, groups, [m, n, k])?;
        mixed_gemms(&rig, groups, [m, n, 128])?;
        row_ops(&rig, groups, m, n)?;
    }
    layers(&rig, MoeConfig::new(4, 2, 64, 64), 0)?;
    layers(&rig, MoeConfig::new(4, 0, 64, 64), 5)?;
    layers(&rig, MoeConfig::new(0, 0, 64, 64), 5)
}

/// On an H200 the GEMV kernels took 1.3 to 2.4 times as long as these.
#[test]
fn narrow_experts_leave_the_gemv_kernels_early() -> Result<()> {
    let driver = Driver::take_turn();
    for ([experts, top_k, hidden, width], tokens) in
        [([128, 4, 6144, 192], 47), ([128, 4, 2880, 1440], 12), ([384, 6, 7168, 192], 38)]
    {
        let config = MoeConfig::new(experts, top_k, hidden, width).format(WeightFormat::Mxfp4);
        let plan = driver.device(0).plan(MoeLayer::new(config, tokens))?;
        assert_eq!(plan.kernel(), "sm90_mxfp4_32x256_gated", "{config:?}");
    }
    Ok(())
}

/// On an H200 each was faster than every other kind of kernel, by 7% or more.
#[test]
fn a_few_tokens_choose_by_the_size_of_their_experts() -> Result<()> {
    let driver = Driver::take_turn();
    let mxfp4 = |config: MoeConfig| config.format(WeightFormat::Mxfp4);
    let glm = MoeConfig::new(256, 8, 6144, 1024).shared(1024, WeightFormat::Mxfp4);
    for (config, tokens, has_routes, fastest) in [
        (MoeConfig::new(256, 8, 2048, 128), 1, true, "sm90_direct_"),
        (MoeConfig::new(256, 8, 7168, 256), 1, true, "sm90_decode_"),
        (MoeConfig::new(128, 8, 4096, 1536), 6, false, "sm90_decode_"),
        (mxfp4(glm), 2, false, "sm90_decode_"),
        (mxfp4(MoeConfig::new(128, 4, 2880, 2880)), 3, true, "sm90_decode_"),
        (mxfp4(MoeConfig::new(128, 4, 2880, 2880)), 5, true, "sm90_mxfp4_32x"),
    ] {
        let plan =
            driver.device(0).plan(MoeLayer::new(config, tokens).expect_routes(has_routes))?;
        assert!(plan.kernel().starts_with(fastest), "{config:?}: {}", plan.kernel());
    }
    Ok(())
}

#[test]
fn huge_problems() -> Result<()> {
    let driver = Driver::take_turn();
    let rig = Rig::new(&driver, 0)?;
    fp8_gemms(&rig, 2, [524_416, 4096, 128])?;
    fp8_gemms(&rig, 1 << 20, [1, 16, 16])?;
    fp8_gemms(&rig, 1, [1, 16, MAX])?;
    rig.gemm([MAX, 16, 16], Tt, RowByTile, DType::Bf16)?;
    rig.gemm([1, MAX, 16], Nn, RowByTile, DType::F32)?;
    mixed_gemms(&rig, 2, [524_416, 4096, 128])?;
    mixed_gemms(&rig, 1 << 20, [1, 16, 128])?;
    mixed_gemms(&rig, 1, [1, 16, MAX / 2])?;
    rig.swiglu([257, 2048, 2048], DType::Bf16)?;
    for shape in [[MAX, 1, 1], [1, MAX, 1], [1, 1, MAX / 2]] {
        rig.fp8_conversions(shape, DType::Bf16)?;
        rig.swiglu(shape, DType::Bf16)?;
    }
    rig.mx_conversions([1 << 28, 32, 0], DType::Bf16)?;
    rig.router([1 << 25, 32, 64, 8], DType::Bf16)?;
    rig.permute_and_combine([37_450, 8, 256, 7168], DType::Bf16)?;
    rig.permute_and_combine([MAX / 4, 2, 1 << 20, 1], DType::Bf16)?;
    rig.write_slice(1 << 34, 1)?;
    layers(&rig, MoeConfig::new(256, 8, 7168, 2048), 37_450)
}

/// Counts the plans that were made.
fn plans_or_refuses<O: Op>(device: Device, op: O) -> usize {
    match device.plan(op.clone()) {
        Ok(_) => 1,
        Err(Error::Invalid { .. } | Error::Unsupported { .. }) => 0,
        Err(other) => panic!("{op:?}: {other}"),
    }
}

/// No memory holds most of these, but planning must not overflow on them.
#[test]
fn absurd_sizes_are_planned_or_refused() {
    const SIZES: [usize; 6] = [0, 128, 1 << 15, MAX / 2, MAX, usize::MAX];
    let driver = Driver::take_turn();
    let (device, mut planned) = (driver.device(0), 0);
    for index in 0..SIZES.len().pow(4) {
        let [g, m, n, k] = [0, 1, 2, 3].map(|at| SIZES[index / SIZES.len().pow(at) % SIZES.len()]);
        for grouping in [RowIds, Masked] {
            let (fp8, mx) =
                (GroupedGemm::new(grouping, g, m, n, k), MxGemm::new(DType::E2M1, m, n, k));
            planned += plans_or_refuses(device, fp8.layout(Nn).expected_rows(k))
                + plans_or_refuses(device, mx.grouped(grouping, g).expected_rows(k))
                + plans_or_refuses(device, Fp8Fp4Gemm::new(m, n, k).grouped(grouping, g));
        }
        for format in WeightFormat::all() {
            let config = MoeConfig::new(g, 2, n, k).format(format).shared(k, format);
            planned += plans_or_refuses(device, MoeLayer::new(config, m));
        }
        planned += plans_or_refuses(device, Gemm::new(m, n, k).layout(Tn))
            + plans_or_refuses(device, KGroupedGemm::new(g, m, n, k).layout(Nt))
            + plans_or_refuses(device, Quantize::new(m, n, ScaleBlock::Row).batch(g))
            + plans_or_refuses(
                device,
                MxQuantize::new(DType::E2M1, m, k).input(DType::F32).batch(g),
            )
            + plans_or_refuses(device, SwiGlu::new(m, n).batch(g))
            + plans_or_refuses(device, Router::new(m, 2, g, k))
            + plans_or_refuses(device, Permute::new(m, 1, g, n).block_m(k))
            + plans_or_refuses(device, Combine::new(m, g, n, k));
    }
    assert!(planned > 1000, "only {planned} were planned");
}
