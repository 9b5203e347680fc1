//! Generates what the Hopper kernels need from the variant table: entry points and WGMMA wrappers.

#[path = "../src/backend/cuda/sm90/params.rs"]
mod params;
#[path = "../src/backend/cuda/sm90/variants.rs"]
mod variants;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use variants::{THREADS, TILE_M, VARIANTS, Variant};

use super::portable_params::groups::GroupTable;
use super::{Result, write_header};

/// Returns the sources to compile. Each variant has its own, so a plan loads only what it runs.
pub fn sources(out: &Path) -> Result<Vec<PathBuf>> {
    write_header(out, "sm90", &params::header())?;
    let widths: BTreeSet<_> = VARIANTS.iter().map(|variant| variant.chunk_n).collect();
    write_header(out, "wgmma", &widths.into_iter().map(wgmma).collect::<String>())?;
    let mut sources = vec![PathBuf::from("kernels-cuda/sm90/gemm_prepare.cu")];
    for variant in VARIANTS {
        let source = out.join(variant.symbol()).with_extension("cu");
        fs::write(&source, entry_point(variant))?;
        sources.push(source);
    }
    Ok(sources)
}

fn entry_point(variant: &Variant) -> String {
    let Variant { tile_n, chunk_n, row_scales, split_k } = variant;
    let (symbol, stages, shared) = (variant.symbol(), variant.stages(), variant.shared_bytes());
    format!(
        r#"#include "sm90/gemm.cuh"
struct Config {{
  static constexpr int TILE_M = {TILE_M}, TILE_N = {tile_n}, CHUNK_N = {chunk_n};
  static constexpr int STAGES = {stages}, SHARED_BYTES = {shared};
  static constexpr bool ROW_SCALES = {row_scales}, SPLIT_K = {split_k};
}};
extern "C" __global__ void __launch_bounds__({THREADS}, 1) {symbol}(const __grid_constant__ GemmParams p) {{
  sm90::gemm<Config>(p);
}}
"#
    )
}

/// `sums (+)= a[64, 32] * b[width, 32]^T` on E4M3. Inline PTX has to list every accumulator.
fn wgmma(width: usize) -> String {
    let count = width / 2;
    let list = |item: fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    let (registers, operands) = (list(|i| format!("%{i}")), list(|i| format!("\"+f\"(sums[{i}])")));
    let (a, b, add) = (count, count + 1, count + 2);
    format!(
        r#"DEVICE void wgmma_e4m3(float (&sums)[{count}], u64 a, u64 b, bool add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{add}, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3 {{{registers}}}, %{a}, %{b}, add, 1, 1; }}"
      : {operands} : "l"(a), "l"(b), "r"(int(add)));
}}
"#
    )
}
