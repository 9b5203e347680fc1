// Does for grouped experts what the router has not. Its first blocks sort the slots, and the others quantize
// the tokens, so the first GEMM has only one kernel to wait for.
#include "mx_block.cuh"
#include "common/block_scale.cuh"
#include "common/decode_codes.cuh"
#include "common/mx_fold.cuh"
#include "common/sorting.cuh"

namespace {

constexpr int WARPS = SORT_QUANTIZE_THREADS / WAVE, WARP_COLUMNS = WAVE * PACK, BLOCK = 128;

// A block finds one expert's rows by looking at every slot, twice, so blocks need nothing of each other.
// Dropped slots are one more expert, the last.
template <class Id> DEVICE void scan_slots(const SortingParams& p, u32 expert) {
  constexpr int AT_ONCE = 32 / sizeof(Id);
  SHARED u32 all_lower[WARPS], all_same[WARPS];
  const int lane = lane_index(), warp = wave_index(), each = ceil_div<int>(p.slots, SORT_QUANTIZE_THREADS) * WAVE;
  const int end = smaller((warp + 1) * each, p.slots);
  const auto scan = [&](auto visit) {
#pragma unroll 1
    for (int first = warp * each; first < end; first += AT_ONCE * WAVE) {
      Id ids[AT_ONCE];
#pragma unroll
      for (int i = 0, slot = first + lane; i < AT_ONCE; ++i, slot += WAVE) ids[i] = slot < end ? reinterpret_cast<const Id*>(p.ids.address)[slot] : 0;
#pragma unroll
      for (int i = 0, slot = first + lane; i < AT_ONCE; ++i, slot += WAVE)
        visit(slot, slot < end ? u32(smaller<Id>(ids[i] - p.first_expert, p.experts)) : ~0u);
    }
  };

  u32 lower = 0, same = 0;
  scan([&](int, u32 theirs) { lower += theirs < expert, same += theirs == expert; });
  lower = __reduce_add_sync(~0u, lower), same = __reduce_add_sync(~0u, same);
  if (lane == 0) all_lower[warp] = lower, all_same[warp] = same;
  sync_block();
  const auto total = [&](const u32* counts, int warps) { return __reduce_add_sync(~0u, lane < warps ? counts[lane] : 0); };
  const u32 first_row = total(all_lower, WARPS), rows = total(all_same, WARPS);
  u32 next = first_row + total(all_same, warp);
  const bool kept = expert < p.experts;
  if (kept && thread_index() == 0) p.first_rows[expert] = first_row, p.row_counts[expert] = rows;
  if (same == 0) return;

  scan([&](int slot, u32 theirs) {
    const u32 found = wave_ballot(theirs == expert);
    if (found == 0) return;
    if (theirs == expert) {
      const int row = smaller<u32>(next + count_ones(found & (1u << lane) - 1), p.slots - 1);
      p.slot_rows[slot] = kept ? row : -1;
      p.row_slots[row] = slot;
      p.row_experts[row] = kept ? int(expert) : -1;
    }
    next += count_ones(found);
  });
}

// Calls `convert` on every lane of the warps that have tokens, with a pack that is zero past the row.
template <class Convert> DEVICE void sort_or_quantize(const SortQuantizeParams& p, Convert convert) {
  pdl_launch_and_wait();
  nv::finish_sorting(p.sorting);
  if (block_index() < p.sorting_blocks)
    return p.sorting.ids.bytes_each == 8 ? scan_slots<u64>(p.sorting, block_index()) : scan_slots<u32>(p.sorting, block_index());
  const u32 warp = (block_index() - p.sorting_blocks) * WARPS + wave_index(), across = ceil_div(p.columns, WARP_COLUMNS);
  const u32 token = warp / across;
  const int column = warp % across * WARP_COLUMNS + lane_index() * PACK;
  if (token < p.tokens) convert(i64(token), column, load_any(p.hidden_states, token, column, p.columns));
}

// For a FOLDED MX GEMM the scales are powers of two, which round the tokens as MXFP8 does, subnormals apart.
template <bool FOLDED> DEVICE void sort_or_quantize_to_fp8(const SortQuantizeParams& p) {
  const int row_bytes = FOLDED ? ceil_div(p.columns, BLOCK) * BLOCK : p.columns;
  sort_or_quantize(p, [&](i64 token, int column, Floats values) {
    const nv::BlockScale of_block(nv::largest_bits<BLOCK / PACK>(values.of), FOLDED || p.scale_rule);
    nv::CodeRun run = {of_block.encode(values.of), column};
    if constexpr (FOLDED) run = nv::to_folded_order(run);
    if (column >= row_bytes) return;
    const auto store = [&](i64 row) {
      if (column % BLOCK == 0) p.scales[row * p.scale_strides[0] + column / BLOCK * p.scale_strides[1]] = of_block.scale;
      *reinterpret_cast<uint2*>(p.out + row * row_bytes + run.column) = run.codes;
    };
    if (!p.copies) return store(token);
    if (p.sorting.shared_rows > 0) store(p.sorting.slots + token);
    const int top_k = p.sorting.top_k;
    constexpr int AT_ONCE = 8;
    for (int first = 0; first < top_k; first += AT_ONCE) {
      u32 rows[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) rows[i] = first + i < top_k ? p.sorting.slot_rows[token * top_k + first + i] : -1;
#pragma unroll
      for (u32 row : rows)
        if (row < p.sorting.slots) store(row);
    }
  });
}

// `round` changes a lane's values as quantizing them would.
DEVICE void sort_or_round_to_bf16(const SortQuantizeParams& p, int order, auto round) {
  SHARED uint4 scratch[WARPS][WAVE];
  sort_or_quantize(p, [&](i64 token, int column, Floats values) {
    const uint4 ordered = nv::to_decoded_order(round(values).of, order, scratch[wave_index()]);
    const int padded = ceil_div(p.columns, BLOCK) * BLOCK;
    if (column < padded) reinterpret_cast<uint4*>(p.out)[(token * padded + column) / PACK] = ordered;
  });
}

}  // namespace

