// The parameters of the router's kernels. Each generated header needs those before it.
#pragma once

#include "sm90/prelude.cuh"

#include "params/router.h"
#include "sm90/params/layer.h"
#include "sm90/params/router.h"
