//! What every GPU backend shares: one launch layer, and the kernels of `kernels-portable`.

/// Declares kernel parameter structs and constants. The build script has a macro of the same name,
/// which reads the same files and writes the C++ side.
macro_rules! kernel_params {
    () => {};
    ($(#[$meta:meta])* const $name:ident: $ty:ty = $value:expr; $($rest:tt)*) => {
        $(#[$meta])* pub(crate) const $name: $ty = $value;
        kernel_params!($($rest)*);
    };
    (
        $(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $ty:ty,)* }
        $($rest:tt)*
    ) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        $(#[$meta])* pub(crate) struct $name { $($(#[$doc])* pub $field: $ty,)* }
        kernel_params!($($rest)*);
    };
}

/// Declares one module for each file of parameters. The build script has its own version of this too.
macro_rules! param_files {
    ($($name:ident),* $(,)?) => { $(pub(crate) mod $name;)* };
}

pub mod backward;
mod combine;
mod dispatch;
pub(super) mod groups;
mod launch;
mod layer_inputs;
mod mx_convert;
pub(super) mod params;
mod permute;
mod quantize;
pub(super) mod router;
pub(super) mod rows;
pub(super) mod sort;
mod swiglu;
mod write_slice;

use std::sync::Arc;

pub(super) use launch::{CodeObject, Entry, GpuDriver, Launch, Modules};

use super::Registry;

/// Adds the planners of the portable kernels.
pub(super) fn register(driver: &Arc<dyn GpuDriver>, kernels: &mut Registry) {
    backward::register(driver, kernels);
    kernels.add_with(driver, combine::plan);
    kernels.add_with(driver, dispatch::plan);
    kernels.add_with(driver, layer_inputs::plan_copy);
    kernels.add_with(driver, layer_inputs::plan_routes);
    kernels.add_with(driver, mx_convert::plan_dequantize);
    kernels.add_with(driver, mx_convert::plan_quantize);
    kernels.add_with(driver, mx_convert::plan_shuffle);
    kernels.add_with(driver, permute::plan);
    kernels.add_with(driver, quantize::plan_dequantize);
    kernels.add_with(driver, quantize::plan_quantize);
    kernels.add_with(driver, router::plan);
    kernels.add_with(driver, swiglu::plan);
    kernels.add_with(driver, |driver, _, _| write_slice::WriteSliceKernel::new(driver));
}
