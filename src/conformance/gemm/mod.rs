//! The FP8 GEMMs: awkward small problems on every kernel, and the shapes of real models.

mod invariance;
mod known;
pub mod operands;
pub mod oracle;
mod run;
mod spec;

use std::iter::repeat_n;

use rand::Rng;
pub use run::{Kernels, check};
pub use spec::{Addend, Spec};

use super::numbers::rng;
use super::split::Split;
use super::{Case, Rig};
use crate::ops::GemmLayout::{self, Nn, Nt, Tn, Tt};
use crate::ops::ScaleRecipe;
use crate::{BackendKind, DType, PlanOptions};

pub const NOT_ON_ROCM: &str =
    "gfx1250 has only the forward GEMMs: the layout Nt, with 128x128 scales";

fn where_supported(spec: &Spec, case: Case) -> Case {
    if spec.is_forward() { case } else { case.skipped_on(BackendKind::Rocm, NOT_ON_ROCM) }
}

pub fn cases() -> Vec<Case> {
    let small = [dense(), m_grouped(), k_grouped(), aligned_scales()].into_iter().flatten().map(
        |(name, spec)| {
            let own = spec.clone();
            let run = move |rig: &Rig| check(rig, &own, Kernels::Each);
            where_supported(&spec, Case::small(format!("gemm::{name}"), run))
        },
    );
    let large = |specs: Named, kernels: Kernels| {
        specs.into_iter().map(move |(name, spec)| {
            let (own, kernels) = (spec.clone(), kernels.clone());
            let run = move |rig: &Rig| check(rig, &own, kernels.clone());
            where_supported(&spec, Case::model_sized(format!("gemm::{name}"), run))
        })
    };
    let all = small.chain(known::cases()).chain(invariance::cases());
    let all = all.chain(large(many_waves(), Kernels::Each));
    all.chain(large(models(), Kernels::Chosen(PlanOptions::new()))).collect()
}

type Named = Vec<(String, Spec)>;

fn named<const N: usize>(specs: [(&str, Spec); N]) -> Named {
    specs.into_iter().map(|(name, spec)| (name.to_owned(), spec)).collect()
}

fn dense() -> Named {
    let shapes = [(0, 16, 16), (3, 0, 16), (3, 32, 0), (1, 16, 16), (3, 576, 128), (3, 192, 192)];
    let shapes = shapes.into_iter().chain([
        (3, 2880, 2880),
        (65, 272, 1296),
        (129, 400, 400),
        (400, 528, 272),
    ]);
    let mut specs: Named =
        shapes.map(|(m, n, k)| (format!("dense_{m}x{n}x{k}"), Spec::dense(m, n, k))).collect();
    let ragged = Spec::dense(147, 208, 336);
    for layout in [Nt, Nn, Tn, Tt] {
        for recipe in [ScaleRecipe::RowByTile, ScaleRecipe::RowByRow] {
            let column_major_scales = recipe == ScaleRecipe::RowByRow;
            let spec =
                Spec { layout, recipe, windows: true, column_major_scales, ..ragged.clone() };
            specs.push((format!("dense_windows_{layout:?}_{recipe:?}"), spec));
        }
    }
    for output in [DType::Bf16, DType::F32] {
        for addend in [Addend::None, Addend::InPlace, Addend::Elsewhere] {
            let spec =
                Spec { output, addend, windows: true, column_major_scales: true, ..ragged.clone() };
            specs.push((
                format!("dense_few_rows_{output:?}_plus_{addend:?}"),
                Spec { m: 11, ..spec.clone() },
            ));
            specs.push((format!("dense_{output:?}_plus_{addend:?}"), spec));
        }
    }
    specs.extend(named([
        ("dense_aligned_Tn", Spec { layout: Tn, ..Spec::dense(260, 144, 272) }),
        ("dense_few_rows_Tn", Spec { layout: Tn, ..Spec::dense(9, 144, 272) }),
        ("dense_only_addend", Spec { addend: Addend::Elsewhere, ..Spec::dense(20, 32, 0) }),
        ("dense_one_unit", Spec { max_compute_units: Some(1), ..Spec::dense(300, 400, 144) }),
        ("dense_two_bands", Spec { max_compute_units: Some(8), ..Spec::dense(2300, 336, 144) }),
    ]));
    specs
}

