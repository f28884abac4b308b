#include "kernels/hopper/instances/instantiate.cuh"

MXMM_INSTANTIATE_HOPPER(Nvfp4);
