//! Memory, views, streams and graphs.

use super::{Case, Outcome, Rig, expect_invalid};
use crate::format::{MxLayout, ScaleBlock};
use crate::ops::*;
use crate::{BackendKind, DType, Device, Error, Op, View, ViewMut};

pub const NO_GRAPHS: &str = "the CPU backend has no graphs";

pub fn cases() -> Vec<Case> {
    vec![
        Case::small("runtime::copies", copies),
        Case::small("runtime::bad_views", bad_views),
        Case::small("runtime::stream_ownership", stream_ownership),
        Case::small("runtime::other_devices", other_devices),
        Case::small("runtime::out_of_memory", out_of_memory),
        Case::small("runtime::no_workspace", no_workspace),
        Case::small("runtime::graph", graph).skipped_on(BackendKind::Cpu, NO_GRAPHS),
    ]
}

fn copies(Rig { stream, .. }: &Rig) -> Outcome {
    let from = stream.upload(&[1, 2, 3, 4, 5, 6], &[3, 2])?;
    let mut to = stream.zeros(DType::I32, &[4, 2])?;
    stream.copy(to.view_mut().narrow(0, 0..2)?, from.view().narrow(0, 1..3)?)?;
    stream.fill(to.view_mut().narrow(0, 3..4)?, 0xFF)?;
    let got = stream.download::<i32>(to.view())?;
    ensure!(got == [3, 4, 5, 6, 0, 0, -1, -1], "got {got:?}");
    let empty = stream.zeros(DType::F32, &[0, 7])?;
    ensure!(stream.download::<f32>(empty.view())?.is_empty(), "an empty tensor has values");
    Ok(())
}

/// Programs run these with `None`, as the manual lets them.
fn no_workspace(rig: &Rig) -> Outcome {
    fn needs_none<O: Op>(rig: &Rig, op: O) -> Outcome {
        rig.each_kernel(op, |plan| {
            ensure!(plan.workspace_bytes() == 0, "{plan:?} needs a workspace");
            Ok(())
        })
    }
    let (codes, plain, shuffled) = (DType::E2M1, MxLayout::RowMajor, MxLayout::ShuffledB);
    for (batch, rows, k) in [(1, 1, 32), (256, 4096, 7168)] {
        for block in [ScaleBlock::Row, ScaleBlock::Column, ScaleBlock::Tile] {
            needs_none(rig, Quantize::new(rows, k, block).batch(batch))?;
            needs_none(rig, Dequantize::new(rows, k, block).batch(batch))?;
        }
        needs_none(rig, MxQuantize::new(codes, rows, k).batch(batch).layout(shuffled))?;
        needs_none(rig, MxDequantize::new(codes, rows, k).batch(batch).layout(shuffled))?;
        needs_none(rig, MxShuffle::new(codes, rows, k, plain, shuffled).batch(batch))?;
        needs_none(rig, SwiGlu::new(rows, k).batch(batch))?;
        needs_none(rig, Combine::new(rows, 8, 8 * rows, k))?;
        needs_none(rig, WriteSlice::new(codes, &[rows, k], &[0..1, 0..k]).moving_along(0))?;
    }
    Ok(())
}

fn bad_views(Rig { stream, device }: &Rig) -> Outcome {
    let mut tensor = stream.zeros(DType::I32, &[3, 2])?;
    expect_invalid(stream.upload(&[1, 2, 3], &[2, 2]), "data", "16 bytes", "12")?;
    expect_invalid(stream.zeros(DType::F64, &[usize::MAX, 2]), "shape", "address space", "2]")?;
    expect_invalid(stream.zeros(DType::U8, &[1; 9]), "shape", "8 axes", "[1")?;
    expect_invalid(tensor.view().narrow(0, 2..4), "range", "0..3", "2..4")?;
    expect_invalid(tensor.view().transpose(0, 2), "axis", "rank", "2")?;
    expect_invalid(tensor.view().reinterpret(DType::U8, &[25]), "shape", "192 bits", "[25]")?;
    expect_invalid(stream.download::<f32>(tensor.view()), "from", "F32", "I32")?;
    expect_invalid(
        stream.download::<i32>(tensor.view().narrow(1, 0..1)?),
        "from",
        "contiguous",
        "[2, 1]",
    )?;
    let nibbles = tensor.view().reinterpret(DType::E2M1, &[48])?;
    expect_invalid(nibbles.narrow(0, 1..3), "range", "whole byte", "1..3")?;
    let address = tensor.view_mut().view().as_ptr();
    // SAFETY: both are refused, and would lie within `tensor` if they were not.
    unsafe {
        let overlapping =
            ViewMut::from_raw(*device, address.cast_mut(), DType::I32, &[2, 2], &[1, 1]);
        expect_invalid(overlapping, "strides", "own element", "[1, 1]")?;
        let odd = View::from_raw(*device, address.wrapping_byte_add(1), DType::I32, &[1], &[1]);
        expect_invalid(odd, "address", "multiple of 4", "0x")
    }
}

