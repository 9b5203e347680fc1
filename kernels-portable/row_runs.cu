// Turns a group id for each row into the list of runs that groups.cuh reads. One block: each wave
// counts the runs that start in its share of the rows, and then writes them after the earlier waves'.
#include "groups.cuh"

namespace {

constexpr int PADDING_BLOCK = 128;
constexpr int PER_LANE = PADDING_BLOCK / WAVE;
constexpr int WAVES = ROW_RUNS_THREADS / WAVE;
constexpr int BEFORE_FIRST_ROW = -3;

struct Labels {
  int of[PER_LANE];
};

DEVICE Labels load_ids(const RowRunsParams& p, int block) {
  Labels ids;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const int row = block * PADDING_BLOCK + lane_index() * PER_LANE + i;
    ids.of[i] = row >= 0 && row < p.rows ? p.ids[row] : -1;
  }
  return ids;
}

DEVICE Labels label_block(const RowRunsParams& p, Labels ids) {
  bool any_group = false;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) any_group |= u32(ids.of[i]) < u32(p.groups);
  const int no_group = wave_ballot(any_group) ? ZEROED_ROWS : UNTOUCHED_ROWS;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    if (u32(ids.of[i]) >= u32(p.groups)) ids.of[i] = no_group;
  return ids;
}

// Visits the blocks in order, and returns `run` plus the number of runs that start in them.
template <bool WRITE> DEVICE int scan_blocks(const RowRunsParams& p, int begin, int end, int run) {
  constexpr int IN_FLIGHT = 4;
  const int lane = lane_index();
  const Labels earlier = label_block(p, load_ids(p, begin - 1));
  int carried = begin == 0 ? BEFORE_FIRST_ROW : wave_read(earlier.of[PER_LANE - 1], WAVE - 1);
  for (int first = begin; first < end; first += IN_FLIGHT) {
    Labels ids[IN_FLIGHT];
#pragma unroll
    for (int b = 0; b < IN_FLIGHT; ++b) ids[b] = load_ids(p, first + b);
#pragma unroll
    for (int b = 0; b < IN_FLIGHT; ++b) {
      if (first + b >= end) break;
      const Labels labels = label_block(p, ids[b]);
      const int row = (first + b) * PADDING_BLOCK + lane * PER_LANE;
      const int neighbour = wave_read(labels.of[PER_LANE - 1], (lane - 1) & (WAVE - 1));
      int previous = lane == 0 ? carried : neighbour;
      carried = wave_read(neighbour, 0);
      u32 starts = 0;
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        starts |= u32(row + i < p.rows && labels.of[i] != previous) << i;
        previous = labels.of[i];
      }
      if (!wave_ballot(starts != 0)) continue;
      const int through_lane = wave_prefix_sum(count_ones(starts));
      if (WRITE) {
        i32* out = p.runs + 1 + 2 * i64(run + through_lane - count_ones(starts));
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
          if (!(starts >> i & 1)) continue;
          *out++ = row + i;
          *out++ = labels.of[i];
        }
      }
      run += wave_read(through_lane, WAVE - 1);
    }
  }
  return run;
}

}  // namespace

KERNEL(ROW_RUNS_THREADS) row_runs(const RowRunsParams p) {
  SHARED int runs_of_wave[WAVES];
  static_assert(WAVES == WAVE);
  pdl_launch_and_wait();
  const int blocks = ceil_div(p.rows, PADDING_BLOCK), share = ceil_div(blocks, WAVES);
  const int begin = smaller(wave_index() * share, blocks), end = smaller(begin + share, blocks);
  const int own = scan_blocks<false>(p, begin, end, 0);
  if (lane_index() == 0) runs_of_wave[wave_index()] = own;
  sync_block();
  const int through_wave = wave_prefix_sum(runs_of_wave[lane_index()]);
  if (thread_index() == WAVE - 1) p.runs[0] = through_wave;
  const int earlier = wave_read(through_wave, wave_index()) - own;
  if (own > 0) scan_blocks<true>(p, begin, end, earlier);
}
