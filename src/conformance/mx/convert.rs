//! MX quantize, dequantize and shuffle. All three are exact, so every comparison is of bits.

use rand::Rng;

use super::{BLOCK, FORMATS, HostMx, MxOutput, Shape, code_of, code_value, layouts};
use crate::conformance::numbers::{bell, rng};
use crate::conformance::placed::FLOATS;
use crate::conformance::{Case, Outcome, Rig, expect_invalid};
use crate::format::{Mx, MxLayout, MxScaleRule};
use crate::ops::{
    MxDequantize, MxDequantizeArgs, MxQuantize, MxQuantizeArgs, MxShuffle, MxShuffleArgs,
};
use crate::{DType, bf16, f16};

pub const RULES: [MxScaleRule; 3] = [MxScaleRule::Floor, MxScaleRule::RoundUp, MxScaleRule::Even];

const SHAPES: [Shape; 6] = [
    Shape::matrix(0, 128),
    Shape::matrix(3, 0),
    Shape::matrix(1, 32),
    Shape::matrix(33, 160),
    Shape::matrix(3, 2880),
    Shape { matrices: Some(3), rows: 5, k: 256 },
];

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::small("mx_quantize::known_values", known_values),
        Case::small("mx_quantize::every_boundary", every_boundary),
        Case::small("mx_quantize::extremes", extremes),
        Case::small("mx_quantize::valid_rows", valid_rows),
        Case::small("mx_dequantize::every_code_and_scale", every_code_and_scale),
        Case::small("mx_shuffle::aiter_offsets", aiter_offsets),
        Case::small("mx_shuffle::bad_operands", bad_operands),
    ];
    for (index, shape) in SHAPES.into_iter().enumerate() {
        for codes in FORMATS {
            let name = format!("mx_convert::{codes:?}_{:?}", shape.axes()).replace(' ', "");
            let (floats, rule) = (FLOATS[index % 3], RULES[index / 2]);
            cases.push(Case::small(name, move |rig| round_trip(rig, floats, codes, shape, rule)));
        }
    }
    cases
}

/// Quantizes into each layout, dequantizes from it, and shuffles it into each other one.
pub fn round_trip(
    rig: &Rig,
    floats: DType,
    codes: DType,
    shape: Shape,
    rule: MxScaleRule,
) -> Outcome {
    let mut rng = rng(shape.elements() as u64);
    let mut x = Vec::new();
    for _ in 0..shape.elements() / BLOCK {
        let size = 2f32.powf(rng.random_range(-12.0..12.0));
        x.extend((0..BLOCK).map(|_| bell(&mut rng) * size));
    }
    for from in layouts(codes) {
        let (mx, host) = check_quantize(rig, &x, floats, codes, shape, rule, from)?;
        check_dequantize(rig, mx.view(), &host, floats)?;
        for to in layouts(codes) {
            let op = MxShuffle::new(codes, shape.rows, shape.k, from, to);
            rig.each_kernel(shape.matrices.map_or(op, |count| op.batch(count)), |plan| {
                let mut out = MxOutput::new(rig, codes, shape, to)?;
                rig.run(plan, MxShuffleArgs::new(mx.view(), out.view_mut()))?;
                out.expect(rig, &host).map_err(|error| format!("from {from:?}: {error}").into())
            })?;
        }
    }
    Ok(())
}

/// The bytes of a value in a float type, and the value that they hold.
fn rounded(value: f32, dtype: DType) -> (Vec<u8>, f64) {
    match dtype {
        DType::Bf16 => (bf16::from_f32(value).to_le_bytes().into(), bf16::from_f32(value).into()),
        DType::F16 => (f16::from_f32(value).to_le_bytes().into(), f16::from_f32(value).into()),
        _ => (value.to_le_bytes().into(), value.into()),
    }
}

/// The magnitudes of a format, in the order of their codes.
fn magnitudes(codes: DType) -> Vec<f64> {
    let all = (0..1 << (codes.bits() - 1)).map(|code| code_value(codes, code));
    all.filter(|value| value.is_finite()).collect()
}

