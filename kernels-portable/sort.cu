// A stable counting sort of slots by expert, with no atomics. Each wave has a consecutive share of the
// slots. `sort_count` counts each block's share, unless there is only one; `sort_place` adds up the
// counts before each wave's, and hands out the rows.
#include "packs.cuh"

#include "params/permute.h"

namespace {

constexpr int WAVES = SORT_THREADS / WAVE;
// The experts that are handled in one pass.
constexpr int WINDOW_BITS = 10, WINDOW = 1 << WINDOW_BITS;
constexpr int DROPPED = -1;

// By wave and expert: first a count, then the next free row.
using Table = int[WAVES][WINDOW];

DEVICE int expert_of(const SortParams& p, int slot) {
  const u64 expert = u64(integer_at(p.ids, slot)) - u64(p.first_expert);
  return expert < u64(p.experts) ? int(expert) : DROPPED;
}

// The lanes that take part and have this lane's label.
DEVICE u32 lanes_with(u32 label, bool takes_part) {
  u32 lanes = wave_ballot(takes_part);
#pragma unroll
  for (int bit = 0; bit < WINDOW_BITS; ++bit) {
    const bool set = label >> bit & 1;
    lanes &= wave_ballot(set) ^ (set ? 0 : ~0u);
  }
  return lanes;
}

// Takes the wave's slots in order. Each one in the window adds 1 to its entry of the table, and with
// PLACE gets the row that the entry held.
template <bool PLACE> DEVICE void walk_slots(const SortParams& p, Table& table, int window) {
  constexpr int IN_FLIGHT = 4;
  const int lane = lane_index(), first_slot = (block_index() * WAVES + wave_index()) * p.rounds * WAVE + lane;
  for (int first = 0; first < p.rounds; first += IN_FLIGHT) {
    int experts[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) experts[i] = expert_of(p, smaller(first_slot + (first + i) * WAVE, p.slots - 1));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i >= p.rounds) break;
      const int slot = first_slot + (first + i) * WAVE;
      const u32 label = experts[i] - window;
      const bool takes_part = slot < p.slots && label < WINDOW;
      const u32 peers = lanes_with(label, takes_part);
      const int earlier = count_ones(peers & ((1u << lane) - 1));
      int row = 0;
      if (takes_part && earlier == 0) {
        row = table[wave_index()][label];
        table[wave_index()][label] = row + count_ones(peers);
      }
      if (PLACE) {
        const int first_peer = count_ones(~peers & (peers - 1)) % WAVE;
        row = wave_read(row, first_peer) + earlier;
        if (slot < p.slots && experts[i] == DROPPED) p.slot_rows[slot] = DROPPED;
        if (takes_part) p.slot_rows[slot] = row;
        // Only ids that another stream changes meanwhile could fail this test.
        if (takes_part && u32(row) < u32(p.capacity)) {
          if (p.row_slots) p.row_slots[row] = slot;
          if (p.row_experts) p.row_experts[row] = experts[i];
        }
      }
      sync_block();
    }
  }
}

DEVICE void count_window(const SortParams& p, Table& table, int window) {
  for (int label = lane_index(); label < smaller(p.experts - window, WINDOW); label += WAVE) table[wave_index()][label] = 0;
  sync_block();
  walk_slots<false>(p, table, window);
}

DEVICE int count_in_block(const Table& table, int label) {
  int count = 0;
#pragma unroll
  for (int wave = 0; wave < WAVES; ++wave) count += table[wave][label];
  return count;
}

// The sum over the threads before this one, plus `carried`, which then grows by the block's total.
DEVICE u64 sum_before(u64 value, u64& carried) {
  SHARED u64 sum_of_wave[WAVES];
  const u64 through_lane = wave_prefix_sum(value);
  if (lane_index() == WAVE - 1) sum_of_wave[wave_index()] = through_lane;
  sync_block();
  u64 before = carried + through_lane - value;
#pragma unroll
  for (int wave = 0; wave < WAVES; ++wave) {
    if (wave < wave_index()) before += sum_of_wave[wave];
    carried += sum_of_wave[wave];
  }
  sync_block();
  return before;
}

DEVICE void mark_unused(const SortParams& p, int row, int end, int step) {
  if (!p.row_slots && !p.row_experts) return;
  for (; row < smaller(end, p.capacity); row += step) {
    if (p.row_slots) p.row_slots[row] = -1;
    if (p.row_experts) p.row_experts[row] = -1;
  }
}

// Turns one expert's counts into each wave's first row. `totals` holds the slots of earlier experts in
// its low half, and their padded rows in its high half. Every thread of the block takes part.
DEVICE void start_expert(const SortParams& p, Table& table, int window, int label, u64& totals) {
  const int expert = window + label;
  int count = 0, in_earlier_blocks = 0;
  if (expert < p.experts && block_count() == 1) {
    count = count_in_block(table, label);
  } else if (expert < p.experts) {
#pragma unroll 16
    for (int block = 0; block < block_count(); ++block) {
      const int in_block = p.block_counts[i64(block) * p.experts + expert];
      count += in_block;
      in_earlier_blocks += block < block_index() ? in_block : 0;
    }
  }
  const int padded = ceil_div<u32>(count, p.block_m) * p.block_m;
  const u64 before = sum_before(u64(padded) << 32 | u64(count), totals);
  if (expert >= p.experts) return;
  const int start = int(before >> 32);
  int row = start + in_earlier_blocks;
#pragma unroll
  for (int wave = 0; wave < WAVES; ++wave) {
    const int in_wave = table[wave][label];
    table[wave][label] = row;
    row += in_wave;
  }
  if (expert % block_count() != block_index()) return;
  p.offsets[expert] = u32(before);
  p.padded_offsets[expert] = start;
  p.padded_sizes[expert] = padded;
  mark_unused(p, start + count, start + padded, 1);
}

}  // namespace

KERNEL(SORT_THREADS) sort_count(const SortParams p) {
  SHARED Table table;
  pdl_launch_and_wait();
  for (int window = 0; window < p.experts; window += WINDOW) {
    count_window(p, table, window);
    for (int label = thread_index(); label < smaller(p.experts - window, WINDOW); label += SORT_THREADS)
      p.block_counts[i64(block_index()) * p.experts + window + label] = count_in_block(table, label);
    sync_block();
  }
}

KERNEL(SORT_THREADS) sort_place(const SortParams p) {
  SHARED Table table;
  pdl_launch_and_wait();
  u64 totals = 0;
  // With no experts there is still one pass, which drops every slot.
  for (int window = 0; window < larger(p.experts, 1); window += WINDOW) {
    count_window(p, table, window);
    for (int first = 0; first < smaller(p.experts - window, WINDOW); first += SORT_THREADS)
      start_expert(p, table, window, first + thread_index(), totals);
    sync_block();
    walk_slots<true>(p, table, window);
  }
  const int thread = block_index() * SORT_THREADS + thread_index();
  if (thread == 0) p.offsets[p.experts] = u32(totals);
  mark_unused(p, int(totals >> 32) + thread, p.capacity, block_count() * SORT_THREADS);
}
