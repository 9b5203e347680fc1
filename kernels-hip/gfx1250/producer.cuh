// Fills the GEMM's pipeline stages.
#pragma once

#include "gfx1250/gather.cuh"

// Each of the four waves loads one operand by tensor DMA. It runs a whole pipeline ahead of the
// mainloop, into the next tiles too, so that the memory system stays busy while a result is stored.
template <class Config> class Producer {
  using Stage = PipelineStage<Config>;
  // A gated GEMM gathers A, which leaves the first two waves free for the up weights.
  enum Operand { A, A_SCALES, B, B_SCALES };

 public:
  DEVICE Producer(const GemmParams& p, u32 wave, u32 stages)
      : p_(p), scheduler_(p), gather_(p), operand_(Operand(wave)), stages_(stages) {
    advance(0);
  }

  // The steps that `load` can take before `advance` must be called.
  DEVICE u32 steps_left() const { return steps_left_; }

  // Starts loading the next step into the stage that begins `offset` bytes after the first.
  DEVICE void load(u32 offset) {
    start_tensor_load(source_, shape_, destination_ + offset);
    source_ += step_bytes_;
    if constexpr (Config::GATED) gather_.load(stages_ + offset);
  }

  // Waits until this wave's loads have landed, except for those of its last `STEPS` steps.
  template <int STEPS> DEVICE static void wait() {
    wait_for_tensor_loads<STEPS>();
    if constexpr (Config::GATED) wait_for_async_loads<STEPS * Gather<Config>::LOADS>();
  }

  // Accounts for that many loads, and turns to the next tile at the end of this one.
  DEVICE void advance(u32 steps) {
    steps_left_ -= steps;
    if (steps_left_ > 0) return;
    if (Config::MX || tail_ == 0) start_tile();
    if (Config::MX || steps_left_ > 0) return;
    if (loads_codes()) TensorLoad::cut_rows(shape_, tail_);
    steps_left_ = 1;
    tail_ = 0;
  }

 private:
  static constexpr u32 SCALE_BLOCK_BYTES = SCALE_BLOCK_ROWS * sizeof(int);

  DEVICE static u64 address(const void* base, u64 offset) {
    return reinterpret_cast<u64>(base) + offset;
  }

  DEVICE bool loads_codes() const { return operand_ == A || operand_ == B; }

  DEVICE void start_tile() {
    Tile tile;
    bool found;
    do found = p_.k > 0 && scheduler_.next(tile);
    while (found && tile.group == ZEROED_ROWS);
    steps_left_ = found ? p_.k / STEP_ELEMENTS : ~0u;
    if (!found || tile.empty()) return idle();
    tail_ = p_.k % STEP_ELEMENTS;
    if constexpr (Config::GATED) gather_.aim(tile);
    if (operand_ >= B) return aim_at_weights(tile, p_.b, p_.b_scales, p_.b_strides, 0);
    if (Config::GATED) return aim_at_weights(tile, p_.gating.up, p_.gating.up_scales, p_.gating.up_strides, 1);
    loads_codes() ? aim_at_a(tile) : aim_at_a_scales(tile);
  }

  DEVICE void aim(const TensorLoad& load, u32 offset, u64 step_bytes) {
    source_ = load.typed_source();
    shape_ = load.shape();
    // Or else the mainloop would fetch the descriptor from vector registers at every step.
#pragma unroll
    for (int word = 0; word < 8; ++word) shape_[word] = uniform(shape_[word]);
    destination_ = stages_ + offset;
    step_bytes_ = step_bytes;
  }

  // With nothing to load, a wave reloads one word, so that the mainloop has no branch and counts
  // its pending loads in the same way throughout. Only the output is sure to have a word.
  DEVICE void idle() {
    aim({address(p_.d, 0), sizeof(int), sizeof(int), 1, false, 0},
        __builtin_offsetof(Stage, idle) + operand_ * sizeof(int), 0);
  }

  // Loads `row_bytes` a step of each of the tile's rows of A or of its scales. The layout keeps
  // `unit` rows together: 1 if it is row-major.
  DEVICE void aim_at_rows(const Tile& tile, u64 matrix, u64 row_stride, u32 unit, u32 row_bytes,
                          u64 step_bytes, u32 offset, u32 pitch) {
    const u32 early = tile.row & (unit - 1);
    const u32 units = (early + tile.rows + unit - 1) >> __builtin_ctz(unit);
    aim({matrix + (tile.row - early) * row_stride, unit * row_stride, unit * row_bytes, units,
         pitch != row_bytes, tile.a_mask},
        offset - early * pitch, step_bytes);
  }

  DEVICE void aim_at_a(const Tile& tile) {
    const u32 unit = p_.flags & GEMM_SHUFFLED_CODES ? PAIR_ROWS : 1;
    aim_at_rows(tile, address(p_.a, tile.group * p_.a_group_stride), p_.a_row_stride, unit, STEP_ELEMENTS,
                unit * STEP_ELEMENTS, __builtin_offsetof(Stage, a), PADDED_ROW_BYTES);
  }

  DEVICE void aim_at_a_scales(const Tile& tile) {
    const u32 unit = p_.flags & GEMM_SHUFFLED_SCALES ? SCALE_BLOCK_ROWS : 1;
    aim_at_rows(tile, address(p_.a_scales, tile.group * p_.a_scales_group_stride), p_.a_scales_row_stride, unit,
                sizeof(int), p_.a_scales_step, __builtin_offsetof(Stage, a_scales), sizeof(int));
  }

  // `matrix` is their place in a stage.
  DEVICE void aim_at_weights(const Tile& tile, const u8* codes, const u8* scales, const WeightStrides& strides,
                             u32 matrix) {
    // The rows that a layout keeps together, and their bytes in one step.
    constexpr u32 CODE_ROWS = Config::MX ? FRAGMENT_ROWS : 1;
    constexpr u32 CODE_BYTES = Config::MX ? Stage::B_FRAGMENT_BYTES : STEP_ELEMENTS;
    constexpr u32 SCALE_ROWS = Config::MX ? SCALE_BLOCK_ROWS : WEIGHT_BLOCK_ROWS;
    constexpr u32 SCALE_BYTES = Config::MX ? SCALE_BLOCK_BYTES : sizeof(float);
    if (loads_codes()) {
      aim({address(codes, tile.group * strides.group + tile.column / CODE_ROWS * strides.rows), strides.rows,
           CODE_BYTES, tile.columns / CODE_ROWS, !Config::MX, tile.b_mask},
          __builtin_offsetof(Stage, b) + matrix * sizeof(Stage::b[0]), CODE_BYTES);
    } else {
      aim({address(scales, tile.group * strides.scales_group + tile.column / SCALE_ROWS * strides.scales_rows),
           strides.scales_rows, SCALE_BYTES, ceil_div(tile.columns, SCALE_ROWS), false, tile.b_mask},
          __builtin_offsetof(Stage, b_scales) + matrix * sizeof(Stage::b_scales[0]), strides.scales_step);
    }
  }

  const GemmParams& p_;
  Scheduler<Config> scheduler_;
  Gather<Config> gather_;
  const Operand operand_;
  const u32 stages_;
  u64 source_;
  Vector<int, 8> shape_;
  u32 destination_;
  u64 step_bytes_;
  u32 steps_left_ = 0;
  // In block FP8, `k` may end within a step. These are the bytes of that step, if it is yet to come.
  u32 tail_ = 0;
};
