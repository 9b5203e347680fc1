// What the backward pass's kernels share: finding a sorted row's floats, and dealing out work to waves.
#pragma once

#include "tiles.cuh"

#include "params/mx_convert.h"

#include "params/backward.h"

DEVICE bool is_below(int index, int bound) { return u32(index) < u32(bound); }

// A row of some floats and its factor. The row is -1 if there is none.
struct Term {
  int row;
  float factor;
};

DEVICE Term term_of(const SortedFloats& source, int row) {
  const int slot = row < source.order.rows ? source.order.row_slots[row] : -1;
  if (!is_below(slot, source.order.slots)) return {-1, 0};
  return {source.by_token ? slot / source.order.top_k : row, source.weights ? source.weights[slot] : 1};
}

template <class Visit> DEVICE void for_each_wave_item(i64 count, Visit visit) {
  for (i64 item = i64(block_index()) * ROW_WAVES + wave_index(); item < count; item += i64(block_count()) * ROW_WAVES)
    visit(item);
}

DEVICE float sum_of_wave(float value) {
  return wave_reduce(value, [](float a, float b) { return a + b; });
}
