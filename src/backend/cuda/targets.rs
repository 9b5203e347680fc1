//! The NVIDIA architectures that kernels are written for, and what each can do. The build script
//! compiles this file too, so it uses nothing of the crate.

/// A card's compute capability, as ten times its major version plus its minor one.
pub type Capability = u32;

pub struct Target {
    /// That of its instructions, and so of the oldest card that it runs on.
    pub capability: Capability,
    /// Whether later cards have those instructions too. It then carries PTX, for their drivers to compile.
    pub runs_on_later: bool,
    /// Programmatic dependent launch.
    #[allow(dead_code, reason = "the build script does not read it")]
    pub pdl: bool,
    pub tensor_cores: TensorCores,
}

impl Target {
    pub fn name(&self) -> String {
        format!("sm{}", self.capability)
    }

    pub fn runs_on(&self, card: Capability) -> bool {
        card == self.capability || (self.runs_on_later && card > self.capability)
    }
}

/// Each has a folder of kernels, besides those in `common`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorCores {
    /// `mma.sync`, fed by `cp.async`: `sm80`. Without FP8, those codes are decoded to BF16.
    Mma { fp8: bool },
    /// WGMMA, fed by TMA and in clusters: `sm90`.
    Wgmma,
}

/// A card gets the last one that runs on it.
pub const TARGETS: &[Target] = &[mma(80, false), mma(89, true), HOPPER];

const HOPPER: Target =
    Target { capability: 90, runs_on_later: false, pdl: true, tensor_cores: TensorCores::Wgmma };

const fn mma(capability: Capability, fp8: bool) -> Target {
    Target { capability, runs_on_later: true, pdl: false, tensor_cores: TensorCores::Mma { fp8 } }
}
