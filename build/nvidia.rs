//! Generates what NVIDIA's kernels need from the variant table: entry points and WGMMA wrappers.

#[path = "../src/backend/cuda/planners/params/mod.rs"]
mod params;
#[path = "../src/backend/cuda/planners/variants.rs"]
mod variants;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use variants::*;

use super::compile::sources_under;
use super::portable_params::groups::GroupTable;
use super::portable_params::mx_convert::MxPlane;
use super::portable_params::router::ChoiceParams;
use super::portable_params::rows::{Integers, Matrices, Tiling};
use super::portable_params::swiglu::Formula;
use super::{Result, write_header};

/// The high word of every shared memory descriptor: the 128-byte swizzle, and 1024 bytes to each 8 rows.
const LAYOUT: u32 = 1 << 30 | (1024 / 16);

/// The widths of the chunks that a folded MX variant divides its tokens into are multiples of 8, from 32 to this.
const WIDEST_CHUNK: usize = 128;

pub fn write_headers(out: &Path) -> Result<()> {
    for (name, header) in params::HEADERS {
        write_header(out, &format!("params/nv/{name}"), &header())?;
    }
    let decode = params::decode::DECODE_WIDTHS.map(|width| width as usize);
    let widths = |math| {
        let variants = MIXED_VARIANTS.iter().filter(move |variant| variant.math == math);
        variants.flat_map(|variant| variant.widths).copied()
    };
    let chunks = VARIANTS.iter().map(|variant| variant.chunk_n);
    let fp8: BTreeSet<_> = chunks.chain(decode).chain(widths(Math::Fp8)).collect();
    let bf16: BTreeSet<_> = widths(Math::Bf16).collect();
    let wrappers = [E4M3.wrappers(fp8), DECODED_BF16.wrappers(bf16), BF16.wrappers(ROUTER_WIDTHS)];
    write_header(out, "params/wgmma", &wrappers.concat())?;
    let folded = FOLDED.wrappers((32..=WIDEST_CHUNK).step_by(8));
    write_header(out, "params/wgmma_folded", &folded)
}

/// Returns the sources of a target: one with WGMMA, or else whether its `mma.sync` has FP8. Each
/// variant has its own, so a plan loads only what it runs.
pub fn sources(out: &Path, fp8_mma: Option<bool>) -> Result<Vec<PathBuf>> {
    let mut entry_points = Vec::from_iter(mixed_variants(fp8_mma).map(mixed_gemm));
    let mut sources = sources_under(Path::new("kernels-cuda/common"))?;
    let own = if fp8_mma.is_none() { "kernels-cuda/sm90" } else { "kernels-cuda/sm80" };
    sources.extend(sources_under(Path::new(own))?);
    if fp8_mma.is_none() {
        entry_points.extend(VARIANTS.iter().map(gemm));
    }
    for (symbol, text) in entry_points {
        sources.push(out.join(symbol).with_extension("cu"));
        fs::write(&sources[sources.len() - 1], text)?;
    }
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
    let names = ["sm90/gemm/fp8_gemm", "fp8_gemm", "GemmParams"];
    entry_point(names, variant.symbol(), THREADS, variant.shared(), &config)
}

fn mixed_gemm(variant: &MixedVariant) -> (String, String) {
    let (&MixedVariant { widths, codes, role, math, slabs, wgmma }, tile_m) =
        (variant, variant.tile_m());
    let (gated, rescaled) = (role == MixedRole::Gated, role == MixedRole::Rescaled);
    let (gathers, buffer_rows) = (variant.gathers(), variant.buffer_rows());
    let (bits, stage_k, mx, block_fp8) =
        (codes.bits(), codes.stage_k(), codes.is_mx(), codes == Codes::Fp8);
    let (folded, fp8_tokens, promotes) =
        (math == Math::Folded, math != Math::Bf16, variant.promotes());
    let decoder = if math == Math::Fp8 { "PlainDecoder" } else { codes.names()[1] };
    let consumer = |name| {
        format!(
            "using Shared = nv::MixedShared<Config>;\n  template <int WIDTH> using Consumer = nv::{name}<Config, WIDTH>;"
        )
    };
    let (header, kernel, types) = match (wgmma, math) {
        (true, Math::Fp8) => {
            ("sm90/gemm/block_fp8_consumer", "mixed_gemm", consumer("BlockFp8Consumer"))
        }
        (true, Math::Folded) => {
            ("sm90/gemm/mx_fp8_consumer", "mixed_gemm", consumer("MxFp8Consumer"))
        }
        (true, Math::Bf16) => ("sm90/gemm/mixed_consumer", "mixed_gemm", consumer("Bf16Consumer")),
        (false, _) => ("sm80/gemm", "mma_gemm", "using Shared = nv::MmaShared<Config>;".into()),
    };
    let decoder =
        if folded { String::new() } else { format!("using Decoder = nv::{decoder}<Config>;") };
    // The others lack the registers.
    let long_batches = matches!(codes, Codes::Mxfp4 | Codes::Nvfp4);
    let widths = list(widths.len(), |i| widths[i].to_string());
    let config = format!(
        "using Widths = nv::Widths<{widths}>;
  {types}
  {decoder}
  static constexpr int TILE_M = {tile_m}, SLABS = {slabs}, BUFFER_ROWS = {buffer_rows}, BITS = {bits}, STAGE_K = {stage_k};
  static constexpr bool MX = {mx}, BLOCK_FP8 = {block_fp8}, FP8_TOKENS = {fp8_tokens}, FOLDED = {folded}, LONG_BATCHES = {long_batches};
  static constexpr bool GATED = {gated}, GATHERS = {gathers}, RESCALED = {rescaled}, PROMOTES = {promotes};"
    );
    let names = [header, kernel, "MixedGemmParams"];
    entry_point(names, variant.symbol(), variant.threads(), variant.shared(), &config)
}

