"""linear on strided, misaligned and very large operands, and what a call allocates."""

import functools
import itertools
import random

import pytest
import torch
from support.harness import LAYOUTS, among_nans, check_linear, map_parts, run_python, with_each_part
from support.reference import DTYPES, FORMATS, Product, exact_operand, fit_k, random_operand

import mxmm
from mxmm import QTensor
from mxmm._functional.plans import every_plan, linear_with_plan

PAIRS = [
    *(("bf16", format) for format in [*FORMATS, "bf16"]),
    ("fp16", "nvfp4"),
    ("fp8", "fp8"),
    ("fp8_group", "fp8_block"),
]


@pytest.mark.parametrize("m", [2, 37])
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_each_tensor_in_each_layout(pair, m, device):
    x = exact_operand(pair[0], (m, 512), device, "row")
    w, bias = (
        exact_operand(pair[1], (136, 512), device, "row"),
        exact_operand("bf16", (136,), device),
    )
    for name, layout in LAYOUTS.items():
        for other in with_each_part(layout, x):
            check_linear(other, w, bias, exact=True, note=f"x {name}")
        for part, other in enumerate(with_each_part(layout, w)):
            check_linear(x, other, bias, exact=True, note=f"part {part} of w {name}")
        check_linear(x, w, layout(bias), exact=True, note=f"bias {name}")


@pytest.mark.parametrize("dtype", DTYPES)
def test_column_major_x_with_aligned_columns(dtype, device):
    """The GPU reads these in patches of 4 rows by 8 columns, and their ragged edges one by one."""
    x = exact_operand(dtype, (72, 272), device).mT.contiguous().mT
    w = exact_operand("fp8", (40, 272), device)
    for rows in (4, 70, 72):
        check_linear(x[:rows], w, exact=True, note=f"{rows} rows")


def test_x_whose_leading_dimensions_do_not_merge(device):
    w = random_operand("nvfp4", (24, 64), device)
    x = random_operand("bf16", (4, 5, 128), device)
    for view in (x[..., :64].transpose(0, 1), x[:, -1:, 64:], x[:1, :, :64].expand(3, 5, 64)):
        assert check_linear(view, w).is_contiguous()


@pytest.mark.parametrize("format", FORMATS)
def test_row_slices_of_a_weight(format, device):
    w = random_operand(format, (300, fit_k(464, format)), device, "row")
    for m, rows in itertools.product([1, 37], [slice(128, 256), slice(3, 200), slice(1, None, 2)]):
        check_linear(random_operand("bf16", (m, w.shape[1]), device), w[rows], note=f"{rows}")


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_memory_after_a_ragged_end_is_not_read(pair, device):
    for m, (n, least_k) in itertools.product([1, 19], [(160, 2880), (1, 464), (33, 96), (130, 32)]):
        k = fit_k(least_k, *pair)
        tensors = [
            exact_operand(format, shape, device, "row")
            for format, shape in [(pair[0], (m, k)), (pair[1], (n, k)), ("fp32", (n,))]
        ]
        for gap in (0, 16):
            embed = functools.partial(among_nans, row_gap=gap)
            check_linear(*(map_parts(embed, t) for t in tensors), exact=True, note=f"gap {gap}")


