// The fused layer's first kernel. Its first warps sort a small batch's slots, and the others quantize
// the tokens, so the first GEMM has only one short kernel to wait for.
#include "fp8_scale.cuh"
#include "groups.cuh"
#include "mx_block.cuh"
#include "sm90/mx_decode.cuh"
#include "sm90/ptx.cuh"

namespace {

constexpr int WARP_COLUMNS = WAVE * PACK, BLOCK = 128;

// One slot's row is the number of slots that come before it. Dropped slots come last.
DEVICE void rank_slot(const RankParams& p, int slot) {
  const auto expert_of = [&](int index) {
    return u32(smaller<u64>(u64(integer_at(p.ids, index)) - p.first_expert, p.experts));
  };
  const u32 expert = expert_of(slot);
  u32 lower = 0, same = 0, earlier = 0;
#pragma unroll 8
  for (int other = lane_index(); other < p.slots; other += WAVE) {
    const u32 theirs = expert_of(other);
    lower += theirs < expert, same += theirs == expert, earlier += theirs == expert && other < slot;
  }
  lower = __reduce_add_sync(~0u, lower), same = __reduce_add_sync(~0u, same), earlier = __reduce_add_sync(~0u, earlier);
  if (lane_index() != 0) return;
  const int row = smaller<int>(lower + earlier, p.slots - 1);
  const bool kept = expert < p.experts;
  p.slot_rows[slot] = kept ? row : -1;
  p.row_slots[row] = slot;
  p.row_experts[row] = kept ? int(expert) : -1;
  // A run for every row spares counting the experts in use: all but each expert's first are empty.
  p.runs[1 + 2 * row] = earlier == 0 ? lower : lower + same;
  p.runs[2 + 2 * row] = kept ? int(expert) : UNTOUCHED_ROWS;
  if (slot == 0) p.runs[0] = p.slots;
}

// Calls `convert` on every lane of the warps that have tokens, with a pack that is zero past the row.
template <class Convert> DEVICE void prepare(const PrepareParams& p, Convert convert) {
  await_predecessor();
  const u32 warp = block_index() * (PREPARE_THREADS / WAVE) + wave_index();
  if (warp < p.rank.slots) return rank_slot(p.rank, warp);
  const u32 across = ceil_div(p.columns, WARP_COLUMNS), token = (warp - p.rank.slots) / across;
  const int column = (warp - p.rank.slots) % across * WARP_COLUMNS + lane_index() * PACK;
  if (token < p.tokens) convert(i64(token), column, load_any(p.hidden_states, token, column, p.columns));
}

// Of the values of this many adjacent lanes.
template <int LANES> DEVICE u32 largest_bits(const Floats& values) {
  float largest = 0;
#pragma unroll
  for (float value : values.of) largest = sm90::larger_magnitude(largest, value);
  return wave_max<LANES>(bits_of(largest));
}

}  // namespace

KERNEL(PREPARE_THREADS) sm90_prepare_fp8(const PrepareParams p) {
  prepare(p, [&](i64 token, int column, Floats values) {
    const float scale = scale_for(largest_bits<BLOCK / PACK>(values), p.scale_rule), inverse = 1 / scale;
    if (column >= p.columns) return;
    if (column % BLOCK == 0) p.scales[token * ceil_div(p.columns, BLOCK) + column / BLOCK] = scale;
    const auto pair = [&](int i) { return u32(round_to_e4m3(values.of[i] * inverse, values.of[i + 1] * inverse)); };
    *reinterpret_cast<uint2*>(p.out + token * p.columns + column) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  });
}

// Quantizes to MXFP8, as every backend does, and expands that again for the MX GEMM.
KERNEL(PREPARE_THREADS) sm90_prepare_mx(const PrepareParams p) {
  SHARED uint4 scratch[PREPARE_THREADS / WAVE][WAVE];
  prepare(p, [&](i64 token, int column, Floats values) {
    values = decode(encode(values, false, p.scale_rule), false);
    const uint4 ordered = sm90::to_decoded_order(values.of, p.for_fp4, scratch[wave_index()]);
    const int padded = ceil_div(p.columns, BLOCK) * BLOCK;
    if (column < padded) reinterpret_cast<uint4*>(p.out)[(token * padded + column) / PACK] = ordered;
  });
}
