#include "kernels/hopper/instances/instantiate.cuh"

MXMM_INSTANTIATE_HOPPER(Mxfp8E5m2);
