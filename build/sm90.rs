//! Generates what the Hopper kernels need from the variant table: entry points and WGMMA wrappers.

#[path = "../src/backend/cuda/sm90/params/mod.rs"]
mod params;
#[path = "../src/backend/cuda/sm90/variants.rs"]
mod variants;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use variants::*;

use super::portable_params::groups::GroupTable;
use super::portable_params::mx_convert::MxPlane;
use super::portable_params::router::ChoiceParams;
use super::portable_params::rows::{Integers, Matrices, Tiling};
use super::{Result, write_header};

/// The high word of every shared memory descriptor: the 128-byte swizzle, and 1024 bytes to each 8 rows.
const LAYOUT: u32 = 1 << 30 | (1024 / 16);

/// The widths of the chunks that a folded MX variant divides its tokens into are multiples of 8, from 32 to this.
const WIDEST_CHUNK: usize = 128;

/// Returns the sources to compile. Each variant has its own, so a plan loads only what it runs.
pub fn sources(out: &Path) -> Result<Vec<PathBuf>> {
    for (name, header) in params::HEADERS {
        write_header(out, &format!("sm90/params/{name}"), &header())?;
    }
    let decode = params::decode::DECODE_WIDTHS.map(|width| width as usize);
    let fp8: BTreeSet<_> = VARIANTS.iter().map(|variant| variant.chunk_n).chain(decode).collect();
    let unfolded = MX_VARIANTS.iter().filter(|variant| !variant.folded);
    let bf16: BTreeSet<_> = unfolded.flat_map(|variant| variant.widths).copied().collect();
    let wrappers = (fp8.into_iter().map(wgmma_e4m3))
        .chain(bf16.into_iter().map(wgmma_bf16))
        .chain(ROUTER_WIDTHS.map(wgmma_bf16_shared));
    write_header(out, "params/wgmma", &wrappers.collect::<String>())?;
    let folded: String = (32..=WIDEST_CHUNK).step_by(8).map(wgmma_e5m2_e4m3).collect();
    write_header(out, "params/wgmma_folded", &folded)?;

    let mut sources = Vec::new();
    for (symbol, text) in MX_VARIANTS.iter().map(mx_gemm).chain(VARIANTS.iter().map(gemm)) {
        sources.push(out.join(symbol).with_extension("cu"));
        fs::write(&sources[sources.len() - 1], text)?;
    }
    sources.extend(super::compile::sources_under(Path::new("kernels-cuda/sm90"))?);
    Ok(sources)
}

fn gemm(variant: &Variant) -> (String, String) {
    let Variant {
        tile_m,
        tile_n,
        chunk_n,
        burst,
        store_buffers,
        row_scales,
        split_k,
        gated,
        gathers,
    } = variant;
    let aligned = variant.is_aligned();
    let config = format!(
        "static constexpr int TILE_M = {tile_m}, TILE_N = {tile_n}, CHUNK_N = {chunk_n}, BURST = {burst};
  static constexpr int STORE_BUFFERS = {store_buffers};
  static constexpr bool ROW_SCALES = {row_scales}, SPLIT_K = {split_k}, GATED = {gated};
  static constexpr bool GATHERS = {gathers}, ALIGNED = {aligned};"
    );
    entry_point(["fp8_gemm", "fp8_gemm", "GemmParams"], variant.symbol(), variant.shared(), &config)
}

fn mx_gemm(variant: &MxVariant) -> (String, String) {
    let (MxVariant { widths, fp4, role, folded, slabs }, tile_m) = (variant, variant.tile_m());
    let (gated, rescaled) = (*role == MxRole::Gated, *role == MxRole::Rescaled);
    let (gathers, buffer_rows) = (variant.gathers(), variant.buffer_rows());
    let (header, consumer) = match folded {
        true => ("mx_fp8_consumer", "MxFp8Consumer"),
        false => ("mx_bf16_consumer", "MxBf16Consumer"),
    };
    let widths = list(widths.len(), |i| widths[i].to_string());
    let config = format!(
        "using Widths = sm90::Widths<{widths}>;
  template <int WIDTH> using Consumer = sm90::{consumer}<Config, WIDTH>;
  static constexpr int TILE_M = {tile_m}, SLABS = {slabs}, BUFFER_ROWS = {buffer_rows};
  static constexpr bool FP4 = {fp4}, FOLDED = {folded}, GATED = {gated}, GATHERS = {gathers}, RESCALED = {rescaled};"
    );
    entry_point([header, "mx_gemm", "MxGemmParams"], variant.symbol(), variant.shared(), &config)
}

