// The parameters of the router's kernels. Each generated header needs those before it.
#pragma once

#include "common/prelude.cuh"

#include "params/router.h"
#include "params/nv/layer.h"
#include "params/nv/router.h"
