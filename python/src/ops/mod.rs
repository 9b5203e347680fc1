//! The ops. Each takes its inputs, then its outputs, then its settings, all by position.
#![expect(clippy::too_many_arguments, reason = "a PyTorch schema is a flat list")]

pub mod backward;
pub mod dispatch;
pub mod fp8_fp4;
pub mod gemm;
pub mod layer;
mod layer_weights;
pub mod mx;
pub mod quantize;
pub mod routing;
pub mod swiglu;
pub mod weight_only;
pub mod write_slice;

/// Applies a builder method if there is a value for it.
fn with<B, V>(builder: B, value: Option<V>, method: impl FnOnce(B, V) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}
