// Adapts a caller's routes and FP8 input to what the layer's other kernels read.
#include "row_packs.cuh"

#include "params/layer_inputs.h"
#include "params/quantize.h"

namespace {

constexpr int DROPPED = -1;

DEVICE int expert_of(const LocalRoutesParams& p, int token, int choice) {
  const Integers own = {p.ids.address + (token * p.id_strides[0] + choice * p.id_strides[1]) * p.ids.bytes_each, p.ids.bytes_each};
  const u64 id = integer_at(own, 0);
  if (id >= u64(p.experts)) return DROPPED;
  if (!p.map.address) return int(id);
  const u64 index = integer_at(p.map, int(id));
  return index < u64(p.held) ? p.first_expert + int(index) : DROPPED;
}

DEVICE float weight_of(const LocalRoutesParams& p, int token, int choice) {
  const i64 at = token * p.weight_strides[0] + choice * p.weight_strides[1];
  if (p.weights.kind == KIND_F32) return reinterpret_cast<const float*>(p.weights.address)[at];
  const u16 bits = reinterpret_cast<const u16*>(p.weights.address)[at];
  return p.weights.kind == KIND_F16 ? widen_f16(bits) : float_of(u32(bits) << 16);
}

}  // namespace

// A thread takes a slot.
KERNEL(ROW_THREADS) local_routes(const LocalRoutesParams p) {
  pdl_launch_and_wait();
  const int slot = block_index() * ROW_THREADS + thread_index();
  if (slot >= p.slots) return;
  if (p.counts.address) {
    const int capacity = p.slots / p.held, expert = slot / capacity;
    p.out_ids[slot] = slot % capacity < integer_at(p.counts, expert) ? expert : DROPPED;
    p.out_weights[slot] = 1;
    return;
  }
  const int token = slot / p.top_k, choice = slot % p.top_k;
  const float weight = p.weights.address ? weight_of(p, token, choice) : 0;
  p.out_ids[slot] = expert_of(p, token, choice);
  if (p.weights.address) p.out_weights[slot] = weight;
}

KERNEL(ROW_THREADS) copy_fp8(const CopyFp8Params p) {
  pdl_launch_and_wait();
  for_each_row_pack(p.slots, p.written_columns, [&](int slot, int column) {
    const int token = slot / p.top_k, matrix = token / p.matrix_rows, source = token % p.matrix_rows;
    const u32 row = p.slot_rows ? p.slot_rows[slot] : token;
    if (row >= u32(p.rows) || column >= p.written_columns) return;
    const u8* from = row_of(p.from_codes, source, matrix);
    const Pack<1> codes = p.from_codes.wide ? load_pack<1, true>(from, column, p.columns) : load_pack<1, false>(from, column, p.columns);
    const int block = column / SCALE_BLOCK, within = column % SCALE_BLOCK;
    if (within == 0) {
      const i64 at = matrix * p.from_scale_strides[0] + source * p.from_scale_strides[1] + block * p.from_scale_strides[2];
      p.scales[row * p.scale_strides[0] + block * p.scale_strides[1]] = p.from_scales[at];
    }
    const int swizzle = p.swizzled ? row % 8 * 16 : 0;
    *reinterpret_cast<Pack<1>*>(p.codes + row * p.code_strides[0] + block * p.code_strides[1] + (within ^ swizzle)) = codes;
  });
}