fn oracle(x: &[f64], dtype: DType, shape: Shape, rule: MxScaleRule) -> HostMx {
    let magnitudes = magnitudes(dtype);
    let largest = magnitudes[magnitudes.len() - 1];
    let steps_per_binade = if dtype == DType::E2M1 { 2.0 } else { 8.0 };
    let mut mx = HostMx::filled(dtype, shape, 0.0);
    for ((x, codes), scale) in x.chunks(BLOCK).zip(mx.codes.chunks_mut(BLOCK)).zip(&mut mx.scales) {
        if !x.iter().all(|value| value.is_finite()) {
            *scale = 0xFF;
            continue;
        }
        let amax = x.iter().fold(0.0, |amax, value| value.abs().max(amax));
        let next_binade = largest.log2().ceil().exp2();
        let fits = |amax: f64| match rule {
            MxScaleRule::RoundUp => amax <= largest,
            MxScaleRule::Even => amax < next_binade * (1.0 - 0.25 / steps_per_binade),
            _ => amax < next_binade,
        };
        let exponent = (-127..127).find(|&power| fits(amax / 2f64.powi(power))).unwrap_or(127);
        *scale = (exponent + 127) as u8;
        for (code, value) in codes.iter_mut().zip(x) {
            let target = value.abs() / 2f64.powi(exponent);
            let rank = |code: &usize| ((magnitudes[*code] - target).abs().to_bits(), code % 2);
            let nearest = (0..magnitudes.len()).min_by_key(rank).unwrap_or(0);
            *code = nearest as u8 | u8::from(value.is_sign_negative()) << (dtype.bits() - 1);
        }
    }
    mx
}

fn check_quantize(
    rig: &Rig,
    x: &[f32],
    floats: DType,
    codes: DType,
    shape: Shape,
    rule: MxScaleRule,
    layout: MxLayout,
) -> Outcome<(MxOutput, HostMx)> {
    let (bytes, x): (Vec<_>, Vec<_>) = x.iter().map(|&value| rounded(value, floats)).unzip();
    let wanted = oracle(&x, codes, shape, rule);
    // NaN follows every row, where a read beyond `k` would find it.
    // An odd gap misaligns the rows, which GPUs have other kernels for.
    let columns = if layout == MxLayout::ShuffledScales { 1 } else { BLOCK };
    let gap = vec![0xFF; columns * floats.bits() / 8];
    let rows = (0..shape.matrices.unwrap_or(1) * shape.rows)
        .flat_map(|row| [bytes[row * shape.k..][..shape.k].concat(), gap.clone()].concat());
    let wide = Shape { k: shape.k + columns, ..shape }.axes();
    let x = rig.stream.upload_bytes(&rows.collect::<Vec<_>>(), floats, &wide)?;
    let x = x.view().narrow(wide.len() - 1, 0..shape.k)?;

    let op = MxQuantize::new(codes, shape.rows, shape.k).input(floats).layout(layout).rule(rule);
    let mut out = MxOutput::new(rig, codes, shape, layout)?;
    rig.each_kernel(shape.matrices.map_or(op, |count| op.batch(count)), |plan| {
        out = MxOutput::new(rig, codes, shape, layout)?;
        rig.run(plan, MxQuantizeArgs::new(x, out.view_mut()))?;
        out.expect(rig, &wanted).map_err(|error| format!("{rule:?} of {floats:?}: {error}").into())
    })?;
    Ok((out, wanted))
}

fn check_dequantize(rig: &Rig, x: Mx<crate::View<'_>>, host: &HostMx, floats: DType) -> Outcome {
    let shape = host.shape;
    let op = MxDequantize::new(host.dtype, shape.rows, shape.k).output(floats).layout(x.layout);
    rig.each_kernel(shape.matrices.map_or(op, |count| op.batch(count)), |plan| {
        let (gap, size) = (usize::from(x.layout == MxLayout::ShuffledScales), floats.bits() / 8);
        let wide = Shape { k: shape.k + gap, ..shape }.axes();
        let mut out = rig.output(floats, &wide)?;
        rig.run(
            plan,
            MxDequantizeArgs::new(x, out.view_mut().narrow(wide.len() - 1, 0..shape.k)?),
        )?;
        let mut bytes = Vec::new();
        for row in out.read_bytes(rig)?.chunks(((shape.k + gap) * size).max(1)) {
            let (row, gap) = row.split_at(shape.k * size);
            ensure!(gap.iter().all(|&byte| byte == 0xFF), "a gap between rows was written");
            bytes.extend_from_slice(row);
        }
        for (at, (got, value)) in bytes.chunks(size).zip(host.values()).enumerate() {
            let got_nan = match (floats, got) {
                (DType::Bf16, &[low, high]) => bf16::from_le_bytes([low, high]).is_nan(),
                (_, &[low, high]) => f16::from_le_bytes([low, high]).is_nan(),
                _ => f32::from_le_bytes(got.try_into()?).is_nan(),
            };
            let right =
                if value.is_nan() { got_nan } else { got == rounded(value as f32, floats).0 };
            ensure!(right, "{:?} to {floats:?}: element {at} is {got:x?}, not {value}", x.layout);
        }
        Ok(())
    })
}