/// Each group's rows, then ids of -1 up to a multiple of `alignment`.
fn padded_ids(counts: &[i32], alignment: usize) -> Vec<i32> {
    let padded = |(group, &count): (usize, &i32)| {
        let count = count as usize;
        repeat_n(group as i32, count).chain(repeat_n(-1, count.next_multiple_of(alignment) - count))
    };
    counts.iter().enumerate().flat_map(padded).collect()
}

fn by_ids(groups: usize, ids: Vec<i32>, n: usize, k: usize) -> Spec {
    let m = ids.len();
    Spec::new(Split::RowIds { groups, ids }, m, n, k)
}

fn masked(counts: Vec<i32>, m: usize, n: usize, k: usize) -> Spec {
    Spec::new(Split::Masked { counts }, m, n, k)
}

fn m_grouped() -> Named {
    let spans = |starts: &[i32], counts: &[i32], m| {
        Spec::new(Split::Spans { starts: starts.to_vec(), counts: counts.to_vec() }, m, 192, 272)
    };
    let sums = |alignment, ends: &[i32], m| {
        Spec::new(Split::PrefixSums { alignment, ends: ends.to_vec() }, m, 144, 256)
    };
    let idle_tiles = [(0, 128), (-1, 128), (1, 128), (-1, 10_240)]
        .into_iter()
        .flat_map(|(id, rows)| repeat_n(id, rows));
    let mut rng = rng(3);
    let garbage = [i32::MIN, -2, -1, 0, 1, 2, 3, i32::MAX];
    let shuffled = (0..300).map(|_| garbage[rng.random_range(0..garbage.len())]).collect();
    let many = (0..70).map(|_| rng.random_range(-5..20)).collect();
    named([
        ("ids_padded_to_64", by_ids(3, padded_ids(&[128, 130, 65], 64), 256, 128)),
        ("ids_padded_to_128", by_ids(4, padded_ids(&[300, 0, 1, 257], 128), 192, 192)),
        ("ids_idle_tiles", by_ids(2, idle_tiles.collect(), 64, 128)),
        ("ids_all_idle", by_ids(2, vec![-1; 500], 64, 128)),
        ("ids_shuffled_garbage", by_ids(3, shuffled, 48, 144)),
        ("ids_no_rows", by_ids(2, vec![], 64, 128)),
        ("ids_no_groups", by_ids(0, vec![0; 5], 64, 128)),
        (
            "ids_Nn_windows",
            Spec {
                layout: Nn,
                windows: true,
                ..by_ids(3, padded_ids(&[5, 140, 64], 16), 208, 272)
            },
        ),
        ("spans_unaligned", spans(&[0, 3, 3, 290], &[3, 0, 281, 17], 310)),
        ("spans_f32", Spec { output: DType::F32, ..spans(&[100, 0], &[33, 64], 140) }),
        (
            "spans_garbage",
            spans(
                &[-5, i32::MAX, i32::MIN, 90, 40, 50],
                &[20, i32::MAX, -1, i32::MAX, 20, 20],
                100,
            ),
        ),
        ("sums_aligned_128", sums(128, &[100, 128, 400, 513], 640)),
        ("sums_unaligned", sums(1, &[0, 7, 7, 200], 200)),
        ("sums_garbage", sums(64, &[i32::MIN, 30, 10, i32::MAX, 150], 200)),
        ("masked_nan_padding", masked(vec![5, 8, 0, 3], 128, 256, 256)),
        ("masked_all_empty", masked(vec![0; 3], 16, 64, 128)),
        (
            "masked_capacity_3",
            Spec { column_major_scales: true, windows: true, ..masked(vec![3, 2], 3, 128, 256) },
        ),
        ("masked_garbage", masked(vec![-1, i32::MAX, i32::MIN, 151], 150, 80, 144)),
        ("masked_70_groups", Spec { max_compute_units: Some(8), ..masked(many, 17, 272, 128) }),
        (
            "masked_wrong_hint",
            Spec { expected_rows: Some(1), ..masked(vec![390, 129], 400, 144, 256) },
        ),
    ])
}

