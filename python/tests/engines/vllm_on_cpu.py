"""Lets vLLM's engine run on a CPU from its published wheel, whose compiled ops are all for CUDA.

These stand in for the ops of attention, batching and greedy sampling. None is part of an MoE layer.
"""

import gc
import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
}

import torch
from vllm import LLM, _cpu_ops
from vllm.platforms import CpuArchEnum, current_platform

# On x86, vLLM insists on a Triton for CPUs. Elsewhere it has a runner that needs none.
type(current_platform).get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
torch.ops._C.init_cpu_memory_env = lambda nodes: None

# What the sampler was given in each step.
LOGITS = []


def engine(model, **options):
    # An earlier engine that was collected later would close the new one's process groups.
    gc.unfreeze()
    gc.collect()
    return LLM(
        str(model),
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        distributed_executor_backend="uni",
        kv_cache_memory_bytes=1 << 26,
        max_model_len=256,
        max_num_seqs=4,
        **options,
    )


def stand_in(function):
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)


def requests(slots, starts):
    """Each request's place in the batch, its slot in the runner's state, and its tokens."""
    bounds = starts.tolist()
    return [(at, slot, slice(*bounds[at : at + 2])) for at, slot in enumerate(slots.tolist())]


@stand_in
def prepare_prefill_inputs_cpu(input_ids, upcoming, slots, starts, tokens, prompt_lengths, done):
    for _, slot, span in requests(slots, starts):
        if done[slot] < prompt_lengths[slot]:
            input_ids[span] = tokens[slot, done[slot] :][: span.stop - span.start]


@stand_in
def prepare_pos_seq_lens_cpu(slots, starts, done, positions, lengths):
    lengths.zero_()
    for at, slot, span in requests(slots, starts):
        lengths[at] = done[slot] + span.stop - span.start
        positions[span] = torch.arange(done[slot], lengths[at])


@stand_in
def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last, starts, lengths, prompts, *rest):
    for at, slot, span in requests(slots, starts):
        if lengths[at] > prompts[slot]:
            input_ids[span] = last[slot]
    return starts[1 : len(slots) + 1].long() - 1


@stand_in
def post_update_cpu(slots, done, last, counts, sampled, new, rejected, starts, tokens, totals):
    for at, slot, span in requests(slots, starts):
        done[slot] += span.stop - span.start
        if new[at]:
            last[slot] = tokens[slot, totals[slot]] = sampled[at, 0].item()
            totals[slot] += 1


@stand_in
def gather_block_table_cpu(tables, out, slots, *rest):
    out[: len(slots)] = tables[slots]


@stand_in
def compute_slot_mapping_cpu(tables, out, slots, starts, positions, block, enabled, padding):
    out.fill_(padding)
    for _, slot, span in requests(slots, starts):
        out[span] = tables[slot, positions[span] // block] * block + positions[span] % block


@stand_in
def gumbel_sample_cpu(logits, *rest):
    LOGITS.append(logits.clone())
    return logits.argmax(-1)


@stand_in
def apply_logit_bias_cpu(*arguments):
    """No request here has a bias."""


@stand_in
def cpu_attn_get_scheduler_metadata(**arguments):
    """The attention below has no schedule."""


# A cache is [blocks, heads, tokens of a block, width].
@stand_in
def cpu_attn_reshape_and_cache(key, value, keys, values, places, *rest, **options):
    (rows,) = (places >= 0).nonzero(as_tuple=True)
    block, within = places[rows] // keys.shape[2], places[rows] % keys.shape[2]
    keys[block, :, within], values[block, :, within] = key[rows], value[rows]


@stand_in
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options
):
    for at, _, span in requests(torch.arange(len(seq_lens)), query_start_loc):
        length, new = int(seq_lens[at]), span.stop - span.start
        keys, values = (
            cache[block_table[at]].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(new, length, dtype=torch.bool).tril(length - new)
        attended = torch.nn.functional.scaled_dot_product_attention(
            query[span].transpose(0, 1).float(), keys, values, mask, scale=scale, enable_gqa=True
        )
        output[span] = attended.transpose(0, 1).reshape(output[span].shape)
