"""Draws a call of linear, matmul or grouped_linear from a seed, on the CPU, with its right result.

Most cases hold small integers under powers of two, so every sum is exact and the result has one
right value. The others hold random values, and a K so short that the bound of an fp32 sum is a
small part of one term. Pairs that a kernel may sum less precisely than that are always exact.
"""

import contextlib
import math
import random
from dataclasses import dataclass, field

import torch
from torch.utils import _pytree as pytree

import mxmm
from mxmm import QTensor
from mxmm._functional.plans import (
    grouped_linear_with_plan,
    grouped_planner_input,
    linear_with_plan,
    matmul_planner_input,
    matmul_with_plan,
    planner_input,
)
from support.groups import GroupedProduct, row_ranges
from support.harness import among_nans, describe, map_parts
from support.matmul_harness import float64_matmul
from support.reference import (
    DTYPES,
    FOLDED,
    FORMATS,
    SPECS,
    Product,
    assert_within,
    decode,
    exact_activations,
    exact_operand,
    fit_k,
    random_operand,
)

FP8 = ["fp8", "fp8", "fp8_e5m2", "fp8_group", "fp8_block"]
ROUNDING = ("activations", "fast_accum")
LONGEST_RANDOM_SUM = 512  # the bound is then K^2 / 2^23 = 1/32 of the mean term
MOST_INPUTS, MOST_OUTPUTS = 400_000, 100_000


@dataclass
class Case:
    """`op(*operands, **options)`. `notes` say what the arguments' shapes and types don't."""

    op: str
    operands: list
    options: dict
    exact: bool
    notes: list = field(default_factory=list)

    def mode(self):
        """The context in which to plan and call."""
        return (
            mxmm.batch_invariant() if "batch-invariant" in self.notes else contextlib.nullcontext()
        )

    def __str__(self):
        def text(value):
            if not isinstance(value, (torch.Tensor, QTensor)):
                return repr(value)
            scale = getattr(value, "global_scale", None)
            return describe(value) + ("" if scale is None else f" under {list(scale.shape)}")

        options = [f"{name}={text(value)}" for name, value in self.options.items()]
        arguments = ", ".join([*map(text, self.operands), *options])
        return "; ".join([f"{self.op}({arguments})", *self.notes])

    def tags(self):
        """What to count the case under."""
        x, w = (
            str(getattr(t, "format", t.dtype)).removeprefix("torch.") for t in self.operands[:2]
        )
        return {
            ("op", self.op),
            ("data", "exact" if self.exact else "random"),
            ("x", x),
            ("w", w),
            *(("option", name) for name in self.options),
            *(("feature", note.partition(":")[0]) for note in self.notes),
        }

    def map(self, function):
        """The same call with `function` applied to each tensor."""
        parts = pytree.tree_map_only(torch.Tensor, function, (self.operands, self.options))
        return Case(self.op, *parts, self.exact, self.notes)

    def planner_input(self):
        if self.op == "matmul":
            return matmul_planner_input(*self.operands)
        rounding = {name: self.options[name] for name in ROUNDING if name in self.options}
        ask = planner_input if self.op == "linear" else grouped_planner_input
        return ask(*self.operands, **rounding)

    def call(self, plan):
        """Without a plan, through the public function wherever that takes the arguments."""
        if self.op == "grouped_linear":
            return grouped_linear_with_plan(*self.operands, **self.options, plan=plan)
        if plan is None:
            return getattr(mxmm, self.op)(*self.operands, **self.options)
        forced = linear_with_plan if self.op == "linear" else matmul_with_plan
        return forced(*self.operands, **self.options, plan=plan)

    def expected(self):
        """The result's dtype or format, its float64 values, and how far each may be off."""
        options, bias = self.options, self.options.get("bias")
        if self.op == "linear":
            product = Product(*self.operands, bias, self.exact, options.get("activations"))
        elif self.op == "matmul":
            product = _MatmulProduct(*self.operands, self.exact, options)
        else:
            product = GroupedProduct(*self.operands, bias, self.exact, options.get("activations"))
        if format := options.get("out_format"):
            computed = "row" if "batch-invariant" in self.notes else "tensor"
            scale = options.get("out_global_scale", computed)
            packed = mxmm.quantize(product.expected.float(), format, global_scale=scale)
            return format, decode(packed), 0.0
        dense = [t.dtype for t in self.operands[:2] if isinstance(t, torch.Tensor)]
        dtype = options.get("out_dtype", dense[0] if dense else torch.bfloat16)
        return dtype, product.expected, product.bound(dtype)


