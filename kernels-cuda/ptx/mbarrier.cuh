// An mbarrier lives in shared memory. It completes a phase when its arrivals and its expected bytes are all in.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/copies.cuh"

namespace ptx {

struct Mbarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives on the same mbarrier in another block of the cluster.
  DEVICE void arrive_remote(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_address(rank, shared_address(this))) : "memory");
  }
  DEVICE void arrive_and_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Arrives once this thread's earlier `cp_async` copies have landed.
  DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Waits until the phase of this parity is complete.
  DEVICE void wait(u32 phase) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(shared_address(this)), "r"(phase) : "memory");
  }
  // Waits in the same way, and also acquires what other blocks wrote with `st_async`.
  DEVICE void wait_cluster(u32 phase) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }\n"
                 "fence.acquire.sync_restrict::shared::cluster.cluster;" ::"r"(shared_address(this)), "r"(phase) : "memory");
  }
};

// Makes this thread's `init` calls visible to the cluster after its next barrier.
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Writes 16 bytes to another block of the cluster, and counts them on that block's `full` mbarrier.
DEVICE void st_async(int rank, void* to, float4 v, Mbarrier& full) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(remote_address(rank, shared_address(to))), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w),
                 "r"(remote_address(rank, shared_address(&full))) : "memory");
}

}  // namespace ptx
