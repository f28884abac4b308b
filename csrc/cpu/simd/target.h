// Compiles a stretch of a file for an instruction set that the rest of the binary must not assume.
//
// An inline function first seen inside the stretch would be compiled for that set, and the linker
// could then give that copy to every caller. So all that the kernels use is included here, ahead of
// the stretch, and the kernels are templates over a type that is local to the file.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 warns about its own AVX-512 intrinsics
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/tile.h"
#include "formats/matrix.h"

#define MXMM_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define MXMM_BEGIN_TARGET(features) \
  MXMM_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define MXMM_END_TARGET MXMM_PRAGMA(clang attribute pop)
#else
#define MXMM_BEGIN_TARGET(features) MXMM_PRAGMA(GCC push_options) MXMM_PRAGMA(GCC target(features))
#define MXMM_END_TARGET MXMM_PRAGMA(GCC pop_options)
#endif
