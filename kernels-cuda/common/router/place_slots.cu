// The second half of a stable counting sort of the slots by expert. The router's top-k was the first: it counted
// each block's choices. A block here has the same tokens, adds up the counts before its own, and hands out rows.
#include "common/sorting.cuh"
#include "common/router/params.cuh"

namespace {

constexpr int MASK_WORDS = ROUTER_BLOCK_TOKENS / WAVE;
// The blocks' counts are summed in slices, with a thread for each slice of each four experts.
constexpr int FEWEST_SLICES = PLACE_THREADS * 4 / ROUTER_MAX_EXPERTS;
static_assert(PLACE_MAX_BLOCKS / FEWEST_SLICES * ROUTER_BLOCK_TOKENS <= 0xFFFF);

struct Slices {
  int words, count;

  DEVICE explicit Slices(const ExpertCounts& counts) {
    const bool is_narrow = counts.row_bytes <= ROUTER_MAX_EXPERTS / 2;
    words = ROUTER_MAX_EXPERTS / 4 >> is_narrow;
    count = smaller(FEWEST_SLICES << is_narrow, block_count());
  }
};

struct Shared {
  // Bit t says that the block's token t chose the expert. The router's choices for a token are distinct.
  u32 tokens_of[ROUTER_MAX_EXPERTS][MASK_WORDS];
  // By slice and expert. The low half counts the slots of all blocks, and the high half those of the blocks before this one.
  u32 counts[PLACE_THREADS * 4];
  // This block's first row of each expert.
  u32 first_rows[ROUTER_MAX_EXPERTS];
  u32 rows_of_warp[ROUTER_MAX_EXPERTS / WAVE];
};

DEVICE void add_counts(const ExpertCounts& counts, Shared& shared) {
  constexpr int IN_FLIGHT = 4;
  const Slices slices(counts);
  const int words = counts.row_bytes / 4, word = thread_index() & (slices.words - 1), slice = thread_index() >> (__ffs(slices.words) - 1);
  if (word >= words || slice >= slices.count) return;
  // Of the even experts and of the odd ones, in 16 bits each.
  u32 total[2] = {}, before[2] = {};
#pragma unroll 1
  for (int first = slice; first < block_count(); first += IN_FLIGHT * slices.count) {
    u32 fours[IN_FLIGHT];
#pragma unroll
    for (int i = 0, block = first; i < IN_FLIGHT; ++i, block += slices.count)
      fours[i] = block < block_count() ? reinterpret_cast<const u32*>(counts.first)[block * words + word] : 0;
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; ++i) {
      const u32 pair = __byte_perm(fours[i / 2], 0, i % 2 ? 0x4341 : 0x4240);
      total[i % 2] += pair;
      if (first + i / 2 * slices.count < block_index()) before[i % 2] += pair;
    }
  }
  const auto of_expert = [&](int i) { return __byte_perm(total[i % 2], before[i % 2], i < 2 ? 0x5410 : 0x7632); };
  reinterpret_cast<uint4*>(shared.counts)[thread_index()] = {of_expert(0), of_expert(1), of_expert(2), of_expert(3)};
}

// Thread e takes the eth expert that is held. Returns the rows of all of them.
DEVICE u32 start_experts(const SortingParams& p, Slices slices, Shared& shared) {
  const int held = thread_index(), expert = p.first_expert + held, warps = ceil_div(p.experts, WAVE);
  u32 rows = 0, before = 0, through_lane = 0;
  if (wave_index() < warps) {
#pragma unroll 8
    for (int slice = 0; slice < slices.count; ++slice) {
      const u32 both = held < p.experts ? shared.counts[slice * slices.words * 4 + expert] : 0;
      rows += both & 0xFFFF, before += both >> 16;
    }
    through_lane = wave_prefix_sum(rows);
    if (lane_index() == WAVE - 1) shared.rows_of_warp[wave_index()] = through_lane;
  }
  sync_block();
  const u32 of_warp = lane_index() < warps ? shared.rows_of_warp[lane_index()] : 0;
  const u32 first_row = __reduce_add_sync(~0u, lane_index() < wave_index() ? of_warp : 0) + through_lane - rows;
  if (held < p.experts) {
    shared.first_rows[expert] = first_row + before;
    if (block_index() == 0) p.first_rows[held] = first_row, p.row_counts[held] = rows;
  }
  return __reduce_add_sync(~0u, of_warp);
}

}  // namespace

RESIDENT_KERNEL(PLACE_THREADS, 1) nv_place_slots(const PlaceParams p) {
  constexpr int TURNS = ROUTER_BLOCK_TOKENS * WAVE / PLACE_THREADS;
  SHARED __align__(16) Shared shared;
  const SortingParams& sorting = p.sorting;
  if (thread_index() < ROUTER_MAX_EXPERTS) *reinterpret_cast<uint4*>(shared.tokens_of[thread_index()]) = {};
  sync_block();
  pdl_launch_and_wait();
  nv::finish_sorting(sorting);

  const int first_slot = block_index() * p.counts.block_tokens * sorting.top_k;
  const int slots = smaller(p.counts.block_tokens * sorting.top_k, sorting.slots - first_slot);
  const auto for_each_slot = [&](auto visit) {
#pragma unroll
    for (int turn = 0, slot = thread_index(); turn < TURNS; ++turn, slot += PLACE_THREADS)
      if (slot < slots) visit(turn, first_slot + slot, u32(slot) / u32(sorting.top_k));
  };
  u32 experts[TURNS] = {};
  const auto is_held = [&](int turn) { return experts[turn] - sorting.first_expert < u32(sorting.experts); };
  for_each_slot([&](int turn, int slot, u32) { experts[turn] = reinterpret_cast<const u32*>(sorting.ids.address)[slot]; });
  add_counts(p.counts, shared);
  for_each_slot([&](int turn, int, u32 token) {
    if (is_held(turn)) atomicOr(&shared.tokens_of[experts[turn]][token / WAVE], 1u << token % WAVE);
  });
  sync_block();
  const u32 used_rows = start_experts(sorting, Slices(p.counts), shared);
  sync_block();

  for_each_slot([&](int turn, int slot, u32 token) {
    // Each block also marks the unused rows that have the numbers of its slots.
    if (u32(slot) >= used_rows) sorting.row_slots[slot] = sorting.row_experts[slot] = -1;
    if (!is_held(turn)) return void(sorting.slot_rows[slot] = -1);
    u32 row = shared.first_rows[experts[turn]];
#pragma unroll
    for (u32 word = 0; word < MASK_WORDS; ++word) {
      const u32 earlier = word < token / WAVE ? ~0u : word == token / WAVE ? (1u << token % WAVE) - 1 : 0;
      row += count_ones(shared.tokens_of[experts[turn]][word] & earlier);
    }
    // Only a workspace that another stream writes meanwhile could need this bound.
    row = smaller<u32>(row, sorting.slots - 1);
    sorting.slot_rows[slot] = row;
    sorting.row_slots[row] = slot;
    sorting.row_experts[row] = experts[turn] - sorting.first_expert;
  });
}
