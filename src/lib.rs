//! Low-precision Mixture-of-Experts kernels for NVIDIA Hopper, AMD gfx1250 and CPUs.
//!
//! Every op is used in three steps:
//!
//! 1. Describe the problem with a descriptor from [`ops`].
//! 2. [`Device::plan`] checks it and picks a kernel.
//! 3. [`Plan::run`] checks the operands and queues the kernel on a [`Stream`].
//!
//! On a GPU, `run` never allocates, compiles or waits, so any sequence of runs can be
//! [captured](Stream::capture) in a graph.

mod backend;
mod bind;
#[cfg(feature = "checkpoint")]
pub mod checkpoint;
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
pub use crate::discovery::{BackendKind, Candidate, DeviceId, DeviceInfo, Unusable};
pub use crate::dtype::{DType, Element};
pub use crate::error::{Error, Result};
pub use crate::graph::Graph;
pub use crate::plan::{Op, Plan, PlanOptions};
pub use crate::stream::Stream;
pub use crate::tensor::{Frozen, Tensor, View, ViewMut};
