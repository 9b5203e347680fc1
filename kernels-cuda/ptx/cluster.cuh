// Thread block clusters and distributed shared memory. A launch without clusters has clusters of one block.
#pragma once

#include "vendor.cuh"

namespace ptx {

#if __CUDA_ARCH__ >= 900
DEVICE int cluster_rank() { return __clusterRelativeBlockRank(); }
DEVICE int cluster_size() { return __clusterSizeInBlocks(); }
DEVICE int cluster_index() { return __clusterIdx().x; }
DEVICE int cluster_count() { return __clusterGridDimInClusters().x; }
#else
DEVICE int cluster_rank() { return 0; }
DEVICE int cluster_index() { return block_index(); }
DEVICE int cluster_count() { return block_count(); }
#endif

// This barrier orders no memory access, and so does not wait for earlier stores to land.
DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Returns the address of the same shared memory in another block of the cluster.
DEVICE u32 remote_address(int rank, u32 address) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

}  // namespace ptx
