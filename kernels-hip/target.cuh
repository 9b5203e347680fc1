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

DEVICE unsigned lds_address(const void* shared) {
  return (__UINTPTR_TYPE__)(const __attribute__((address_space(3))) void*)shared;
}

// The runtime puts the size of the grid right behind a kernel's own arguments.
DEVICE unsigned workgroup_count() {
  return *(const __attribute__((address_space(4))) unsigned*)__builtin_amdgcn_implicitarg_ptr();
}

#endif
