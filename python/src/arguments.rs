//! The library's errors name the fields of a descriptor, which Python derives from its arguments.
//! This says which argument each comes from.

/// In words that follow "is".
pub fn source_of(op: &str, field: &str) -> Option<&'static str> {
    let gemm = op.ends_with("gemm");
    Some(match (op, field) {
        ("k_grouped_gemm", "m") => "the size of `a` that is not summed over",
        ("k_grouped_gemm", "n") => "the size of `b` that is not summed over",
        ("k_grouped_gemm", "groups") => "the length of `parts`",
        (_, "m") if gemm => "the number of rows of `a`",
        (_, "n") if gemm => "the number of rows of `b`",
        (_, "groups") if gemm => "the number of matrices in `b`",
        (_, "k") if gemm => "the size of `a` and `b` that is summed over",
        (_, "grouping") if gemm => "`rows`",
        (_, "a_layout") => "`a.layout`",
        (_, "b_layout") => "`b.layout`",
        ("mx_gemm", "weights") => "the type of `b.codes`",
        ("mx_quantize" | "mx_dequantize" | "mx_shuffle", "codes") => "the type of the codes of `x`",
        ("mx_quantize" | "mx_dequantize" | "mx_shuffle", "k") | (_, "columns") => {
            "the last size of `x`"
        }
        (_, "input") => "the type of `x`",
        (_, "output") => "`dtype`, or the type of `out`",
        ("combine", "dtype") => "the type of `rows`",
        ("combine", "capacity") => "the length of `rows`",
        ("combine", "hidden") => "the last size of `rows`",
        ("combine", "tokens" | "top_k") => "a size of `weights`",
        ("swiglu", "dtype") => "the type of `gate_up`",
        ("swiglu", "intermediate") => "half of the last size of `gate_up`",
        ("swiglu", "gate_bias" | "up_bias") => "in `biases`",
        ("write_slice", "window") => "the shape of `source`, placed at `starts`",
        (_, "dtype") => "the type of `hidden_states`",
        (_, "hidden") => "the last size of `hidden_states`",
        (_, "tokens") => "the number of rows of `hidden_states`",
        ("permute", "top_k") => "the last size of `ids`",
        (_, "top_k") => "`router.top_k`, or without a router the last size of `ids`",
        ("router", "experts") => "the length of `router.weight`",
        ("moe_layer", "experts") => "`total_experts`, or the length of `router.weight`",
        ("moe_layer", "intermediate") => "the number of rows of `experts.gate`",
        ("moe_layer", "shared.intermediate") => "the number of rows of `shared.gate`",
        ("moe_layer", "held_experts") => "the range of `experts`, which starts at `first_expert`",
        (_, "routing.groups") => "`router.groups`",
        (_, "routing.kept_groups") => "`router.kept_groups`",
        (_, "routing.scale") => "`router.scale`",
        _ => return None,
    })
}
