//! `WriteSlice`, against a copy of one element at a time. The whole of the destination's memory is
//! compared, so a write into a gap or outside the window fails too.

use std::ops::Range;

use rand::RngCore;

use super::numbers::rng;
use super::runtime::NO_GRAPHS;
use super::{Case, Outcome, Rig, expect_invalid};
use crate::ops::{WriteSlice, WriteSliceArgs};
use crate::{BackendKind, DType, Tensor, View, ViewMut};

#[expect(clippy::single_range_in_vec_init, reason = "a window of rank 1")]
pub fn cases() -> Vec<Case> {
    use DType::*;
    let append = |dtype, shape: [usize; 3], at: usize| {
        Problem::dense(dtype, &shape, &[at..at + 1, 0..shape[1], 0..shape[2]])
    };
    let rank_8 = [1..3, 0..2, 1..3, 0..2, 1..3, 0..2, 1..3, 0..2];
    let keys = [512, 16, 8, 1];
    let small = [
        ("append_f32", append(F32, [32, 4, 64], 7)),
        ("append_f16", append(F16, [16, 2, 32], 3)),
        ("append_bf16", append(Bf16, [12, 3, 16], 5)),
        ("append_f64", append(F64, [8, 2, 16], 2)),
        ("interior_f32", Problem::dense(F32, &[16, 20], &[4..9, 8..15])),
        ("rank_1_i32", Problem::dense(I32, &[32], &[10..18])),
        ("nibbles", Problem::dense(I4, &[4, 8], &[1..3, 2..6])),
        ("nibbles_wide", Problem::dense(E2M1, &[3, 40, 128], &[1..3, 2..39, 32..96])),
        ("odd_bytes", Problem::dense(U8, &[70, 301], &[3..68, 1..298])),
        ("batch_first", Problem::dense(F16, &[2, 8, 4], &[0..2, 3..4, 0..4])),
        ("long_rows", Problem::dense(Bf16, &[3, 400_000], &[0..3, 8..399_000])),
        ("rank_8", Problem::dense(I16, &[3; 8], &rank_8)),
        ("empty", Problem::dense(F32, &[4, 6], &[4..4, 0..6])),
        ("empty_dest", Problem::dense(F32, &[0, 6], &[0..0, 1..3])),
        ("interleaved_cache", {
            Problem::dense(F16, &[4, 16, 2, 8], &[1..2, 3..4, 0..2, 0..8]).dest_strides(&keys)
        }),
        ("transposed", Problem::dense(F32, &[40, 50], &[1..38, 2..47]).source_strides(&[1, 37])),
        ("broadcast", Problem::dense(I64, &[9, 6], &[2..8, 0..6]).source_strides(&[0, 1])),
        ("every_axis_strided", {
            let strides = [8748, 2916, 972, 324, 108, 36, 12, 2];
            Problem::dense(I16, &[3; 8], &rank_8).dest_strides(&strides)
        }),
    ];
    let case = |(name, problem): (&str, Problem)| {
        Case::small(format!("write_slice::{name}"), move |rig| problem.check(rig))
    };
    let mut cases: Vec<_> = small.into_iter().map(case).collect();
    cases.extend([
        Case::small("write_slice::positions", positions),
        Case::small("write_slice::refusals", refusals),
        Case::small("write_slice::graph_appends", graph_appends)
            .skipped_on(BackendKind::Cpu, NO_GRAPHS),
        Case::model_sized("write_slice::past_4_gib", past_4_gib),
    ]);
    cases
}

/// Strides and offsets count elements.
#[derive(Clone, Debug)]
pub struct Problem {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub window: Vec<Range<usize>>,
    pub dest_strides: Vec<usize>,
    pub source_strides: Vec<usize>,
    /// Where `dest` and `source` start in their buffers.
    pub offsets: [usize; 2],
    /// The axis, the position and its type.
    pub moved: Option<(usize, i64, DType)>,
}

