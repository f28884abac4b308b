#include "kernels/hopper/instances/instantiate.cuh"

MXMM_INSTANTIATE_HOPPER(Mxfp6E3m2);
