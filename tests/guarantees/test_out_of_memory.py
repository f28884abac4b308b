"""Running out of memory raises what torch would, prints nothing, and leaves the library working."""

import contextlib
import ctypes

import pytest
import torch
from support.harness import run_python
from support.reference import Product, exact_operand
from support.tracing import Call, both_modes, reloaded

import mxmm
from mxmm import QTensor

ops = torch.ops.mxmm
TORCHS_TEXT = {
    "cpu": r"^CPU out of memory\. .*DefaultCPUAllocator.*allocate \d+ bytes",
    "cuda": r"^CUDA out of memory\. Tried to allocate .* GPU \d+ has a total capacity of",
}
# No machine has the addresses for the square of this, let alone the memory.
HUGE = 2**28


def expanded(device, *shape, dtype=torch.bfloat16):
    return torch.ones((), dtype=dtype, device=device).expand(shape)


def weight(device, *shape):
    return QTensor("fp8", expanded(device, *shape, dtype=torch.uint8))


@pytest.fixture
def runs_out(device, capfd):
    @contextlib.contextmanager
    def expect(text=TORCHS_TEXT[device]):
        capfd.readouterr()
        with pytest.raises(torch.OutOfMemoryError, match=text) as caught:
            yield
        assert "frame #" not in str(caught.value)
        # The CUDA allocator has a line of its own to say in some releases.
        assert not {"frame", "Exception"} & set(capfd.readouterr().err.split())
        x, w = exact_operand("bf16", (40, 256), device), exact_operand("nvfp4", (64, 256), device)
        Product(x, w, exact=True).check(mxmm.linear(x, w))

    return expect


CALLS = {
    "linear": lambda d: mxmm.linear(expanded(d, HUGE, 32), weight(d, HUGE, 32)),
    "rows that need a copy": lambda d: mxmm.linear(
        torch.ones(2, 1, 1, device=d).expand(2, HUGE, HUGE), weight(d, 1, HUGE)
    ),
    "quantised activations": lambda d: mxmm.linear(
        expanded(d, 2**20, 2**30), weight(d, 1, 2**30), activations="fp8"
    ),
    "matmul": lambda d: mxmm.matmul(expanded(d, HUGE, 32), weight(d, 32, HUGE)),
    "packed matmul": lambda d: mxmm.matmul(
        expanded(d, HUGE, 32), weight(d, HUGE, 32).mT, out_format="mxfp4"
    ),
    "grouped_linear": lambda d: mxmm.grouped_linear(
        expanded(d, HUGE, 32), weight(d, 1, HUGE, 32), expanded(d, 1, dtype=torch.int32)
    ),
    "quantize": lambda d: mxmm.quantize(expanded(d, HUGE, HUGE), "mxfp4"),
    "global scales": lambda d: ops._global_scale(expanded(d, HUGE, HUGE, 1), 6, True),
    "quantize by row": lambda d: ops._quantize_rows(expanded(d, HUGE, HUGE, 1), False),
    "dequantize": lambda d: weight(d, HUGE, HUGE).dequantize(),
    "sort": lambda d: ops._sort_routes(
        expanded(d, HUGE, HUGE), expanded(d, HUGE, 1, dtype=torch.int32), 4
    ),
    "norm": lambda d: ops._rms_norm(expanded(d, HUGE, HUGE), expanded(d, HUGE), 1.0),
    "mlp": lambda d: mxmm.mlp(
        expanded(d, HUGE, 32), weight(d, HUGE, 32), weight(d, 32, HUGE), activation="relu"
    ),
    "gate": lambda d: ops._gate(expanded(d, HUGE, HUGE), False),
    "sum": lambda d: ops._sum_routes(
        expanded(d, 1, HUGE), expanded(d, HUGE, 1, dtype=torch.int32), expanded(d, HUGE, 1)
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_op(name, device, runs_out):
    with runs_out():
        CALLS[name](device)


def test_a_size_that_overflows(device, runs_out):
    with runs_out(f"^{device.upper()} out of memory.*overflows"):
        weight(device, 2**30, 2**30, 4).dequantize(torch.float32)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_workspace(device, runs_out):
    """The output is small, but a strided x is first copied."""
    w = torch.ones(8, 2**20, dtype=torch.bfloat16, device=device)
    with runs_out():
        mxmm.linear(expanded(device, 2**20, 2**20), w)


@pytest.mark.parametrize("way", ["inference_mode", "aot_eager", "inductor", "exported"])
def test_in_a_program(way, device, runs_out):
    def function(x, codes):
        return mxmm.linear(x, QTensor("fp8", codes))

    inputs = expanded(device, HUGE, 32), weight(device, HUGE, 32).codes
    if way == "exported":
        program = reloaded(torch.export.export(Call(function), inputs))
    elif way == "inference_mode":
        program = torch.inference_mode()(function)
    else:
        program = torch.compile(function, fullgraph=True, backend=way)
    with runs_out():
        program(*inputs)


@both_modes
def test_in_backward(wrap, device, runs_out):
    """With no outputs, forward has nothing to do."""
    x, w = expanded(device, HUGE, HUGE).requires_grad_(), weight(device, 0, HUGE)
    y = wrap(mxmm.linear)(x, w)
    with runs_out():
        torch.autograd.grad(y, x, torch.ones_like(y))


def test_scratch_space_on_the_cpu():
    """The offsets fit under the limit, but not the sort's own counts as well."""
    program = """
import resource, torch, mxmm
x, ids = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 3 * 2**29, resource.RLIM_INFINITY))
try:
    torch.ops.mxmm._sort_routes(x, ids, 2**28)
except torch.OutOfMemoryError as error:
    print(error)
"""
    result = run_python("-c", program)
    assert result.stdout.startswith("CPU out of memory. mxmm could not"), result.stderr


def test_what_others_write_to_the_cpp_log_gets_through(capfd):
    """Under the first releases of torch, mxmm stands between std::cerr and its buffer."""
    library = ctypes.CDLL("libstdc++.so.6")
    cerr, write = ctypes.c_char.in_dll(library, "_ZSt4cerr"), library._ZNSo5writeEPKcl
    with pytest.raises(torch.OutOfMemoryError):
        CALLS["linear"]("cpu")
    write(ctypes.byref(cerr), b"heard", ctypes.c_long(5))
    assert capfd.readouterr().err == "heard"