/// Quantizes each list as a block of its own, filled up with zeros.
fn quantize_blocks(
    rig: &Rig,
    blocks: &[&[f32]],
    codes: DType,
    rule: MxScaleRule,
) -> Outcome<HostMx> {
    let padded = |block: &&[f32]| [*block, &[0.0; BLOCK][block.len()..]].concat();
    let (x, shape) = (blocks.iter().flat_map(padded), Shape::matrix(blocks.len(), BLOCK));
    let x: Vec<_> = x.collect();
    Ok(check_quantize(rig, &x, DType::F32, codes, shape, rule, MxLayout::RowMajor)?.1)
}

fn known_values(rig: &Rig) -> Outcome {
    let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0];
    for (rule, scales) in RULES.into_iter().zip([[127, 127, 127], [127, 128, 128], [127, 127, 128]])
    {
        let mx = quantize_blocks(rig, &[&ties, &[6.5], &[7.0]], DType::E2M1, rule)?;
        ensure!(mx.scales == scales, "{rule:?} gives scales {:?}", mx.scales);
        let values = &mx.values()[..ties.len()];
        ensure!(values == [0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 6.0], "ties round to {values:?}");
    }
    for (rule, scale, value) in
        [(MxScaleRule::RoundUp, 128, 256.0), (MxScaleRule::Floor, 127, 448.0)]
    {
        let mx = quantize_blocks(rig, &[&[500.0]], DType::E4M3, rule)?;
        let got = (mx.scales[0], mx.codes[0]);
        ensure!(got == (scale, code_of(DType::E4M3, value)), "{rule:?} turns 500 into {got:?}");
    }
    Ok(())
}

/// Every midpoint between two codes and its neighbours, as a value and as a block's largest.
fn every_boundary(rig: &Rig) -> Outcome {
    for codes in FORMATS {
        let magnitudes: Vec<_> = magnitudes(codes).into_iter().map(|value| value as f32).collect();
        let largest = magnitudes[magnitudes.len() - 1];
        let mut blocks = Vec::new();
        for pair in magnitudes.windows(2) {
            for edge in [pair[1], (pair[0] + pair[1]) / 2.0] {
                let near = [edge.next_down(), edge, edge.next_up()];
                blocks.push([&near[..2], &[-edge, near[2].min(largest), largest]].concat());
                blocks.extend(near.map(|value| vec![-value]));
            }
        }
        let blocks: Vec<_> = blocks.iter().map(Vec::as_slice).collect();
        RULES
            .into_iter()
            .try_for_each(|rule| quantize_blocks(rig, &blocks, codes, rule).map(drop))?;
    }
    Ok(())
}

fn extremes(rig: &Rig) -> Outcome {
    let finite: [&[f32]; 6] =
        [&[], &[-0.0], &[1e-31], &[1e-38, -3e-39], &[1e-45], &[f32::MAX, 1.0]];
    let broken: [&[f32]; 3] = [&[1.0, f32::NAN], &[f32::INFINITY], &[2.0, f32::NEG_INFINITY]];
    for (codes, rule) in FORMATS.into_iter().flat_map(|codes| RULES.map(|rule| (codes, rule))) {
        let values = quantize_blocks(rig, &[&finite[..], &broken].concat(), codes, rule)?.values();
        let (finite, broken) = values.split_at(finite.len() * BLOCK);
        ensure!(finite.iter().all(|value| value.is_finite()), "a finite block did not stay so");
        ensure!(broken.iter().all(|value| value.is_nan()), "a broken block is not all NaN");
    }
    Ok(())
}

fn valid_rows(rig: &Rig) -> Outcome {
    let (shape, counts) = (Shape { matrices: Some(4), rows: 32, k: 128 }, [5, -1, i32::MAX, 9]);
    let x = rig.stream.upload(&vec![3f32; shape.elements()], &shape.axes())?;
    let mut wanted = oracle(&vec![3.0; shape.elements()], DType::E4M3, shape, MxScaleRule::RoundUp);
    for row in (0..4 * 32).filter(|row| *row as i32 % 32 >= counts[row / 32]) {
        wanted.codes[row * 128..][..128].fill(0xFF);
        wanted.scales[row * 4..][..4].fill(0xFF);
    }
    let (counts, layout) = (rig.stream.upload(&counts, &[4])?, MxLayout::ShuffledA);
    rig.each_kernel(
        MxQuantize::new(DType::E4M3, 32, 128).input(DType::F32).batch(4).layout(layout),
        |plan| {
            let mut out = MxOutput::new(rig, DType::E4M3, shape, layout)?;
            rig.run(plan, MxQuantizeArgs::new(x.view(), out.view_mut()).valid_rows(counts.view()))?;
            out.expect(rig, &wanted)
        },
    )
}

