// Loads, stores and prefetches that need no TMA descriptor, and the proxy fences.
#pragma once

#include "vendor.cuh"

namespace ptx {

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// These order plain accesses, which use the generic proxy, with those of TMA and WGMMA, which use the async proxy.
DEVICE void fence_proxy_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

DEVICE u32 load_acquire(const u32* from) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// These two do nothing unless `wanted`, which takes no branch.
template <class T> DEVICE void cp_async(T* to, const T* from, bool wanted = true) {
  static_assert(sizeof(T) == 4);
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }"
               ::"r"(shared_address(to)), "l"(from), "r"(int(wanted)) : "memory");
}

// Copies 16 bytes, or writes zeros and reads nothing.
DEVICE void cp_async_zfill(u32 to, const u8* from, bool copy, bool wanted = true) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2; }"
               ::"r"(to), "l"(from), "r"(copy ? 16 : 0), "r"(int(wanted)) : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads 16 bytes past L1, and asks memory for the next line too. Leaves `words` alone unless `wanted`.
DEVICE void load_streaming(uint4& words, const u8* from, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) : "l"(from), "r"(int(wanted)));
}

// The address and the size are multiples of 16. L2 is coherent, so an earlier kernel may still be writing the bytes.
DEVICE void prefetch_l2_bulk(const u8* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// Prefetches 64 bytes.
DEVICE void prefetch_l2(const u8* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

DEVICE void stmatrix_x4(u32 address, u32 m0, u32 m1, u32 m2, u32 m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
}

DEVICE void stmatrix_x4_transposed(u32 address, u32 m0, u32 m1, u32 m2, u32 m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
}

DEVICE void stmatrix_x2_transposed(u32 address, u32 m0, u32 m1) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(m0), "r"(m1) : "memory");
}

// Transposes an 8x8 matrix of 16-bit values, of which each lane holds two.
DEVICE u32 movmatrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

DEVICE void ldmatrix_x4(u32 (&m)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}

DEVICE void ldmatrix_x4_transposed(u32* m, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}

}  // namespace ptx