def check_result(result, kind, expected, bound, name):
    """Holds a result to what `Case.expected` gave."""
    packed = isinstance(result, QTensor)
    found = result.format if packed else result.dtype
    assert (found, result.shape) == (kind, expected.shape), f"{name}: {found} {list(result.shape)}"
    assert_within(decode(result) if packed else result, expected, bound, name)


class _MatmulProduct(Product):
    def __init__(self, a, b, exact, options):
        self.left, self.w, self.exact = decode(a), b, exact
        self.both_8_bit = self.may_fold = False
        right = decode(b)
        self.expected = float64_matmul(self.left, right, **options)
        if not exact:
            sizes = {name: abs(options[name]) for name in ("alpha", "beta") if name in options}
            sizes |= {
                name: decode(options[name]).abs() for name in ("bias", "c") if name in options
            }
            self.magnitude = float64_matmul(self.left.abs(), right.abs(), **sizes)


def draw_case(seed):
    torch.default_generator.manual_seed(seed)
    drawer = _Drawer(random.Random(seed))
    op = drawer.rng.choices(["linear", "matmul", "grouped_linear"], [3, 5, 2])[0]
    operands, options = getattr(drawer, op)()
    options = {name: value for name, value in options.items() if value is not None}
    drawer.chance(0.1, "batch-invariant")
    return Case(op, operands, options, drawer.exact, drawer.notes)


def _bits(format):
    return SPECS[format].bits if format in SPECS else 8 * DTYPES[format].itemsize


