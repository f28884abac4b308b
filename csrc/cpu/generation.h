#pragma once

#include "cpu/parallel.h"
#include "formats/generation.h"

namespace mxmm::cpu {

void rotate(const Rotation& job, const Threads& threads);
void merge(const Merge& job, const Threads& threads);
void choose(const Choice& job, const Threads& threads);
void pick(const Pick& job);

}  // namespace mxmm::cpu