// As many blocks as a multiprocessor has threads for.
#define SORT_QUANTIZE_KERNEL RESIDENT_KERNEL(SORT_QUANTIZE_THREADS, __CUDA_ARCH__ == 900 ? 8 : 6)

#if __CUDA_ARCH__ >= 900
SORT_QUANTIZE_KERNEL nv_sort_quantize_folded(const SortQuantizeParams p) { sort_or_quantize_to_fp8<true>(p); }
#endif

SORT_QUANTIZE_KERNEL nv_sort_quantize_bf16(const SortQuantizeParams p) {
  sort_or_round_to_bf16(p, p.order, [](Floats values) { return values; });
}

// Quantizes the tokens as every backend does, and expands them again for the BF16 tensor cores.
SORT_QUANTIZE_KERNEL nv_sort_quantize_mx(const SortQuantizeParams p) {
  sort_or_round_to_bf16(p, p.order ? ORDER_FP4 : ORDER_FP8, [&](Floats values) { return decode(encode(values, false, p.scale_rule), false); });
}

#if __CUDA_ARCH__ >= 890
SORT_QUANTIZE_KERNEL nv_sort_quantize_fp8(const SortQuantizeParams p) { sort_or_quantize_to_fp8<false>(p); }
#else
// The same for block FP8, where the tensor cores have none.
SORT_QUANTIZE_KERNEL nv_sort_quantize_expanded(const SortQuantizeParams p) {
  sort_or_round_to_bf16(p, ORDER_FP8, [&](Floats values) {
    const nv::BlockScale of_block(nv::largest_bits<BLOCK / PACK>(values.of), p.scale_rule);
    const uint2 codes = of_block.encode(values.of);
    values = decode({{codes.x, codes.y}, ONE_SCALE}, false);
#pragma unroll
    for (float& value : values.of) value *= of_block.scale;
    return values;
  });
}
#endif
