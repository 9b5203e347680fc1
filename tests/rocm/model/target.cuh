// Takes the place of kernels-hip/target.cuh when the kernels are compiled for the host. The
// compiler's gfx1250 builtins become ordinary functions, so the kernels need no change.
#pragma once
#define MOEKIT_HIP_TARGET

#include "instructions.h"

#define KERNEL(threads) extern "C" void
#define DEVICE inline
// Workgroups run one at a time. The alignment leaves gaps, in which an overrun shows.
#define SHARED static __attribute__((section("lds"), aligned(4096), used))
#define ONE_WAVE_PER_SIMD

inline void open_vector_memory() {}
template <class T> void pin_to_vgpr(T&) {}
template <class T> void pin_to_sgpr(T&) {}
template <int FIRST, class T> void want_in_vgprs(const T&) {}
inline void __builtin_amdgcn_sched_barrier(int) {}
inline void __builtin_amdgcn_fence(int, const char*, const char* = nullptr) {}

template <int BYTES> void start_async_load(const void* source, unsigned lds) {
  model::async_load(source, lds, BYTES);
}

// The form of clang 23, since `__has_builtin` finds no other here.
inline void __builtin_amdgcn_tensor_load_to_lds(model::Vector<unsigned, 4> place,
                                                model::Vector<int, 8> shape, model::Vector<int, 4>,
                                                model::Vector<int, 4>, model::Vector<int, 8>, int) {
  model::tensor_load(&place, &shape);
}

inline model::Vector<float, 8> __builtin_amdgcn_wmma_scale_f32_16x16x128_f8f6f4(
    int first_format, model::Vector<int, 16> first, int second_format, model::Vector<int, 16> second,
    short, model::Vector<float, 8> sum, int first_half, int, int first_scales, int second_half, int,
    int second_scales, bool, bool) {
  model::scaled_wmma({{first_format, first_half, first_scales, &first},
                      {second_format, second_half, second_scales, &second},
                      &sum});
  return sum;
}

inline model::Vector<float, 8> __builtin_amdgcn_wmma_f32_16x16x32_bf16(
    bool, model::Vector<__bf16, 16> first, bool, model::Vector<__bf16, 16> second, short,
    model::Vector<float, 8> sum, bool, bool) {
  model::bf16_wmma({{.registers = &first}, {.registers = &second}, &sum});
  return sum;
}

inline model::Vector<float, 2> __builtin_amdgcn_cvt_pk_f32_fp8(int codes, bool high) {
  return {model::e4m3_value(codes >> 16 * high), model::e4m3_value(codes >> (16 * high + 8))};
}

// The instruction flushes subnormals on both sides.
inline float __builtin_amdgcn_rcpf(float x) {
  const auto flush = [](float y) { return __builtin_fabsf(y) < 0x1p-126f ? y * 0 : y; };
  return flush(1 / flush(x));
}

namespace model {

// Reads a kernel's arguments from a packed buffer, each at its natural alignment.
template <class... Arguments> void call(void (*kernel)(Arguments...), const char* packed) {
  unsigned long offset = 0;
  const auto next = [&]<class T>() {
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    return *reinterpret_cast<const T*>(packed + offset - sizeof(T));
  };
  // Unlike a call's parentheses, braces are evaluated in order.
  struct InOrder {
    InOrder(void (*kernel)(Arguments...), Arguments... arguments) { kernel(arguments...); }
  };
  InOrder{kernel, next.template operator()<Arguments>()...};
}

}  // namespace model

// The limits are those in the metadata of the real code object.
#define MODEL_KERNEL(symbol, argument_bytes, max_threads)  \
  extern "C" const model::Kernel model_##symbol = {        \
      [](const char* packed) { model::call(symbol, packed); }, argument_bytes, max_threads};
