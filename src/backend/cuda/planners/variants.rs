//! Every compiled form of NVIDIA's GEMMs. The build script makes an entry point of each row, and
//! the planner scores them. It compiles this file too, so it uses nothing of the crate.

use self::Codes::{Bf16, Fp8, Fp8Row, Int4, Mxfp4, Mxfp8, Nvfp4};

/// Two consumer warpgroups, and on Hopper one of producers.
pub const THREADS: u32 = 384;
const MMA_THREADS: u32 = 256;
/// The largest cluster that every Hopper chip runs.
pub const MAX_CLUSTER: usize = 8;

const TILE_K: usize = 128;
/// Of a multiprocessor, and what the driver keeps of it for each block.
const SHARED_BYTES: usize = 228 * 1024;
const RESERVED_BYTES: usize = 1024;
/// The most that a block may have on every card from compute capability 8.0 on.
const MMA_SHARED_BYTES: usize = 99 * 1024;
/// The tiles that a block of that kernel has found and not yet multiplied, and some padding.
const TILE_LIST_BYTES: usize = 512;
const MAX_STAGES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub tile_m: usize,
    pub tile_n: usize,
    /// The columns of one WGMMA. A tile's chunks take turns in one set of partial sums.
    pub chunk_n: usize,
    /// The blocks of `k` whose WGMMAs and promotions overlap, in two sets of partial sums if over 1.
    pub burst: usize,
    /// The 2 KB buffers through which each warp's results leave. More leave room for fewer stages.
    pub store_buffers: usize,
    /// Whether `b` has a scale for each row, and not for each 128.
    pub row_scales: bool,
    /// Whether the blocks of a cluster divide `k` and add up their sums.
    pub split_k: bool,
    /// Whether its two chunks are the gate and up of an activation.
    pub gated: bool,
    /// Whether it gathers its rows from their tokens. Only a gated one can.
    pub gathers: bool,
}

const fn tile(tile_n: usize, chunk_n: usize) -> Variant {
    let (row_scales, split_k, gated, gathers) = (false, false, false, false);
    Variant {
        tile_m: 128,
        tile_n,
        chunk_n,
        burst: 1,
        store_buffers: 2,
        row_scales,
        split_k,
        gated,
        gathers,
    }
}

/// Only one warpgroup has rows, so no other fills the gaps between its WGMMAs.
const fn short(tile_n: usize) -> Variant {
    Variant { tile_m: 64, burst: 4, ..tile(tile_n, tile_n) }
}

pub const VARIANTS: &[Variant] = &[
    tile(256, 128),
    Variant { store_buffers: 3, ..tile(192, 192) },
    tile(128, 128),
    tile(96, 96),
    tile(80, 80),
    tile(64, 64),
    short(128),
    short(64),
    Variant { split_k: true, ..short(128) },
    Variant { split_k: true, ..short(64) },
    Variant { split_k: true, ..tile(128, 128) },
    Variant { split_k: true, ..tile(64, 64) },
    Variant { row_scales: true, store_buffers: 3, ..tile(192, 96) },
    Variant { row_scales: true, ..tile(128, 128) },
    Variant { gated: true, ..tile(256, 128) },
    Variant { gated: true, gathers: true, ..tile(256, 128) },
    Variant { gated: true, gathers: true, split_k: true, tile_m: 16, ..tile(256, 128) },
];

impl Variant {
    pub fn symbol(&self) -> String {
        let gated = if self.gathers { "_gated" } else { "_gated_permuted" };
        let traits = [(self.row_scales, "_rows"), (self.gated, gated), (self.split_k, "_split")];
        let suffix: String = traits.iter().filter(|(has, _)| *has).map(|(_, name)| *name).collect();
        format!("sm90_{}x{}{suffix}", self.tile_m, self.tile_n)
    }

    /// Whether its tiles start on multiples of 64 columns, which is what TMA stores at a time.
    pub const fn is_aligned(&self) -> bool {
        self.tile_n.is_multiple_of(64)
    }

    /// Codes, scales and two barriers.
    const fn stage_bytes(&self) -> usize {
        let scales = 640 + if self.row_scales { self.tile_n * 4 } else { 0 };
        (self.tile_m + self.tile_n) * TILE_K + scales + 16
    }

    /// Sums on their way out, and the queue of tiles.
    const fn fixed_bytes(&self) -> usize {
        let partial_sums = (self.tile_m + MAX_CLUSTER - 1) * self.tile_n * 4;
        (if self.split_k { partial_sums } else { self.store_buffers * self.tile_m * 128 }) + 448
    }

