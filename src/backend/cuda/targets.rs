//! The NVIDIA architectures that kernels are built for, and what each can do. The build script
//! compiles this file too, so it uses nothing of the crate.

pub struct Target {
    /// The compute capability of the cards that it serves.
    pub capability: (i32, i32),
    /// What nvcc calls it, after `sm_` or `compute_`.
    #[allow(dead_code, reason = "only the build script reads it")]
    pub nvcc_name: &'static str,
    /// Programmatic dependent launch.
    #[allow(dead_code, reason = "the build script does not read it")]
    pub pdl: bool,
    pub tensor_cores: TensorCores,
}

impl Target {
    /// As in `DeviceInfo`.
    pub fn architecture(&self) -> String {
        format!("sm_{}{}", self.capability.0, self.capability.1)
    }
}

/// Each has a folder of GEMM and layer kernels.
pub enum TensorCores {
    /// FP8 WGMMA, fed by TMA and in clusters: `sm90`.
    Wgmma,
}

pub const TARGETS: &[Target] =
    &[Target { capability: (9, 0), nvcc_name: "90a", pdl: true, tensor_cores: TensorCores::Wgmma }];
