"""The products and exchanges of sharded layers, with their gradients.

Every rank computes the same loss, so a tensor that all ranks hold has the same gradient on each.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxmm._functional.linear import linear
from mxmm._functional.matmul import matmul
from mxmm._tensor.qtensor import QTensor


class ShardedProduct(torch.autograd.Function):
    """`x @ w.T + bias` with a shard of w: some of its columns if `cuts_sum`, else of its rows.

    The sum that is spread over the ranks, in forward or in backward, stays in fp32 until it is
    whole. As separate steps, that would hand backward an fp32 operand, and so its slowest kernel.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        *parts, ctx.format, activations, fast_accum, ctx.cuts_sum, ctx.group = rest
        ctx.bias_dtype = None if bias is None else bias.dtype
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(*parts)
        w = QTensor(ctx.format, *parts)
        if not ctx.cuts_sum:
            return linear(x, w, bias, activations=activations, fast_accum=fast_accum)
        sums = linear(x, w, out_dtype=torch.float32, activations=activations, fast_accum=fast_accum)
        dist.all_reduce(sums, group=ctx.group)
        return (sums if bias is None else sums + bias).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[2:]):
            raise RuntimeError("a sharded layer has no gradient for its scales; detach them")
        x_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            w = QTensor(ctx.format, *ctx.saved_tensors)
            sums = matmul(grad, w, out_dtype=grad.dtype if ctx.cuts_sum else torch.float32)
            if not ctx.cuts_sum:
                dist.all_reduce(sums, group=ctx.group)
            x_grad = sums.to(grad.dtype)
        if ctx.needs_input_grad[1]:
            bias_grad = grad[None].flatten(0, -2).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return (x_grad, bias_grad, *[None] * 8)


class Exchange(torch.autograd.Function):
    """Gathers the ranks' features into one tensor, or keeps this rank's. Each undoes the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gathers: bool, *layout: Any) -> Tensor:
        ctx.gathers, ctx.layout = gathers, layout
        return (_gather if gathers else _keep_own)(x, *layout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (_keep_own if ctx.gathers else _gather)(grad, *ctx.layout), None, None, None, None


def _keep_own(x: Tensor, sizes: tuple[int, ...], rank: int, _: Any) -> Tensor:
    return x.narrow(-1, sum(sizes[:rank]), sizes[rank]).clone(memory_format=torch.contiguous_format)


def _gather(x: Tensor, sizes: tuple[int, ...], rank: int, group: Any) -> Tensor:
    padded = torch.nn.functional.pad(x, (0, max(sizes) - sizes[rank]))[None].contiguous()
    parts = padded.new_empty((len(sizes), *padded.shape[1:]))
    dist.all_gather_into_tensor(parts, padded, group=group)
    return torch.cat([parts[at, ..., :size] for at, size in enumerate(sizes)], -1)