    pub const fn shared(&self) -> SharedMemory {
        SharedMemory::fit(1, self.fixed_bytes(), self.stage_bytes())
    }
}

/// The weight rows that one WGMMA of each warpgroup multiplies in a mixed-input GEMM.
pub const SLAB_ROWS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MixedVariant {
    /// The tokens that its WGMMAs may take. Each tile uses the fewest that hold its rows.
    pub widths: &'static [usize],
    pub codes: Codes,
    pub role: MixedRole,
    pub math: Math,
    /// The slabs of weights in a stage. With one, there are registers for twice the tokens, and a
    /// gated tile runs through `k` twice.
    pub slabs: usize,
    /// Otherwise it is the kernel in `kernels-cuda/sm80`.
    pub wgmma: bool,
}

/// What the tensor cores multiply. Unless it is BF16, the activations are FP8 with 1x128 scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Math {
    Bf16,
    /// E5M2 codes, into which the weights' scales are folded.
    Folded,
    /// The codes of block FP8, as they are.
    Fp8,
}

/// The formats of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    Fp8,
    Mxfp4,
    Mxfp8,
    Bf16,
    Fp8Row,
    Nvfp4,
    Int4,
}

impl Codes {
    /// The format's name, and its decoder's.
    pub const fn names(self) -> [&'static str; 2] {
        match self {
            Fp8 => ["fp8", "Fp8Decoder"],
            Mxfp4 => ["mxfp4", "MxDecoder"],
            Mxfp8 => ["mxfp8", "MxDecoder"],
            Bf16 => ["bf16", "PlainDecoder"],
            Fp8Row => ["fp8_row", "Fp8RowDecoder"],
            Nvfp4 => ["nvfp4", "Nvfp4Decoder"],
            Int4 => ["int4", "Int4Decoder"],
        }
    }

    pub const fn bits(self) -> usize {
        match self {
            Mxfp4 | Nvfp4 | Int4 => 4,
            Fp8 | Mxfp8 | Fp8Row => 8,
            Bf16 => 16,
        }
    }

    pub const fn is_mx(self) -> bool {
        matches!(self, Mxfp4 | Mxfp8)
    }