fn by_depth(parts: Vec<i32>, m: usize, n: usize, layout: GemmLayout, addend: Addend) -> Spec {
    let k = parts.iter().map(|&part| part as usize).sum();
    Spec { layout, addend, ..Spec::new(Split::Depth { parts }, m, n, k) }
}

fn k_grouped() -> Named {
    let in_layout = |layout| {
        let garbage = Split::Depth { parts: vec![-128, 130, i32::MIN, 5, i32::MAX, 128] };
        let specs = named([
            (
                "empty_groups",
                by_depth(vec![0, 128, 0, 256, 0], 128, 128, layout, Addend::Elsewhere),
            ),
            ("all_empty", by_depth(vec![0, 0], 128, 128, layout, Addend::Elsewhere)),
            ("no_addend", by_depth(vec![384, 0, 128], 150, 208, layout, Addend::None)),
            ("128_groups", by_depth(vec![128; 128], 40, 48, layout, Addend::InPlace)),
            (
                "windows",
                Spec {
                    windows: true,
                    ..by_depth(vec![256, 128], 275, 80, layout, Addend::InPlace)
                },
            ),
            (
                "bf16",
                Spec {
                    output: DType::Bf16,
                    ..by_depth(vec![128, 256], 33, 64, layout, Addend::InPlace)
                },
            ),
            ("garbage", Spec { layout, ..Spec::new(garbage, 19, 32, 512) }),
        ]);
        specs.into_iter().map(move |(name, spec)| (format!("k_grouped_{layout:?}_{name}"), spec))
    };
    [Nt, Tn].into_iter().flat_map(in_layout).collect()
}

/// Column-major scales whose columns are aligned to 16 bytes, which a GPU loads in another way.
fn aligned_scales() -> Named {
    let spans = Split::Spans { starts: vec![1, 6, 139], counts: vec![3, 131, 65] };
    let by_rows = |output, addend| {
        let spec = Spec::dense(148, 400, 400);
        Spec { recipe: ScaleRecipe::RowByRow, output, addend, ..spec }
    };
    let specs = [
        ("dense", Spec::dense(196, 272, 1296)),
        ("dense_4_rows", Spec::dense(4, 48, 272)),
        ("by_rows", by_rows(DType::Bf16, Addend::None)),
        ("by_rows_plus_bf16", by_rows(DType::Bf16, Addend::Elsewhere)),
        ("by_rows_accumulating", by_rows(DType::F32, Addend::InPlace)),
        ("spans", Spec::new(spans, 204, 144, 400)),
        ("masked", masked(vec![132, 0, 5, 64], 132, 272, 272)),
        ("k_grouped", by_depth(vec![384, 0, 128], 60, 272, Nt, Addend::InPlace)),
    ];
    let aligned = |(name, spec)| {
        (format!("aligned_scales_{name}"), Spec { column_major_scales: true, ..spec })
    };
    specs.map(aligned).into()
}

/// Counts within 30% of `mean`.
fn jitter(groups: usize, mean: usize) -> Vec<i32> {
    let mut rng = rng(mean as u64);
    (0..groups).map(|_| (mean as f64 * rng.random_range(0.7..1.3)) as i32).collect()
}

