//! Products whose exact value is known, and requests that must be refused.

use super::NOT_ON_ROCM;
use crate::conformance::numbers::E4M3;
use crate::conformance::{Case, Outcome, Rig, expect_invalid};
use crate::format::{Fp8, ScaleBlock};
use crate::ops::*;
use crate::{BackendKind, DType, Error, PlanOptions, bf16};

const ONE: u8 = 0x38;
const SIXTEEN: u8 = 0x58;

pub fn cases() -> Vec<Case> {
    vec![
        Case::small("gemm::small_terms_survive", small_terms_survive),
        Case::small("gemm::every_code", every_code),
        Case::small("gemm::scales_by_row_and_block", scales_by_row_and_block),
        Case::small("gemm::vanishing_blocks", vanishing_blocks),
        Case::small("gemm::many_parts", |rig| many_parts(rig, 2))
            .skipped_on(BackendKind::Rocm, NOT_ON_ROCM),
        Case::model_sized("gemm::many_parts_200_times", |rig| many_parts(rig, 200))
            .skipped_on(BackendKind::Rocm, NOT_ON_ROCM),
        Case::model_sized("gemm::back_to_back", back_to_back)
            .skipped_on(BackendKind::Cpu, "its runs never overlap"),
        Case::small("gemm::bad_descriptors", bad_descriptors),
        Case::small("gemm::bad_operands", bad_operands),
    ]
}

/// `[rows, k]` codes, with scales of 1 unless they are given.
fn operand(
    rig: &Rig,
    codes: &[u8],
    k: usize,
    block: ScaleBlock,
    scales: Option<&[f32]>,
) -> Outcome<Fp8> {
    let shape = [codes.len() / k, k];
    let scale_shape = block.scale_shape(&shape);
    let ones = vec![1.0; scale_shape.iter().product()];
    let scales = rig.stream.upload(scales.unwrap_or(&ones), &scale_shape)?;
    Ok(Fp8::new(rig.stream.upload_bytes(codes, DType::E4M3, &shape)?, scales, block))
}

fn expect_exactly(rig: &Rig, a: &Fp8, b: &Fp8, want: impl Fn(usize, usize) -> f64) -> Outcome {
    let (m, n, k) = (a.codes.shape()[0], b.codes.shape()[0], a.codes.shape()[1]);
    rig.each_kernel(Gemm::new(m, n, k).output(DType::F32), |plan| {
        let mut out = rig.output(DType::F32, &[m, n])?;
        rig.run(plan, GemmArgs::new(a.view(), b.view(), out.view_mut()))?;
        for (index, got) in out.read::<f32>(rig)?.into_iter().enumerate() {
            let want = want(index / n, index % n);
            let same = f64::from(got) == want || (got.is_nan() && want.is_nan());
            ensure!(same, "element {index} is {got}, not {want}");
        }
        Ok(())
    })
}

/// Left in Hopper's FP8 accumulator, the 8192 ones would be lost beside 32,768.
fn small_terms_survive(rig: &Rig) -> Outcome {
    let row = [vec![SIXTEEN; 128], vec![ONE; 8192]].concat();
    let a = operand(rig, &row, row.len(), ScaleBlock::Row, None)?;
    let b = operand(rig, &row.repeat(16), row.len(), ScaleBlock::Tile, None)?;
    expect_exactly(rig, &a, &b, |_, _| 40_960.0)
}

/// Each code times each other, subnormals and NaN included.
fn every_code(rig: &Rig) -> Outcome {
    let codes: Vec<u8> = (0..=u8::MAX).flat_map(|code| [code].into_iter().chain([0; 15])).collect();
    let a = operand(rig, &codes, 16, ScaleBlock::Row, None)?;
    let b = operand(rig, &codes, 16, ScaleBlock::Tile, None)?;
    expect_exactly(rig, &a, &b, |row, column| E4M3[row] * E4M3[column])
}

fn scales_by_row_and_block(rig: &Rig) -> Outcome {
    let a = operand(
        rig,
        &[ONE; 3 * 256],
        256,
        ScaleBlock::Row,
        Some(&[1.0, 2.0, 4.0, 8.0, 16.0, 32.0]),
    )?;
    let b = operand(rig, &[ONE; 192 * 256], 256, ScaleBlock::Tile, Some(&[1.0, 1.0, 2.0, 2.0]))?;
    expect_exactly(rig, &a, &b, |row, column| {
        [384.0, 1536.0, 6144.0][row] * (1 + column / 128) as f64
    })
}

