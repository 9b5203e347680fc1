//! Finds a clang that knows gfx1250, and builds the code objects. No part of ROCm is needed.

use std::fs;
use std::path::{Path, PathBuf};

use super::compile::{self, Compiler};
use super::portable_params::rows::Matrices;
use super::{Result, setting, write_header};

#[path = "../src/backend/rocm/gfx1250/params.rs"]
mod params;
#[path = "../src/backend/rocm/gfx1250/variants.rs"]
mod variants;

/// The first release with gfx1250's scaled WMMA and tensor DMA.
const OLDEST_CLANG: u32 = 22;

/// The count is of the arguments that fit the registers for preloading. An
/// array that does not fit registers is left in scratch, which the tests refuse, and not hidden in LDS.
const FLAGS: &str = "-x hip --offload-device-only --no-gpu-bundle-output --offload-arch=gfx1250 \
    -nogpuinc -nogpulib -O3 -std=c++20 -fuse-cuid=none -mllvm -amdgpu-kernarg-preload-count=18 \
    -mllvm -disable-promote-alloca-to-lds";

const HOW_TO_GET_CLANG: &str = "\
Install ROCm, or plain clang with its linker. On Debian and Ubuntu:
    apt-get install clang-22 lld-22
MOEKIT_HIP_CLANG names the compiler; without it, the build looks in $ROCM_PATH, /opt/rocm and $PATH.";

pub fn build(out: &Path) -> Result<()> {
    write_header(out, "gfx1250/params", &params::header())?;
    let mut objects = Vec::new();
    if !compile::only_documenting() {
        let clang = find_clang()?;
        // The tests compile the same sources for the host, and disassemble the results.
        println!("cargo::rustc-env=MOEKIT_BUILT_WITH_CLANG={}", clang.program.display());
        println!("cargo::rustc-env=MOEKIT_BUILT_WITH_FLAGS={FLAGS}");
        let sources = variants::VARIANTS.iter().map(|variant| write_entry_point(out, variant));
        objects = clang.compile_all(out, sources.collect::<Result<_>>()?)?;
    }
    Ok(fs::write(out.join("hip_modules.rs"), compile::embed(out, "hip_modules", &objects)?)?)
}

/// A file of its own for each variant lets them compile in parallel, and load only when used.
fn write_entry_point(out: &Path, variant: &variants::Variant) -> Result<PathBuf> {
    let variants::Variant { weights, gated, tile_m, tile_n, waves_m, stages, cluster_side } =
        variant;
    let (symbol, bits, mx) =
        (variant.symbol(), weights.bits(), *weights != variants::Weights::BlockFp8);
    let text = format!(
        "#include \"gfx1250/gemm.cuh\"
struct {symbol}_config {{
  static constexpr Format WEIGHTS = Format::FP{bits};
  static constexpr bool MX = {mx}, GATED = {gated};
  static constexpr u32 TILE_M = {tile_m}, TILE_N = {tile_n}, WAVES_M = {waves_m};
  static constexpr u32 STAGES = {stages}, CLUSTER_SIDE = {cluster_side};
}};
GEMM_ENTRY({symbol}, {symbol}_config)
"
    );
    let source = out.join(format!("{symbol}.cu"));
    fs::write(&source, text)?;
    Ok(source)
}

fn find_clang() -> Result<Compiler> {
    let places: Vec<PathBuf> = match setting("MOEKIT_HIP_CLANG") {
        Some(chosen) => vec![chosen],
        None => (setting("ROCM_PATH").into_iter().chain(["/opt/rocm".into()]))
            .map(|root| root.join("llvm/bin/clang"))
            .chain(["clang-23", "clang-22", "clang"].map(Into::into))
            .collect(),
    };
    let mut passed_over = String::new();
    for program in places {
        let version = compile::version_of(&program).unwrap_or_default();
        match major_of(&version) {
            Some(major) if major >= OLDEST_CLANG => {
                let flags = FLAGS.split_whitespace().map(Into::into).collect();
                return Ok(Compiler { program, version, flags, folder: "kernels-hip" });
            }
            Some(major) => passed_over += &format!("    {program:?} is clang {major}\n"),
            None => passed_over += &format!("    {program:?} does not run\n"),
        }
    }
    let needs = format!("the feature `rocm` needs clang {OLDEST_CLANG} or later");
    Err(format!("{needs}:\n{passed_over}{HOW_TO_GET_CLANG}").into())
}

fn major_of(version: &str) -> Option<u32> {
    version.split_once("clang version ")?.1.split('.').next()?.parse().ok()
}
