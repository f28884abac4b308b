#include "kernels/instances/launch_mma.cuh"

MXMM_INSTANTIATE(Mxfp6E2m3);
