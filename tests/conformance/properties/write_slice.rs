//! Random windows of random strided views.

use moekit::DType;
use moekit::conformance::Case;
use moekit::conformance::write_slice::Problem;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::property;

pub fn cases() -> Vec<Case> {
    vec![property("write_slice", 300, problems, |rig, problem| problem.check(rig))]
}

/// One axis: the indices before, in and after the window, and for `dest` and `source` a gap after
/// each index and a key that orders the axes in memory.
type Axis = ([usize; 3], [usize; 2], [u8; 2]);

fn problems() -> impl Strategy<Value = Problem> {
    // Mostly nothing, so that axes often merge and wide units come up.
    let rarely = || prop_oneof![4 => Just(0usize), 1 => 1..3usize];
    let axes = (1..=8usize).prop_flat_map(move |rank| {
        let longest: usize = [600, 70, 18, 8, 5, 4, 3, 2][rank - 1];
        let order = || prop_oneof![4 => Just(0u8), 1 => any::<u8>()];
        let extents = (rarely(), 1..=longest, rarely()).prop_map(<[usize; 3]>::from);
        vec((extents, [rarely(), rarely()], [order(), order()]), rank)
    });
    let dtype = select(vec![DType::I4, DType::U8, DType::Bf16, DType::F32, DType::I64]);
    let moved = proptest::option::of((0..8usize, -1..4i64, select(vec![DType::I32, DType::I64])));
    (dtype, axes, [rarely(), rarely()], moved).prop_map(|(dtype, mut axes, offsets, moved)| {
        let rank = axes.len();
        let per_byte = if dtype == DType::I4 { 2 } else { 1 };
        if per_byte == 2 {
            axes[rank - 1] = (axes[rank - 1].0.map(|extent| 2 * extent), [0; 2], [0; 2]);
        }
        let shape: Vec<usize> = axes.iter().map(|(extents, ..)| extents.iter().sum()).collect();
        let slab: Vec<usize> = axes.iter().map(|(extents, ..)| extents[1]).collect();
        let window: Vec<_> = axes.iter().map(|&([start, len, _], ..)| start..start + len).collect();
        Problem {
            dest_strides: strides(&axes, 0, &shape, per_byte),
            source_strides: strides(&axes, 1, &slab, per_byte),
            offsets: offsets.map(|offset| offset * per_byte),
            moved: moved.map(|(axis, position, dtype)| (axis % rank, position, dtype)),
            ..Problem::dense(dtype, &shape, &window)
        }
    })
}

fn strides(axes: &[Axis], side: usize, shape: &[usize], gap_unit: usize) -> Vec<usize> {
    let mut inner_first: Vec<usize> = (0..axes.len()).rev().collect();
    inner_first.sort_by_key(|&axis| axes[axis].2[side]);
    let (mut strides, mut extent) = (vec![0; axes.len()], 1);
    for axis in inner_first {
        strides[axis] = extent + axes[axis].1[side] * gap_unit;
        extent = strides[axis] * shape[axis];
    }
    strides
}
