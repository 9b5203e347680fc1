//! Inputs that expose faults which MX GEMMs are known to have had, with their right results.

use super::gemm::{A_LAYOUTS, check, name_of, run};
use super::{BLOCK, FORMATS, HostMx, Shape, code_of};
use crate::conformance::split::Split;
use crate::conformance::{Case, Outcome, Rig, expect_invalid};
use crate::format::{Mx, MxLayout};
use crate::ops::{GroupRows, Grouping, MxGemm, MxGemmArgs};
use crate::{DType, Tensor, View, bf16};

const FP8: DType = DType::E4M3;

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::small("mx_gemm::nibble_order", nibble_order),
        Case::small("mx_gemm::long_sum", long_sum),
        Case::small("mx_gemm::bad_operands", bad_operands),
    ];
    for weights in FORMATS {
        let name = |case| format!("mx_gemm::{}::{case}", name_of(weights));
        let far = |case| format!("mx_gemm::far_offsets::{}_{case}", name_of(weights));
        cases.extend([
            Case::small(name("padded_k"), move |rig| padded_k(rig, weights)),
            Case::small(name("far_scales_and_nan"), move |rig| far_scales_and_nan(rig, weights)),
            Case::small(name("each_weight_scale"), move |rig| each_weight_scale(rig, weights)),
            Case::small(name("batch_invariance"), move |rig| batch_invariance(rig, weights)),
            Case::model_sized(far("groups"), move |rig| far_offsets(rig, weights, true)),
            Case::model_sized(far("rows"), move |rig| far_offsets(rig, weights, false)),
        ]);
    }
    cases
}

/// The byte is given literally, since a round trip through our own packing would prove nothing.
fn nibble_order(rig: &Rig) -> Outcome {
    let mut a = HostMx::filled(FP8, Shape::matrix(2, 128), 0.0);
    a.codes[0] = code_of(FP8, 1.0);
    a.codes[128 + 1] = code_of(FP8, 1.0);
    let a = a.upload(rig, MxLayout::ShuffledScales)?;
    for (byte, wanted) in [(0x72, [1.0, 6.0]), (0xF2, [1.0, -6.0])] {
        let mut b = HostMx::filled(DType::E2M1, Shape::matrix(16, 128), 0.0)
            .upload(rig, MxLayout::RowMajor)?;
        let first = b.codes.view_mut().reinterpret(DType::U8, &[1024])?.narrow(0, 0..1)?;
        rig.stream.write::<u8>(first, &[byte])?;
        let b = b.view().shuffled(&rig.stream, MxLayout::ShuffledB)?;
        rig.each_kernel(MxGemm::new(DType::E2M1, 2, 16, 128), |plan| {
            let mut out = rig.output(DType::Bf16, &[2, 16])?;
            rig.run(plan, MxGemmArgs::new(a.view(), b.view(), out.view_mut()))?;
            let out = out.read::<bf16>(rig)?;
            let got = [out[0], out[16]].map(f32::from);
            ensure!(got == wanted, "the byte {byte:#x} was read as {got:?}");
            Ok(())
        })?;
    }
    Ok(())
}

pub(super) fn expect_all(out: &[bf16], wanted: f32) -> Outcome {
    let wrong = out.iter().find(|got| got.to_f32() != wanted);
    ensure!(!out.is_empty() && wrong.is_none(), "got {wrong:?}, not {wanted}");
    Ok(())
}

/// A sum of fewer bits than FP32's would lose the small products.
fn long_sum(rig: &Rig) -> Outcome {
    let mut both = HostMx::filled(FP8, Shape::matrix(16, 8320), 1.0);
    both.codes.chunks_mut(8320).for_each(|row| row[..128].fill(code_of(FP8, 16.0)));
    run(rig, &both, MxLayout::ShuffledA, &both, &Split::Dense, |out| expect_all(out, 40_960.0))
}

