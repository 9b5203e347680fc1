//! Offsets, strides and types reach the ops as candle has them.

use candle_core::{DType, Device, IndexOp, Result, Tensor};
use moekit::candle::with_views;
use moekit::format::{Fp8, Mx, MxLayout, ScaleBlock};
use moekit::ops::*;

use crate::{device, full, tensor, values};

/// `dest = source`, by the op that takes any strides.
pub fn assign(dest: &mut Tensor, source: &Tensor) -> moekit::Result<()> {
    with_views([source], [dest], |queue, [source], [dest]| {
        let window: Vec<_> = source.shape().iter().map(|&size| 0..size).collect();
        let op = WriteSlice::new(source.dtype(), dest.view().shape(), &window);
        queue.run(&queue.device().plan(op)?, WriteSliceArgs::new(dest, source))
    })
}

fn counting(shape: &[usize], dtype: DType, on: &Device) -> Result<Tensor> {
    let numbers: Vec<_> = (0..shape.iter().product()).map(|index: usize| index as f32).collect();
    tensor(&numbers, shape, dtype, on)
}

#[test]
fn a_view_lies_in_its_tensors_memory() -> Result<()> {
    let whole = counting(&[6, 10], DType::F32, &device()?)?;
    let part = whole.narrow(0, 2, 3)?.narrow(1, 4, 5)?.t()?;
    with_views([&whole, &part], [], |_, [whole, part], []| {
        assert_eq!(part.as_ptr().addr() - whole.as_ptr().addr(), 4 * (2 * 10 + 4));
        assert_eq!((part.shape(), part.strides()), (&[5, 3][..], &[1, 10][..]));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn every_layout_of_every_type_is_read_as_candle_reads_it() -> Result<()> {
    use DType::*;
    let device = device()?;
    for dtype in [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3] {
        let whole = counting(&[4, 5, 6], dtype, &device)?;
        let layouts = [
            whole.narrow(0, 1, 2)?,
            whole.narrow(2, 3, 2)?.narrow(1, 1, 3)?,
            whole.permute((2, 0, 1))?,
            whole.i((3, .., 5))?,
            whole.narrow(1, 4, 1)?.broadcast_as((2, 4, 3, 6))?,
            whole.unfold(2, 3, 1)?,
            whole.narrow(1, 5, 0)?,
            whole.narrow(0, 4, 0)?.narrow(2, 6, 0)?,
        ];
        for source in layouts {
            let mut dest = full(1.0, source.shape(), dtype, &device)?;
            assign(&mut dest, &source)?;
            assert_eq!(values(&dest)?, values(&source)?, "{dtype:?} {:?}", source.layout());
        }
    }
    Ok(())
}

#[test]
fn a_transposed_output_is_written_in_place() -> Result<()> {
    let device = device()?;
    let whole = full(9.0, (3, 3), DType::F32, &device)?;
    assign(&mut whole.narrow(1, 1, 2)?.t()?, &counting(&[2, 3], DType::F32, &device)?)?;
    assert_eq!(values(&whole)?, [9., 0., 3., 9., 1., 4., 9., 2., 5.]);
    Ok(())
}

#[test]
fn keys_are_appended_to_an_interleaved_cache() -> Result<()> {
    let device = device()?;
    let cache = full(0.0, (4, 2, 16, 2, 8), DType::BF16, &device)?;
    let key = full(1.0, (1, 1, 2, 8), DType::BF16, &device)?;
    let op = WriteSlice::new(moekit::DType::Bf16, &[4, 16, 2, 8], &[1..2, 3..4, 0..2, 0..8]);
    let plan = moekit::candle::device(&device)?.plan(op)?;
    with_views([&key], [&mut cache.narrow(1, 0, 1)?.squeeze(1)?], |queue, [key], [keys]| {
        queue.run(&plan, WriteSliceArgs::new(keys, key))
    })?;
    let changed = values(&cache)?.into_iter().enumerate().filter(|(_, value)| *value != 0.0);
    assert!(changed.eq((560..576).map(|index| (index, 1.0))));
    Ok(())
}

#[test]
fn a_gemm_reads_and_writes_only_its_windows() -> Result<()> {
    let (device, (m, n, k)) = (device()?, (4, 384, 256));
    let inside = |index: usize| index / 384 >= 1 && index % 384 >= 128;
    let a: Vec<_> = (0..5 * 384).map(|index| if inside(index) { 1.0 } else { f32::NAN }).collect();
    let a = tensor(&a, (5, 384), DType::F8E4M3, &device)?.narrow(0, 1, m)?.narrow(1, 128, k)?;
    let a_scales = tensor(&[1., 2., 4., 8., 1., 4., 16., 64.], (2, m), DType::F32, &device)?.t()?;
    let b = full(1.0, (n, k), DType::F8E4M3, &device)?;
    let b_scales = full(1.0, (), DType::F32, &device)?.broadcast_as((3, 2))?;
    let whole = full(-1.0, (m, 512), DType::F32, &device)?;

    let plan =
        moekit::candle::device(&device)?.plan(Gemm::new(m, n, k).output(moekit::DType::F32))?;
    let (inputs, out) = ([&a, &a_scales, &b, &b_scales], &mut whole.narrow(1, 64, n)?);
    with_views(inputs, [out], |queue, [a, a_scales, b, b_scales], [out]| {
        let (a, b) =
            (Fp8::new(a, a_scales, ScaleBlock::Row), Fp8::new(b, b_scales, ScaleBlock::Tile));
        queue.run(&plan, GemmArgs::new(a, b, out))
    })?;
    let row = |scales: f32| [vec![-1.0; 64], vec![128.0 * scales; n], vec![-1.0; 64]].concat();
    assert_eq!(values(&whole)?, [2.0, 6.0, 20.0, 72.0].map(row).concat());
    Ok(())
}

#[test]
fn permute_and_combine_chain_on_narrowed_inputs() -> Result<()> {
    let device = device()?;
    let x = counting(&[4, 8], DType::BF16, &device)?.narrow(0, 1, 3)?;
    // `u32::MAX` is dropped, as -1 is.
    let ids = Tensor::new(&[[1, 1], [0, u32::MAX], [4, 4], [3, 0]], &device)?.narrow(0, 1, 3)?;
    let shares = full(1.0, (3, 2), DType::F32, &device)?;
    let (op, home) = (Permute::new(3, 2, 4, 8), moekit::candle::device(&device)?);
    let (permute, combine) = (home.plan(op)?, home.plan(Combine::new(3, 2, op.capacity(), 8))?);

    let mut rows = full(0.0, (op.capacity(), 8), DType::BF16, &device)?;
    let mut out = full(-1.0, (3, 8), DType::BF16, &device)?;
    let integers = |count: usize, dtype| full(0.0, count, dtype, &device);
    let (mut starts, mut sizes) = (integers(4, DType::I32)?, integers(4, DType::I32)?);
    let (mut offsets, mut slot_rows) = (integers(5, DType::I64)?, integers(6, DType::I32)?);
    let outputs = [&mut rows, &mut starts, &mut sizes, &mut offsets, &mut slot_rows, &mut out];
    with_views([&x, &ids, &shares], outputs, |queue, [x, ids, shares], outputs| {
        let [mut rows, padded_offsets, padded_sizes, offsets, mut slot_rows, out] = outputs;
        let permuted = Permuted {
            rows: rows.view_mut(),
            padded_offsets,
            padded_sizes,
            offsets,
            slot_rows: slot_rows.view_mut(),
        };
        queue.run(&permute, PermuteArgs::new(x, ids, permuted))?;
        queue.run(&combine, CombineArgs::new(rows.view(), slot_rows.view(), shares, out))
    })?;
    assert_eq!(values(&slot_rows)?, [0., -1., -1., -1., 64., 1.]);
    let expected = (8..16).chain([0; 8]).chain((24..32).map(|value| 2 * value));
    assert_eq!(values(&out)?, expected.map(|value| value as f32).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn mx_data_comes_in_candles_types_or_as_bytes() -> Result<()> {
    use moekit::DType::{E2M1, E8M0, F32};
    let device = device()?;
    // Row 1 starts with the codes of 1 and 6, and has the scale 2.
    let mut bytes = [0xFF; 32];
    bytes[16..].fill(0);
    bytes[16] = 0x72;
    let raw = |bytes: &[u8], dtype, width| {
        Tensor::from_raw_buffer(bytes, dtype, &[2, width], &device)?.narrow(0, 1, 1)
    };
    let typed = [raw(&bytes, DType::F4, 32)?, raw(&[0xFF, 128], DType::F8E8M0, 1)?];
    let plain = [raw(&bytes, DType::U8, 16)?, raw(&[0xFF, 128], DType::U8, 1)?];

    let op = MxDequantize::new(E2M1, 1, 32).output(F32);
    let plan = moekit::candle::device(&device)?.plan(op)?;
    for [codes, scales] in [typed, plain] {
        let mut out = full(-1.0, (1, 32), DType::F32, &device)?;
        with_views([&codes, &scales], [&mut out], |queue, [mut codes, mut scales], [out]| {
            if codes.dtype() == moekit::DType::U8 {
                codes = codes.reinterpret(E2M1, &[1, 32])?;
                scales = scales.reinterpret(E8M0, &[1, 1])?;
            }
            queue.run(&plan, MxDequantizeArgs::new(Mx::new(codes, scales, MxLayout::RowMajor), out))
        })?;
        assert_eq!(values(&out)?, [&[2.0, 12.0][..], &[0.0; 30]].concat());
    }
    Ok(())
}

#[test]
fn frozen_tensors_mix_with_lent_ones() -> Result<()> {
    let device = device()?;
    let home = moekit::candle::device(&device)?;
    let stream = home.stream()?;
    let frozen = stream.freeze(stream.upload(&[1f32, 2.0], &[2])?)?;
    let plan =
        home.plan(WriteSlice::new(moekit::DType::F32, &[3], std::slice::from_ref(&(1..3))))?;
    let mut out = full(0.0, 3, DType::F32, &device)?;
    with_views([], [&mut out], |queue, [], [out]| {
        queue.run(&plan, WriteSliceArgs::new(out, frozen.view()))
    })?;
    assert_eq!(values(&out)?, [0.0, 1.0, 2.0]);
    Ok(())
}
