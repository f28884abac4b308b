#include "kernels/hopper/instances/instantiate.cuh"

MXMM_INSTANTIATE_HOPPER(Fp8E5m2);