/// Ones, in rows that are followed by bytes of 0xFF.
fn padded_k(rig: &Rig, weights: DType) -> Outcome {
    for k in [128usize, 160, 2880] {
        let pack = |codes, rows, layout| -> Outcome<Mx> {
            let mut host = HostMx::filled(codes, Shape::matrix(rows, k + 128), 1.0);
            host.codes
                .chunks_mut(k + 128)
                .for_each(|row| row[k..].fill(0xFF >> (8 - codes.bits())));
            host.scales.chunks_mut(k / BLOCK + 4).for_each(|row| row[k / BLOCK..].fill(0xFF));
            let wide = host.upload(rig, MxLayout::RowMajor)?;
            let codes = wide.codes.view().narrow(1, 0..k)?;
            let scales = wide.scales.view().narrow(1, 0..k / BLOCK)?;
            Ok(Mx::new(codes, scales, MxLayout::RowMajor).shuffled(&rig.stream, layout)?)
        };
        let (a, b) =
            (pack(FP8, 3, MxLayout::ShuffledScales)?, pack(weights, 48, MxLayout::ShuffledB)?);
        rig.each_kernel(MxGemm::new(weights, 3, 48, k.next_multiple_of(128)), |plan| {
            let mut out = rig.output(DType::Bf16, &[3, 48])?;
            rig.run(plan, MxGemmArgs::new(a.view(), b.view(), out.view_mut()))?;
            expect_all(&out.read(rig)?, k as f32)
        })?;
    }
    Ok(())
}

/// Each run of 256 rows has one scale throughout, so that a kernel which treats ranges of scales
/// differently meets both sides of every boundary. Few rows and many take different kernels too.
fn each_weight_scale(rig: &Rig, weights: DType) -> Outcome {
    let scales: Vec<u8> = (120..=140).chain([10, 11, 230]).collect();
    let n = 256 * scales.len();
    let mut b = HostMx::random(weights, Shape::matrix(n, 128), 2);
    b.scales.chunks_mut(256 * 4).zip(scales).for_each(|(rows, scale)| rows.fill(scale));
    [3, 40].into_iter().try_for_each(|m| {
        let mut a = HostMx::random(FP8, Shape::matrix(m, 128), 1);
        a.scales.fill(127);
        check(rig, &a, MxLayout::ShuffledScales, &b, &Split::Dense)
    })
}

/// Scales 2^200 apart that cancel, and NaNs that must reach only their own row or column.
fn far_scales_and_nan(rig: &Rig, weights: DType) -> Outcome {
    let mut a = HostMx::random(FP8, Shape::matrix(5, 256), 1);
    let mut b = HostMx::random(weights, Shape::matrix(32, 256), 2);
    for (mx, shift) in [(&mut a, [-100, 0, 100, 40]), (&mut b, [100, 0, -100, -40])] {
        let scales = mx.scales.iter_mut().zip(shift.into_iter().cycle());
        scales.for_each(|(scale, shift)| *scale = scale.wrapping_add_signed(shift));
    }
    a.codes[256 + 77] = 0xFF;
    a.scales[3 * 8 + 5] = 0xFF;
    b.scales[17 * 8] = 0xFF;
    if weights == FP8 {
        // In each byte of a word, and in other rows the largest codes, which are one bit from NaN.
        for byte in 0..4 {
            b.codes[(3 + 7 * byte) * 256 + 41 * byte] = [0x7F, 0xFF][byte % 2];
        }
        b.codes[5 * 256..][..4].copy_from_slice(&[0xFE, 0x7E, 0xFE, 0xFE]);
    }
    check(rig, &a, MxLayout::ShuffledScales, &b, &Split::Dense)
}

/// A row's bits depend neither on its place, its neighbours and their number, nor on the kernel.
fn batch_invariance(rig: &Rig, weights: DType) -> Outcome {
    let (n, k) = (32, 640);
    let row = HostMx::random(FP8, Shape::matrix(1, k), 1);
    let b = HostMx::random(weights, Shape::matrix(n, k), 2);
    let mut first: Option<Vec<bf16>> = None;
    for ((m, place), layout) in [(1, 0), (33, 32), (131, 67)].into_iter().zip(A_LAYOUTS) {
        let mut a = HostMx::random(FP8, Shape::matrix(m, k), 3);
        a.scales.iter_mut().for_each(|scale| *scale += 10);
        a.codes[place * k..][..k].copy_from_slice(&row.codes);
        a.scales[place * k / BLOCK..][..k / BLOCK].copy_from_slice(&row.scales);
        run(rig, &a, layout, &b, &Split::Dense, |out| {
            let got = &out[place * n..][..n];
            ensure!(got == first.get_or_insert_with(|| got.to_vec()), "the row changed at m = {m}");
            Ok(())
        })?;
    }
    Ok(())
}