    /// The `k` of a stage. Shared memory would hold only two stages of BF16 if they were as deep.
    pub const fn stage_k(self) -> usize {
        if self.bits() == 16 { TILE_K / 2 } else { TILE_K }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MixedRole {
    Plain,
    /// As in [`Variant::gated`].
    Gated,
    /// The activations have FP32 scales.
    Rescaled,
}

const FEW: &[usize] = &[8, 16, 24, 32];
const MANY: &[usize] = &[32, 64, 96, 112, 128];
/// Each width is code of its own, so the formats that are used less have fewer.
const FEW_COARSE: &[usize] = &[8, 16, 32];
const MANY_COARSE: &[usize] = &[64, 96, 128];
const UP_TO_64: &[usize] = &[8, 16, 32, 48, 64];
const SHORT: &[usize] = &[32, 48, 64, 80, 96];
/// Beyond 256, so that groups of about that many rows fit one tile.
const TALL: &[usize] = &[128, 160, 192, 224, 256, 272, 288];

const fn decoded(widths: &'static [usize], codes: Codes, role: MixedRole) -> MixedVariant {
    MixedVariant { widths, codes, role, math: Math::Bf16, slabs: 2, wgmma: true }
}

const fn folded(widths: &'static [usize], slabs: usize, role: MixedRole) -> MixedVariant {
    MixedVariant { widths, codes: Mxfp4, role, math: Math::Folded, slabs, wgmma: true }
}

const fn block_fp8(widths: &'static [usize], role: MixedRole) -> MixedVariant {
    MixedVariant { math: Math::Fp8, ..decoded(widths, Fp8, role) }
}

pub const MIXED_VARIANTS: &[MixedVariant] = &[
    block_fp8(UP_TO_64, MixedRole::Plain),
    block_fp8(UP_TO_64, MixedRole::Gated),
    block_fp8(&[16, 32, 48, 64, 80, 96], MixedRole::Gated),
    decoded(MANY, Mxfp4, MixedRole::Plain),
    decoded(MANY, Mxfp4, MixedRole::Gated),
    decoded(MANY, Mxfp4, MixedRole::Rescaled),
    decoded(MANY, Mxfp8, MixedRole::Plain),
    decoded(MANY, Mxfp8, MixedRole::Gated),
    decoded(FEW, Mxfp4, MixedRole::Plain),
    decoded(FEW, Mxfp4, MixedRole::Gated),
    decoded(FEW, Mxfp4, MixedRole::Rescaled),
    decoded(FEW, Mxfp8, MixedRole::Plain),
    decoded(FEW, Mxfp8, MixedRole::Gated),
    decoded(MANY_COARSE, Bf16, MixedRole::Plain),
    decoded(MANY_COARSE, Bf16, MixedRole::Gated),
    decoded(FEW_COARSE, Bf16, MixedRole::Plain),
    decoded(FEW_COARSE, Bf16, MixedRole::Gated),
    decoded(MANY_COARSE, Fp8Row, MixedRole::Plain),
    decoded(MANY_COARSE, Fp8Row, MixedRole::Gated),
    decoded(FEW_COARSE, Fp8Row, MixedRole::Plain),
    decoded(FEW_COARSE, Fp8Row, MixedRole::Gated),
    decoded(MANY_COARSE, Nvfp4, MixedRole::Plain),
    decoded(MANY_COARSE, Nvfp4, MixedRole::Gated),
    decoded(FEW_COARSE, Nvfp4, MixedRole::Plain),
    decoded(FEW_COARSE, Nvfp4, MixedRole::Gated),
    decoded(MANY_COARSE, Int4, MixedRole::Plain),
    decoded(MANY_COARSE, Int4, MixedRole::Gated),
    decoded(FEW_COARSE, Int4, MixedRole::Plain),
    decoded(FEW_COARSE, Int4, MixedRole::Gated),
    folded(SHORT, 1, MixedRole::Plain),
    folded(&[224, 256], 1, MixedRole::Plain),
    folded(TALL, 1, MixedRole::Plain),
    folded(SHORT, 2, MixedRole::Gated),
    folded(SHORT, 1, MixedRole::Gated),
    folded(TALL, 1, MixedRole::Gated),
];

/// The tall tiles are what two stages and the registers have room for.
const MMA_SHORT: &[usize] = &[32, 48, 64];
const MMA_MIDDLE: &[usize] = &[64, 96];

const fn mma(widths: &'static [usize], codes: Codes, math: Math) -> [MixedVariant; 4] {
    let tall = MixedVariant { math, wgmma: false, ..decoded(widths, codes, MixedRole::Plain) };
    // With half the registers, these have room for their partial sums or scales beside only so many.
    let few = if codes.bits() == 8 { &[8, 16] } else { FEW_COARSE };
    let (few, role) = (MixedVariant { widths: few, ..tall }, MixedRole::Gated);
    [tall, few, MixedVariant { role, ..tall }, MixedVariant { role, ..few }]
}

const fn mma_rescaled(widths: &'static [usize]) -> MixedVariant {
    MixedVariant { wgmma: false, ..decoded(widths, Mxfp4, MixedRole::Rescaled) }
}

/// Block FP8's plain kernels take activations with FP32 scales too.
const MMA_VARIANTS: &[&[MixedVariant]] = &[
    &mma(MMA_MIDDLE, Fp8, Math::Fp8),
    &mma(MMA_SHORT, Fp8, Math::Bf16),
    &mma(&[64, 96, 112], Mxfp4, Math::Bf16),
    &mma(MMA_SHORT, Mxfp8, Math::Bf16),
    &mma(&[64, 96, 112, 128], Bf16, Math::Bf16),
    &mma(MMA_SHORT, Fp8Row, Math::Bf16),
    &mma(MMA_MIDDLE, Nvfp4, Math::Bf16),
    &mma(MMA_SHORT, Int4, Math::Bf16),
    &[mma_rescaled(MMA_SHORT), mma_rescaled(&[16])],
];

/// Those of a target with WGMMA, or else of one whose `mma.sync` has FP8 or lacks it.
pub fn mixed_variants(fp8_mma: Option<bool>) -> impl Iterator<Item = &'static MixedVariant> {
    let all = if fp8_mma.is_some() { MMA_VARIANTS } else { &[MIXED_VARIANTS] };
    all.iter()
        .copied()
        .flatten()
        .filter(move |it| it.wgmma || it.codes != Fp8 || Some(it.math == Math::Fp8) == fp8_mma)
}

impl MixedVariant {
    pub const fn threads(&self) -> u32 {
        if self.wgmma { THREADS } else { MMA_THREADS }
    }

    pub const fn tile_m(&self) -> usize {
        self.widths[self.widths.len() - 1]
    }

