//! The host's side of the CUDA backend, on the strict driver in `stand_in/`. No kernel runs, so this
//! says nothing of results: those are for the conformance cases, on a GPU.

#![cfg(all(feature = "cuda", target_os = "linux"))]

mod backward;
mod driver;
mod engines;
mod layer;
mod ops;
mod rig;
mod router;
mod runtime;
mod shapes;
mod violations;