class _Drawer:
    def __init__(self, rng):
        self.rng, self.notes, self.exact = rng, [], True

    def chance(self, probability, note=None):
        happens = self.rng.random() < probability
        if happens and note:
            self.notes.append(note)
        return happens

    def formats(self, packed_x):
        rng = self.rng
        x = rng.choices(list(DTYPES), [12, 6, 2])[0]
        w = rng.choice([*FORMATS, "nvfp4", "nvfp4", "mxfp4", "mxfp4", x, x])
        if self.chance(packed_x):
            return rng.choice(
                [(rng.choice(FP8), rng.choice(FP8)), (rng.choice(FORMATS), w), (w, w)]
            )
        return x, w

    def sizes(self, x_matrices=1, w_matrices=1, outputs=1):
        """M, N and K. They often lie at the edge of a tile, and now and then one is 0."""
        rng = self.rng

        def size(*limits):
            size = rng.randint(1, rng.choice(limits))
            at_edge = size >= 16 and self.chance(0.25)
            return max(16, size // 32 * 32) + rng.randint(-1, 1) if at_edge else size

        while True:
            m, n = size(4, 16, 40, 140, 300, 700), size(40, 160, 400, 1200)
            k = size(64, 300, 512, 1500, 5000)
            inputs = (x_matrices * m + w_matrices * n) * k
            if inputs <= MOST_INPUTS and outputs * m * n <= MOST_OUTPUTS:
                break
        sizes = [m, n, k]
        if self.chance(0.02, "empty"):
            sizes[rng.randrange(3)] = 0
        return sizes

    def fit(self, size, format):
        """A length for a weight's rows. Only whole chunks of 16 bytes reach the fast kernels."""
        if self.chance(0.92):
            size += -size % (128 // math.gcd(128, _bits(format)))
        return fit_k(size, format)

    def choose_data(self, k, needs_exact):
        self.exact = needs_exact or k > LONGEST_RANDOM_SUM or self.chance(0.3)

    def scale_kind(self):
        return self.rng.choice([None, "tensor", "matrix", "row"])

    def values(self, format, shape, scale=None):
        if len(shape) < 2 and scale is not None:
            scale = "tensor"
        return (exact_operand if self.exact else random_operand)(format, shape, "cpu", scale)

    def placed(self, name, operand, oddness=0.25):
        """With NaN around each tensor. `oddness` is the chance of each unusual layout."""
        if not isinstance(operand, QTensor):
            return self._placed(name, operand, oddness)
        parts = {
            part: self._placed(f"{name}.{part}", tensor, oddness if part == "codes" else 0.25)
            for part, tensor in operand._parts().items()
        }
        return QTensor(operand.format, **parts)

    def _placed(self, name, tensor, oddness):
        rng, order = self.rng, list(range(tensor.ndim))
        offset, gap, step = rng.choice([0, 16, 48]), rng.choice([0, 0, 16, 128]), 1
        if self.chance(oddness):
            offset, gap, step = rng.randrange(17), rng.randrange(9), rng.choice([1, 1, 1, 2, 3])
            self.notes.append(f"misaligned: {name} at {offset}, gap {gap}, step {step}")
        if tensor.ndim > 1 and self.chance(oddness / 2, f"column-major: {name}"):
            order[-2:] = order[:-3:-1]
        elif tensor.ndim > 2 and self.chance(0.1, f"interleaved batches: {name}"):
            order[-3:-1] = order[-2:-4:-1]
        shape = tensor.shape
        if tensor.ndim > 1 and shape[-2] > 1 and self.chance(0.02, f"expanded rows: {name}"):
            tensor = tensor[..., :1, :]
        return among_nans(tensor.permute(order), offset, gap, step).permute(order).expand(shape)

    def addend(self, name, shape, probability):
        if not self.chance(probability):
            return None
        return self.placed(name, self.values(self.rng.choice(list(DTYPES)), shape))

    def out_dtype(self):
        return self.rng.choice([None, None, torch.float32, *DTYPES.values()])

    def linear(self):
        rng = self.rng
        activations = rng.choice(["fp8", rng.choice(FORMATS)]) if self.chance(0.35) else None
        x_format, w_format = self.formats(0 if activations else 0.3)
        if activations and self.chance(0.6):
            w_format = rng.choice([*FP8, *FOLDED])
        lead = (rng.randint(1, 3),) if self.chance(0.15, "batches") else ()
        m, n, k = self.sizes(math.prod(lead), 1, math.prod(lead))
        if activations == "nvfp4":  # whose scales are no powers of two
            k = min(k, LONGEST_RANDOM_SUM)
        left = activations or x_format
        k = fit_k(self.fit(k, w_format), left)
        folds = activations == "fp8" and w_format in FOLDED
        self.choose_data(k, folds or _bits(left) == _bits(w_format) == 8)
        self.exact &= activations != "nvfp4"
        shape = (k,) if m == 1 and not lead and self.chance(0.5, "vector") else (*lead, m, k)
        if activations and self.exact:
            x = exact_activations(x_format, shape)
            if k:  # fp8_group needs the row's 7 in every block
                x[..., ::128] = x.amax(-1, keepdim=True)
        else:
            x = self.values(x_format, shape, self.scale_kind())
        w = self.values(w_format, (n, k), self.scale_kind())
        operands = [self.placed("x", x), self.placed("w", w, 0.04)]
        bias = self.addend("bias", (n,), 0.5)
        return operands, {"bias": bias, "out_dtype": self.out_dtype(), **self.rounding(activations)}

    def rounding(self, activations):
        return {"activations": activations, "fast_accum": self.chance(0.25) or None}

    def matmul(self):
        rng = self.rng
        a_format, b_format = self.formats(0.35)
        if a_format in DTYPES and self.chance(0.08):  # the weight on the left
            a_format, b_format = b_format, a_format
        a_batch = b_batch = batch = ()
        if self.chance(0.35, "batches"):
            i, j = rng.randint(2, 5), rng.randint(2, 3)
            choices = [((i,), (i,))] * 4 + [((i,), ()), ((), (i,)), ((1,), (i,)), ((i, 1), (j,))]
            a_batch, b_batch = rng.choice(choices)
            batch = (i, j) if len(a_batch) > 1 else (i,)
        m, n, k = self.sizes(math.prod(a_batch), math.prod(b_batch), math.prod(batch))
        a_across = a_format in SPECS and self.chance(0.12, "a across the sum")
        b_across = self.chance(0.3, "b across the sum")
        out_format = None
        if self.chance(0.25):
            out_format = rng.choice(["nvfp4", "mxfp4", "mxfp8", rng.choice(FORMATS)])
            m, n = fit_k(m, out_format) if self.chance(0.2) else m, fit_k(n, out_format)
        m, k = (self.fit(m, a_format), k) if a_across else (m, fit_k(k, a_format))
        n, k = (self.fit(n, b_format), k) if b_across else (n, self.fit(k, b_format))
        k = k if a_across else fit_k(k, a_format)
        a_scale, b_scale = self.scale_kind(), self.scale_kind()
        rounded = any(  # scales along the sum are folded into a 16-bit operand
            across and format in SPECS and (scale == "row" or SPECS[format].block == 128)
            for across, format, scale in [
                (a_across, a_format, a_scale),
                (b_across, b_format, b_scale),
            ]
        )
        self.choose_data(k, bool(out_format) or rounded or _bits(a_format) == _bits(b_format) == 8)

        a_shape = (*a_batch, k, m) if a_across else (*a_batch, m, k)
        b_shape = (*b_batch, k, n) if b_across else (*b_batch, n, k)
        shape = (*batch, m, n)
        if not a_across and not a_batch and self.chance(0.05, "vector"):
            a_shape, shape = (k,), (*batch, n)
        elif (
            not b_across
            and not b_batch
            and m == fit_k(m, out_format)
            and self.chance(0.1, "vector")
        ):
            b_shape, shape = (k,), (*batch, m)
        a = self.placed("a", self.values(a_format, a_shape, a_scale), 0.15)
        b = self.placed("b", self.values(b_format, b_shape, b_scale), 0.04)
        operands = [a.mT if a_across else a, b if b_across or len(b_shape) == 1 else b.mT]
        return operands, self.terms(shape, out_format)

    def terms(self, shape, out_format):
        """The options for a result of `shape`. Factors have few bits, to keep it exact."""
        rng = self.rng
        options = {"bias": self.addend("bias", shape[-1:], 0.4)}
        if self.chance(0.4):
            options["alpha"] = rng.choice([0.5, -2.0, 1.5, -0.75, 3.0])
        if self.chance(0.4):
            c_shape = [1 if self.chance(0.15) else size for size in shape]
            c = self.values(rng.choice([*DTYPES, *DTYPES, "fp8_group"]), c_shape)
            options["beta"] = rng.choice([None, 0.5, -1.0, 3.0, 0.0])
            if options["beta"] == 0:
                map_parts(_spoil, c)
            options["c"] = self.placed("c", c)
        if out_format is None:
            return options | {"out_dtype": self.out_dtype()}
        if self.chance(0.6):
            scale = torch.rand(rng.choice([(), (*shape[:-1], 1)])) + 0.1
            options["out_global_scale"] = self.placed("out_global_scale", scale)
        return options | {"out_format": out_format}

    def grouped_linear(self):
        rng = self.rng
        x_format, w_format = self.formats(0)
        experts = rng.randint(1, rng.choice([3, 8, 40]))
        m, n, k = self.sizes(1, experts)
        across, scale = self.chance(0.25, "b across the sum"), self.scale_kind()
        n, k = (self.fit(n, w_format), k) if across else (n, self.fit(k, w_format))
        activations = "fp8" if not across and self.chance(0.3) else None
        self.choose_data(k, bool(activations) or (across and w_format in SPECS))
        x = (exact_activations if activations else self.values)(x_format, (m, k))
        w = self.values(w_format, (experts, k, n) if across else (experts, n, k), scale)
        ends = sorted(rng.randint(0, m) for _ in range(experts))
        ends[-1] = m if self.chance(0.6) else ends[-1]
        for at in range(1, experts - 1):
            ends[at] = ends[at - 1] if self.chance(0.2) else ends[at]
        if self.chance(0.1, "offsets out of order"):
            ends[rng.randrange(experts)] = rng.choice([-1, -(2**31), m + 1, 2**31 - 1, m // 2])
        offsets = torch.tensor(ends, dtype=torch.int32)
        self.notes.append(f"groups: {ends}")
        ranges = row_ranges(offsets, m)
        _spoil(x[ranges[-1].stop :])
        for part in [w] if w_format in DTYPES else [w.codes, w.scales]:
            for expert, rows in enumerate(ranges):
                if part is not None and rows.start == rows.stop:
                    _spoil(part[expert])
        w = self.placed("w", w, 0.04)
        operands = [self.placed("x", x), w.mT if across else w, self.placed("offsets", offsets)]
        bias = self.addend("bias", (experts, n), 0.5)
        return operands, {"bias": bias, "out_dtype": self.out_dtype(), **self.rounding(activations)}


def _spoil(tensor):
    """Fills with NaN what the result must not depend on."""
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 0xFF)
