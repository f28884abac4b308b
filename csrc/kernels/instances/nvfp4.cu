#include "kernels/instances/launch_mma.cuh"

MXMM_INSTANTIATE(Nvfp4);
