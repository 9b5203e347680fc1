// Weighted sums of rows, and products of pairs of them. No two waves add into one element, so the
// order of every sum is fixed.
#include "backward.cuh"

namespace {

constexpr int PACKS = SUM_COLUMNS / (WAVE * PACK);

DEVICE int column_of(int first, int pack) { return first + (pack * WAVE + lane_index()) * PACK; }

// Adds every `PARTS`th run of 32 terms. Each lane looks up one term of a run, and only those whose
// factor is not 0 are read.
template <int PARTS> DEVICE void add_terms(const SumRowsParams& p, int sum, int column, int part, Floats (&sums)[PACKS]) {
  const SlotOrder& order = p.source.order;
  int start = 0, end = p.terms;
  if (p.terms < 0) {
    start = clamp(order.first_rows[sum], 0, order.rows);
    end = int(clamp<i64>(i64(order.first_rows[sum]) + order.row_counts[sum], 0, order.rows));
  }
  for (int first = start + part * WAVE; first < end; first += PARTS * WAVE) {
    const int index = first + lane_index();
    Term own = {index, 0};
    if (index < end && p.terms < 0) own = term_of(p.source, index);
    if (index < end && p.terms >= 0) own.factor = p.factors ? p.factors[sum * p.factor_strides[0] + index * p.factor_strides[1]] : 1;
    for (u32 left = wave_ballot(own.factor != 0); left; left &= left - 1) {
      const int lane = count_ones((left - 1) & ~left), row = wave_read(own.row, lane);
      const float factor = wave_read(own.factor, lane);
#pragma unroll
      for (int c = 0; c < PACKS; ++c) {
        const Floats values = load_any(p.source.floats, row, column_of(column, c), p.source.columns);
#pragma unroll
        for (int i = 0; i < PACK; ++i) sums[c].of[i] += factor * values.of[i];
      }
    }
  }
}

DEVICE void store_sums(const SumRowsParams& p, int sum, int column, Floats sums) {
  const int end = p.source.columns;
  if (p.accumulates) add_to(sums, load_any(p.out, sum, column, end));
  if (p.out.wide)
    store_any<true>(p.out, sum, column, end, sums);
  else
    store_any<false>(p.out, sum, column, end, sums);
}

}  // namespace

RESIDENT_KERNEL(ROW_THREADS, 4) backward_short_sums(const SumRowsParams p) {
  pdl_launch_and_wait();
  const int across = ceil_div(p.source.columns, SUM_COLUMNS);
  for_each_wave_item(i64(p.sums) * across, [&](i64 tile) {
    const int sum = int(tile / across), column = int(tile % across) * SUM_COLUMNS;
    Floats sums[PACKS] = {};
    add_terms<1>(p, sum, column, 0, sums);
#pragma unroll
    for (int c = 0; c < PACKS; ++c) store_sums(p, sum, column_of(column, c), sums[c]);
  });
}

RESIDENT_KERNEL(ROW_THREADS, 4) backward_long_sums(const SumRowsParams p) {
  SHARED Floats parts[ROW_WAVES][PACKS][WAVE];
  pdl_launch_and_wait();
  const int across = ceil_div(p.source.columns, SUM_COLUMNS), wave = wave_index();
  for (i64 tile = block_index(); tile < i64(p.sums) * across; tile += block_count()) {
    const int sum = int(tile / across), column = int(tile % across) * SUM_COLUMNS;
    Floats sums[PACKS] = {};
    add_terms<ROW_WAVES>(p, sum, column, wave, sums);
#pragma unroll
    for (int c = 0; c < PACKS; ++c) parts[wave][c][lane_index()] = sums[c];
    sync_block();
    if (wave < PACKS) {
      Floats total = {};
#pragma unroll
      for (int part = 0; part < ROW_WAVES; ++part) add_to(total, parts[part][wave][lane_index()]);
      store_sums(p, sum, column_of(column, wave), total);
    }
    sync_block();
  }
}

RESIDENT_KERNEL(ROW_THREADS, 4) backward_products(const SlotProductsParams p) {
  pdl_launch_and_wait();
  for_each_wave_item(p.order.slots, [&](i64 slot) {
    const int row = p.order.slot_rows[slot], token = int(slot) / p.order.top_k;
    const int other = !is_below(row, p.order.rows) ? -1 : p.by_expert ? p.order.row_experts[row] : row;
    const int end = is_below(other, p.by_expert ? p.order.experts : p.order.rows) ? p.width : 0;
    float product = 0;
    for (int column = lane_index() * PACK; column < end; column += WAVE * PACK) {
      const Floats a = load_any(p.tokens, token, column, end), b = load_any(p.others, other, column, end);
#pragma unroll
      for (int i = 0; i < PACK; ++i) product += a.of[i] * b.of[i];
    }
    product = sum_of_wave(product);
    if (lane_index() == 0) p.out[slot] = p.by_expert ? p.out[slot] + product : product;
  });
}