fn stream_ownership(Rig { stream, device }: &Rig) -> Outcome {
    let other = device.stream()?;
    let mut tensor = stream.upload(&[7, 8], &[2])?;
    expect_invalid(other.download::<i32>(tensor.view()), "from", "this stream", "another")?;
    stream.hand_over(&mut tensor, &other)?;
    expect_invalid(stream.download::<i32>(tensor.view()), "from", "this stream", "another")?;
    let frozen = other.freeze(tensor)?;
    for reader in [stream, &other] {
        ensure!(reader.download::<i32>(frozen.view())? == [7, 8], "the values changed");
    }
    Ok(())
}

/// Against every other usable device. A machine with only a CPU has just the last check.
fn other_devices(Rig { stream, device }: &Rig) -> Outcome {
    let plan = device.plan(SwiGlu::new(1, 8))?;
    let (input, mut out) =
        (stream.zeros(DType::Bf16, &[1, 16])?, stream.zeros(DType::Bf16, &[1, 8])?);
    for other in Device::survey().iter().filter(|it| it.status.is_ok() && it.id != device.id()) {
        let theirs = Device::open(other.id)?.stream()?;
        let foreign = theirs.freeze(theirs.zeros(DType::Bf16, &[1, 16])?)?;
        let (here, there) = (device.id().to_string(), other.id.to_string());
        let args = SwiGluArgs::new(foreign.view(), out.view_mut());
        expect_invalid(plan.run(stream, args, None), "gate_up", &here, &there)?;
        let args = SwiGluArgs::new(input.view(), out.view_mut());
        expect_invalid(plan.run(&theirs, args, None), "stream", &here, &there)?;
    }
    Ok(plan.run(stream, SwiGluArgs::new(input.view(), out.view_mut()), None)?)
}

fn out_of_memory(rig: &Rig) -> Outcome {
    let outcome = rig.stream.zeros(DType::U8, &[1 << 50]);
    ensure!(matches!(outcome, Err(Error::OutOfMemory { .. })), "got {outcome:?}");
    copies(rig)
}

fn graph(Rig { stream, device }: &Rig) -> Outcome {
    let (mut from, mut to) = (stream.upload(&[1], &[1])?, stream.upload(&[0], &[1])?);
    let waits = stream.capture(|| stream.synchronize());
    expect_invalid(waits, "stream", "not be capturing", "one that is")?;
    let dropped_inside = stream.upload(&[9], &[1])?;
    let graph = stream.capture(|| {
        drop(dropped_inside);
        stream.copy(to.view_mut(), from.view())
    })?;
    ensure!(stream.download::<i32>(to.view())? == [0], "capturing ran the work");
    stream.write(from.view_mut(), &[5])?;
    expect_invalid(
        stream.hand_over(&mut from, &device.stream()?),
        "tensor",
        "graph",
        "one that is",
    )?;
    drop(from);
    let _reuses_freed_memory = stream.upload(&[6], &[1])?;
    graph.replay(stream)?;
    let got = stream.download::<i32>(to.view())?;
    ensure!(got == [5], "the replay copied {got:?}");
    expect_invalid(graph.replay(&device.stream()?), "stream", "captured", "Stream")
}