/// Returns the symbol and its source.
fn entry_point(
    [header, kernel, params]: [&str; 3],
    symbol: String,
    shared: SharedMemory,
    config: &str,
) -> (String, String) {
    let SharedMemory { resident, stages, bytes } = shared;
    let source = format!(
        r#"#include "sm90/gemm/{header}.cuh"
struct Config {{
  {config}
  static constexpr int RESIDENT = {resident}, STAGES = {stages}, SHARED_BYTES = {bytes};
}};
extern "C" __global__ void __launch_bounds__({THREADS}, {resident}) {symbol}(const __grid_constant__ {params} p) {{
  sm90::{kernel}<Config>(p);
}}
"#
    );
    (symbol, source)
}

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(", ")
}

/// Inline PTX has to list every accumulator: their number, their placeholders and their constraints.
fn accumulators(width: usize) -> (usize, String, String) {
    let count = width / 2;
    (count, list(count, |i| format!("%{i}")), list(count, |i| format!("\"+f\"(accum[{i}])")))
}

/// `accum (+)= a[64, 32] * b[width, 32]^T`, both in shared memory.
fn wgmma_e4m3(width: usize) -> String {
    let (count, registers, operands) = accumulators(width);
    let (a, b, add) = (count, count + 1, count + 2);
    format!(
        r#"DEVICE void wgmma_e4m3(float (&accum)[{count}], u32 a, u32 b, bool add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{add}, 0;\n"
      ".reg .b64 a, b; mov.b64 a, {{%{a}, {LAYOUT}}}; mov.b64 b, {{%{b}, {LAYOUT}}};\n"
      "wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3 {{{registers}}}, a, b, add, 1, 1; }}"
      : {operands} : "r"(a), "r"(b), "r"(int(add)));
}}
"#
    )
}

/// The same with `a` in registers, and in E5M2.
fn wgmma_e5m2_e4m3(width: usize) -> String {
    let (count, registers, operands) = accumulators(width);
    let (a, b, add) = (list(4, |i| format!("%{}", count + 2 + i)), count, count + 1);
    format!(
        r#"DEVICE void wgmma_e5m2_e4m3(float (&accum)[{count}], const u32 (&a)[4], u32 b, bool add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{add}, 0; .reg .b64 b; mov.b64 b, {{%{b}, {LAYOUT}}};\n"
      "wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e5m2.e4m3 {{{registers}}}, {{{a}}}, b, add, 1, 1; }}"
      : {operands} : "r"(b), "r"(int(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}}
"#
    )
}

/// `accum += a[64, 16] * b[width, 16]^T`, with `a` in registers.
fn wgmma_bf16(width: usize) -> String {
    let (count, registers, operands) = accumulators(width);
    let a = list(4, |i| format!("%{}", count + 1 + i));
    format!(
        r#"DEVICE void wgmma_bf16(float (&accum)[{count}], const u32 (&a)[4], u32 b) {{
  asm volatile("{{ .reg .b64 b; mov.b64 b, {{%{count}, {LAYOUT}}};\n"
      "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16 {{{registers}}}, {{{a}}}, b, 1, 1, 1, 0; }}"
      : {operands} : "r"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}}
"#
    )
}

/// `accum (+)= a[64, 16] * b[width, 16]^T`, both in shared memory.
fn wgmma_bf16_shared(width: usize) -> String {
    let (count, registers, operands) = accumulators(width);
    let (a, b, add) = (count, count + 1, count + 2);
    format!(
        r#"DEVICE void wgmma_bf16(float (&accum)[{count}], u32 a, u32 b, bool add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{add}, 0;\n"
      ".reg .b64 a, b; mov.b64 a, {{%{a}, {LAYOUT}}}; mov.b64 b, {{%{b}, {LAYOUT}}};\n"
      "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16 {{{registers}}}, a, b, add, 1, 1, 0, 0; }}"
      : {operands} : "r"(a), "r"(b), "r"(int(add)));
}}
"#
    )
}
