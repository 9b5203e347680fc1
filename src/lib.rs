//! Low-precision Mixture-of-Experts kernels for NVIDIA GPUs, AMD gfx1250 and CPUs.
//!
//! Every op is used in three steps:
//!
//! 1. Describe the problem with a descriptor from [`ops`].
//! 2. [`Device::plan`] checks it and picks a kernel.
//! 3. [`Plan::run`] checks the operands and queues the kernel on a [`Stream`].
//!
//! On a GPU, `run` never allocates, compiles or waits, so any sequence of runs can be
//! [captured](Stream::capture) in a graph.
//!
//! # Example
//!
//! One Mixture-of-Experts layer, in which every weight of the experts is 1/128.
//!
//! ```
//! use moekit::ops::*;
//! use moekit::{DType, Device, bf16};
//!
//! let (tokens, experts, top_k, width) = (3, 4, 2, 128);
//! let device = Device::auto()?;
//! let stream = device.stream()?;
//!
//! let shape = [experts, width, width];
//! let floats = stream.upload(&vec![bf16::from_f32(1.0 / 128.0); experts * width * width], &shape)?;
//! let fp8 = Weight::quantize(&stream, floats.view(), WeightFormat::Fp8)?;
//! let router = stream.freeze(stream.zeros(DType::Bf16, &[experts, width])?)?;
//! let weights = MoeWeights::new(ExpertWeights::new(fp8.clone(), fp8.clone(), fp8))
//!     .router(RouterWeights::new(router));
//!
//! let layer = device.plan(MoeLayer::new(MoeConfig::new(experts, top_k, width, width), tokens))?;
//! let mut workspace = stream.workspace(layer.workspace_bytes())?;
//! let input = stream.upload(&vec![bf16::ONE; tokens * width], &[tokens, width])?;
//! let mut output = stream.zeros(DType::Bf16, &[tokens, width])?;
//! let args = MoeLayerArgs::new(input.view(), weights.view(), output.view_mut());
//! layer.run(&stream, args, workspace.view_mut())?;
//!
//! let silu_of_one = bf16::from_f32(0.731);
//! assert_eq!(stream.download::<bf16>(output.view())?, vec![silu_of_one; tokens * width]);
//! # Ok::<(), moekit::Error>(())
//! ```

mod backend;
mod bind;
#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "checkpoint")]
pub mod checkpoint;
#[cfg(feature = "conformance")]
#[doc(hidden)]
pub mod conformance;
mod device;
mod discovery;
mod dtype;
mod error;
pub mod format;
mod graph;
pub mod ops;
mod plan;
mod stream;
mod tensor;

pub use half::{bf16, f16};

pub use crate::device::Device;
pub use crate::discovery::{BackendKind, Candidate, DeviceId, DeviceInfo, DeviceTarget, Unusable};
pub use crate::dtype::{DType, Element};
pub use crate::error::{Error, Result};
pub use crate::graph::Graph;
pub use crate::plan::{Op, Plan, PlanOptions};
pub use crate::stream::Stream;
pub use crate::tensor::{Frozen, Tensor, View, ViewMut};

// A private field could take these from a public type unnoticed.
const _: () = {
    const fn movable<T: Send>() {}
    const fn shareable<T: Send + Sync>() {}
    movable::<Stream>();
    shareable::<(Device, Error, Graph, PlanOptions, Plan<ops::MoeLayer>)>();
    shareable::<(Tensor, Frozen, View<'_>, ViewMut<'_>)>();
    #[cfg(feature = "checkpoint")]
    shareable::<(checkpoint::Checkpoint, checkpoint::StoredLayer, checkpoint::LoadedLayer)>();
};

/// Runs the manual's Rust examples as doctests.
#[cfg(doctest)]
mod manual {
    #[cfg(feature = "checkpoint")]
    #[doc = include_str!("../README.md")]
    struct Readme;

    #[cfg(all(feature = "candle", feature = "checkpoint"))]
    #[doc = include_str!("../docs/candle.md")]
    struct Candle;
}