/// Ones at the very end of operands of over 4 GiB, which hold zeros everywhere else.
fn far_offsets(rig: &Rig, weights: DType, masked: bool) -> Outcome {
    let (stream, n, k, used) = (&rig.stream, 1024, 2048, 32);
    let (groups, m) = if masked { (4100, 512) } else { (2, 4100 * 512) };
    let a_shape = Shape { matrices: masked.then_some(groups), rows: m, k };
    let mut a = Mx::zeros(stream, FP8, &a_shape.axes(), MxLayout::ShuffledA)?;
    let mut b = Mx::zeros(stream, weights, &[groups, n, k], MxLayout::ShuffledB)?;
    // The rows in use start the last 512, which are the last matrix if there are several.
    let skipped = a_shape.elements() / k - 512;
    for (mx, first_row, rows) in [(&mut a, skipped, used), (&mut b, (groups - 1) * n, n)] {
        let ones = HostMx::filled(mx.codes.dtype(), Shape::matrix(rows, k), 1.0).stored(mx.layout);
        for (part, ones) in [&mut mx.codes, &mut mx.scales].into_iter().zip(ones) {
            let (start, bytes) = (first_row * ones.len() / rows, bytes_of(part));
            let whole = part.view_mut().reinterpret(DType::U8, &[bytes])?;
            stream.write(whole.narrow(0, start..start + ones.len())?, &ones)?;
        }
    }
    let last_is = |value: usize| {
        stream.upload(&[vec![0; groups - 1], vec![value as i32]].concat(), &[groups])
    };
    let (starts, counts) = (last_is(skipped)?, last_is(used)?);
    let (grouping, rows) = match masked {
        true => (Grouping::Masked, GroupRows::Masked(counts.view())),
        false => (Grouping::Spans, GroupRows::Spans(starts.view(), counts.view())),
    };
    let op = MxGemm::new(weights, m, n, k).a_layout(a.layout).grouped(grouping, groups);
    rig.each_kernel(op, |plan| {
        let mut out = stream.zeros(DType::Bf16, &Shape { k: n, ..a_shape }.axes())?;
        rig.run(plan, MxGemmArgs::new(a.view(), b.view(), out.view_mut()).rows(rows))?;
        let flat = out.view().reinterpret(DType::Bf16, &[skipped + 512, n])?;
        expect_all(&stream.download(flat.narrow(0, skipped..skipped + used)?)?, k as f32)
    })
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.shape().iter().product::<usize>() * tensor.dtype().bits() / 8
}

fn bad_operands(rig: &Rig) -> Outcome {
    let (device, stream) = (rig.device, &rig.stream);
    expect_invalid(device.plan(MxGemm::new(FP8, 1, 24, 128)), "n", "multiple of 16", "24")?;
    expect_invalid(device.plan(MxGemm::new(FP8, 1, 16, 2880)), "k", "multiple of 128", "2880")?;
    expect_invalid(device.plan(MxGemm::new(FP8, 1, 16, 0)), "k", "positive", "0")?;
    expect_invalid(device.plan(MxGemm::new(DType::U8, 1, 16, 128)), "weights", "E2M1", "U8")?;
    let op = MxGemm::new(FP8, 32, 32, 128);
    expect_invalid(device.plan(op.a_layout(MxLayout::ShuffledB)), "a_layout", "weights", "B")?;

    let zeros = |layout| Mx::zeros(stream, FP8, &[32, 128], layout);
    let (plain, b) = (zeros(MxLayout::RowMajor)?, zeros(MxLayout::ShuffledB)?);
    let mut out = stream.zeros(DType::Bf16, &[32, 32])?;
    let mut run = |op: MxGemm, a: Mx<View<'_>>, b: Mx<View<'_>>| {
        device.plan(op)?.run(stream, MxGemmArgs::new(a, b, out.view_mut()), None)
    };
    expect_invalid(run(op, plain.view(), b.view()), "a", "ShuffledScales", "RowMajor")?;
    let op = op.a_layout(MxLayout::RowMajor);
    expect_invalid(run(op, plain.view(), plain.view()), "b", "ShuffledB", "RowMajor")?;
    expect_invalid(
        run(op.grouped(Grouping::Spans, 1), plain.view(), b.view()),
        "rows",
        "Spans",
        "None",
    )?;
    let scales = stream.zeros(DType::E8M0, &[32, 8])?;
    let shifted = Mx::new(plain.codes.view(), scales.view().narrow(1, 1..5)?, plain.layout);
    expect_invalid(run(op, shifted, b.view()), "a.scales", "aligned to 4 bytes", "0x")
}
