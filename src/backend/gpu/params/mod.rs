//! The parameters of the portable kernels. Each file becomes the C++ header `params/<name>.h`. The
//! build script compiles them too, so they may use nothing of the crate but each other.

param_files! {
    backward,
    combine,
    dispatch,
    groups,
    layer_inputs,
    mx_convert,
    permute,
    quantize,
    router,
    rows,
    swiglu,
    write_slice,
}
