// The Python module: format traits, the planner and build facts. Importing it registers the ops.
// No tensor crosses pybind11, which is what keeps the binary independent of torch's version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "cpu/linear.h"
#include "formats/formats.h"

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  using mxmm::FormatInfo;
  py::class_<FormatInfo>(module, "FormatInfo")
      .def_readonly("name", &FormatInfo::name)
      .def_readonly("code_bits", &FormatInfo::code_bits)
      .def_readonly("scale_bits", &FormatInfo::scale_bits)
      .def_readonly("block", &FormatInfo::block)
      .def_readonly("block_rows", &FormatInfo::block_rows)
      .def_property_readonly("dense", &FormatInfo::dense)
      .def_property_readonly("k_multiple", &FormatInfo::k_multiple);
  module.attr("formats") =
      std::vector<FormatInfo>(std::begin(mxmm::kFormats), std::end(mxmm::kFormats));
  module.attr("cuda_targets") = MXMM_CUDA_TARGETS;
  module.attr("cpu_instruction_set") = mxmm::cpu::instruction_set();
}
