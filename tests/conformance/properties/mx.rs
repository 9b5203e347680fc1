//! Random shapes and routing for the MX ops.

use moekit::BackendKind;
use moekit::conformance::Case;
use moekit::conformance::gemm::Spec;
use moekit::conformance::mx::gemm::{A_LAYOUTS, check_random};
use moekit::conformance::mx::{BLOCK, FORMATS, Shape, convert, fp8_fp4};
use moekit::conformance::placed::FLOATS;
use moekit::conformance::split::Split;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::property;

pub fn cases() -> Vec<Case> {
    let conversions = || {
        let shape = (proptest::option::of(0..3usize), 0..40usize, 0..40usize)
            .prop_map(|(matrices, rows, blocks)| Shape { matrices, rows, k: blocks * BLOCK });
        (select(&FLOATS), select(&FORMATS), shape, select(&convert::RULES))
    };
    let gemms = || {
        let rows = (0..90usize).prop_flat_map(|m| (Just(m), routing(m)));
        (select(&FORMATS), select(&A_LAYOUTS), rows, 1..20usize, 1..4usize)
    };
    let mixed =
        || {
            let rows = (0..200usize).prop_flat_map(|m| (Just(m), routing(m)));
            let problems = (rows, 0..20usize, 1..6usize, any::<[bool; 2]>());
            let specs = problems.prop_map(|((m, split), n, k, [windows, column_major_scales])| {
                Spec { windows, column_major_scales, ..Spec::new(split, m, 16 * n, 128 * k) }
            });
            (specs, select(&fp8_fp4::B_LAYOUTS))
        };
    vec![
        property("fp8_fp4_gemm", 32, mixed, |rig, (spec, layout)| {
            fp8_fp4::check_random(rig, &spec, layout)
        })
        .skipped_on(BackendKind::Rocm, fp8_fp4::NOT_ON_ROCM),
        property("mx_convert", 6, conversions, |rig, (floats, codes, shape, rule)| {
            convert::round_trip(rig, floats, codes, shape, rule)
        }),
        property("mx_gemm", 24, gemms, |rig, (weights, a, (m, routing), n, k)| {
            check_random(rig, weights, a, &routing, [m, 16 * n, 128 * k])
        }),
    ]
}

pub fn routing(m: usize) -> impl Strategy<Value = Split> {
    let row = || prop_oneof![9 => -2..m as i32 + 3, 1 => any::<i32>()];
    let runs =
        vec(-1..4, m.div_ceil(11)).prop_map(move |ids| (0..m).map(|row| ids[row / 11]).collect());
    prop_oneof![
        Just(Split::Dense),
        runs.prop_map(|ids| Split::RowIds { groups: 3, ids }),
        vec((row(), row()), 0..4).prop_map(Split::spans),
        (1..20usize, vec(row(), 0..4))
            .prop_map(|(alignment, ends)| Split::PrefixSums { alignment, ends }),
        vec(row(), 0..4).prop_map(|counts| Split::Masked { counts }),
    ]
}
