//! The parameters of the router's kernels, and of the sort that uses its counts.

use super::gemm::TmaDescriptor;
use super::layer::SortingParams;
use super::{ChoiceParams, Matrices};

kernel_params! {
    /// The columns of one stage of the logits' pipeline, which are those of one FP8 scale.
    const ROUTER_BLOCK_K: i32 = 128;
    const ROUTER_MAX_STAGES: i32 = 8;
    /// A logit is the sum, in order, of at most this many chunks of `hidden`.
    const ROUTER_MAX_CHUNKS: i32 = 8;
    const ROUTER_MAX_EXPERTS: i32 = 512;

    /// Where the router leaves the tokens as dense E4M3 with 1x128 scales.
    struct QuantizedTokens {
        /// Null if it is not to quantize them.
        codes: *mut u8,
        scales: *mut f32,
        /// Of a row, and of a block.
        scale_strides: [i64; 2],
        power_of_two: i32,
    }

    /// Dense FP32 `[count, tokens, row_floats]`. The sum over the first axis, in order, is the logits.
    struct PartialLogits {
        first: *mut f32,
        count: i32,
        /// The experts, rounded up to a multiple of 8.
        row_floats: i32,
    }

    /// The grid has a block for each tile and each `chunks_per_block` chunks.
    struct RouterLogitsParams {
        /// Of the hidden states and of the weight, if `by_tma`.
        descriptors: [TmaDescriptor; 2],
        operands: [Matrices; 2],
        partials: PartialLogits,
        quantized: QuantizedTokens,
        tokens: i32,
        experts: i32,
        hidden: i32,
        /// 64 for each consumer warpgroup.
        tile_m: i32,
        /// The rows of the hidden states that a stage is filled with, at most `tile_m`.
        loaded_rows: i32,
        stages: i32,
        k_blocks_per_chunk: i32,
        chunks_per_block: i32,
        by_tma: i32,
    }

    /// The partial logits of `router_parts.cu`, and the experts of one of its blocks.
    const ROUTER_PARTS: i32 = 8;
    const ROUTER_PART_EXPERTS: i32 = 8;

    struct RouterPartsParams {
        hidden_states: Matrices,
        weight: Matrices,
        partials: PartialLogits,
        tokens: i32,
        experts: i32,
        hidden: i32,
    }

    /// On Hopper, and on the other cards, where each warp gets all the registers that it needs.
    const ROUTER_CHOICE_WARPS: [u32; 2] = [32, 16];
    /// The most tokens that a block of the choice takes. A count of them fits a byte.
    const ROUTER_BLOCK_TOKENS: i32 = 128;

    /// How often each block of the choice took each expert: dense `[blocks, row_bytes]` bytes.
    struct ExpertCounts {
        /// Null if they are not wanted.
        first: *mut u8,
        row_bytes: i32,
        block_tokens: i32,
    }

    struct RouterChoiceParams {
        choice: ChoiceParams,
        partials: PartialLogits,
        bias: Matrices,
        counts: ExpertCounts,
    }

    const PLACE_THREADS: u32 = 1024;
    /// With more, a thread's sum of counts could overflow 16 bits.
    const PLACE_MAX_BLOCKS: i32 = 2048;

    /// The grid is that of the choice which made `counts`.
    struct PlaceParams {
        sorting: SortingParams,
        counts: ExpertCounts,
    }
}