    /// The rows of results that its epilogue collects in shared memory at a time.
    pub const fn buffer_rows(&self) -> usize {
        let most = match (self.math, self.role) {
            (Math::Fp8, MixedRole::Gated) => 32,
            (Math::Bf16 | Math::Fp8, _) => 64,
            (Math::Folded, MixedRole::Gated) => 160,
            (Math::Folded, _) => 1,
        };
        if self.tile_m() < most { self.tile_m() } else { most }
    }

    /// Whether each block of `k` is summed apart, to be scaled by its tokens' factors.
    pub const fn promotes(&self) -> bool {
        matches!(self.codes, Fp8) || matches!(self.role, MixedRole::Rescaled)
    }

    /// As in [`Variant::gathers`]. A tile with two passes would have to gather its rows twice.
    pub fn gathers(&self) -> bool {
        self.role == MixedRole::Gated && self.slabs == 2
    }

    pub fn symbol(&self) -> String {
        let role = match self.role {
            MixedRole::Plain => "",
            MixedRole::Gated if self.gathers() => "_gated",
            MixedRole::Gated => "_gated_permuted",
            MixedRole::Rescaled => "_rescaled",
        };
        let ([name, _], math) =
            (self.codes.names(), if self.math == Math::Folded { "_fp8" } else { "" });
        let family = match (self.wgmma, self.math) {
            (true, _) => "sm90",
            (false, Math::Fp8) => "sm89",
            (false, _) => "sm80",
        };
        format!("{family}_{name}{math}_{}x{}{role}", self.tile_m(), self.slabs * SLAB_ROWS)
    }

    pub const fn shared(&self) -> SharedMemory {
        let (a_bytes, weight_rows) =
            (if matches!(self.math, Math::Bf16) { 2 } else { 1 }, self.slabs * SLAB_ROWS);
        let codes =
            (a_bytes * self.tile_m() + weight_rows * self.codes.bits() / 8) * self.codes.stage_k();
        let scales = (weight_rows + self.tile_m()) * 4;
        if !self.wgmma {
            return self.mma_shared(codes, MMA_SHARED_BYTES / (codes + scales));
        }
        let scales = match self.codes {
            Mxfp4 | Mxfp8 => scales,
            Fp8 => self.tile_m() * 4 + 16,
            Bf16 | Fp8Row | Nvfp4 | Int4 => 32,
        };
        let buffer_row_bytes = match (self.math, self.role) {
            (Math::Folded, _) => 272,
            (Math::Fp8, MixedRole::Gated) => 528,
            (Math::Bf16 | Math::Fp8, _) => 256,
        };
        // With few tokens, decoding 4 bits takes longer than loading them unless twice the warps do it.
        let resident = if self.codes.bits() == 4 && self.tile_m() <= 32 { 2 } else { 1 };
        SharedMemory::fit(
            resident,
            self.buffer_rows() * buffer_row_bytes + 512,
            codes + scales + 16,
        )
    }

    /// For the `mma.sync` kernel, whose stages each have this many bytes of codes.
    const fn mma_shared(&self, codes: usize, stages: usize) -> SharedMemory {
        // The tallest tiles have room for their list only where scales are left out.
        let has_scales = self.codes.is_mx() || matches!(self.codes, Fp8);
        let of_rows = if has_scales { self.slabs * SLAB_ROWS } else { 0 };
        let of_tokens = if self.promotes() { self.tile_m() } else { 0 };
        let bytes = stages * (codes + 4 * (of_rows + of_tokens)) + TILE_LIST_BYTES;
        assert!(bytes <= MMA_SHARED_BYTES);
        // Two short tiles share a multiprocessor that has the memory, so each has half the registers.
        SharedMemory { resident: if self.tile_m() <= 32 { 2 } else { 1 }, stages, bytes }
    }
}

/// Each kernel asserts that its shared memory fits in `bytes`.
#[derive(Clone, Copy)]
pub struct SharedMemory {
    /// The blocks that share a multiprocessor.
    pub resident: usize,
    pub stages: usize,
    pub bytes: usize,
}

impl SharedMemory {
    const fn fit(resident: usize, fixed_bytes: usize, stage_bytes: usize) -> Self {
        let fit = (SHARED_BYTES / resident - RESERVED_BYTES - fixed_bytes) / stage_bytes;
        let stages = if fit < MAX_STAGES { fit } else { MAX_STAGES };
        Self { resident, stages, bytes: (fixed_bytes + stages * stage_bytes).next_multiple_of(128) }
    }
}

/// The experts in a tile of the router's logits.
pub const ROUTER_WIDTHS: [usize; 3] = [32, 64, 128];
