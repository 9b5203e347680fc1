//! The parameters of `mx_gemm.cuh`. The build script compiles this file too.

use std::ffi::c_void;

kernel_params! {
    const MX_GEMM_THREADS: u32 = 128;

    /// The `group_kind` of a GEMM with no groups.
    const MX_GEMM_DENSE: i32 = -1;

    // The bits of `shuffled`.
    const MX_GEMM_A_CODES: u32 = 1;
    const MX_GEMM_A_SCALES: u32 = 2;

    /// Only scalars are preloaded into registers, and only the first few of them. So the
    /// fields of a `GroupTable` are spelled out, and what only masked GEMMs need comes last.
    struct MxGemmParams {
        a: *const u8,
        a_scales: *const u8,
        b: *const u8,
        b_scales: *const u8,
        d: *mut c_void,
        group_first: *const i32,
        group_second: *const i32,
        group_kind: i32,
        group_alignment: i32,
        groups: i32,
        m: i32,
        n: u32,
        k: u32,
        shuffled: u32,
        workgroups: u32,
        /// Strides count elements. Those of groups are 0 unless each has its own `a` and `d`.
        a_row_stride: u64,
        a_scales_row_stride: u64,
        d_row_stride: u64,
        a_group_stride: u64,
        a_scales_group_stride: u64,
        d_group_stride: u64,
    }
}
