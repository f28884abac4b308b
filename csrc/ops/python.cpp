// A Python exception crosses the dispatcher as pybind11's error_already_set, as it does when an op
// is written in Python.
#include "ops/python.h"

#include <pybind11/pybind11.h>

#include <stdexcept>

namespace mxmm::ops {

namespace py = pybind11;

void warn(const std::string& message) {
  const py::gil_scoped_acquire gil;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) == 0) return;
  PyErr_Clear();  // a filter has made it an error
  throw std::runtime_error(message);
}

void raise_out_of_memory(const std::string& message) {
  const py::gil_scoped_acquire gil;
  py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), message.c_str());
  throw py::error_already_set();
}

void raise_unless_it_fits(int64_t bytes, const std::string& device) {
  using py::literals::operator""_a;
  const py::gil_scoped_acquire gil;
  const py::module_ torch = py::module_::import("torch");
  try {
    torch.attr("empty")(bytes, "dtype"_a = torch.attr("uint8"), "device"_a = device);
  } catch (const py::error_already_set& error) {
    if (device != "cpu" || !error.matches(PyExc_RuntimeError)) throw;
    // torch's CPU allocator raises a plain RuntimeError.
    raise_out_of_memory("CPU out of memory. " + std::string(py::str(error.value())));
  }
}

}  // namespace mxmm::ops
