//! Finds nvcc and builds each target's modules.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::compile::{self, Compiler};
use super::{Result, setting};
use targets::{Capability, TARGETS, Target, TensorCores};

#[path = "../src/backend/cuda/targets.rs"]
mod targets;

/// The cards that get cubins, unless MOEKIT_CUDA_ARCHS lists others.
const CARDS: &str = "8.0,8.9,9.0,10.0,12.0";

/// The first release that interleaves the scaling multiplies with the tensor-core work unaided.
const OLDEST_NVCC: (u32, u32) = (12, 9);

/// The oldest driver API that has every function that the backend calls.
const OLDEST_BINDINGS: (u32, u32) = (12, 8);

const HOW_TO_GET_NVCC: &str = "\
Install the CUDA toolkit, or only its compiler, which takes seconds and needs no root:
    pip install --target DIR nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-nvvm==13.0.88 \
nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
    export MOEKIT_NVCC=DIR/nvidia/cu13/bin/nvcc
Code from nvcc 13 needs a driver for CUDA 13. For a 12.8 or 12.9 driver, use nvcc 12.9:
    micromamba create --prefix DIR --channel conda-forge cuda-nvcc-impl=12.9
    export MOEKIT_NVCC=DIR/bin/nvcc
Without MOEKIT_NVCC, the build looks in $CUDA_HOME, $CUDA_PATH, $PATH and /usr/local/cuda.";

pub fn build(out: &Path) -> Result<()> {
    let (nvcc, major) = (!compile::only_documenting()).then(find_nvcc).transpose()?.unzip();
    // A cubin loads only on a driver of its compiler's major version or later.
    println!("cargo::rustc-env=MOEKIT_NVCC_MAJOR={}", major.unwrap_or(0));
    warn_of_old_bindings();
    super::nvidia::write_headers(out)?;
    let (all, mut rows) = (cards()?, String::new());
    for (index, target) in TARGETS.iter().enumerate() {
        let cards = Vec::from_iter(all.iter().filter(|card| card.1 == index).map(|card| card.0));
        if cards.is_empty() {
            continue;
        }
        let compile = |nvcc| compile_for(target, &cards, nvcc, out);
        let modules =
            compile::embed(out, &target.name(), &nvcc.clone().map_or(Ok(Vec::new()), compile)?)?;
        rows += &format!("Built {{ index: {index}, cards: &{cards:?}, modules: {modules} }},\n");
    }
    Ok(std::fs::write(out.join("cuda_modules.rs"), format!("&[{rows}]\n"))?)
}

/// The cards to build for, each with the place of its target.
fn cards() -> Result<BTreeSet<(Capability, usize)>> {
    let list = setting("MOEKIT_CUDA_ARCHS").map_or(CARDS.into(), |list| list.display().to_string());
    let card = |text: &str| {
        let card = text.trim().replace('.', "").parse().ok();
        let target = card.and_then(|card| TARGETS.iter().rposition(|target| target.runs_on(card)));
        card.zip(target).ok_or_else(|| {
            format!("MOEKIT_CUDA_ARCHS must list compute capabilities from 8.0 up, as in {CARDS}, but has {text:?}").into()
        })
    };
    list.split(',').map(card).collect()
}

/// A target that later cards run is a fatbin, from which the driver takes a cubin or else the PTX.
fn compile_for(
    target: &Target,
    cards: &[Capability],
    mut nvcc: Compiler,
    out: &Path,
) -> Result<Vec<(String, PathBuf)>> {
    let own = target.capability;
    let flags = match target.runs_on_later {
        true => {
            let cubins = String::from_iter(cards.iter().map(|card| format!("sm_{card},")));
            ["-fatbin".into(), format!("-gencode=arch=compute_{own},code=[{cubins}compute_{own}]")]
        }
        false => ["-cubin".into(), format!("-gencode=arch=compute_{own}a,code=sm_{own}a")],
    };
    nvcc.flags.extend(flags.map(Into::into));
    let fp8_mma = match target.tensor_cores {
        TensorCores::Mma { fp8 } => Some(fp8),
        TensorCores::Wgmma => None,
    };
    nvcc.compile_all(out, super::nvidia::sources(out, fp8_mma)?)
}

fn find_nvcc() -> Result<(Compiler, u32)> {
    let in_toolkit = |variable| setting(variable).map(|root| root.join("bin/nvcc"));
    let places: Vec<PathBuf> = match setting("MOEKIT_NVCC") {
        Some(chosen) => vec![chosen],
        None => [in_toolkit("CUDA_HOME"), in_toolkit("CUDA_PATH")]
            .into_iter()
            .flatten()
            .chain(["nvcc".into(), "/usr/local/cuda/bin/nvcc".into()])
            .collect(),
    };
    let mut passed_over = String::new();
    for program in places {
        let version = compile::version_of(&program).unwrap_or_default();
        match release_of(&version) {
            Some(release) if release >= OLDEST_NVCC => {
                let flags = ["-O3", "-std=c++20"].map(Into::into).into();
                let version = version + &inherited_flags();
                return Ok((
                    Compiler { program, version, flags, folder: "kernels-cuda" },
                    release.0,
                ));
            }
            Some((major, minor)) => passed_over += &format!("    {program:?} is {major}.{minor}\n"),
            None => passed_over += &format!("    {program:?} does not run\n"),
        }
    }
    let (major, minor) = OLDEST_NVCC;
    Err(format!(
        "the feature `cuda` needs nvcc {major}.{minor} or later:\n{passed_over}{HOW_TO_GET_NVCC}"
    )
    .into())
}

/// cudarc's build binds the driver API of the nvcc on the path, and no setting here can reach it.
/// Cargo shows this warning beside the errors about missing functions.
fn warn_of_old_bindings() {
    let on_path = compile::version_of(Path::new("nvcc")).and_then(|version| release_of(&version));
    if let Some((major, minor)) = on_path.filter(|&release| release < OLDEST_BINDINGS)
        && setting("CUDARC_CUDA_VERSION").is_none()
    {
        println!(
            "cargo::warning=cudarc does not read MOEKIT_NVCC, and the nvcc on the path is \
             {major}.{minor}. If the build fails, set CUDARC_CUDA_VERSION=12080."
        );
    }
}

/// nvcc takes flags from the environment too, so a cached cubin has to depend on those.
fn inherited_flags() -> String {
    let describe = |name| Some(format!("{name}={}\n", setting(name)?.display()));
    ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"].into_iter().filter_map(describe).collect()
}

fn release_of(version: &str) -> Option<(u32, u32)> {
    let (major, minor) = version.split_once("release ")?.1.split(',').next()?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}
