//! The parameters of `groups.cuh` and `row_runs.cu`.

kernel_params! {
    const GROUPS_RUNS: i32 = 0;
    const GROUPS_SPANS: i32 = 1;
    const GROUPS_PREFIX_SUMS: i32 = 2;
    const GROUPS_MASKED: i32 = 3;

    /// Where a GEMM finds its spans of rows.
    struct GroupTable {
        /// The run list, the first rows, the ends or the counts.
        first: *const i32,
        /// The counts of spans.
        second: *const i32,
        kind: i32,
        groups: i32,
        rows: i32,
        /// Of prefix sums.
        alignment: i32,
    }

    const ROW_RUNS_THREADS: u32 = 1024;

    struct RowRunsParams {
        ids: *const i32,
        /// The number of runs, then a first row and a label for each: at most `1 + 2 * rows` values.
        runs: *mut i32,
        rows: i32,
        groups: i32,
    }
}
