//! The parameters of the decode layer's three kernels.

use super::gemm::{Activation, Rows, Scales, TmaDescriptor};
use super::{ChoiceParams, Integers, Matrices};

kernel_params! {
    /// The tokens that its WGMMAs may take.
    const DECODE_WIDTHS: [u32; 2] = [8, 16];
    /// The most experts that are held, and the most that the kernels choose among themselves.
    const DECODE_HELD_EXPERTS: i32 = 1024;
    const DECODE_CHOSEN_EXPERTS: i32 = 512;
    /// A tile has two halves of this many rows of weights: gate and up, or adjacent ones of down.
    const DECODE_HALF_ROWS: i32 = 32;
    /// The blocks of a gated cluster, which share a scale of 128 activations, and the most of down's.
    const DECODE_CLUSTER: i32 = 4;
    /// Each logit is left as this many partial sums.
    const LOGIT_PARTS: i32 = 4;

    /// Of the three kernels.
    const DECODE_THREADS: [u32; 3] = [256, 512, 256];
    /// Of either GEMM. It is over half of a multiprocessor's, or some would get two blocks and others none.
    const DECODE_SHARED_BYTES: u32 = 118 * 1024;

    /// Quantized inputs, in tiles of 128 codes for each token. Those are in WGMMA's swizzle.
    struct DecodeInputs {
        codes: *mut u8,
        scales: *mut f32,
    }

    /// The weights of one half of a tile.
    struct DecodeWeights {
        codes: TmaDescriptor,
        scales: Scales,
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
        power_of_two: i32,
        /// The blocks that work on logits. The others quantize.
        logit_blocks: i32,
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
        /// The shared expert's gate, up and down, to prefetch.
        shared_codes: [Rows; 3],
        activation: Activation,
        power_of_two: i32,
    }

    struct DecodeDownParams {
        /// Of the routed experts, then of the shared one.
        weights: [DecodeWeights; 2],
        experts: DecodeExperts,
        out: Matrices,
    }
}
