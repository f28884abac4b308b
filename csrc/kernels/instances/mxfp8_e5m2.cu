#include "kernels/instances/launch_mma.cuh"

MXMM_INSTANTIATE(Mxfp8E5m2);