@pytest.mark.parametrize("seed", range(16))
def test_random_problems_among_nans(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def embed(tensor):
        # Mostly aligned, since misaligned operands all go to the same few kernels.
        if rng.random() < 0.85:
            return among_nans(tensor, rng.choice([0, 16, 48]), rng.choice([0, 0, 16, 128]))
        return among_nans(tensor, rng.randrange(9), rng.randrange(9), rng.choice([1, 1, 3]))

    for case in range(12):
        x_format = rng.choice([*DTYPES, "bf16", "bf16", "fp16", "fp8", rng.choice(FORMATS)])
        w_format = rng.choice([*FORMATS, x_format])
        m, n = rng.randint(1, rng.choice([4, 16, 40, 300])), rng.randint(1, rng.choice([40, 700]))
        k = fit_k(rng.choice([1, 16, 32, 64, 128]) * rng.randint(1, 24), x_format, w_format)
        exact = rng.random() < 0.5
        make = exact_operand if exact else random_operand
        x = make(x_format, (m, k), device, rng.choice([None, "tensor", "row"]))
        w = make(w_format, (n, k), device, rng.choice([None, "tensor", "row"]))
        bias = rng.choice([None, make(rng.choice(list(DTYPES)), (n,), device)])
        inputs = [map_parts(embed, tensor) for tensor in (x, w, bias)]
        check_linear(*inputs, rng.choice(list(DTYPES.values())), exact=exact, note=f"case {case}")


def test_weight_past_2_to_the_31_bytes(roomy_cuda):
    tail = exact_operand("fp8", (200, 4096), roomy_cuda)
    w = QTensor("fp8", torch.zeros(524289, 4096, dtype=torch.uint8, device=roomy_cuda))
    w[-200:].copy_(tail)
    for x_format, m in [("bf16", 1), ("fp8", 2), ("bf16", 20)]:
        x = exact_operand(x_format, (m, 4096), roomy_cuda)
        product = Product(x, tail, exact=True)
        for plan in every_plan(x, w):
            y = linear_with_plan(x, w, plan=plan)
            product.check(y[:, -200:], f"{x_format}, M = {m}, plan {plan}")
            assert not y[:, :-200].any(), plan
            y.fill_(float("nan"))  # the next plan is given this memory
            del y


def test_output_past_2_to_the_31_elements(roomy_cuda):
    x = exact_operand("bf16", (65537, 128), roomy_cuda)
    w = exact_operand("nvfp4", (32768, 128), roomy_cuda)
    rows = torch.tensor([0, 1, 32767, 32768, 65535, 65536], device=roomy_cuda)
    product = Product(x[rows], w, exact=True)
    for plan in every_plan(x, w):
        y = linear_with_plan(x, w, plan=plan)
        product.check(y[rows], f"plan {plan}")
        y[rows] = float("nan")  # the next plan is given this memory
        del y


def test_row_strides_past_2_to_the_32_bytes(roomy_cuda):
    rows = torch.full((9, 2**29), 0xFF, dtype=torch.uint8, device=roomy_cuda)
    starts = itertools.count(0, 4096)

    def spread(tensor):
        return (
            rows[: len(tensor), next(starts) :]
            .view(tensor.dtype)[:, : tensor.shape[1]]
            .copy_(tensor)
        )

    for pair in PAIRS:
        x, w = (exact_operand(format, (9, 512), roomy_cuda, "row") for format in pair)
        check_linear(map_parts(spread, x), map_parts(spread, w), exact=True)


def test_more_rows_than_a_grid_axis_holds(roomy_cuda):
    many, few = (2**23 + 1, 32), (2, 32)
    for x_shape, w_shape in [(many, few), (few, many)]:
        x, w = exact_operand("bf16", x_shape, roomy_cuda), exact_operand("fp8", w_shape, roomy_cuda)
        expected = x.float() @ w.codes.view(torch.float8_e4m3fn).float().T  # exact, being small
        assert torch.equal(mxmm.linear(x, w, out_dtype=torch.float32), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_gpu_call_with_few_rows_allocates_no_copy_of_an_aligned_weight(format, cuda):
    w = random_operand(format, (8192, 4096), cuda, "tensor")
    narrow = itertools.product(["bf16", "fp16", "fp8", "nvfp4"], [1, 16, 100])
    for x_format, m in [*narrow, ("fp32", 1), ("fp32", 16)]:  # fp32 has three rows of sums for each
        x = random_operand(x_format, (m, 4096), cuda)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out_bytes = mxmm.linear(x, w).nbytes
        extra = torch.cuda.max_memory_allocated() - before - out_bytes
        assert extra < w.nbytes / 4, (x_format, m)
        assert torch.cuda.memory_allocated() == before, "the call kept memory"


CPU_PEAK = """
import resource, torch, mxmm
torch.set_num_threads(2)
codes, scales = (torch.full((16384, k), 0x22, dtype=torch.uint8) for k in (4096, 512))
w, x = mxmm.QTensor("nvfp4", codes, scales), torch.ones(20, 8192, dtype=torch.bfloat16)
mxmm.linear(x, w[:256])  # starts the threads
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + w.nbytes // 2,) * 2)
print(mxmm.linear(x[:1], w)[0, -1].item(), mxmm.linear(x, w)[-1, -1].item())
print(mxmm.matmul(x.repeat(1, 2), w)[-1, -1].item())
"""


def test_cpu_call_fits_in_less_memory_than_a_copy_of_the_weight():
    result = run_python("-c", CPU_PEAK)
    assert result.stdout.split() == ["1280.0", "1280.0", "2560.0"], result.stderr
