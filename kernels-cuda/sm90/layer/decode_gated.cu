// The decode layer's second kernel. A team of four blocks takes 128 activations of one expert at a time, and each
// block has 32 of them. With block FP8 those share a scale, and the team is a cluster.
#include "common/gemv.cuh"
#include "sm90/layer/decode_fp8.cuh"
#include "sm90/layer/decode_mx.cuh"
#include "sm90/layer/decode_schedule.cuh"

using namespace nv;

namespace {

// What a team takes at a time.
struct Unit {
  int is_shared, expert;
  // Its tile of activations, and this block's first channel.
  u32 tile, channel;
};

template <class Mainloop> class Gated {
  static constexpr int WIDTH = Mainloop::WIDTH, FIRST_PRODUCER = 4 * Mainloop::SPLIT, FIRST_EPILOGUE_WARP = FIRST_PRODUCER + DECODE_PRODUCERS;
  static constexpr int EPILOGUE_WARPS = DECODE_EPILOGUE_WARPS << !Mainloop::IS_MX, WARPS = FIRST_EPILOGUE_WARP + EPILOGUE_WARPS;

  struct Rest {
    Schedule<WIDTH, WARPS> schedule;
    // Each token's gate, then its up.
    DecodeSums<WIDTH, Mainloop::SPLIT> sums;
    Mbarrier published;
    // The largest activation of each block of the cluster. A fast block may send the next before a slow one has sent this.
    struct Exchange {
      float4 largest[DECODE_CLUSTER];
      Mbarrier full;
    } exchanges[WIDTH][2];
  };

  struct Shared {
    DecodePipeline<Mainloop, Mainloop::SHARED_BYTES - sizeof(Rest)> pipeline;
    Rest rest;
  };

  const DecodeGatedParams& p;
  const DecodeExperts& all = p.experts;
  Shared& shared = shared_memory<Shared, Mainloop::SHARED_BYTES>();
  Schedule<WIDTH, WARPS>& schedule = shared.rest.schedule;

  static DEVICE u32 team_rank() { return blockIdx.x % DECODE_CLUSTER; }

  // The shared expert comes first, while it is still in L2.
  DEVICE void for_each_unit(auto use) const {
    const u32 each = k_tiles(all.widths[0]), of_shared = k_tiles(all.widths[1]), units = of_shared + uniform(schedule.pass_count) * each;
#pragma unroll 1
    for (u32 unit = blockIdx.x / DECODE_CLUSTER; unit < units; unit += gridDim.x / DECODE_CLUSTER) {
      const bool is_shared = unit < of_shared;
      const u32 tile = is_shared ? unit : unit - of_shared, pass = is_shared ? 0 : tile / each;
      use(Unit{is_shared, is_shared ? 0 : uniform(schedule.passes[pass]), tile, (tile - pass * each) * DECODE_K + team_rank() * DECODE_HALF_ROWS});
    }
  }

  // The next kernel reads the passes before its own wait, and then competes for memory. So it starts only when this
  // block has asked for all of its weights.
  DEVICE void start_next_kernel() const {
    if (block_index() > 0) return pdl_launch_dependents();
    shared.rest.published.wait(0);
    pdl_release_dependents();
  }

  DEVICE void publish_passes() const {
    for (int pass = lane_index(); pass < schedule.pass_count; pass += WAVE) all.passes[1 + pass] = schedule.passes[pass];
    all.passes[0] = schedule.pass_count;
    shared.rest.published.arrive();
  }

  DEVICE void producer(int index) const {
    shared.pipeline.produce(index, [&](auto load) {
      for_each_unit([&](const Unit& unit) {
        load(TileRun{p.weights + 2 * unit.is_shared, 1, unit.expert, int(unit.channel), 0, all.widths[unit.is_shared], 0, k_tiles(all.hidden), p.quantized, 0, all.tokens});
      });
    });
    if (index == 0) start_next_kernel();
  }

  DEVICE void consumer(int warp) const {
    typename decltype(shared.pipeline)::State state;
    PipelineState<1> turn;
    for_each_unit([&](const Unit&) {
      float accum[WIDTH / 2] = {};
      Mainloop::multiply(shared.pipeline, state, accum, ceil_div<u32>(k_tiles(all.hidden), Mainloop::SPLIT), warp);
      shared.rest.sums.pipeline.producer_acquire(turn);
      shared.rest.sums.put(accum, warp);
      turn.advance();
    });
  }

  // The largest of a value of each block. The token has had this many `earlier` exchanges.
  DEVICE u32 cluster_max(u32 own, int token, u32 earlier) const {
    auto& exchange = shared.rest.exchanges[token][earlier % 2];
    if (lane_index() < DECODE_CLUSTER) st_async(lane_index(), &exchange.largest[cluster_rank()], {float_of(own)}, exchange.full);
    if (lane_index() == 0) exchange.full.arrive_and_expect_tx(sizeof(exchange.largest));
    exchange.full.wait_cluster(earlier / 2 % 2);
    return __reduce_max_sync(~0u, bits_of(exchange.largest[lane_index() % DECODE_CLUSTER].x));
  }

  // By a whole warp.
  DEVICE float shared_gate(int token) const {
    const int parts = ceil_div(all.hidden, WAVE * PACK);
    float logit = 0;
#pragma unroll 1
    for (int part = lane_index(); part < parts; part += WAVE) logit += p.gate_parts[token * parts + part];
    return quotient(1, 1 + exponential(-wave_reduce(logit, [](float a, float b) { return a + b; })));
  }

  // A warp takes a token, and a lane one of its activations. The routing weight goes into their scale.
  DEVICE void epilogue(int first_token) const {
    constexpr int TOKENS = WIDTH / EPILOGUE_WARPS;
    const int lane = lane_index();
    PipelineState<1> turn;
    u32 exchanges[TOKENS] = {};
    schedule.weighed.wait(0);
    for_each_unit([&](const Unit& unit) {
      const int channel = unit.channel + lane;
      const bool exists = channel < all.widths[unit.is_shared];
      const DecodeInputs& out = all.activated[unit.is_shared];
      float biases[2] = {}, values[TOKENS], weights[TOKENS];
      bool is_used[TOKENS];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (const Matrices& given = p.weights[2 * unit.is_shared + half].biases; given.address && exists) biases[half] = bias_at(given, unit.expert, channel);
#pragma unroll
      for (int i = 0, token = first_token; i < TOKENS; ++i, token += EPILOGUE_WARPS) {
        weights[i] = unit.is_shared && p.gate_parts && token < all.tokens ? shared_gate(token) : 1;
        is_used[i] = token < all.tokens && (unit.is_shared || schedule.weight_of(token, unit.expert, weights[i]));
        if (!is_used[i] && team_rank() == 0 && lane == 0) out.scales[u64(unit.tile) * WIDTH + token] = 0;
      }

      shared.rest.sums.pipeline.consumer_wait(turn);
#pragma unroll
      for (int i = 0, token = first_token; i < TOKENS; ++i, token += EPILOGUE_WARPS) {
        const auto total = [&](int half) { return shared.rest.sums.total(token, half * DECODE_HALF_ROWS + lane) + biases[half]; };
        values[i] = exists ? activate_any(p.activation, p.formulas[unit.is_shared], total(0), total(1)) : 0;
      }
      shared.rest.sums.pipeline.consumer_release(0);
      turn.advance();

#pragma unroll
      for (int i = 0, token = first_token; i < TOKENS; ++i, token += EPILOGUE_WARPS) {
        if (!is_used[i]) continue;
        if constexpr (Mainloop::IS_MX) {
          store_mx_input(out, Mainloop::FP4, unit.tile, token, channel % DECODE_K, values[i]);
        } else {
          const BlockScale of_tile(cluster_max(__reduce_max_sync(~0u, bits_of(values[i]) & ~SIGN_BIT), token, exchanges[i]++), p.power_of_two);
          *code_at(out, WIDTH, unit.tile, token, channel % DECODE_K) = u8(round_to_e4m3(values[i] * of_tile.inverse, 0));
          weights[i] *= of_tile.scale;
        }
        if (team_rank() == 0 && lane == 0) out.scales[u64(unit.tile) * WIDTH + token] = weights[i];
      }
    });
    // No block leaves while what it sent is on its way.
    if (!Mainloop::IS_MX) cluster_sync_relaxed();
  }

 public:
  DEVICE explicit Gated(const DecodeGatedParams& p) : p(p) {}

  DEVICE void run() const {
    const int warp = uniform(wave_index());
    schedule.init(p);
    if (lane_index() == 0) {
      shared.pipeline.init();
      if (warp < WIDTH) shared.rest.exchanges[warp][0].full.init(1), shared.rest.exchanges[warp][1].full.init(1);
      if (warp == WARPS - 1) shared.rest.sums.init(EPILOGUE_WARPS), shared.rest.published.init(WAVE);
      fence_mbarrier_init();
    }
    sync_block();
    if (!Mainloop::IS_MX) cluster_sync_relaxed();
    if (!Mainloop::IS_MX && warp < 4 && (warp < 2 ? all.held : all.widths[1]) > 0 && elect_one()) prefetch_tma_descriptor(&p.weights[warp].descriptor);
    if (warp >= 4 && warp < 9 && elect_one()) prefetch_weights(p.prefetches[warp - 4]);
    static_assert(sizeof(shared.pipeline.codes) >= sizeof(float[WIDTH][DECODE_CHOSEN_EXPERTS]));
    schedule.route(p, reinterpret_cast<float*>(shared.pipeline.codes));

    if (warp == FIRST_EPILOGUE_WARP && block_index() == 0) publish_passes();
    if (warp < FIRST_PRODUCER) consumer(warp);
    else if (warp < FIRST_EPILOGUE_WARP) producer(warp - FIRST_PRODUCER);
    else epilogue(warp - FIRST_EPILOGUE_WARP);
  }
};

}  // namespace

// The registers leave room for a block of the first kernel, so that this one can set itself up meanwhile.
#define GATED_KERNEL(name, registers, ...) \
  DECODE_KERNEL(registers) sm90_decode_gated_##name(const __grid_constant__ DecodeGatedParams p) { Gated<__VA_ARGS__>(p).run(); }

GATED_KERNEL(fp8_8, 96, Fp8Decode<8>)
GATED_KERNEL(fp8_16, 96, Fp8Decode<16>)
GATED_KERNEL(mxfp8_8, 64, MxDecode<false>)
GATED_KERNEL(mxfp4_8, 64, MxDecode<true>)
