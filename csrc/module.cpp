// The Python module: format traits, the planner and build facts. Importing it registers the ops.
// No tensor crosses pybind11, which is what keeps the binary independent of torch's version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/instruction_set.h"
#include "formats/formats.h"
#include "ops/cpu_linear.h"
#include "ops/native.h"
#include "plan/activations.h"
#include "plan/choose.h"
#include "plan/detour.h"
#include "plan/remembered.h"

namespace mxmm {
namespace {

namespace py = pybind11;

void bind_formats(py::module_& module) {
  py::class_<FormatInfo>(module, "FormatInfo")
      .def_readonly("name", &FormatInfo::name)
      .def_readonly("code_bits", &FormatInfo::code_bits)
      .def_readonly("scale_bits", &FormatInfo::scale_bits)
      .def_readonly("block", &FormatInfo::block)
      .def_readonly("block_rows", &FormatInfo::block_rows)
      .def_property_readonly("dense", &FormatInfo::dense)
      .def_property_readonly("k_multiple", &FormatInfo::k_multiple);
  module.attr("formats") = std::vector<FormatInfo>(std::begin(kFormats), std::end(kFormats));
}

Problem make_problem(int x_format, int w_format, int64_t batches, int64_t m, int64_t n, int64_t k,
                     bool w_aligned, bool scales_aligned, bool transposed, bool w_row_scales,
                     bool quantizes_x, bool grouped, bool fast_accum, bool w_contiguous) {
  if (std::min(x_format, w_format) < 0 || std::max(x_format, w_format) >= kFormatCount ||
      std::min({batches, m, n}) < 1 || k < 0) {
    throw std::invalid_argument("a problem needs known formats and at least one output");
  }
  return {static_cast<Format>(x_format),
          static_cast<Format>(w_format),
          batches,
          m,
          n,
          k,
          w_aligned,
          scales_aligned,
          transposed,
          w_row_scales,
          quantizes_x,
          grouped,
          false,
          false,
          fast_accum,
          w_contiguous};
}

void bind_planner(py::module_& module) {
  using py::literals::operator""_a;
  py::class_<Problem>(module, "Problem")
      .def(py::init(&make_problem), "x_format"_a, "w_format"_a, "batches"_a, "m"_a, "n"_a, "k"_a,
           "w_aligned"_a = true, "scales_aligned"_a = true, "transposed"_a = false,
           "w_row_scales"_a = false, "quantizes_x"_a = false, "grouped"_a = false,
           "fast_accum"_a = false, "w_contiguous"_a = true)
      .def_readwrite("invariant", &Problem::invariant)
      .def_readwrite("invariant_in_n", &Problem::invariant_in_n);
  py::class_<Device>(module, "Device")
      .def(py::init<int, int, int, int, bool, bool, int, int>(), "arch"_a, "sms"_a,
           "shared_bytes"_a, "shared_bytes_per_sm"_a, "has_wgmma"_a = false,
           "block_scaled_mma"_a = false, "idle_sms"_a = 0,
           "largest_cluster"_a = Device{}.largest_cluster)
      .def_readonly("arch", &Device::arch)
      .def_readonly("sms", &Device::sms)
      .def_readonly("shared_bytes", &Device::shared_bytes)
      .def_readonly("shared_bytes_per_sm", &Device::shared_bytes_per_sm)
      .def_readonly("has_wgmma", &Device::has_wgmma)
      .def_readonly("block_scaled_mma", &Device::block_scaled_mma)
      .def_readonly("idle_sms", &Device::idle_sms)
      .def_readonly("largest_cluster", &Device::largest_cluster);
  py::enum_<Kernel>(module, "Kernel")
      .value("general", Kernel::kGeneral)
      .value("decode", Kernel::kDecode)
      .value("tile", Kernel::kTile)
      .value("transposed", Kernel::kTransposed)
      .value("fp8_tile", Kernel::kFp8Tile)
      .value("hopper", Kernel::kHopper)
      .value("blackwell_tile", Kernel::kBlackwellTile)
      .value("blackwell_decode", Kernel::kBlackwellDecode)
      .value("few_rows", Kernel::kFewRows)
      .value("decode_row", Kernel::kDecodeRow);
  py::class_<hopper::Deal>(module, "Deal")
      .def_readwrite("pair", &hopper::Deal::pair)
      .def_readwrite("workers", &hopper::Deal::workers)
      .def_readwrite("sharers", &hopper::Deal::sharers)
      .def_readwrite("band", &hopper::Deal::band)
      .def_readwrite("prefetch", &hopper::Deal::prefetch)
      .def_readwrite("cluster", &hopper::Deal::cluster);
  py::class_<Plan>(module, "Plan")
      .def(py::init(&plan_from_integers))
      .def("integers", py::overload_cast<const Plan&>(&to_integers))
      .def_readwrite("kernel", &Plan::kernel)
      .def_readwrite("tokens", &Plan::tokens)
      .def_readwrite("stages", &Plan::stages)
      .def_readwrite("overlap", &Plan::overlap)
      .def_readwrite("split", &Plan::split)
      .def_readwrite("stripes", &Plan::stripes)
      .def_readwrite("prefetch_kib", &Plan::prefetch_kib)
      .def_readwrite("tall", &Plan::tall)
      .def_readwrite("reorders_x", &Plan::reorders_x)
      .def_readwrite("lead", &Plan::lead)
      .def_readwrite("x_stages", &Plan::x_stages)
      .def_readwrite("deal", &Plan::deal);
  module.def("choose", &choose);
  module.def("choose_or_recall", &choose_or_recall);
  module.def("rounding_pays", &rounding_pays);
  module.def("every_plan", &every_plan);
  module.def("obstacle", py::overload_cast<const Problem&, const Device&, const Plan&>(&obstacle));
  module.def("describe", py::overload_cast<const Problem&, const Plan&>(&describe));
  module.def("shared_bytes", &shared_bytes_of);
}

void bind_detours(py::module_& module) {
  py::enum_<Way>(module, "Way")
      .value("slices", Way::kSlices)
      .value("expand", Way::kExpand)
      .value("halves", Way::kHalves)
      .value("fold", Way::kFold)
      .value("planes", Way::kPlanes)
      .value("swap", Way::kSwap)
      .value("torch", Way::kTorch);
  py::class_<Detour>(module, "Detour")
      .def(py::init(&detour_from_integers))
      .def("integers", py::overload_cast<const Detour&>(&to_integers))
      .def_readonly("way", &Detour::way)
      .def_readonly("batches", &Detour::batches)
      .def_readonly("tokens", &Detour::tokens)
      .def_readonly("outputs", &Detour::outputs)
      .def_readonly("by_torch", &Detour::by_torch);
  module.def("choose_detour", [](const Problem& problem, const Device& device) {
    return choose_detour(problem, device, choose(problem, device));
  });
  module.attr("detour_integers") = kDetourIntegers;
  module.attr("workspace_bytes") = kWorkspaceBytes;
  module.def("every_detour", &every_detour);
  module.def("sized_detour", &sized);
  module.def("describe_detour",
             py::overload_cast<const Problem&, const Device&, const Detour&>(&describe));
}

void bind_native(py::module_& module) {
  py::enum_<ops::Native>(module, "Native")
      .value("absent", ops::Native::kAbsent)
      .value("off", ops::Native::kOff)
      .value("unchecked", ops::Native::kUnchecked)
      .value("agreed", ops::Native::kAgreed)
      .value("disagreed", ops::Native::kDisagreed);
  module.def("native_status", &ops::native_status);
  module.attr("blackwell_model") = ops::blackwell_is_modelled();
}

// These are worked out when they are first read, since importing must not run the CPU's check.
void bind_cpu(py::module_& module) {
  module.def("__getattr__", [](const std::string& name) -> std::string {
    if (name == "cpu_instruction_set") return ops::announced_instruction_set();
    if (name == "cpu_finding") return cpu::instruction_set().finding;
    throw py::attribute_error("module 'mxmm._C' has no attribute '" + name + "'");
  });
}

}  // namespace
}  // namespace mxmm

PYBIND11_MODULE(_C, module) {
  mxmm::bind_formats(module);
  mxmm::bind_planner(module);
  mxmm::bind_detours(module);
  mxmm::bind_native(module);
  mxmm::bind_cpu(module);
  module.attr("cuda_targets") = MXMM_CUDA_TARGETS;
}
