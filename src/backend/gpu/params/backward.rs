//! The parameters of `backward_*.cu`. The steps in `ops::backward::steps` say what each field means.

use super::mx_convert::MxPlane;
use super::rows::{Integers, Matrices};

kernel_params! {
    /// The rows and columns of a scale block, which a thread block takes.
    const SQUARE: i32 = 128;
    /// The columns of a sum of rows that a wave takes.
    const SUM_COLUMNS: i32 = 512;

    const CODES_E4M3: i32 = 0;
    const CODES_E2M1: i32 = 1;
    const CODES_I4: i32 = 2;
    const CODES_BF16: i32 = 3;

    /// The kinds of scales that are none of the float kinds.
    const SCALES_E4M3: i32 = -1;
    const SCALES_E8M0: i32 = -2;

    const DERIVE_COEFFICIENTS: i32 = 0;
    const DERIVE_REGLU: i32 = 1;
    const DERIVE_GEGLU: i32 = 2;
    const DERIVE_SITU: i32 = 3;
    const DERIVE_CLAMPED_SILU: i32 = 4;

    struct SlotOrder {
        slot_rows: *const i32,
        row_slots: *const i32,
        row_experts: *const i32,
        first_rows: *const i32,
        row_counts: *const i32,
        top_k: i32,
        slots: i32,
        rows: i32,
        experts: i32,
    }

    struct SortedFloats {
        order: SlotOrder,
        floats: Matrices,
        /// Null if there are none, as in every struct here.
        weights: *const f32,
        by_token: i32,
        columns: i32,
    }

    struct Fp8Matrices {
        codes: Matrices,
        scales: *mut f32,
        scale_strides: [i64; 3],
        /// Of the codes.
        columns: i32,
    }

    struct GatherParams {
        source: SortedFloats,
        floats: Matrices,
        rows: Fp8Matrices,
        columns: Fp8Matrices,
        power_of_two: i32,
    }

    struct TransposeWeightParams {
        /// Block FP8, which keeps its scales. For other formats, this is null and the next seven count.
        fp8: Fp8Matrices,
        codes: MxPlane,
        scales: MxPlane,
        zero_points: MxPlane,
        tensor_scales: *const f32,
        code_kind: i32,
        scale_kind: i32,
        /// The logarithm of the codes that share a scale.
        group_shift: i32,
        experts: i32,
        outputs: i32,
        inputs: i32,
        out: Fp8Matrices,
    }

    struct ActivationGradientParams {
        order: SlotOrder,
        gate_up: Matrices,
        incoming: Matrices,
        gate_bias: Matrices,
        up_bias: Matrices,
        weights: *const f32,
        weights_gradient: *mut f32,
        ones: *mut f32,
        width: i32,
        keeps_activations: i32,
        formula: i32,
        numbers: [f32; 3],
    }

    struct SlotProductsParams {
        order: SlotOrder,
        tokens: Matrices,
        others: Matrices,
        out: *mut f32,
        width: i32,
        by_expert: i32,
    }

    struct SumRowsParams {
        /// For a product, only its floats and its columns count.
        source: SortedFloats,
        factors: *const f32,
        factor_strides: [i64; 2],
        out: Matrices,
        sums: i32,
        /// Of a product, or else -1.
        terms: i32,
        accumulates: i32,
    }

    struct EveryIdParams {
        out: *mut i32,
        runs: i32,
        tokens: i32,
        length: i32,
    }

    struct LogitsGradientParams {
        ids: Integers,
        scores: *const f32,
        weights_gradient: *const f32,
        all_scores: *const f32,
        out: *mut f32,
        tokens: i32,
        top_k: i32,
        experts: i32,
        /// Of the runs of `all_scores`.
        length: i32,
        scoring: i32,
        renormalize: i32,
        scale: f32,
        epsilon: f32,
    }
}
