"""torch.ops.mxmm's own checks: any call is refused, or touches only the memory that it owns."""

import itertools
import random
import re

import pytest
import torch
from support.guards import ALIGNMENT, POISON, Guards
from support.harness import check_linear
from support.raw_calls import CALLS, IDS, LIMIT, TOO_LARGE, spoil
from support.reference import exact_operand

import mxmm
from mxmm import _C
from mxmm._functional.plans import every_plan

ops = torch.ops.mxmm
# These only call torch's ops and the native ones.
WRITTEN_IN_PYTHON = {"_by_factor", "_identity", "_pack_result", "_refuse_gradient", "_unblock"}
RELEASED = {
    op + end for op in ("_grouped_linear", "_linear", "_matmul") for end in ("", "_forward")
}
WRITTEN_IN_PYTHON |= {"_gate", "_linear_activations", *RELEASED}
H100 = _C.Device(90, 132, 232448, 233472, True)
each_op = pytest.mark.parametrize("name", CALLS)


def tensors_of(call):
    return {key: value for key, value in call.items() if isinstance(value, torch.Tensor)}


def rehoused(call, device, margin=0, skew=0):
    """Each tensor in a copy of its storage, with `margin` bytes of NaN on either side."""
    copies = {}
    for key, tensor in tensors_of(call).items():
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        memory = torch.nn.functional.pad(memory, (margin + skew, margin), value=POISON).to(device)
        storage = memory.untyped_storage()[skew:] if skew else memory.untyped_storage()
        offset = tensor.storage_offset() + margin // tensor.element_size()
        copy = torch.empty(0, dtype=tensor.dtype, device=device)
        copies[key] = copy.set_(storage, offset, tensor.shape, tensor.stride())
    return call | copies


def run(name, call):
    """The results, with tensors as their dtype, shape and bytes."""
    op = getattr(ops, name.split()[0]).default
    results = op(*(call[argument.name] for argument in op._schema.arguments))
    return [
        (
            r.dtype,
            r.shape,
            r.cpu().flatten().view(torch.uint8).numpy().tobytes() if r.numel() else b"",
        )
        if isinstance(r, torch.Tensor)
        else r
        for r in (results if isinstance(results, tuple) else [results])
    ]


def outcome(name, call):
    """The results, or None after a refusal in the op's own words."""
    try:
        return run(name, call)
    except (RuntimeError, ValueError) as error:
        if re.search("API call failed|CUDA error|out of memory|wasn't built", str(error)):
            raise
        return None


def describe(call):
    shown = {key: (t.dtype, t.shape, t.stride()) for key, t in tensors_of(call).items()}
    return str(call | shown)


def filled_calls(name, device, count):
    """Valid calls in which no tensor is empty."""
    rng = random.Random(name)
    calls = (CALLS[name](rng) for _ in itertools.count())
    filled = (call for call in calls if all(t.numel() for t in tensors_of(call).values()))
    return [rehoused(call, device) for call in itertools.islice(filled, count)]


def test_every_op_is_covered():
    names = torch._C._dispatch_get_all_op_names()
    found = {name.removeprefix("mxmm::") for name in names if name.startswith("mxmm::")}
    assert found - WRITTEN_IN_PYTHON == {name.split()[0] for name in CALLS}


@each_op
def test_spoilt_calls_are_refused_or_keep_to_their_memory(name, device):
    """Stray reads and unwritten outputs would differ between the two runs of a call.

    In the first, storages end with their tensors, for the sanitizers to see.
    """
    rng = random.Random(name)
    accepted = refused = 0
    for _ in range(40 if device == "cpu" else 16):
        valid = CALLS[name](rng)
        calls = [valid, *(spoil(rng, valid) for _ in range(5)), spoil(rng, spoil(rng, valid))]
        results = [outcome(name, rehoused(call, device)) for call in calls]
        assert results[0] is not None, describe(valid)
        with Guards(device).allocating() as guards:
            for call, result in zip(calls, results, strict=True):
                if result is not None:
                    same = run(name, rehoused(call, device, 4 * ALIGNMENT)) == result
                    assert same, describe(call)
        assert not guards.damaged(), describe(valid)
        refused += results.count(None)
        accepted += len(calls) - 1 - results.count(None)
    assert min(accepted, refused) >= 10


@each_op
def test_a_shrunk_storage_is_refused(name, device):
    for call in filled_calls(name, device, 4):
        for key, tensor in tensors_of(call).items():
            for size in (0, tensor.untyped_storage().nbytes() - 1):
                spoilt = rehoused({key: tensor.cpu().clone()}, device)
                spoilt[key].untyped_storage().resize_(min(size, spoilt[key].nbytes - 1))
                with pytest.raises(RuntimeError, match="its storage holds only"):
                    run(name, call | spoilt)


@each_op
def test_other_layouts_are_refused(name, device):
    (call,) = filled_calls(name, device, 1)
    for key, tensor in tensors_of(call).items():
        with pytest.raises(RuntimeError, match="Sparse"):
            run(name, call | {key: tensor.to_sparse()})


@each_op
def test_lazy_negation_is_applied(name, device):
    (call,) = filled_calls(name, device, 1)
    for key, tensor in tensors_of(call).items():
        if tensor.is_floating_point() and not key.endswith("_cache"):  # torch refuses to write so
            negated = run(name, call | {key: -tensor})
            assert run(name, call | {key: torch._neg_view(tensor)}) == negated, key


@each_op
def test_a_tensor_left_on_the_cpu_is_refused(name, cuda):
    for call in filled_calls(name, cuda, 4):
        tensors = tensors_of(call)
        for key in tensors if len(tensors) > 1 else ():
            with pytest.raises(RuntimeError, match="one device"):
                run(name, call | {key: tensors[key].cpu()})


