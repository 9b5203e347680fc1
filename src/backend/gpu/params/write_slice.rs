//! The parameters of `write_slice.cu`.

kernel_params! {
    const WRITE_SLICE_THREADS: u32 = 256;
    /// The units that one thread copies, all loaded before the first is stored.
    const WRITE_SLICE_PARTS: u32 = 8;

    /// Sizes count units and strides bytes. Axes are listed innermost first.
    ///
    /// One axis is cut into `WRITE_SLICE_PARTS` parts, and `sizes` has the length of a part. A thread
    /// finds its place in the first part, and copies the unit at that place in each of them.
    struct WriteSliceParams {
        to: *mut u8,
        from: *const u8,
        /// Null if the window does not move.
        position: *const std::ffi::c_void,
        last_position: u64,
        position_step: u64,
        position_shift: u32,
        position_bytes: u32,
        /// The product of `sizes`.
        places: u64,
        rank: i32,
        cut_axis: i32,
        /// The whole length of that axis, the length of a part, and the distances between parts.
        cut_size: u64,
        part_size: u64,
        part_to: u64,
        part_from: u64,
        sizes: [u64; 8],
        to_strides: [u64; 8],
        from_strides: [u64; 8],
    }
}
