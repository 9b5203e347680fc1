// The decode layer's third kernel. A cluster takes up to 64 outputs of every token through all of the experts, and its
// blocks divide each expert's width. The routing weights are in the activations' scales, so the sums are the output.
#include "sm90/layer/decode_fp8.cuh"
#include "sm90/layer/decode_mx.cuh"

using namespace nv;

namespace {

constexpr int EPILOGUE_THREADS = DECODE_EPILOGUE_WARPS * WAVE;

template <class Mainloop> class Down {
  static constexpr int WIDTH = Mainloop::WIDTH, FIRST_PRODUCER = 4 * Mainloop::SPLIT, FIRST_EPILOGUE_WARP = FIRST_PRODUCER + DECODE_PRODUCERS;

  struct Rest {
    DecodeSums<WIDTH, Mainloop::SPLIT> sums;
    // What the cluster's other blocks send to the first.
    float4 sent[DECODE_CLUSTER - 1][WIDTH / 8][EPILOGUE_THREADS];
    Mbarrier sent_full;
    u16 passes[WIDTH * WAVE];
  };

  struct Shared {
    DecodePipeline<Mainloop, Mainloop::SHARED_BYTES - sizeof(Rest)> pipeline;
    Rest rest;
  };

  const DecodeDownParams& p;
  const DecodeExperts& all = p.experts;
  Shared& shared = shared_memory<Shared, Mainloop::SHARED_BYTES>();
  const int first_row = cluster_index() * p.cluster_rows, end_row = smaller(first_row + p.cluster_rows, all.hidden);
  int pass_count;

  // Where the share of block `rank` starts among an expert's tiles.
  DEVICE u32 first_tile(int is_shared, u32 rank) const { return k_tiles(all.widths[is_shared]) * rank / cluster_size(); }

  DEVICE void producer(int index) const {
    const u32 firsts[2] = {first_tile(0, cluster_rank()), first_tile(1, cluster_rank())};
    const u32 ends[2] = {first_tile(0, cluster_rank() + 1), first_tile(1, cluster_rank() + 1)};
    // The weights and their scales were there before the previous kernel released this one.
    if (index == INPUT_PRODUCER) pdl_wait();
    shared.pipeline.produce(index, [&](auto load) {
#pragma unroll 1
      for (int pass = 0; pass < pass_count; ++pass) {
        const int expert = uniform(shared.rest.passes[pass]);
        load(TileRun{p.weights, 0, expert, first_row, DECODE_HALF_ROWS, end_row, firsts[0], ends[0], all.activated[0], pass * k_tiles(all.widths[0]), all.tokens});
      }
      load(TileRun{p.weights + 1, 0, 0, first_row, DECODE_HALF_ROWS, end_row, firsts[1], ends[1], all.activated[1], 0, all.tokens});
    });
  }

  DEVICE void consumer(int warp) const {
    const auto stages = [&](int is_shared) {
      return ceil_div<u32>(first_tile(is_shared, cluster_rank() + 1) - first_tile(is_shared, cluster_rank()), Mainloop::SPLIT);
    };
    float accum[WIDTH / 2] = {};
    typename decltype(shared.pipeline)::State state;
    Mainloop::multiply(shared.pipeline, state, accum, uniform(pass_count * stages(0) + stages(1)), warp);
    shared.rest.sums.put(accum, warp);
  }

  DEVICE void add_biases(float (&sums)[4], int token, int row) const {
#pragma unroll 1
    for (int slot = token * all.top_k; slot < (token + 1) * all.top_k; ++slot) {
      const u64 expert = u64(integer_at(all.ids, slot)) - all.first_expert;
      const float weight = all.routing_weights[slot];
#pragma unroll
      for (int i = 0; i < 4 && expert < all.held; ++i) sums[i] = fmaf(weight, bias_at(p.weights[0].biases, expert, row + i), sums[i]);
    }
  }

  // A thread takes four adjacent outputs of one of each 8 tokens. It sums their biases while the mainloop runs, and then
  // adds the blocks' sums in their order, so the bits never vary.
  DEVICE void epilogue(int thread) const {
    constexpr int TOKENS = WIDTH / 8;
    const int first_token = thread / 16, row = thread % 16 * 4;
    const auto exists = [&](int i) { return first_token + 8 * i < all.tokens && first_row + row < end_row; };
    float sums[TOKENS][4] = {};
    pdl_wait();
#pragma unroll
    for (int i = 0; i < TOKENS; ++i)
      if (p.weights[0].biases.address && cluster_rank() == 0 && exists(i)) add_biases(sums[i], first_token + 8 * i, first_row + row);

    shared.rest.sums.pipeline.consumer_wait({});
#pragma unroll
    for (int i = 0; i < TOKENS; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i][j] += shared.rest.sums.total(first_token + 8 * i, row + j);
      if (cluster_rank() > 0) st_async(0, &shared.rest.sent[cluster_rank() - 1][i][thread], {sums[i][0], sums[i][1], sums[i][2], sums[i][3]}, shared.rest.sent_full);
    }
    if (cluster_rank() > 0) return;
    if (cluster_size() > 1) shared.rest.sent_full.wait_cluster(0);
#pragma unroll
    for (int i = 0; i < TOKENS; ++i) {
#pragma unroll
      for (int other = 0; other < DECODE_CLUSTER - 1; ++other) {
        if (other + 1 >= cluster_size()) break;
        const float4 theirs = shared.rest.sent[other][i][thread];
        sums[i][0] += theirs.x, sums[i][1] += theirs.y, sums[i][2] += theirs.z, sums[i][3] += theirs.w;
      }
      u8* out = row_of(p.out, first_token + 8 * i);
#pragma unroll
      for (int j = 0, column = first_row + row; j < 4 && exists(i); ++j, ++column) {
        if (p.out.kind == KIND_F32) reinterpret_cast<float*>(out)[column] = sums[i][j];
        else reinterpret_cast<u16*>(out)[column] = p.out.kind == KIND_F16 ? round_to_f16(sums[i][j], 0) : round_to_bf16(sums[i][j], 0);
      }
    }
  }

