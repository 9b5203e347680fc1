// The decode layer's third kernel. A cluster takes 64 outputs of every token through all of the experts, and its blocks
// divide each expert's width. The routing weights are in the activations' scales, so the accumulators hold the output.
#include "sm90/layer/decode_mainloop.cuh"

using namespace sm90;

namespace {

constexpr int DOWN_THREADS = DECODE_THREADS[2], CONSUMERS = 4 * WAVE;

template <int WIDTH> struct DownShared {
  struct Rest {
    // What the cluster's other blocks send to the first.
    float4 sums[DECODE_CLUSTER - 1][WIDTH / 8][CONSUMERS];
    Mbarrier sums_full;
    u16 passes[WIDTH * WAVE];
  };

  DecodePipeline<WIDTH, DECODE_SHARED_BYTES - sizeof(Rest)> pipeline;
  Rest rest;
};

template <int WIDTH> class Down {
  const DecodeDownParams& p;
  const DecodeExperts& all = p.experts;
  DownShared<WIDTH>& shared = shared_memory<DownShared<WIDTH>, DECODE_SHARED_BYTES>();
  const int first_row = cluster_index() * 2 * DECODE_HALF_ROWS;
  int pass_count;

  // Where the share of block `rank` starts among an expert's tiles.
  DEVICE u32 first_tile(int is_shared, u32 rank) const { return k_tiles(all.widths[is_shared]) * rank / cluster_size(); }

  DEVICE void producer(int warp) const {
    const u32 firsts[2] = {first_tile(0, cluster_rank()), first_tile(1, cluster_rank())};
    const u32 ends[2] = {first_tile(0, cluster_rank() + 1), first_tile(1, cluster_rank() + 1)};
    // The weights and their scales were there before the previous kernel released this one.
    if (warp == INPUT_WARP) pdl_wait();
    shared.pipeline.produce(warp, [&](auto load) {
#pragma unroll 1
      for (int pass = 0; pass < pass_count; ++pass) {
        const int expert = uniform(shared.rest.passes[pass]);
        load(TileRun{p.weights, 0, expert, first_row, DECODE_HALF_ROWS, all.hidden, firsts[0], ends[0], all.activated[0], pass * k_tiles(all.widths[0])});
      }
      load(TileRun{p.weights + 1, 0, 0, first_row, DECODE_HALF_ROWS, all.hidden, firsts[1], ends[1], all.activated[1], 0});
    });
  }

  DEVICE float weighted_biases(int token, int row) const {
    float sum = 0;
#pragma unroll 1
    for (int slot = token * all.top_k; slot < (token + 1) * all.top_k; ++slot) {
      const u64 expert = u64(integer_at(all.ids, slot)) - all.first_expert;
      if (expert < all.held) sum = fmaf(all.routing_weights[slot], bias_at(p.weights[0].biases, expert, row), sum);
    }
    return sum;
  }

  DEVICE void consumer(int warp) const {
    const auto own_tiles = [&](int is_shared) { return first_tile(is_shared, cluster_rank() + 1) - first_tile(is_shared, cluster_rank()); };
    const auto token_of = [](int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; };
    const auto row_in = [&](int i) { return first_row + warp * 16 + lane_index() / 4 + i % 4 / 2 * 8; };
    const auto exists = [&](int i) { return token_of(i) < all.tokens && row_in(i) < all.hidden; };
    const int tiles = uniform(pass_count * own_tiles(0) + own_tiles(1));
    float accum[WIDTH / 2] = {};
    pdl_wait();
    if (p.weights[0].biases.address && cluster_rank() == 0) {
#pragma unroll
      for (int i = 0; i < WIDTH / 2; ++i) accum[i] = exists(i) ? weighted_biases(token_of(i), row_in(i)) : 0;
    }
    __syncwarp();
    typename decltype(shared.pipeline)::State state;
    shared.pipeline.multiply(accum, state, tiles, warp);

    // The epilogue adds the blocks' sums in their order, so the bits never vary.
    if (cluster_rank() > 0) {
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i += 4)
        st_async(0, &shared.rest.sums[cluster_rank() - 1][i / 4][thread_index()], {accum[i], accum[i + 1], accum[i + 2], accum[i + 3]}, shared.rest.sums_full);
      return;
    }
    if (cluster_size() > 1) shared.rest.sums_full.wait_cluster(0);
#pragma unroll
    for (int other = 0; other < DECODE_CLUSTER - 1; ++other) {
#pragma unroll
      for (int i = 0; i < WIDTH / 2 && other + 1 < cluster_size(); i += 4) {
        const float4 theirs = shared.rest.sums[other][i / 4][thread_index()];
        accum[i] += theirs.x, accum[i + 1] += theirs.y, accum[i + 2] += theirs.z, accum[i + 3] += theirs.w;
      }
    }
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) {
      if (!exists(i)) continue;
      u8* out = row_of(p.out, token_of(i));
      if (p.out.kind == KIND_F32) reinterpret_cast<float*>(out)[row_in(i)] = accum[i];
      else reinterpret_cast<u16*>(out)[row_in(i)] = p.out.kind == KIND_F16 ? round_to_f16(accum[i], 0) : round_to_bf16(accum[i], 0);
    }
  }

 public:
  DEVICE explicit Down(const DecodeDownParams& p) : p(p) {}

  DEVICE void run() {
    const int warp = uniform(wave_index());
    // The previous kernel released these before it let this one start.
    const volatile int* passes = all.passes;
    pass_count = passes[0];
    for (int pass = thread_index(); pass < smaller(all.tokens * all.top_k, all.held); pass += DOWN_THREADS) shared.rest.passes[pass] = passes[1 + pass];
    if (warp >= 6 && (warp == 6 ? all.held : all.widths[1]) > 0 && elect_one()) prefetch_tma_descriptor(&p.weights[warp - 6].codes);
    if (thread_index() == DOWN_THREADS - WAVE) {
      shared.rest.sums_full.init(1);
      if (cluster_rank() == 0) shared.rest.sums_full.arrive_and_expect_tx((cluster_size() - 1) * sizeof(shared.rest.sums[0]));
    }
    if (lane_index() == 0) shared.pipeline.init(), fence_mbarrier_init();
    pass_count = uniform(pass_count);
    sync_block();
    if (cluster_size() > 1) cluster_sync_relaxed();
    pdl_launch_dependents();

    if (warp >= FIRST_WEIGHT_WARP) return producer(warp);
    consumer(warp);
    // No block leaves while what it sent is on its way.
    if (cluster_size() > 1) cluster_sync_relaxed();
  }
};

}  // namespace

RESIDENT_KERNEL(DOWN_THREADS, 2) sm90_decode_down_8(const __grid_constant__ DecodeDownParams p) { Down<8>(p).run(); }
RESIDENT_KERNEL(DOWN_THREADS, 2) sm90_decode_down_16(const __grid_constant__ DecodeDownParams p) { Down<16>(p).run(); }