/// Several tiles for every multiprocessor, so that each kernel's rings wrap around under load.
fn many_waves() -> Named {
    let aligned = |spec| Spec { column_major_scales: true, ..spec };
    named([
        ("waves_dense", Spec::dense(4400, 2880, 1168)),
        ("waves_aligned_scales", aligned(Spec::dense(4400, 2880, 1168))),
        (
            "waves_k_grouped_aligned_scales",
            aligned(by_depth(vec![1280, 0, 256], 2048, 2048, Nt, Addend::InPlace)),
        ),
        ("waves_ids", by_ids(9, padded_ids(&jitter(9, 600), 64), 2112, 384)),
        ("waves_masked", masked(jitter(40, 100), 130, 2880, 640)),
        (
            "waves_k_grouped",
            by_depth(vec![256, 128, 0, 128, 1280], 2048, 2048, Nt, Addend::InPlace),
        ),
    ])
}

/// DeepSeek's layers: `(m, n, k)` of dense ones, and `(groups, mean rows, n, k)` of experts.
const FORWARD: [(usize, usize, usize); 5] =
    [(1, 2112, 7168), (128, 576, 7168), (4096, 4096, 7168), (4096, 7168, 2048), (128, 7168, 16384)];
const CONTIGUOUS: [Experts; 3] =
    [(4, 8192, 6144, 7168), (8, 4096, 7168, 3072), (4, 8192, 4096, 4096)];
const MASKED: [Experts; 3] = [(6, 1024, 6144, 7168), (32, 192, 7168, 3072), (32, 50, 4096, 4096)];

type Experts = (usize, usize, usize, usize);

fn dense_model((m, n, k): (usize, usize, usize)) -> (String, Spec) {
    (format!("dense_{m}x{n}x{k}"), Spec::dense(m, n, k))
}

fn contiguous_model((groups, mean, n, k): Experts, layout: GemmLayout) -> (String, Spec) {
    let spec = Spec { layout, ..by_ids(groups, padded_ids(&jitter(groups, mean), 128), n, k) };
    (format!("contiguous_{layout:?}_{groups}x{mean}x{n}x{k}"), spec)
}

/// The forward pass, whose weights may be FP4 too.
pub fn forward_models() -> Named {
    let masked = MASKED.map(|(groups, mean, n, k)| {
        let spec = Spec { expected_rows: Some(mean), ..masked(jitter(groups, mean), 4096, n, k) };
        (format!("masked_{groups}x{mean}x{n}x{k}"), spec)
    });
    let contiguous = CONTIGUOUS.map(|shape| contiguous_model(shape, Nt));
    FORWARD.map(dense_model).into_iter().chain(contiguous).chain(masked).collect()
}

/// Forward and backward.
fn models() -> Named {
    let mut specs = forward_models();
    specs.extend([(4096, 7168, 2112), (2112, 4096, 7168), (524_416, 4096, 128)].map(dense_model));
    let (recipe, output, addend) = (ScaleRecipe::RowByRow, DType::F32, Addend::InPlace);
    specs.push((
        "wgrad_2112x4096x7168".into(),
        Spec { recipe, output, addend, ..Spec::dense(2112, 4096, 7168) },
    ));
    specs.push((
        "dgrad_Nn_4096x7168x2112".into(),
        Spec { layout: Nn, ..Spec::dense(4096, 7168, 2112) },
    ));
    for layout in [Nn, Tn, Tt] {
        specs.push((
            format!("dense_{layout:?}_128x4096x7168"),
            Spec { layout, ..Spec::dense(128, 4096, 7168) },
        ));
    }
    specs.extend(CONTIGUOUS[..2].iter().map(|&shape| contiguous_model(shape, Nn)));
    for layout in [Nt, Tn] {
        for (groups, mean, empty) in
            [(4, 8192, None), (8, 4096, None), (16, 2048, None), (4, 8192, Some(2))]
        {
            let mut parts: Vec<_> =
                jitter(groups, mean).iter().map(|part| (part + 127) / 128 * 128).collect();
            empty.into_iter().for_each(|group| parts[group] = 0);
            let name = format!(
                "k_grouped_{layout:?}_{groups}x4096x7168x{mean}{}",
                empty.map_or("", |_| "_one_empty")
            );
            specs.push((name, by_depth(parts, 4096, 7168, layout, Addend::InPlace)));
        }
    }
    specs
}