/// A scale of 0, or one whose inverse is infinite, would make these NaN.
fn vanishing_blocks(rig: &Rig) -> Outcome {
    let rows = [0f32, 1e-31, 1e-38];
    let input = rig.stream.upload(rows.map(|value| [value; 128]).as_flattened(), &[3, 128])?;
    let mut a = Fp8::zeros(&rig.stream, &[3, 128], ScaleBlock::Row)?;
    let quantize = rig.device.plan(Quantize::new(3, 128, ScaleBlock::Row).input(DType::F32))?;
    rig.run(&quantize, QuantizeArgs::new(input.view(), a.view_mut()))?;
    let b = operand(rig, &[ONE; 16 * 128], 128, ScaleBlock::Tile, None)?;
    rig.each_kernel(Gemm::new(3, 16, 128).output(DType::F32), |plan| {
        let mut out = rig.output(DType::F32, &[3, 16])?;
        rig.run(plan, GemmArgs::new(a.view(), b.view(), out.view_mut()))?;
        for (index, got) in out.read::<f32>(rig)?.into_iter().enumerate() {
            let want = 128.0 * rows[index / 16];
            ensure!((got - want).abs() <= want / 16.0, "element {index} is {got:e}, not {want:e}");
        }
        Ok(())
    })
}

/// Each part of `k` has a descriptor of its own on Hopper, and a block moves from one to the next.
fn many_parts(rig: &Rig, runs: usize) -> Outcome {
    const ONE_TO_EIGHT: [u8; 8] = [ONE, 0x40, 0x44, 0x48, 0x4A, 0x4C, 0x4E, 0x50];
    let (groups, area) = (128, 128 * 128);
    let k = groups * 128;
    let codes: Vec<_> = (0..groups * area).map(|at| ONE_TO_EIGHT[at / area % 8]).collect();
    let a = operand(rig, &vec![ONE; groups * area], k, ScaleBlock::Row, None)?;
    let b = operand(rig, &codes, k, ScaleBlock::Row, None)?;
    let parts = rig.stream.upload(&vec![128; groups], &[groups])?;
    let want: Vec<_> = codes.iter().map(|&code| 128.0 * E4M3[usize::from(code)] as f32).collect();
    rig.each_kernel(KGroupedGemm::new(groups, 128, 128, k).layout(GemmLayout::Nt), |plan| {
        (0..runs).try_for_each(|run| {
            let mut out = rig.output(DType::F32, &[groups, 128, 128])?;
            rig.run(plan, KGroupedGemmArgs::new(a.view(), b.view(), parts.view(), out.view_mut()))?;
            ensure!(out.read::<f32>(rig)? == want, "run {run} is wrong");
            Ok(())
        })
    })
}

fn bad_descriptors(Rig { device, .. }: &Rig) -> Outcome {
    let (gemm, grouped) =
        (Gemm::new(1, 16, 16), |grouping| GroupedGemm::new(grouping, 2, 1, 16, 16));
    expect_invalid(device.plan(Gemm::new(1, 24, 16)), "n", "multiple of 16", "24")?;
    expect_invalid(device.plan(Gemm::new(1, 16, 100)), "k", "multiple of 16", "100")?;
    expect_invalid(device.plan(Gemm::new(usize::MAX, 16, 16)), "m", "at most", "1844")?;
    expect_invalid(device.plan(gemm.output(DType::I32)), "output", "Bf16, F32", "I32")?;
    expect_invalid(
        device.plan(grouped(Grouping::Masked).layout(GemmLayout::Tn)),
        "layout",
        "Nt or Nn",
        "Tn",
    )?;
    expect_invalid(device.plan(grouped(Grouping::PrefixSums(0))), "grouping", "alignment", "0")?;
    expect_invalid(device.plan(KGroupedGemm::new(2, 16, 16, 192)), "k", "multiple of 128", "192")?;
    let no_units = PlanOptions::new().max_compute_units(0);
    expect_invalid(device.plan_with(gemm, &no_units), "max_compute_units", "at least 1", "0")?;
    let unknown = device.plan_with(gemm, &PlanOptions::new().kernel("none"));
    ensure!(matches!(unknown, Err(Error::Unsupported { .. })), "got {unknown:?}");
    // The largest sizes may be planned or refused, but must not overflow.
    let huge = device.plan(
        GroupedGemm::new(Grouping::Spans, 1 << 30, 1 << 30, 1 << 30, 1 << 30)
            .layout(GemmLayout::Nn),
    );
    ensure!(
        matches!(huge, Ok(_) | Err(Error::Invalid { .. } | Error::Unsupported { .. })),
        "got {huge:?}"
    );
    Ok(())
}

