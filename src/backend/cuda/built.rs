//! The targets that this build has, and the one that a card gets.

use std::env;

use super::targets::{Capability, TARGETS, Target, TensorCores};
use crate::Unusable;
use crate::backend::gpu::CodeObject;

const FORCING: &str = "MOEKIT_CUDA_TARGET";

pub struct Built {
    /// Its place in [`TARGETS`].
    index: usize,
    /// The cards that it has cubins for.
    cards: &'static [Capability],
    pub modules: &'static [(&'static str, &'static CodeObject)],
}

static BUILT: &[Built] = include!(concat!(env!("OUT_DIR"), "/cuda_modules.rs"));

impl Built {
    pub fn target(&self) -> &'static Target {
        &TARGETS[self.index]
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        BUILT.iter().find(|built| built.target().name() == name)
    }

    /// Also returns why, as it completes "the card gets this target, ...".
    pub fn for_card(name: &str, card: Capability) -> Result<(&'static Self, String), Unusable> {
        let forced = env::var_os(FORCING).filter(|value| !value.is_empty());
        let allowed =
            |built: &&Self| forced.as_ref().is_none_or(|name| *name == *built.target().name());
        let Some(built) = BUILT.iter().filter(allowed).rfind(|built| built.target().runs_on(card))
        else {
            let names = Vec::from_iter(BUILT.iter().map(|built| built.target().name())).join(", ");
            let oldest = BUILT.first().map_or(&TARGETS[0], Self::target);
            let needed = match (&forced, oldest.runs_on_later) {
                (Some(value), _) => {
                    format!("a target that runs on it, of {names}, but {FORCING} is {value:?}")
                }
                (None, true) => format!("sm_{} or later", oldest.capability),
                (None, false) => format!("sm_{}", oldest.capability),
            };
            return Err(Unusable::UnsupportedArchitecture {
                found: format!("{name} is sm_{card}"),
                needed,
            });
        };
        let is_best = TARGETS.iter().rposition(|target| target.runs_on(card)) == Some(built.index);
        let reason = match built.target().tensor_cores {
            _ if forced.is_some() => format!("since {FORCING} asks for it"),
            _ if !is_best => "since this build has no better one for the card".into(),
            TensorCores::Wgmma => "since the card has WGMMA and TMA".into(),
            TensorCores::Mma { fp8: true } => {
                "since the card has FP8 tensor cores, but no WGMMA".into()
            }
            TensorCores::Mma { fp8: false } => "since the card has no FP8 tensor cores".into(),
        };
        // A cubin also runs on the later cards of its own major version.
        let has_cubin = built.cards.iter().any(|&own| own / 10 == card / 10 && own <= card);
        Ok((built, if has_cubin { reason } else { reason + "; the driver compiles it from PTX" }))
    }
}
