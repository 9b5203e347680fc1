// What the decode layer's two GEMMs share in every format. Their warps have these roles, in this order:
//
//   4 * SPLIT consumers   A stage holds SPLIT tiles of 64 rows, and each warp takes a strip of 16 rows of one of them.
//   4 producers           Two load a half of the weights each, one loads their scales, and one loads the inputs.
//   the epilogue          It takes the consumers' sums through shared memory, so that they can go on.
#pragma once

#include "sm90/layer/decode.cuh"
#include "sm90/pipeline/warp_roles.cuh"

// Bounds a kernel's threads by the most that could run with this many registers each, which caps the registers.
#define DECODE_KERNEL(registers) RESIDENT_KERNEL(512 / (registers) * 4 * WAVE, 1)

namespace nv {

constexpr int WEIGHT_SCALE_PRODUCER = 2, INPUT_PRODUCER = 3, DECODE_PRODUCERS = 4;
constexpr int DECODE_STRIPS = 2 * DECODE_HALF_ROWS / WARP_ROWS;

// A consumer's strip, and its tile of the stage. Every fourth warp has the same scheduler, and these differ in both, so
// a stage that lacks some strips or some tiles still loads the schedulers evenly.
struct ConsumerPlace {
  int strip, part;

  template <int SPLIT> static DEVICE ConsumerPlace of(u32 warp) { return {int(warp / SPLIT), int((warp + warp / SPLIT) % SPLIT)}; }
};

// Consecutive tiles of one expert, in the order in which they are multiplied.
struct TileRun {
  // The second half of a tile has the next weights, or else the next rows.
  const DecodeWeights* weights;
  int weights_step, expert, row, row_step;
  // The end of the rows that are needed, and the range of tiles along k.
  int end_row;
  u32 first, end;
  // Their inputs are these tiles further on, and have this many tokens.
  const DecodeInputs& inputs;
  u32 input_offset;
  int tokens;

  DEVICE const DecodeWeights& weights_of(int half) const { return weights[half * weights_step]; }
  DEVICE int first_row(int half) const { return row + half * row_step; }
};

// A pipeline of as many stages as fit in BYTES. `Mainloop` is `Fp8Decode` or `MxDecode`, which say what a stage holds.
template <class Mainloop, int BYTES> struct DecodePipeline {
  static constexpr int STAGES = (BYTES - 1024) / (sizeof(typename Mainloop::Codes) + sizeof(typename Mainloop::StageScales) + 16);
  using State = PipelineState<STAGES>;

  typename Mainloop::Codes codes[STAGES];
  typename Mainloop::StageScales scales[STAGES];
  Pipeline<STAGES> barriers;

  // One thread of each warp calls this.
  DEVICE void init() {
    for (int stage = wave_index(); stage < STAGES; stage += blockDim.x / WAVE)
      barriers.full[stage].init(Mainloop::ARRIVALS), barriers.empty[stage].init(4 * Mainloop::SPLIT * RELEASING_LANES);
  }

  // `for_each_run` calls its argument with each of the block's `TileRun`s.
  DEVICE void produce(int producer, auto for_each_run) {
    State state;
    // A loader does for a whole run whatever it can, since one warp alone is slow. What it returns loads one stage.
    const auto fill = [&](bool by_tma, auto loader) {
      bool has_wrapped = false;
      for_each_run([&](const TileRun& run) {
        const auto load = loader(run);
#pragma unroll 1
        for (u32 tile = run.first; tile < run.end; tile += Mainloop::SPLIT, state.advance()) {
          barriers.producer_acquire(state);
          // MX consumers read through the generic proxy what TMA overwrites through the async proxy.
          has_wrapped |= state.phase;
          if (Mainloop::IS_MX && by_tma && has_wrapped) fence_proxy_async_shared();
          load(tile, codes[state.stage], scales[state.stage], barriers.full[state.stage]);
          // A lane that does not arrive could otherwise fall a whole phase behind.
          __syncwarp();
        }
      });
    };
    if (producer == WEIGHT_SCALE_PRODUCER) fill(false, [](const TileRun& run) { return Mainloop::weight_scale_loader(run); });
    else if (producer == INPUT_PRODUCER) fill(true, [](const TileRun& run) { return Mainloop::input_loader(run); });
    else fill(true, [&](const TileRun& run) { return Mainloop::weight_loader(run, producer); });
    cp_async_wait_all();
  }
};

// Of each 8 tokens a consumer's lane sums [0] and [1] for row lane / 4 of its warp's 16, and [2] and [3] for the row eight
// further. This passes those sums to the epilogue.
template <int WIDTH, int SPLIT> struct DecodeSums {
  // The padding spreads the tokens over the banks.
  alignas(16) float sums[SPLIT][WIDTH][2 * DECODE_HALF_ROWS + 4];
  Pipeline<1> pipeline;

  DEVICE void init(int epilogue_warps) { pipeline.init(0, 4 * SPLIT * WAVE, epilogue_warps); }

  DEVICE void put(const float (&accum)[WIDTH / 2], int warp) {
    const auto [strip, part] = ConsumerPlace::of<SPLIT>(warp);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i)
      sums[part][i / 4 * 8 + lane_index() % 4 * 2 + i % 2][strip * WARP_ROWS + lane_index() / 4 + i % 4 / 2 * 8] = accum[i];
    pipeline.full[0].arrive();
  }

  DEVICE float total(int token, int row) const {
    float sum = sums[0][token][row];
#pragma unroll
    for (int part = 1; part < SPLIT; ++part) sum += sums[part][token][row];
    return sum;
  }
};

// An input whose scale is 0 is not in use, and its sums may be anything.
DEVICE void add_if_used(float& sum, float partial, float of_input, float of_weights = 1) {
  if (of_input != 0) sum = fmaf(partial, of_input * of_weights, sum);
}

}  // namespace nv