/// Returns the symbol and its source.
fn entry_point(
    [header, kernel, params]: [&str; 3],
    symbol: String,
    threads: u32,
    shared: SharedMemory,
    config: &str,
) -> (String, String) {
    let SharedMemory { resident, stages, bytes } = shared;
    let source = format!(
        r#"#include "{header}.cuh"
struct Config {{
  {config}
  static constexpr int RESIDENT = {resident}, STAGES = {stages}, SHARED_BYTES = {bytes};
}};
extern "C" __global__ void __launch_bounds__({threads}, {resident}) {symbol}(const __grid_constant__ {params} p) {{
  nv::{kernel}<Config>(p);
}}
"#
    );
    (symbol, source)
}

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(", ")
}

/// One form of WGMMA: `accum (+)= a[64, k] * b[width, k]^T`, with `b` in shared memory.
struct Wgmma {
    name: &'static str,
    /// The instruction's `k` and types.
    suffix: &'static str,
    a_in_registers: bool,
    /// The operands that follow `add`. Only 16-bit operands in shared memory can be transposed.
    settings: &'static str,
}

const E4M3: Wgmma =
    Wgmma { name: "e4m3", suffix: "k32.f32.e4m3.e4m3", a_in_registers: false, settings: "1, 1" };
const FOLDED: Wgmma =
    Wgmma { name: "e5m2_e4m3", suffix: "k32.f32.e5m2.e4m3", a_in_registers: true, ..E4M3 };
const BF16: Wgmma = Wgmma {
    name: "bf16",
    suffix: "k16.f32.bf16.bf16",
    a_in_registers: false,
    settings: "1, 1, 0, 0",
};
const DECODED_BF16: Wgmma = Wgmma { a_in_registers: true, settings: "1, 1, 0", ..BF16 };

impl Wgmma {
    fn wrappers(&self, widths: impl IntoIterator<Item = usize>) -> String {
        widths.into_iter().map(|width| self.wrapper(width)).collect()
    }

    /// Inline PTX has to list every accumulator.
    fn wrapper(&self, width: usize) -> String {
        let Self { name, suffix, settings, .. } = self;
        let (count, b, add, first_a) = (width / 2, width / 2, width / 2 + 1, width / 2 + 2);
        let registers = list(count, |i| format!("%{i}"));
        let outputs = list(count, |i| format!("\"+f\"(accum[{i}])"));
        let (parameter, setup, a, inputs) = if self.a_in_registers {
            let a = format!("{{{}}}", list(4, |i| format!("%{}", first_a + i)));
            ("const u32 (&a)[4]", String::new(), a, list(4, |i| format!("\"r\"(a[{i}])")))
        } else {
            let setup = format!(".reg .b64 a; mov.b64 a, {{%{first_a}, {LAYOUT}}};");
            ("u32 a", setup, "a".to_owned(), "\"r\"(a)".to_owned())
        };
        format!(
            r#"DEVICE void wgmma_{name}(float (&accum)[{count}], {parameter}, u32 b, bool add = true) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{add}, 0; {setup} .reg .b64 b; mov.b64 b, {{%{b}, {LAYOUT}}};\n"
      "wgmma.mma_async.sync.aligned.m64n{width}{suffix} {{{registers}}}, {a}, b, add, {settings}; }}"
      : {outputs} : "r"(b), "r"(int(add)), {inputs});
}}
"#
        )
    }
}
