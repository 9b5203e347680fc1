//! `moekit._native`: each op as a function of DLPack tensors that writes into given outputs.
//! docs/python.md says how to add one.

mod arguments;
mod call;
mod checkpoint;
mod copies;
mod devices;
mod dlpack;
mod error;
mod footprint;
mod interrupt;
mod ops;
mod plans;
mod values;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::checkpoint::load_layer;
    #[pymodule_export]
    use crate::devices::{backends, devices};
    #[pymodule_export]
    use crate::dlpack::any_requires_grad;
    #[pymodule_export]
    use crate::ops::{
        backward::{layer_backward, route_backward},
        dispatch::dispatch,
        fp8_fp4::fp8_fp4_gemm,
        gemm::{gemm, grouped_gemm, k_grouped_gemm},
        layer::layer,
        mx::{mx_dequantize, mx_gemm, mx_quantize, mx_shuffle},
        quantize::{dequantize, quantize},
        routing::{combine, permute, route},
        swiglu::swiglu,
        weight_only::{quantize_weight, weight_only_gemm},
        write_slice::write_slice,
    };
    #[pymodule_export]
    use crate::plans::{
        batch_invariant, last_plan, max_compute_units, pdl, set_batch_invariant,
        set_max_compute_units, set_pdl, swap_forced_kernel,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
