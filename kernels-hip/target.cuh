// What only a compiler for gfx1250 understands: attributes, assembly and address spaces. No ROCm
// header is needed. The tests' wave model replaces this file by defining its guard, and nothing else.
#ifndef MOEKIT_HIP_TARGET
#define MOEKIT_HIP_TARGET

#define KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void
#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))

// A wave that has its SIMD to itself may use all 1024 registers.
#define ONE_WAVE_PER_SIMD __attribute__((amdgpu_waves_per_eu(1, 1)))

// A kernel's first vector memory instruction must not be part of a clause. Compilers after clang 22
// see to that themselves, and a second prefetch does no harm.
DEVICE void open_vector_memory() {
  // With a register operand here, clang cannot fold a later switch to the high registers into its
  // opening write to MODE, which would rest on an undocumented side effect of that write.
  asm volatile("global_prefetch_b8 %0, s[0:1] scope:SCOPE_SE\n\tv_nop"
               :
               : "v"(__builtin_amdgcn_workitem_id_x())
               : "memory");
}

// The two halves of a workgroup barrier. Given the builtins, clang 22 moves a following switch to the
// high registers up past the barrier and one more instruction, which then uses the wrong ones.
DEVICE void s_barrier_signal() { asm volatile("s_barrier_signal -1" ::: "memory"); }
DEVICE void s_barrier_wait() { asm volatile("s_barrier_wait -1" ::: "memory"); }

// Makes the compiler keep a value, as it is, in a vector register.
template <class T> DEVICE void pin_to_vgpr(T& value) { asm("" : "+v"(value)); }
template <class T> DEVICE void pin_to_sgpr(T& value) { asm("" : "+s"(value)); }

// The constraint `{v[FIRST:LAST]}`, as a string that is a constant expression.
template <int FIRST, int LAST> struct RegisterRange {
  static constexpr char TEXT[] = {'{', 'v', '[', '0' + FIRST / 100, '0' + FIRST / 10 % 10, '0' + FIRST % 10,
                                  ':', '0' + LAST / 100, '0' + LAST / 10 % 10, '0' + LAST % 10, ']', '}'};
  constexpr const char* data() const { return TEXT; }
  constexpr unsigned long size() const { return sizeof TEXT; }
};

// Needs a value in the registers from `FIRST` on, so that the compiler prefers to keep it there.
template <int FIRST, class T> DEVICE void want_in_vgprs(const T& value) {
  asm volatile("" ::(RegisterRange<FIRST, FIRST + sizeof(T) / 4 - 1>{})(value));
}

DEVICE unsigned lds_address(const void* shared) {
  return (__UINTPTR_TYPE__)(const __attribute__((address_space(3))) void*)shared;
}

// Each lane copies 4 or 16 bytes from its own place in global memory to its own place in LDS.
template <int BYTES> DEVICE void start_async_load(const void* source, unsigned lds) {
  using Words = int __attribute__((ext_vector_type(4)));
  if constexpr (BYTES == 4)
    __builtin_amdgcn_global_load_async_to_lds_b32((__attribute__((address_space(1))) int*)source,
                                                  (__attribute__((address_space(3))) int*)(__UINTPTR_TYPE__)lds, 0, 0);
  else
    __builtin_amdgcn_global_load_async_to_lds_b128((__attribute__((address_space(1))) Words*)source,
                                                   (__attribute__((address_space(3))) Words*)(__UINTPTR_TYPE__)lds, 0, 0);
}

// The runtime puts the size of the grid right behind a kernel's own arguments.
DEVICE unsigned workgroup_count() {
  return *(const __attribute__((address_space(4))) unsigned*)__builtin_amdgcn_implicitarg_ptr();
}

#endif
