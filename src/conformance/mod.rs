//! The conformance cases, which `moekit check` and `tests/conformance` both run. They call only the
//! public API, and need no test framework. Nothing here is stable: it is public for those two alone.
//!
//! Every case compares with an `f64` oracle that shares no code with the library, writes to poisoned
//! and guarded outputs, and runs each kernel that the device has for the problem.

/// Fails the case with a formatted message unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        // Bound first, so that a comparison with NaN fails as it should.
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($message)+).into());
        }
    };
}

mod calls;
pub mod combine;
mod dispatch;
pub mod gemm;
pub mod indices;
mod large_offsets;
pub mod layer;
pub mod mx;
pub mod numbers;
mod padding;
pub mod permute;
pub mod placed;
pub mod quantize;
mod rig;
pub mod router;
mod runtime;
pub mod split;
pub mod swiglu;
pub mod threads;
pub mod weight_only;
pub mod write_slice;

pub use rig::{Guarded, Rig, expect_invalid};

use crate::{BackendKind, Device};

pub fn cases() -> Vec<Case> {
    let mut cases = runtime::cases();
    cases.extend(gemm::cases());
    cases.extend(quantize::cases());
    cases.extend(router::cases());
    cases.extend(permute::cases());
    cases.extend(combine::cases());
    cases.extend(dispatch::cases());
    cases.extend(swiglu::cases());
    cases.extend(large_offsets::cases());
    cases.extend(layer::cases());
    cases.extend(layer::backward::cases());
    cases.extend(mx::cases());
    cases.extend(weight_only::cases());
    cases.extend(write_slice::cases());
    cases.extend(indices::cases());
    cases.extend(padding::cases());
    cases.extend(threads::cases());
    cases
}

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

type Body = dyn Fn(&Rig) -> Outcome + Send + Sync;

pub struct Case {
    pub name: String,
    /// Too slow for a CPU, an emulator or a sanitizer.
    pub model_sized: bool,
    skipped_on: Vec<(BackendKind, &'static str)>,
    body: Box<Body>,
}

pub enum Verdict {
    Passed,
    Skipped(String),
    Failed(String),
}

impl Case {
    pub fn small(
        name: impl Into<String>,
        body: impl Fn(&Rig) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), model_sized: false, skipped_on: Vec::new(), body: Box::new(body) }
    }

    pub fn model_sized(
        name: impl Into<String>,
        body: impl Fn(&Rig) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        Self { model_sized: true, ..Self::small(name, body) }
    }

    /// Declares a gap. Anywhere else, `Error::Unsupported` is a failure like any other.
    pub fn skipped_on(mut self, backend: BackendKind, reason: &'static str) -> Self {
        self.skipped_on.push((backend, reason));
        self
    }

    pub fn run(&self, device: Device) -> Verdict {
        if let Some((_, reason)) =
            self.skipped_on.iter().find(|(backend, _)| *backend == device.id().backend)
        {
            return Verdict::Skipped((*reason).to_owned());
        }
        let run = || -> Outcome {
            let rig = Rig::new(device)?;
            (self.body)(&rig)?;
            Ok(rig.stream.synchronize()?)
        };
        run().map_or_else(|error| Verdict::Failed(error.to_string()), |()| Verdict::Passed)
    }
}