 public:
  static constexpr int THREADS = FIRST_EPILOGUE_WARP * WAVE + EPILOGUE_THREADS;

  DEVICE explicit Down(const DecodeDownParams& p) : p(p) {}

  DEVICE void run() {
    const int warp = uniform(wave_index());
    // The previous kernel released these before it let this one start.
    const volatile int* passes = all.passes;
    pass_count = passes[0];
    for (int pass = thread_index(); pass < smaller(all.tokens * all.top_k, all.held); pass += THREADS) shared.rest.passes[pass] = passes[1 + pass];
    if (const int which = warp - FIRST_EPILOGUE_WARP; !Mainloop::IS_MX && u32(which) < 2 && (which ? all.widths[1] : all.held) > 0 && elect_one())
      prefetch_tma_descriptor(&p.weights[which].descriptor);
    if (thread_index() == THREADS - WAVE) {
      shared.rest.sums.init(DECODE_EPILOGUE_WARPS);
      shared.rest.sent_full.init(1);
      if (cluster_rank() == 0) shared.rest.sent_full.arrive_and_expect_tx((cluster_size() - 1) * sizeof(shared.rest.sent[0]));
    }
    if (lane_index() == 0) shared.pipeline.init(), fence_mbarrier_init();
    pass_count = uniform(pass_count);
    sync_block();
    if (cluster_size() > 1) cluster_sync_relaxed();
    pdl_launch_dependents();

    if (warp < FIRST_PRODUCER) return consumer(warp);
    if (warp < FIRST_EPILOGUE_WARP) return producer(warp - FIRST_PRODUCER);
    epilogue(thread_index() - FIRST_EPILOGUE_WARP * WAVE);
    // No block leaves while what it sent is on its way.
    if (cluster_size() > 1) cluster_sync_relaxed();
  }
};

}  // namespace

// The registers leave room for a block of the next layer's first kernel.
#define DOWN_KERNEL(name, ...) \
  DECODE_KERNEL(64) sm90_decode_down_##name(const __grid_constant__ DecodeDownParams p) { Down<__VA_ARGS__>(p).run(); }

DOWN_KERNEL(fp8_8, Fp8Decode<8>)
DOWN_KERNEL(fp8_16, Fp8Decode<16>)
DOWN_KERNEL(mxfp8_8, MxDecode<false>)
DOWN_KERNEL(mxfp4_8, MxDecode<true>)
