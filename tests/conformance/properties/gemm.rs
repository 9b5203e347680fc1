//! Random shapes, layouts and routing for the FP8 GEMMs.

use moekit::conformance::gemm::{Addend, Kernels, NOT_ON_ROCM, Spec, check};
use moekit::conformance::indices::wild;
use moekit::conformance::numbers::rng;
use moekit::conformance::split::Split;
use moekit::conformance::{Case, Outcome, Rig};
use moekit::ops::{GemmLayout, ScaleRecipe};
use moekit::{BackendKind, DType};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::mx::routing;
use super::property;

pub fn cases() -> Vec<Case> {
    vec![
        property("gemm_dense", 24, dense, run),
        property("gemm_m_grouped", 32, m_grouped, run),
        property("gemm_k_grouped", 12, k_grouped, run).skipped_on(BackendKind::Rocm, NOT_ON_ROCM),
        property("gemm_garbage", 32, garbage, run),
    ]
}

/// gfx1250 gets the forward form of each problem that has one.
fn run(rig: &Rig, mut spec: Spec) -> Outcome {
    if rig.device.id().backend == BackendKind::Rocm {
        if matches!(spec.split, Split::Depth { .. }) {
            return Ok(());
        }
        (spec.layout, spec.recipe) = (GemmLayout::Nt, ScaleRecipe::RowByTile);
    }
    check(rig, &spec, Kernels::Each)
}

/// The sizes and choices that every form has.
fn common(layouts: &'static [GemmLayout]) -> impl Strategy<Value = Spec> {
    let sizes = (1..330usize, 1..22usize, 1..30usize);
    let choices = (select(layouts), select(&[DType::Bf16, DType::F32][..]), any::<[bool; 2]>());
    (sizes, choices, proptest::option::of(1..9usize)).prop_map(
        |((m, n, k), (layout, output, [windows, column_major_scales]), max_compute_units)| Spec {
            layout,
            output,
            windows,
            column_major_scales,
            max_compute_units,
            ..Spec::dense(m, 16 * n, 16 * k)
        },
    )
}

fn addends() -> impl Strategy<Value = Addend> {
    select(&[Addend::None, Addend::InPlace, Addend::Elsewhere][..])
}

fn dense() -> impl Strategy<Value = Spec> {
    let layouts = &[GemmLayout::Nt, GemmLayout::Nn, GemmLayout::Tn, GemmLayout::Tt];
    let recipes = select(&[ScaleRecipe::RowByTile, ScaleRecipe::RowByRow][..]);
    (common(layouts), recipes, addends()).prop_map(|(spec, recipe, addend)| Spec {
        recipe,
        addend,
        ..spec
    })
}

fn m_grouped() -> impl Strategy<Value = Spec> {
    let sizes = vec(prop_oneof![Just(0), 0..20, 0..200], 1..6);
    let form = (0..4, select(&[1usize, 64, 128][..]));
    (common(&[GemmLayout::Nt, GemmLayout::Nn]), sizes, form).prop_map(
        |(spec, counts, (form, alignment))| {
            let (mut starts, mut ids) = (Vec::new(), Vec::new());
            for (group, &count) in counts.iter().enumerate() {
                starts.push(ids.len() as i32);
                ids.extend(std::iter::repeat_n(group as i32, count as usize));
                ids.resize(ids.len().next_multiple_of(alignment), -1);
            }
            let ends = starts.iter().zip(&counts).map(|(start, count)| start + count).collect();
            // Except with ids, the rows that exist are independent of the rows that are asked for.
            let (m, split) = match form {
                0 => (ids.len(), Split::RowIds { groups: counts.len(), ids }),
                1 => (spec.m, Split::Spans { starts, counts }),
                2 => (spec.m, Split::PrefixSums { alignment, ends }),
                _ => (spec.m, Split::Masked { counts }),
            };
            Spec { m, split, ..spec }
        },
    )
}

/// Groups that overlap, leave the matrix or run backwards.
fn garbage() -> impl Strategy<Value = Spec> {
    let by_rows = common(&[GemmLayout::Nt, GemmLayout::Nn]).prop_flat_map(|spec| {
        routing(spec.m).prop_map(move |split| Spec { split, ..spec.clone() })
    });
    let parts = vec(any::<u64>().prop_map(|seed| wild(&mut rng(seed))), 1..5);
    let by_depth = (k_grouped(), parts)
        .prop_map(|(spec, parts)| Spec { split: Split::Depth { parts }, ..spec });
    prop_oneof![by_rows, by_depth]
}

fn k_grouped() -> impl Strategy<Value = Spec> {
    (common(&[GemmLayout::Nt, GemmLayout::Tn]), vec(0..3, 1..5), addends()).prop_map(
        |(spec, blocks, addend)| {
            let parts: Vec<i32> = blocks.iter().map(|blocks| 128 * blocks).collect();
            let k = parts.iter().sum::<i32>() as usize;
            Spec { k, split: Split::Depth { parts }, recipe: ScaleRecipe::RowByRow, addend, ..spec }
        },
    )
}