fn bad_operands(rig @ Rig { stream, device }: &Rig) -> Outcome {
    let plan = device.plan(Gemm::new(4, 32, 128))?;
    let a = Fp8::zeros(stream, &[4, 128], ScaleBlock::Row)?;
    let b = Fp8::zeros(stream, &[32, 128], ScaleBlock::Tile)?;
    let wide = stream.zeros(DType::E4M3, &[4, 144])?;
    let (odd, tall) =
        (stream.zeros(DType::E4M3, &[4, 136])?, stream.zeros(DType::E4M3, &[128, 4])?);
    let mut out = rig.output(DType::Bf16, &[4, 32])?;
    let mut refuses = |a, b, operand, rule, seen| {
        expect_invalid(
            plan.run(stream, GemmArgs::new(a, b, out.view_mut()), None),
            operand,
            rule,
            seen,
        )
    };
    let with_codes = |codes| Fp8::new(codes, a.scales.view(), ScaleBlock::Row);
    refuses(with_codes(wide.view()), b.view(), "a.codes", "shape [4, 128]", "[4, 144]")?;
    refuses(
        with_codes(wide.view().narrow(1, 8..136)?),
        b.view(),
        "a.codes",
        "aligned to 16",
        "0x",
    )?;
    refuses(
        with_codes(odd.view().narrow(1, 0..128)?),
        b.view(),
        "a.codes",
        "16 bytes apart",
        "[136, 1]",
    )?;
    refuses(with_codes(tall.view().transpose(0, 1)?), b.view(), "a.codes", "stride 1", "[1, 4]")?;
    refuses(with_codes(a.scales.view()), b.view(), "a.codes", "type E4M3", "F32")?;
    refuses(a.view(), a.view(), "b", "Tile", "Row")?;
    refuses(
        a.view(),
        Fp8::new(b.codes.view(), a.scales.view(), b.block),
        "b.scales",
        "[1, 1]",
        "[4, 1]",
    )?;
    ensure!(
        out.read_bytes(rig)?.iter().all(|&byte| byte == 0xFF),
        "a refused run wrote its output"
    );

    let grouped = device.plan(GroupedGemm::new(Grouping::Spans, 1, 4, 32, 128))?;
    let counts = stream.zeros(DType::I32, &[1])?;
    let args =
        GroupedGemmArgs::new(a.view(), b.view(), GroupRows::Masked(counts.view()), out.view_mut());
    expect_invalid(grouped.run(stream, args, None), "rows", "Spans", "Masked")
}

/// A block that leaves while another still signals to it faults, but seldom, and only when runs follow
/// each other closely and their weights come from memory.
fn back_to_back(rig: &Rig) -> Outcome {
    const REPLAYS: usize = 200;
    let (stream, (m, n, k)) = (&rig.stream, (256, 4096, 7168));
    let a = operand(rig, &vec![ONE; m * k], k, ScaleBlock::Row, None)?;
    let weights = (0..8).map(|_| operand(rig, &vec![ONE; n * k], k, ScaleBlock::Tile, None));
    let weights = weights.collect::<Outcome<Vec<_>>>()?;
    rig.each_kernel(Gemm::new(m, n, k), |plan| {
        let mut out = rig.output(DType::Bf16, &[m, n])?;
        let mut workspace = stream.workspace(plan.workspace_bytes())?;
        let run = |b: &Fp8| {
            let args = GemmArgs::new(a.view(), b.view(), out.view_mut());
            plan.run(stream, args, workspace.view_mut())
        };
        let graph = stream.capture(|| weights.iter().try_for_each(run))?;
        (0..REPLAYS).try_for_each(|_| graph.replay(stream))?;
        let wrong = out.read::<bf16>(rig)?.into_iter().find(|got| got.to_f32() != k as f32);
        ensure!(wrong.is_none(), "an element is {wrong:?}, not {k}");
        Ok(())
    })
}
