// Packs tokens for an all-to-all exchange of fixed size. The first kernel hands out the rows, and the second quantizes
// each token once and writes it to all of its rows.
#include "fp8_scale.cuh"
#include "row_packs.cuh"

#include "params/dispatch.h"
#include "params/quantize.h"

namespace {

constexpr int WAVES = ROW_THREADS / WAVE, NONE = -1;

DEVICE int rank_of(const DispatchParams& p, int slot) {
  const u64 id = integer_at(p.ids, slot);
  const u32 rank = id < u64(p.experts) ? p.owners[id] : NONE;
  return rank < u32(p.ranks) ? int(rank) : NONE;
}

DEVICE void set_route(const DispatchParams& p, int row, int choice, int id, float weight) {
  reinterpret_cast<int*>(row_of(p.row_ids, row))[choice] = id;
  reinterpret_cast<float*>(row_of(p.row_weights, row))[choice] = weight;
}

// The token is the rank's `place`th, if it `goes` there at all. Rank 0 also writes the slots of no rank.
DEVICE void assign_token(const DispatchParams& p, int rank, int token, bool goes, int place) {
  const bool fits = place < p.capacity;
  const int row = rank * p.capacity + smaller(place, p.capacity - 1);
  bool is_first = true;
  for (int choice = 0, slot = token * p.top_k; choice < p.top_k; ++choice, ++slot) {
    const int theirs = rank_of(p, slot);
    const bool is_ours = theirs == rank;
    if (goes && fits) set_route(p, row, choice, is_ours ? int(integer_at(p.ids, slot)) : NONE, is_ours ? p.weights[slot] : 0);
    if (!is_ours && (theirs != NONE || rank > 0)) continue;
    p.slot_rows[slot] = is_ours && is_first ? row : NONE;
    p.slot_weights[slot] = is_ours && is_first && !fits ? float_of(NAN_BITS) : 1;
    is_first &= !is_ours;
  }
}

}  // namespace

// A block takes a rank, and each of its threads a token at a time.
RESIDENT_KERNEL(ROW_THREADS, 1) dispatch_assign(const DispatchParams p) {
  SHARED int of_wave[WAVES];
  pdl_launch_and_wait();
  const int rank = block_index();
  int used = 0;
  for (int first = 0; first < p.tokens; first += ROW_THREADS) {
    const int token = first + thread_index(), choices = token < p.tokens ? p.top_k : 0;
    bool goes = false;
#pragma unroll 4
    for (int choice = 0; choice < choices; ++choice) goes |= rank_of(p, token * p.top_k + choice) == rank;
    const u32 votes = wave_ballot(goes);
    if (lane_index() == 0) of_wave[wave_index()] = count_ones(votes);
    sync_block();
    int place = used + count_ones(votes & ((1u << lane_index()) - 1));
    for (int wave = 0; wave < WAVES; ++wave) place += wave < wave_index() ? of_wave[wave] : 0, used += of_wave[wave];
    sync_block();
    if (token < p.tokens) assign_token(p, rank, token, goes, place);
  }
  for (int slot = smaller(used, p.capacity) * p.top_k + thread_index(); slot < p.capacity * p.top_k; slot += ROW_THREADS)
    set_route(p, rank * p.capacity + slot / p.top_k, slot % p.top_k, NONE, 0);
  if (thread_index() == 0) p.most_rows[rank] = larger(p.most_rows[rank], used);
}

KERNEL(ROW_THREADS) dispatch_send(const DispatchParams p) {
  pdl_launch_and_wait();
  for_each_row_pack(p.tokens, p.hidden, [&](int token, int column) {
    const Floats values = load_any(p.hidden_states, token, column, p.hidden);
    u32 largest = 0;
#pragma unroll
    for (float value : values.of) largest = larger(largest, bits_of(value) & ~SIGN_BIT);
    const float scale = scale_for(wave_max<SCALE_BLOCK / PACK>(largest), p.power_of_two), inverse = 1 / scale;
    if (column >= p.hidden) return;
    Pack<1> codes = {};
#pragma unroll
    for (int i = 0; i < PACK; i += 2)
      codes.words[i / 4] |= u32(scale != scale ? 0x7F7F : round_to_e4m3(values.of[i] * inverse, values.of[i + 1] * inverse)) << i % 4 * 8;
    for (int slot = token * p.top_k; slot < (token + 1) * p.top_k; ++slot) {
      const u32 row = p.slot_rows[slot];
      if (row >= u32(p.ranks * p.capacity) || p.slot_weights[slot] != 1) continue;
      store_pack<1, true>(row_of(p.codes, row), column, p.hidden, codes);
      if (column % SCALE_BLOCK == 0) p.scales[row * p.scale_strides[0] + column / SCALE_BLOCK * p.scale_strides[1]] = scale;
    }
  });
}
