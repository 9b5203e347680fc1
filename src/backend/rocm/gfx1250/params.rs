//! The parameters of `gemm.cuh`. The build script compiles this file too. Strides are in bytes.

use super::Matrices;

kernel_params! {
    const GEMM_THREADS: u32 = 128;

    /// The `group_kind` of a GEMM with no groups.
    const GEMM_DENSE: i32 = -1;

    // The bits of `flags`. The first two are about `a`.
    const GEMM_SHUFFLED_CODES: u32 = 1;
    const GEMM_SHUFFLED_SCALES: u32 = 2;
    const GEMM_F32_OUTPUT: u32 = 4;

    struct WeightStrides {
        group: u64,
        /// Between the sets of rows that the layout keeps together, like `scales_rows`.
        rows: u64,
        scales_group: u64,
        scales_rows: u64,
        /// Between the scales of two steps along `k`.
        scales_step: u64,
    }

    /// What only a gated GEMM reads. Its `b` is the gate, and its `d` the codes of the activations.
    struct Gating {
        up: *const u8,
        up_scales: *const u8,
        up_strides: WeightStrides,
        gate_bias: Matrices,
        up_bias: Matrices,
        d_scales: *mut u8,
        d_scales_row_stride: u64,
        /// Each row's slot, or null if the rows are the tokens themselves.
        row_slots: *const i32,
        top_k: u32,
        tokens: u32,
        limit: f32,
        alpha: f32,
        up_offset: f32,
        /// For MX, `mx_block::scale_offset`. For block FP8, whether scales are powers of two.
        scale_rule: u32,
    }

    /// Only scalars are preloaded into registers, and only the first few of them. So the fields of
    /// a `GroupTable` are spelled out, and what the scheduler needs comes first.
    struct GemmParams {
        a: *const u8,
        a_scales: *const u8,
        b: *const u8,
        b_scales: *const u8,
        d: *mut u8,
        group_first: *const i32,
        group_second: *const i32,
        group_kind: i32,
        group_alignment: i32,
        groups: i32,
        m: i32,
        n: u32,
        k: u32,
        flags: u32,
        workgroups: u32,
        a_row_stride: u64,
        a_scales_row_stride: u64,
        d_row_stride: u64,
        a_scales_step: u64,
        /// These three are 0 unless each group has its own `a` and `d`.
        a_group_stride: u64,
        a_scales_group_stride: u64,
        d_group_stride: u64,
        b_strides: WeightStrides,
        /// A dense block-FP8 GEMM's addend, or null.
        c: *const u8,
        c_row_stride: u64,
        gating: Gating,
    }
}
