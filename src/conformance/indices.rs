//! Ids, counts and offsets in device memory, which the host cannot check: garbage, part of a larger
//! tensor, or still being written by the kernel before.

use rand::Rng;
use rand::rngs::SmallRng;

use super::calls::{FAMILIES, Family};
use super::numbers::rng;
use super::{Case, Outcome, Rig, calls};
use crate::format::{Fp8, ScaleBlock};
use crate::ops::{Gemm, GemmArgs};
use crate::{BackendKind, DType, PlanOptions};

pub fn cases() -> Vec<Case> {
    // In parts, since racecheck takes minutes for them.
    let of_family = |family: Family| {
        let name = format!("indices::garbage::{family:?}").to_lowercase();
        Case::small(name, move |rig| garbage(rig, &[family], 6))
    };
    let others = [
        Case::model_sized("indices::much_garbage", |rig| garbage(rig, &FAMILIES, 100)),
        Case::small("indices::narrowed", narrowed),
        Case::small("indices::written_late", written_late)
            .skipped_on(BackendKind::Rocm, "launches do not overlap on this backend"),
    ];
    FAMILIES.map(of_family).into_iter().chain(others).collect()
}

/// Often near a limit, where a sum, a product or a rounding overflows.
pub fn wild(rng: &mut SmallRng) -> i32 {
    let near = |rng: &mut SmallRng, edge: i32| edge.wrapping_add(rng.random_range(-130..130));
    match rng.random_range(0..6) {
        0 => rng.random_range(-2..6),
        1 => rng.random_range(0..200),
        2 => near(rng, i32::MIN),
        3 => [i32::MIN, -1, i32::MAX][rng.random_range(0..3)],
        4 => {
            let power = 1 << rng.random_range(7..31);
            near(rng, power)
        }
        _ => rng.random(),
    }
}

/// The guards show stray writes nearby. A sanitizer, or the wave model, shows every stray access.
/// What the garbage leaves in a workspace must not matter to the next run either.
fn garbage(rig: &Rig, families: &[Family], rounds: usize) -> Outcome {
    let mut rng = rng(22);
    for call in calls::of(rig, families)? {
        let expected = call.run(rig)?;
        for round in 0..rounds {
            let share = [1.0, 0.5, 0.2][round % 3];
            let spoil = |&index: &i32| if rng.random_bool(share) { wild(&mut rng) } else { index };
            let indices: Vec<_> = call.indices.iter().map(spoil).collect();
            call.run_with(rig, &indices).map_err(|error| format!("{error}, with {indices:?}"))?;
        }
        let mut buffers = call.buffers(rig)?;
        let bytes = buffers.workspace.view().shape()[0];
        let noise: Vec<_> = (0..bytes.div_ceil(4)).map(|_| wild(&mut rng)).collect();
        rig.stream
            .write(buffers.workspace.view_mut(), &bytemuck::cast_slice::<_, u8>(&noise)[..bytes])?;
        let indices = rig.stream.upload(&call.indices, &[call.indices.len()])?;
        let got = call.run_in(rig, indices.view(), buffers)?;
        ensure!(got == expected, "{} depends on what its workspace held", call.name);
    }
    Ok(())
}

/// The view starts 12 bytes into its tensor, between values that would change the result.
fn narrowed(rig: &Rig) -> Outcome {
    calls::all(rig)?.iter().try_for_each(|call| {
        let padded = [&[2; 3], &call.indices[..], &[1; 5]].concat();
        let padded = rig.stream.upload(&padded, &[padded.len()])?;
        let indices = padded.view().narrow(0, 3..3 + call.indices.len())?;
        let got = call.run_in(rig, indices, call.buffers(rig)?)?;
        ensure!(got == call.run(rig)?, "{} misread a narrowed view", call.name);
        Ok(())
    })
}

/// On Hopper a kernel starts while the one before it runs. That one is a long product of zeros on
/// one multiprocessor, whose FP32 addend has the bits of the indices: it writes them as it ends.
fn written_late(rig @ Rig { device, stream }: &Rig) -> Outcome {
    const COLUMNS: usize = 16;
    const DEPTH: usize = 1 << 16;
    let b = Fp8::zeros(stream, &[COLUMNS, DEPTH], ScaleBlock::Tile)?;
    calls::all(rig)?.iter().try_for_each(|call| {
        let (len, rows) = (call.indices.len(), call.indices.len().div_ceil(COLUMNS));
        let mut bits = call.indices.clone();
        bits.resize(rows * COLUMNS, 0);
        let addend = stream.upload(bytemuck::cast_slice::<_, f32>(&bits), &[rows, COLUMNS])?;
        let a = Fp8::zeros(stream, &[rows, DEPTH], ScaleBlock::Row)?;
        let op = Gemm::new(rows, COLUMNS, DEPTH).output(DType::F32);
        let producer = device.plan_with(op, &PlanOptions::new().max_compute_units(1))?;
        let mut workspace = stream.workspace(producer.workspace_bytes())?;
        let (mut late, buffers) = (stream.zeros(DType::F32, &[rows, COLUMNS])?, call.buffers(rig)?);

        let args = GemmArgs::new(a.view(), b.view(), late.view_mut()).addend(addend.view());
        producer.run(stream, args, workspace.view_mut())?;
        let indices = late.view().reinterpret(DType::I32, &[bits.len()])?.narrow(0, 0..len)?;
        let got = call.run_in(rig, indices, buffers)?;
        ensure!(got == call.run(rig)?, "{} read its indices too early", call.name);
        ensure!(got != call.run_with(rig, &vec![0; len])?, "{} ignores its indices", call.name);
        Ok(())
    })
}
