//! Rows that are not in use, through a whole chain of masked ops.

use super::gemm::operands::Quantized;
use super::{Case, Guarded, Outcome, Rig};
use crate::format::{Fp8, ScaleBlock};
use crate::ops::*;
use crate::{DType, Plan, View};

const COUNTS: [i32; 4] = [5, 8, 0, 3];
const GROUPS: usize = COUNTS.len();
const CAPACITY: usize = 128;
const WIDTH: usize = 128;

pub fn cases() -> Vec<Case> {
    vec![Case::small("padding::masked_chain", masked_chain)]
}

fn is_padding(row: usize) -> bool {
    row % CAPACITY >= COUNTS[row / CAPACITY] as usize
}

fn upload(rig: &Rig, host: &Quantized, rows: usize, block: ScaleBlock) -> Outcome<Fp8> {
    let shape = [GROUPS, rows, WIDTH];
    let codes = rig.stream.upload_bytes(&host.codes, DType::E4M3, &shape)?;
    Ok(Fp8::new(codes, rig.stream.upload(&host.scales, &block.scale_shape(&shape))?, block))
}

/// Whatever the padding of the input and of every buffer between holds, the other rows keep their bits.
fn masked_chain(rig: &Rig) -> Outcome {
    let gemm = |n| GroupedGemm::new(Grouping::Masked, GROUPS, CAPACITY, n, WIDTH);
    rig.each_kernel(gemm(2 * WIDTH), |plan| {
        let clean = chain(rig, plan, 0, 0.0)?;
        ensure!(clean.iter().all(|row| row.iter().any(|&byte| byte != 0)), "a row in use is zero");
        for scale in [f32::NAN, f32::INFINITY, -0.3] {
            ensure!(chain(rig, plan, 0x7F, scale)? == clean, "padding scaled by {scale} leaked");
        }
        Ok(())
    })
}

/// GEMM, SwiGLU, quantize and GEMM, with this byte and this scale in the padding. Returns the rows in use.
fn chain(rig: &Rig, first: &Plan<GroupedGemm>, byte: u8, scale: f32) -> Outcome<Vec<Vec<u8>>> {
    let Rig { device, stream } = rig;
    let mut input = Quantized::random(1, Some(GROUPS), CAPACITY, WIDTH, 1);
    for row in (0..GROUPS * CAPACITY).filter(|&row| is_padding(row)) {
        input.codes[row * WIDTH..][..WIDTH].fill(byte);
        input.scales[row] = scale;
    }
    let input = upload(rig, &input, CAPACITY, ScaleBlock::Row)?;
    let weights =
        |n| upload(rig, &Quantized::random(2, Some(GROUPS), n, WIDTH, 128), n, ScaleBlock::Tile);
    let (gate_up, down) = (weights(2 * WIDTH)?, weights(WIDTH)?);
    let buffer = |dtype, columns| -> Outcome<Guarded> {
        let mut buffer = rig.output(dtype, &[GROUPS, CAPACITY, columns])?;
        stream.fill(buffer.view_mut(), byte)?;
        Ok(buffer)
    };
    let (mut both, mut activated) = (buffer(DType::Bf16, 2 * WIDTH)?, buffer(DType::Bf16, WIDTH)?);
    let (mut codes, mut out) = (buffer(DType::E4M3, WIDTH)?, buffer(DType::Bf16, WIDTH)?);
    let mut scales = stream.upload(&[scale; GROUPS * CAPACITY], &[GROUPS, CAPACITY, 1])?;
    let counts = stream.upload(&COUNTS, &[GROUPS])?;
    let multiply = |plan, a: Fp8<View<'_>>, b: &Fp8, out: &mut Guarded| {
        let rows = GroupRows::Masked(counts.view());
        rig.run(plan, GroupedGemmArgs::new(a, b.view(), rows, out.view_mut()))
    };

    multiply(first, input.view(), &gate_up, &mut both)?;
    let args = SwiGluArgs::new(both.view(), activated.view_mut()).valid_rows(counts.view());
    rig.run(&device.plan(SwiGlu::new(CAPACITY, WIDTH).batch(GROUPS))?, args)?;
    let quantized = Fp8::new(codes.view_mut(), scales.view_mut(), ScaleBlock::Row);
    let args = QuantizeArgs::new(activated.view(), quantized).valid_rows(counts.view());
    rig.run(&device.plan(Quantize::new(CAPACITY, WIDTH, ScaleBlock::Row).batch(GROUPS))?, args)?;
    let second = device.plan(GroupedGemm::new(Grouping::Masked, GROUPS, CAPACITY, WIDTH, WIDTH))?;
    multiply(&second, Fp8::new(codes.view(), scales.view(), ScaleBlock::Row), &down, &mut out)?;

    let bytes = out.read_bytes(rig)?;
    let rows = bytes.chunks(2 * WIDTH).enumerate().filter(|(row, _)| !is_padding(*row));
    Ok(rows.map(|(_, bytes)| bytes.to_vec()).collect())
}
