//! The CPU backend. Work is shared with rayon's pool, and is done when the call returns.

mod access;
mod backward;
mod combine;
mod convert;
mod dispatch;
mod gemm;
mod helpers;
mod layer_inputs;
mod mx;
mod permute;
mod pool;
mod quantize;
mod router;
mod runtime;
mod simd;
mod swiglu;
mod workers;
mod write_slice;

pub(super) use runtime::{Cpu, info};

use self::workers::Workers;
use super::{Kernel, Registry};
use crate::{Op, Result, Stream, ops};

fn register(kernels: &mut Registry) {
    add::<ops::Combine>(kernels, combine::run);
    add::<ops::Dequantize>(kernels, quantize::dequantize);
    add::<ops::Dispatch>(kernels, dispatch::run);
    add::<ops::layer::CopyFp8>(kernels, layer_inputs::copy_fp8);
    add::<ops::layer::LocalRoutes>(kernels, layer_inputs::local_routes);
    add::<ops::Permute>(kernels, permute::run);
    add::<ops::Quantize>(kernels, quantize::quantize);
    add::<ops::Router>(kernels, router::run);
    add::<ops::SwiGlu>(kernels, swiglu::run);
    add::<ops::Gemm>(kernels, gemm::fp8);
    add::<ops::GroupedGemm>(kernels, gemm::fp8);
    add::<ops::KGroupedGemm>(kernels, gemm::fp8);
    add::<ops::MxGemm>(kernels, gemm::mx);
    add::<ops::Fp8Fp4Gemm>(kernels, gemm::fp8_fp4);
    add::<ops::WeightOnlyGemm>(kernels, gemm::weight_only);
    add::<ops::WriteSlice>(kernels, write_slice::run);
    mx::register(kernels);
    backward::register(kernels);
}

/// # Safety
/// The operands came from `bind` of this descriptor, on the CPU.
type Function<O> = unsafe fn(&O, &<O as crate::plan::Checked>::Bound, &Workers<'_>) -> Result<()>;

/// Registers an op whose one kernel is a function that needs no workspace.
fn add<O: Op>(kernels: &mut Registry, function: Function<O>) {
    kernels.add(move |op: &O, _| Ok(FunctionKernel { op: op.clone(), function }));
}

struct FunctionKernel<O: Op> {
    op: O,
    function: Function<O>,
}

impl<O: Op> Kernel<O> for FunctionKernel<O> {
    fn name(&self) -> &str {
        "cpu"
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &O::Bound, _: usize) -> Result<()> {
        // SAFETY: `enqueue` has the same contract as `Function`.
        unsafe { (self.function)(&self.op, args, &Workers { op: O::NAME, stream }) }
    }
}
