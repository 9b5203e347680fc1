//! Random shapes, types and routing for the layer and its ops.

use moekit::DType;
use moekit::conformance::placed::{FLOATS, Integers, Margins, Rows};
use moekit::conformance::{Case, Rig, combine, layer, permute, quantize, router, swiglu};
use moekit::ops::{Routing, WeightFormat};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::property;

pub fn cases() -> Vec<Case> {
    let layer_in = |format| {
        let check = move |rig: &Rig, spec: layer::Spec| {
            let spec = spec.in_format(format);
            layer::check(rig, &spec)?;
            // Exact layers are built for the activations that fused kernels know.
            let is_fused = swiglu::ACTIVATIONS[..4].contains(&spec.activation);
            if is_fused { layer::exact::check(rig, &spec) } else { Ok(()) }
        };
        layer::with_weights(format, property("layer", 16, layers, check))
    };
    let mut cases = vec![
        property("quantize", 24, quantizes, |rig, spec| quantize::check_random(rig, &spec)),
        property("swiglu", 32, swiglus, |rig, spec| swiglu::check_random(rig, &spec)),
        property("permute", 32, permutes, |rig, spec| permute::check(rig, &spec).map(drop)),
        property("combine", 32, combines, |rig, spec| combine::check(rig, &spec)),
        property("router", 24, || routers(width(300)), |rig, spec| router::check(rig, &spec)),
    ];
    cases.extend(WeightFormat::all().map(layer_in));
    cases
}

/// Mostly of whole packs, which have kernels of their own.
fn width(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![2 => (0..most / 8).prop_map(|packs| 8 * packs), 1 => 0..most]
}

/// Mostly in `0..bound`, and otherwise anything.
fn integers(len: usize, bound: usize) -> impl Strategy<Value = Integers> {
    let near = move || -1..=bound as i32;
    prop_oneof![
        vec(prop_oneof![15 => near(), 1 => any::<i32>()], len).prop_map(Integers::i32),
        vec(prop_oneof![15 => near().prop_map(i64::from), 1 => any::<i64>()], len)
            .prop_map(Integers::i64),
    ]
}

fn rows(most_rows: usize) -> impl Strategy<Value = Rows> {
    (option::of(0..4usize), 0..most_rows, width(280)).prop_flat_map(|(matrices, rows, columns)| {
        let counts = option::of(integers(matrices.unwrap_or(1), rows));
        counts.prop_map(move |counts| Rows { matrices, rows, columns, counts })
    })
}

fn floats() -> impl Strategy<Value = DType> {
    select(&FLOATS)
}

fn margins() -> impl Strategy<Value = Margins> {
    select(&Margins::ALL)
}

prop_compose! {
    fn quantizes()(
        rows in rows(150), block in select(&quantize::BLOCKS), dtype in floats(),
        scales in select(&quantize::SCALES), margins in margins(), column_major_scales in any::<bool>(),
    ) -> quantize::Spec {
        quantize::Spec { rows, block, dtype, scales, margins, column_major_scales }
    }
}

prop_compose! {
    fn swiglus()(
        rows in rows(20), dtype in floats(), activation in select(&swiglu::ACTIVATIONS),
        layout in select(&swiglu::LAYOUTS), margins in margins(),
        biases in prop_oneof![
            Just(swiglu::Biases::None),
            floats().prop_map(swiglu::Biases::ByMatrix),
            floats().prop_map(swiglu::Biases::ByRow),
        ],
    ) -> swiglu::Spec {
        swiglu::Spec { rows, dtype, activation, layout, biases, margins }
    }
}

prop_compose! {
    fn permutes()(tokens in 0..500usize, top_k in 0..9usize, experts in 0..40usize)(
        ids in integers(tokens * top_k, experts), sizes in Just([tokens, top_k, experts]),
        hidden in width(32), dtype in floats(), block_m in option::of(1..70usize),
        first_expert in 0..2usize, margins in margins(),
    ) -> permute::Spec {
        let [tokens, top_k, experts] = sizes;
        permute::Spec { tokens, top_k, experts, hidden, ids, dtype, block_m, first_expert, margins }
    }
}

prop_compose! {
    fn combines()(
        sizes in (0..12usize, 0..11usize, 0..30usize, width(700)), dtype in floats(),
        output in floats(), bias in option::of(floats()), addend in any::<bool>(), margins in margins(),
    ) -> combine::Spec {
        combine::Spec { dtype, output, bias, addend, margins, ..combine::Spec::new(sizes.into()) }
    }
}

prop_compose! {
    fn routings()(groups in 1..5usize)(
        groups in Just(groups), kept in 1..=groups, scoring in select(&router::SCORINGS),
        renormalize in any::<bool>(), scale in 0.5..3f32,
    ) -> Routing {
        Routing::new(scoring).groups(groups, kept).renormalize(renormalize).scale(scale)
    }
}

fn routers(hidden: impl Strategy<Value = usize>) -> impl Strategy<Value = router::Spec> {
    let sizes = (routings(), 0..40usize, 1..9usize, 1..12usize, hidden);
    sizes.prop_flat_map(|(routing, tokens, top_k, group, hidden)| {
        let (top_k, experts) = (top_k.min(group * routing.kept_groups), group * routing.groups);
        let given = option::weighted(0.3, integers(tokens * top_k, experts));
        let mostly_bf16 = || prop_oneof![Just(DType::Bf16), floats()];
        let biases = (option::of(floats()), option::of(floats()));
        (mostly_bf16(), mostly_bf16(), biases, given, margins()).prop_map(
            move |(dtype, weight_type, (logit_bias, correction), given_ids, margins)| {
                let sized = router::Spec::new([tokens, top_k, experts, hidden]);
                router::Spec {
                    routing,
                    dtype,
                    weight_type,
                    logit_bias,
                    correction,
                    given_ids,
                    margins,
                    ..sized
                }
            },
        )
    })
}

prop_compose! {
    fn layers()(
        router in routers((2..12usize).prop_map(|n| 16 * n)), intermediate in 2..11usize,
        given_weights in any::<bool>(), activation in select(&swiglu::ACTIVATIONS),
        input_scales in select(&quantize::SCALES), shared in option::of(2..9usize),
        biases in option::of(floats()),
    ) -> layer::Spec {
        let (shared, sized) = (shared.map(|n| 16 * n), layer::Spec::new(router, 16 * intermediate));
        layer::Spec { given_weights, activation, input_scales, shared, biases, ..sized }
    }
}