impl Problem {
    pub fn dense(dtype: DType, shape: &[usize], window: &[Range<usize>]) -> Self {
        let row_major = |shape: &[usize]| -> Vec<usize> {
            (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect()
        };
        Self {
            dtype,
            shape: shape.to_vec(),
            window: window.to_vec(),
            dest_strides: row_major(shape),
            source_strides: row_major(&lengths(window)),
            offsets: [0; 2],
            moved: None,
        }
    }

    fn dest_strides(self, strides: &[usize]) -> Self {
        Self { dest_strides: strides.to_vec(), ..self }
    }

    fn source_strides(self, strides: &[usize]) -> Self {
        Self { source_strides: strides.to_vec(), ..self }
    }

    pub fn check(&self, rig: &Rig) -> Outcome {
        let (dtype, slab) = (self.dtype, lengths(&self.window));
        let [dest_offset, source_offset] = self.offsets;
        let before = self.buffer(1, dest_offset, &self.shape, &self.dest_strides);
        let values = self.buffer(2, source_offset, &slab, &self.source_strides);
        let expected = self.oracle(&before, &values);

        let source = rig.stream.upload(&values, &[values.len()])?;
        let mut op = WriteSlice::new(dtype, &self.shape, &self.window);
        let mut position = None;
        if let Some((axis, value, position_dtype)) = self.moved {
            op = op.moving_along(axis);
            position = Some(match position_dtype {
                DType::I64 => rig.stream.upload(&[value], &[])?,
                _ => rig.stream.upload(&[i32::try_from(value)?], &[1])?,
            });
        }
        rig.each_kernel(op, |plan| {
            let mut dest = rig.output(DType::U8, &[before.len()])?;
            rig.stream.write(dest.view_mut(), &before)?;
            let skip = |view: View, offset| view.as_ptr().wrapping_byte_add(self.bytes(offset));
            let (to, from) = (skip(dest.view(), dest_offset), skip(source.view(), source_offset));
            // SAFETY: `buffer` sized both for these strides, and they outlive the read below.
            let mut args = unsafe {
                let (device, to) = (rig.device, to.cast_mut());
                WriteSliceArgs::new(
                    ViewMut::from_raw(device, to, dtype, &self.shape, &self.dest_strides)?,
                    View::from_raw(device, from, dtype, &slab, &self.source_strides)?,
                )
            };
            if let Some(position) = &position {
                args = args.position(position.view());
            }
            rig.run(plan, args)?;
            let got = dest.read_bytes(rig)?;
            let wrong = got.iter().zip(&expected).position(|(got, expected)| got != expected);
            ensure!(wrong.is_none(), "byte {wrong:?} is wrong after {self:?}");
            Ok(())
        })
    }

    fn bytes(&self, elements: usize) -> usize {
        (elements * self.dtype.bits()).div_ceil(8)
    }

    /// Random bytes that cover a strided view.
    fn buffer(&self, seed: u64, offset: usize, shape: &[usize], strides: &[usize]) -> Vec<u8> {
        let reach = shape.iter().zip(strides).map(|(size, stride)| size.saturating_sub(1) * stride);
        let mut bytes = vec![0; self.bytes(offset + reach.sum::<usize>() + 1)];
        rng(seed).fill_bytes(&mut bytes);
        bytes
    }

    fn oracle(&self, before: &[u8], values: &[u8]) -> Vec<u8> {
        let mut after = before.to_vec();
        let mut starts: Vec<_> = self.window.iter().map(|range| range.start).collect();
        if let Some((axis, position, _)) = self.moved {
            let room = (self.shape[axis] - self.window[axis].end) as i64;
            let splits_byte =
                self.dtype.bits() == 4 && axis + 1 == starts.len() && position % 2 != 0;
            if !(0..=room).contains(&position) || splits_byte {
                return after;
            }
            starts[axis] += position as usize;
        }
        let (slab, nibbles) = (lengths(&self.window), self.dtype.bits() / 4);
        for element in 0..slab.iter().product() {
            let ([mut to, mut from], mut rest) = (self.offsets, element);
            for axis in 0..slab.len() {
                to += (starts[axis] + rest % slab[axis]) * self.dest_strides[axis];
                from += rest % slab[axis] * self.source_strides[axis];
                rest /= slab[axis];
            }
            for (to, from) in (to * nibbles..).zip(from * nibbles..).take(nibbles) {
                let nibble = values[from / 2] >> (from % 2 * 4) & 15;
                after[to / 2] = after[to / 2] & 0xF0 >> (to % 2 * 4) | nibble << (to % 2 * 4);
            }
        }
        after
    }
}

fn lengths(window: &[Range<usize>]) -> Vec<usize> {
    window.iter().map(Range::len).collect()
}

/// Every position that fits, and garbage on both sides of them.
fn positions(rig: &Rig) -> Outcome {
    let narrow = (-2..12).chain([i32::MIN, i32::MAX].map(i64::from)).map(|at| (at, DType::I32));
    let wide = [0, 3, 4, -1, 1 << 32, (1 << 32) + 2, 1 << 62, i64::MIN, i64::MAX];
    for (position, dtype) in narrow.chain(wide.map(|at| (at, DType::I64))) {
        for (axis, problem) in [
            (1, Problem::dense(DType::Bf16, &[3, 10, 16], &[0..3, 1..3, 0..16])),
            (0, Problem::dense(DType::F32, &[8, 4], &[0..1, 0..4])),
            (1, Problem::dense(DType::U8, &[2, 32], &[0..2, 0..16])),
            (1, Problem::dense(DType::I4, &[3, 12], &[1..3, 0..4])),
            (0, Problem::dense(DType::E2M1, &[5, 6], &[0..2, 2..6])),
        ] {
            Problem { moved: Some((axis, position, dtype)), ..problem }.check(rig)?;
        }
    }
    Ok(())
}

fn refusals(Rig { device, stream }: &Rig) -> Outcome {
    let plan = |dtype, shape: &[usize], window: &[Range<usize>]| {
        device.plan(WriteSlice::new(dtype, shape, window))
    };
    expect_invalid(plan(DType::F32, &[16, 8], &[14..18, 0..4]), "window", "0..16", "14..18")?;
    let backwards = [Range { start: 3, end: 2 }, 0..4];
    expect_invalid(plan(DType::F32, &[16, 8], &backwards), "window", "axis 0", "3..2")?;
    expect_invalid(plan(DType::I4, &[4, 8], &[1..3, 1..5]), "window", "even", "1..5")?;
    expect_invalid(plan(DType::I4, &[4, 8], &[1..3, 2..5]), "window", "even", "2..5")?;
    expect_invalid(plan(DType::U8, &[4, 8, 2], &[1..3, 2..5]), "window", "3 ranges", "2..5")?;
    expect_invalid(plan(DType::U8, &[], &[]), "dest", "1 to 8 axes", "[]")?;
    expect_invalid(plan(DType::U8, &[1; 9], &[const { 0..1 }; 9]), "dest", "1 to 8 axes", "[1")?;

    let op = WriteSlice::new(DType::I4, &[2, 4], &[0..2, 0..2]);
    expect_invalid(device.plan(op.clone().moving_along(2)), "axis", "rank", "2")?;
    let (fixed, moving) = (device.plan(op.clone())?, device.plan(op.moving_along(1))?);
    let zeros = |dtype, shape: &[usize]| stream.zeros(dtype, shape);
    let (mut dest, source) = (zeros(DType::I4, &[2, 4])?, zeros(DType::I4, &[2, 2])?);
    let mut run = |plan: &crate::Plan<WriteSlice>, source: View, position: Option<Tensor>| {
        let mut args = WriteSliceArgs::new(dest.view_mut(), source);
        if let Some(position) = &position {
            args = args.position(position.view());
        }
        plan.run(stream, args, None)
    };
    let (good, one) = (source.view(), zeros(DType::I32, &[1])?);
    expect_invalid(run(&fixed, good.narrow(0, 0..1)?, None), "source", "[2, 2]", "[1, 2]")?;
    expect_invalid(run(&fixed, good.transpose(0, 1)?, None), "source", "stride 1", "[1, 2]")?;
    expect_invalid(run(&fixed, good, Some(one)), "position", "moves", "I32")?;
    expect_invalid(run(&moving, good, None), "position", "moves", "None")?;
    expect_invalid(run(&moving, good, Some(zeros(DType::F32, &[1])?)), "position", "I64", "F32")?;
    expect_invalid(run(&moving, good, Some(zeros(DType::I32, &[0])?)), "position", "one", "[0]")
}

/// One graph fills a cache, and its replays past the end change nothing.
fn graph_appends(rig @ Rig { device, stream }: &Rig) -> Outcome {
    let (batch, capacity, width) = (3, 5, 8);
    let shape = [batch, capacity, width];
    let op = WriteSlice::new(DType::I32, &shape, &[0..batch, 0..1, 0..width]).moving_along(1);
    let plan = device.plan(op)?;
    let mut cache = rig.output(DType::I32, &shape)?;
    let mut token = stream.zeros(DType::I32, &[batch, 1, width])?;
    let mut position = stream.zeros(DType::I32, &[1])?;
    let graph = stream.capture(|| {
        let args = WriteSliceArgs::new(cache.view_mut(), token.view());
        plan.run(stream, args.position(position.view()), None)
    })?;
    let value = |step: usize, index: usize| (1000 * step + index) as i32;
    for step in 0..capacity + 2 {
        let values: Vec<_> = (0..batch * width).map(|index| value(step, index)).collect();
        stream.write(token.view_mut(), &values)?;
        stream.write(position.view_mut(), &[step as i32])?;
        graph.replay(stream)?;
        for (at, got) in cache.read::<i32>(rig)?.into_iter().enumerate() {
            let (slot, index) = (at / width % capacity, at / width / capacity * width + at % width);
            let expected = if slot <= step { value(slot, index) } else { -1 };
            ensure!(got == expected, "after step {step}, element {at} is {got}, not {expected}");
        }
    }
    Ok(())
}

/// Both the stride and the position reach past 32 bits.
fn past_4_gib(rig @ Rig { device, stream }: &Rig) -> Outcome {
    let (length, width) = ((1 << 32) + 64, 32);
    let op = WriteSlice::new(DType::U8, &[2, length], &[0..2, 0..width]).moving_along(1);
    let values: Vec<u8> = (0..2 * width as u8).collect();
    let (source, start) = (stream.upload(&values, &[2, width])?, length - width);
    let position = stream.upload(&[start as i64], &[1])?;
    let mut dest = rig.output(DType::U8, &[2, length])?;
    let args = WriteSliceArgs::new(dest.view_mut(), source.view()).position(position.view());
    rig.run(&device.plan(op)?, args)?;
    for (row, values) in values.chunks(width).enumerate() {
        let part =
            |range| stream.download::<u8>(dest.view().narrow(0, row..row + 1)?.narrow(1, range)?);
        ensure!(part(start..length)? == values, "the end of row {row} is wrong");
        ensure!(part(0..128)? == [0xFF; 128], "an offset wrapped round into row {row}");
    }
    dest.check_guards(rig)
}
