//! What would be unsound or wrong is an error, and leaves the tensors as they were.

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Result, Storage, Tensor};
use moekit::candle::with_views;
use moekit::ops::{SwiGlu, SwiGluArgs};

use crate::views::assign;
use crate::{assert_refused, device, full, values};

fn lend(tensor: &Tensor) -> moekit::Result<()> {
    with_views([tensor], [], |_, _, []| Ok(()))
}

#[test]
fn an_output_shares_its_storage_with_nothing() -> Result<()> {
    let whole = full(1.0, (4, 8), DType::F32, &device()?)?;
    let (top, bottom) = (whole.narrow(0, 0, 2)?, whole.narrow(0, 2, 2)?);
    let message = "`outputs[0]` must not share its storage with `inputs[0]`";
    assert_refused(assign(&mut whole.clone(), &whole), message);
    assert_refused(assign(&mut whole.contiguous()?.detach(), &whole), message);
    assert_refused(assign(&mut top.clone(), &bottom), message);
    let both = with_views([], [&mut top.clone(), &mut bottom.clone()], |_, [], _| Ok(()));
    assert_refused(both, "`outputs[1]` must not share its storage with `outputs[0]`");
    Ok(())
}

#[test]
fn an_output_repeats_no_element() -> Result<()> {
    let device = device()?;
    let (row, source) =
        (full(0.0, 4, DType::F32, &device)?, full(1.0, (3, 2), DType::F32, &device)?);
    for mut dest in [row.narrow(0, 0, 2)?.broadcast_as((3, 2))?, row.unfold(0, 2, 1)?] {
        assert_refused(assign(&mut dest, &source), "must give each index its own element");
    }
    assert_eq!(values(&row)?, [0.0; 4]);
    Ok(())
}

#[test]
fn an_op_refuses_what_it_cannot_take() -> Result<()> {
    let device = device()?;
    let plan = moekit::candle::device(&device)?.plan(SwiGlu::new(4, 8))?;
    let ones = |shape: (usize, usize), dtype| full(1.0, shape, dtype, &device);
    let mut out = ones((4, 8), DType::BF16)?;
    for (gate_up, message) in [
        (ones((16, 4), DType::BF16)?.t()?, "stride 1 along its last axis"),
        (ones((1, 16), DType::BF16)?.broadcast_as((4, 16))?, "rows that do not overlap"),
        (ones((4, 16), DType::F32)?, "have type Bf16"),
        (ones((0, 16), DType::BF16)?, "have shape [4, 16]"),
    ] {
        let outcome = with_views([&gate_up], [&mut out], |queue, [gate_up], [out]| {
            queue.run(&plan, SwiGluArgs::new(gate_up, out))
        });
        assert!(matches!(outcome, Err(moekit::Error::Invalid { .. })));
        assert_refused(outcome, message);
    }
    assert_eq!(values(&out)?, [1.0; 32]);
    Ok(())
}

#[test]
fn a_shape_is_checked_against_its_storage() -> Result<()> {
    let storage = Storage::Cpu(CpuStorage::F32(vec![0.0; 11]));
    let too_long =
        Tensor::from_storage(storage, (3, 4), candle_core::op::BackpropOp::none(), false);
    assert_refused(lend(&too_long), "`inputs[0]` must lie within its storage of 11 elements");
    assert_refused(lend(&too_long.narrow(0, 2, 1)?), "lie within its storage");
    lend(&too_long.narrow(1, 0, 3)?)?;

    let nibbles = Tensor::from_raw_buffer(&[0; 2], DType::F4, &[6], &device()?)?;
    assert_refused(lend(&nibbles), "lie within its storage of 4 elements");
    assert_refused(lend(&nibbles.narrow(0, 1, 2)?), "start on a whole byte");
    lend(&nibbles.narrow(0, 2, 2)?)?;
    Ok(())
}

#[test]
fn a_replaced_storage_is_seen_as_it_is_now() -> Result<()> {
    struct ToBytes;
    impl InplaceOp1 for ToBytes {
        fn name(&self) -> &'static str {
            "to_bytes"
        }
        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
            *storage = CpuStorage::U8(vec![0; 4]);
            Ok(())
        }
    }
    let tensor = full(0.0, 4, DType::F64, &Device::Cpu)?;
    tensor.inplace_op1(&ToBytes)?;
    assert_eq!(with_views([&tensor], [], |_, [view], []| Ok(view.dtype()))?, moekit::DType::U8);
    Ok(())
}

#[test]
fn tensors_that_have_no_view() -> Result<()> {
    let device = device()?;
    let six_bits = Tensor::from_raw_buffer(&[0; 3], DType::F6E2M3, &[4], &device)?;
    assert_refused(lend(&six_bits), "have a type that moekit knows, but got F6E2M3");
    let one = full(0.0, (), DType::F32, &device)?;
    assert_refused(lend(&one.reshape(vec![1; 9])?), "have at most 8 axes");
    assert_refused(lend(&one.broadcast_as((1 << 40, 1 << 40))?), "fit the address space");
    assert_refused(with_views([], [], |_, [], []| Ok(())), "must hold a tensor");
    Ok(())
}

/// Such work could run after the tensor is gone.
#[test]
fn no_other_stream_takes_a_lent_view() -> Result<()> {
    let device = device()?;
    let stream = moekit::candle::device(&device)?.stream()?;
    let (x, mut out) =
        (full(1.0, (1, 16), DType::BF16, &device)?, full(2.0, (1, 8), DType::BF16, &device)?);
    let plan = stream.device().plan(SwiGlu::new(1, 8))?;
    let message = "belong to this stream";
    with_views([&x], [], |queue, [x], []| {
        assert_refused(stream.download_bytes(x), message);
        let mut owned = stream.zeros(moekit::DType::Bf16, &[1, 8])?;
        assert_refused(queue.run(&plan, SwiGluArgs::new(x, owned.view_mut())), message);
        with_views([], [&mut out], |inner, [], [mut out]| {
            assert_refused(stream.fill(out.view_mut(), 0), message);
            assert_refused(inner.run(&plan, SwiGluArgs::new(x, out)), message);
            Ok(())
        })
    })?;
    assert_eq!(values(&out)?, [2.0; 8]);
    Ok(())
}

#[test]
#[cfg(feature = "candle-cuda")]
fn tensors_are_on_one_candle_device() -> Result<()> {
    let (first, second) = (device()?, device()?);
    if first.is_cpu() {
        println!("skipped: there is no GPU");
        return Ok(());
    }
    let source = full(1.0, 4, DType::F32, &first)?;
    for other in [Device::Cpu, second] {
        assert_refused(assign(&mut full(0.0, 4, DType::F32, &other)?, &source), "must be on Cuda");
    }
    Ok(())
}