@each_op
def test_elements_off_their_alignment_are_refused(name, cuda):
    for call in filled_calls(name, "cpu", 4):
        aligned, skewed = rehoused(call, cuda), rehoused(call, cuda, skew=1)
        for key, tensor in tensors_of(call).items():
            # Merging the dimensions of x may copy it, which is torch's to do.
            if tensor.element_size() > 1 and tensor.ndim < 4:
                with pytest.raises(RuntimeError, match="no multiple of its"):
                    run(name, aligned | {key: skewed[key]})


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize("m", [5, 200])
def test_extreme_plans_are_refused_or_right(format, m, cuda):
    x, w = exact_operand("bf16", (m, 1024), cuda), exact_operand(format, (300, 1024), cuda)
    expected = check_linear(x, w, exact=True)
    args = (x, None, None, IDS["bf16"], w.codes, w.scales, None, IDS[format], None, IDS["fp32"])
    rng, accepted = random.Random(0), 0
    for listed in every_plan(x, w)[1:]:
        for at in range(len(listed)):
            plan = list(listed)
            plan[at] = rng.choice([-1, 0, 1, 7, 2**16, 2**31 - 1, 2**31, 2**32 + plan[at]])
            try:
                result = ops._product_forward(*args, plan=plan)[0]
            except (RuntimeError, ValueError) as error:
                if not re.search("plan (is malformed|cannot run)", str(error)):
                    raise
            else:
                assert torch.equal(result, expected), plan
                accepted += 1
    assert accepted > 20


def test_the_planner_takes_every_size_and_plan():
    """UBSan sees any overflow, and a loop over a size would never end."""
    rng, sizes = random.Random(0), [1, 17, 4096, 2**16, 2**28, 2**28 + 128, LIMIT]
    for _ in range(400):
        x_format, w_format = rng.choice([0, 0, 1, *IDS.values()]), rng.choice(list(IDS.values()))
        batches, m, n, k = rng.choices(sizes, k=4)
        flags = {"transposed": rng.random() < 0.2, "grouped": x_format < 3 and rng.random() < 0.3}
        problem = _C.Problem(x_format, w_format, batches, m, n, k, **flags)
        problem.invariant = batches * m * n < 2**28 and rng.random() < 0.5
        assert _C.obstacle(problem, H100, _C.choose(problem, H100)) is None
        fields = rng.choice(_C.every_plan(problem, H100)).integers()
        for at in range(1, len(fields)):
            plan = _C.Plan([*fields[:at], rng.choice([0, 2**16, 2**31 - 1]), *fields[at + 1 :]])
            if _C.obstacle(problem, H100, plan) is None:
                assert 0 <= _C.shared_bytes(problem, plan) <= H100.shared_bytes


def expanded(device, *shape, dtype=torch.bfloat16):
    return torch.ones((), dtype=dtype, device=device).expand(shape)


def dense_linear(x, w):
    return ops._product_forward(x, None, None, 0, w, None, None, 0, None, 0)[0]


@pytest.mark.parametrize("size", [LIMIT + 1, *TOO_LARGE])
def test_sizes_past_the_limit_are_refused(size, device):
    def big(*shape, dtype=torch.bfloat16):
        return expanded(device, *shape, dtype=dtype)

    ids = big(1, 1, dtype=torch.int32)
    for call in [
        lambda: dense_linear(big(size, 1), big(1, 1)),
        lambda: dense_linear(big(1, 1), big(size, 1)),
        lambda: dense_linear(big(1, size), big(1, size)),
        lambda: dense_linear(big(size, 1, 1), big(size, 1, 1)),
        # Merging these rows would take a copy.
        lambda: dense_linear(big(2, 1, 1).contiguous().expand(2, size // 2 + 1, 1), big(1, 1)),
        lambda: ops._dequantize(big(1, size, dtype=torch.uint8), None, None, IDS["fp8"], 0),
        lambda: ops._dequantize(big(1, size, dtype=torch.uint8), ids, None, IDS["nvfp4"], 0),
        lambda: ops._global_scale(big(size, 1), IDS["fp8"], False),
        lambda: ops._quantize(big(1, size), None, IDS["fp8"], 0),
        lambda: ops._quantize_rows(big(1, size), False),
        lambda: ops._gate(big(size, 2), False),
        lambda: ops._rms_norm(big(1, size), big(size), 1.0),
        lambda: ops._sort_routes(big(1, 1), ids.expand(1, size), 4),
        lambda: ops._sort_routes(big(1, 1), ids, size),
        lambda: ops._sum_routes(big(1, 1), ids.expand(1, size), big(1, size)),
    ]:
        with pytest.raises(RuntimeError, match=str(LIMIT)):
            call()


def test_empty_results_of_any_size_cost_nothing(device):
    x = expanded(device, 0, LIMIT, 1)
    assert dense_linear(x, x).shape == (0, LIMIT, LIMIT)
    out, _ = ops._product_forward(x, None, None, 0, x, None, None, 0, None, IDS["fp32"], alpha=2)
    assert out.shape == (0, LIMIT, LIMIT)
    assert dense_linear(expanded(device, 2**31, 2**31, 0, 1), x.new_ones(3, 1)).numel() == 0


def test_a_call_stays_in_a_green_context(cuda):
    x, w = exact_operand("bf16", (200, 256), cuda), exact_operand("nvfp4", (256, 256), cuda)
    expected = mxmm.linear(x, w)
    try:
        context = torch.cuda.green_contexts.GreenContext.create(32, x.device.index)
    except (AttributeError, RuntimeError) as error:
        pytest.skip(f"no green contexts: {error}")
    context.set_context()
    try:
        result = mxmm.linear(x, w)
    finally:
        context.pop_context()  # raises if another context has taken its place
    assert torch.equal(result, expected)
