//! The parameters of the decode layer's three kernels.

use super::gemm::{Activation, Prefetch, TmaDescriptor};
use super::layer::WeightPlanes;
use super::{ChoiceParams, Formula, Integers, Matrices};

kernel_params! {
    /// The tokens that a tile may have room for, with block FP8 and with MX weights.
    const DECODE_WIDTHS: [u32; 2] = [8, 16];
    const DECODE_MX_WIDTH: u32 = 8;
    /// The tiles of MX weights that are decoded side by side.
    const DECODE_MX_SPLIT: u32 = 4;
    /// The most experts that are held, and the most that the kernels choose among themselves.
    const DECODE_HELD_EXPERTS: i32 = 1024;
    const DECODE_CHOSEN_EXPERTS: i32 = 512;
    /// A tile has two halves of this many rows of weights: gate and up, or adjacent ones of down.
    const DECODE_HALF_ROWS: i32 = 32;
    /// The blocks of a gated team, which makes a tile of 128 activations, and the most of down's cluster.
    const DECODE_CLUSTER: i32 = 4;
    /// Each logit is left as this many partial sums.
    const LOGIT_PARTS: i32 = 4;

    const DECODE_INPUT_THREADS: u32 = 256;
    /// There are twice as many where the epilogue quantizes.
    const DECODE_EPILOGUE_WARPS: u32 = 4;
    /// Of either GEMM, with block FP8 and with MX weights. It is over half of a multiprocessor's,
    /// or some would get two blocks and others none.
    const DECODE_SHARED_BYTES: [u32; 2] = [118 * 1024, 140 * 1024];

    /// Inputs in tiles of 128 for each token, in TMA's swizzle: E4M3, or BF16 for MX weights.
    struct DecodeInputs {
        codes: *mut u8,
        scales: *mut f32,
    }

    /// The weights of one half of a tile.
    struct DecodeWeights {
        /// Of block-FP8 codes.
        descriptor: TmaDescriptor,
        planes: WeightPlanes,
        biases: Matrices,
    }

    struct DecodeInputParams {
        hidden_states: Matrices,
        /// Null if the routes are given. Otherwise aligned BF16, like the hidden states.
        router_weight: Matrices,
        logit_bias: Matrices,
        /// `[tokens, experts, LOGIT_PARTS]`.
        logits: *mut f32,
        quantized: DecodeInputs,
        tokens: i32,
        experts: i32,
        hidden: i32,
        /// One of `DECODE_WIDTHS`.
        width: i32,
        is_mx: i32,
        /// These two are as in `SortQuantizeParams`.
        scale_rule: u32,
        for_fp4: i32,
        /// The blocks that work on logits. The others quantize.
        logit_blocks: i32,
        /// Null, or the weight of the shared expert's gate.
        shared_gate: Matrices,
        /// Each token's logit of that gate, as a partial sum for each 256 of `hidden`.
        gate_parts: *mut f32,
    }

    /// What the two GEMMs share. Each array is of the routed experts, then of the shared one.
    struct DecodeExperts {
        /// For each pass over an expert, a tile for each 128 of its width.
        activated: [DecodeInputs; 2],
        /// 0 if there is no shared expert.
        widths: [i32; 2],
        /// The number of held experts that have tokens, and then those in ascending order.
        passes: *mut i32,
        ids: Integers,
        routing_weights: *const f32,
        tokens: i32,
        top_k: i32,
        hidden: i32,
        first_expert: i32,
        held: i32,
    }

    struct DecodeGatedParams {
        /// Gate and up of the routed experts, then of the shared one.
        weights: [DecodeWeights; 4],
        experts: DecodeExperts,
        quantized: DecodeInputs,
        /// Null if the routes are given.
        logits: *const f32,
        choice: ChoiceParams,
        /// The shared expert's gate, up and down, and then the routed experts' gate and up.
        prefetches: [Prefetch; 5],
        activation: Activation,
        power_of_two: i32,
        /// Of the routed experts, then of the shared one.
        formulas: [Formula; 2],
        /// Null if the shared expert has no gate.
        gate_parts: *const f32,
    }

    struct DecodeDownParams {
        /// Of the routed experts, then of the shared one.
        weights: [DecodeWeights; 2],
        experts: DecodeExperts,
        out: Matrices,
        /// The outputs of a cluster: whole strips of 16, and for block FP8 a whole tile.
        cluster_rows: i32,
    }
}
