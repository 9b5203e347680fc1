// Tensor loads, which land as late as they may: at the wait that covers them.
#pragma once

#include "wave.h"

namespace model {

// Each fails if loads are left over: still in flight, or not matched by the rest of the cluster.
void end_wave_loads(const Wave& wave);
void end_cluster_loads();

void abandon_loads();

}  // namespace model
