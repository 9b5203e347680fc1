//! The parameters of `router_logits.cu` and `router_choice.cu`.

use super::rows::{Integers, Matrices};

kernel_params! {
    const LOGITS_THREADS: u32 = 256;
    /// The side of the tile for operands that are not both aligned BF16.
    const GENERAL_LOGITS_TILE: i32 = 32;

    struct LogitsParams {
        hidden_states: Matrices,
        weight: Matrices,
        bias: Matrices,
        logits: Matrices,
        tokens: i32,
        experts: i32,
        hidden: i32,
    }

    const CHOICE_THREADS: u32 = 128;
    const MAX_ROUTED_EXPERTS: i32 = 2048;

    const SCORING_SOFTMAX: i32 = 0;
    const SCORING_SIGMOID: i32 = 1;
    const SCORING_SQRT_SOFTPLUS: i32 = 2;

    struct ChoiceParams {
        logits: Matrices,
        correction: Matrices,
        /// The caller's ids, or else `chosen_ids` is written.
        given_ids: Integers,
        chosen_ids: *mut i32,
        weights: *mut f32,
        tokens: i32,
        experts: i32,
        /// At most a wave's lanes, like `groups`.
        top_k: i32,
        /// 1 unless some are left out.
        groups: i32,
        kept_groups: i32,
        scoring: i32,
        renormalize: i32,
        epsilon: f32,
        scale: f32,
    }
}