fn every_code_and_scale(rig: &Rig) -> Outcome {
    for codes in FORMATS {
        let count = (1 << codes.bits()).max(BLOCK);
        let mut host = HostMx::filled(codes, Shape::matrix(256, count), 0.0);
        host.codes = (0..256 * count).map(|at| (at % (1 << codes.bits())) as u8).collect();
        host.scales = (0..=255).flat_map(|scale| vec![scale; count / BLOCK]).collect();
        let x = host.upload(rig, MxLayout::RowMajor)?;
        FLOATS.into_iter().try_for_each(|floats| check_dequantize(rig, x.view(), &host, floats))?;
    }
    Ok(())
}

/// Where AITER's own functions put single bytes of a 48 by 384 matrix, as `(row, byte, offset)`.
fn aiter_offsets(rig: &Rig) -> Outcome {
    let scale_moves = [(1, 0, 4), (0, 5, 129), (31, 11, 383), (33, 6, 518)];
    let code_moves = [
        (DType::E4M3, MxLayout::ShuffledA, [(1, 0, 128), (0, 130, 258), (5, 383, 2303)]),
        (DType::E4M3, MxLayout::ShuffledB, [(1, 0, 16), (0, 17, 257), (35, 200, 15416)]),
        (DType::E2M1, MxLayout::ShuffledB, [(1, 0, 16), (15, 191, 3071), (35, 100, 7732)]),
    ];
    for (codes, layout, code_moves) in code_moves {
        let host = HostMx::random(codes, Shape::matrix(48, 384), 1);
        let [plain_codes, mut plain_scales] = host.stored(MxLayout::RowMajor);
        rng(2).fill(&mut plain_scales[..]);
        let plain =
            HostMx { scales: plain_scales.clone(), ..host }.upload(rig, MxLayout::RowMajor)?;
        let shuffled = plain.view().shuffled(&rig.stream, layout)?;
        let parts = [
            (&shuffled.codes, plain_codes, &code_moves[..]),
            (&shuffled.scales, plain_scales, &scale_moves[..]),
        ];
        for (part, plain, moves) in parts {
            let got = rig.stream.download_bytes(part.view())?;
            for &(row, byte, offset) in moves {
                let wanted = plain[row * plain.len() / 48 + byte];
                ensure!(got[offset] == wanted, "{part:?}: ({row}, {byte}) is not at {offset}");
            }
        }
        let scales = rig.stream.download_bytes(shuffled.scales.view())?;
        ensure!(scales.len() == 768 && scales[448..512] == [0x7F; 64], "rows 48..64 are not 1.0");
    }
    Ok(())
}

fn bad_operands(rig: &Rig) -> Outcome {
    let (device, stream) = (rig.device, &rig.stream);
    let (plain, shuffled) = (MxLayout::RowMajor, MxLayout::ShuffledB);
    let quantize = |codes, k| MxQuantize::new(codes, 4, k);
    expect_invalid(device.plan(quantize(DType::E4M3, 48)), "k", "multiple of 32", "48")?;
    expect_invalid(device.plan(quantize(DType::I4, 32)), "codes", "E2M1", "I4")?;
    let paired_fp4 = quantize(DType::E2M1, 128).layout(MxLayout::ShuffledA);
    expect_invalid(device.plan(paired_fp4), "codes", "ShuffledA", "E2M1")?;

    let plan = device.plan(MxShuffle::new(DType::E4M3, 32, 128, shuffled, plain))?;
    let mut out = Mx::zeros(stream, DType::E4M3, &[32, 128], plain)?;
    let mut run = |x| plan.run(stream, MxShuffleArgs::new(x, out.view_mut()), None);
    let same_shape = Mx::zeros(stream, DType::E4M3, &[32, 128], plain)?;
    expect_invalid(run(same_shape.view()), "x", "layout ShuffledB", "RowMajor")?;
    let wide = Mx::zeros(stream, DType::E4M3, &[32, 256], shuffled)?;
    let part = Mx::new(wide.codes.view().narrow(1, 0..128)?, same_shape.scales.view(), shuffled);
    expect_invalid(run(part), "x.codes", "contiguous", "[256, 1]")?;
    let mixed = Mx::new(same_shape.codes.view(), wide.scales.view(), shuffled);
    expect_invalid(run(mixed), "x.scales", "[32, 4]", "[32, 8]")?;
    expect_invalid(wide.view().shuffled(stream, shuffled), "x", "RowMajor", "ShuffledB")
}
