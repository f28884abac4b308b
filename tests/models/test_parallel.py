"""Sharded layers in two gloo processes, against the unsharded result.

Starting the processes is most of the time, so one test runs every check in the same two.
"""

import copy

import pytest
import torch
import torch.distributed as dist
from support.ranks import run_checks, run_rank
from support.reference import FORMATS, Product, decode, exact_operand, random_operand
from torch.distributed.device_mesh import init_device_mesh

import mxmm
from mxmm.nn import Linear
from mxmm.parallel import ColumnParallelLinear, RowParallelLinear, parallelize

N, K = 300, 352  # neither is an even number of blocks
PLAN = {"gate_proj": "column", "up_proj": "column", "down_proj": "row"}


def whole(format, scale="row", n=N, k=K):
    return Linear(exact_operand(format, (n, k), "cpu", scale), exact_operand("bf16", (n,)))


def sharded(layer, mesh):
    """Both kinds, each taking the whole input and giving the whole output."""
    yield ColumnParallelLinear(layer.weight, layer.bias, mesh=mesh, gather_output=True)
    yield RowParallelLinear(layer.weight, layer.bias, mesh=mesh, split_input=True)


def own(layer, tensor, mesh):
    return tensor.split(layer.sizes, -1)[mesh.get_local_rank()]


class Mlp(torch.nn.Module):
    def __init__(self, format):
        super().__init__()
        self.gate_proj, self.up_proj = (whole(format, "tensor", K, 64) for _ in range(2))
        self.down_proj = whole(format, "tensor", 64, K)

    def forward(self, x):
        return self.down_proj(self.gate_proj(x).sigmoid() * self.up_proj(x))


def check_values_and_gradients(mesh):
    """The sums are exact in fp32, so anything but a single rounding shows."""
    for format in FORMATS:
        for scale, shape in [("row", (2, 3)), ("tensor", ()), (None, (0,))]:
            layer = whole(format, scale)
            layer.bias.requires_grad_()
            x = exact_operand("bf16", (*shape, K)).requires_grad_()
            dy = exact_operand("bf16", (*shape, N))
            for shard in sharded(layer, mesh):
                y = shard(x)
                dx, db = torch.autograd.grad(y, (x, shard.bias), dy)
                assert y.dtype == torch.bfloat16
                Product(x, layer.weight, layer.bias, exact=True).check(y, format)
                Product(dy, layer.weight.mT, exact=True).check(dx, format)
                sums = dy.double().reshape(-1, N).sum(0).bfloat16()
                assert torch.equal(db, sums if len(db) == N else own(shard, sums, mesh))
                with torch.inference_mode():
                    assert torch.equal(shard(x), y)


def check_each_rank_holds_only_its_shard(mesh):
    for format in FORMATS:
        layer = whole(format)
        column, row = sharded(layer, mesh)
        assert (column.format, row.format) == (format, format)
        assert torch.equal(decode(column.weight).T, own(column, decode(layer.weight).T, mesh))
        assert torch.equal(decode(row.weight), own(row, decode(layer.weight), mesh))
        for tensor in (*column.buffers(), *row.buffers(), column.bias):
            assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert [shard.sizes for shard in sharded(whole("mxfp4"), mesh)] == [(150, 150), (192, 160)]
    assert [shard.sizes for shard in sharded(whole("fp8_block"), mesh)] == [(256, 44), (256, 96)]


def check_model(mesh):
    for format in FORMATS:
        plain = Mlp(format)
        model = mxmm.fuse_projections(parallelize(copy.deepcopy(plain), mesh, PLAN))
        x = (torch.randn(3, 64) / 16).requires_grad_()
        for call in (
            lambda m, x: torch.autograd.grad(m(x).sum(), x)[0],
            torch.no_grad()(Mlp.__call__),
        ):
            expected = call(plain, x)
            bound = 1e-5 * expected.abs().max().item()
            torch.testing.assert_close(call(model, x), expected, atol=bound, rtol=0)
        codes = model.up_proj.weight_codes
        is_fused = codes.untyped_storage().nbytes() == 2 * codes.nbytes
        assert is_fused or (format, mesh.get_local_rank()) == ("fp8_block", 1)  # 96 rows


def check_grouped_heads_stay_with_their_queries(mesh):
    """Blocks of 128 cut six heads of 64 into four and two."""
    plan = {"[qk]_proj": "column", "o_proj": "row"}

    def attention(key_heads):
        shapes = {"q_proj": (384, 64), "k_proj": (64 * key_heads, 64), "o_proj": (64, 384)}
        return torch.nn.ModuleDict({n: whole("fp8_group", None, *s) for n, s in shapes.items()})

    model = parallelize(attention(3), mesh, plan)
    assert [layer.sizes for layer in model.values()] == [(256, 128), (128, 64), (256, 128)]
    with pytest.raises(ValueError, match=r"k_proj.*proportions"):
        parallelize(attention(2), mesh, plan)


def check_autocast_activations_and_compiling(mesh):
    layer, x = whole("nvfp4"), exact_operand("fp32", (3, K)).requires_grad_()
    dy = exact_operand("bf16", (3, N))
    column, row = sharded(layer, mesh)
    for shard in (column, row):
        for call in (shard, torch.compile(shard, fullgraph=True, backend="aot_eager")):
            with torch.autocast("cpu", torch.bfloat16):
                y = call(x)
            assert y.dtype == torch.bfloat16
            Product(x, layer.weight, layer.bias, exact=True).check(y)
            Product(dy, layer.weight.mT, exact=True).check(
                torch.autograd.grad(y, x, dy)[0].bfloat16()
            )
    x = random_operand("bf16", (3, K)).requires_grad_()
    options = {"mesh": mesh, "activations": "mxfp4"}
    column = ColumnParallelLinear(layer.weight, gather_output=True, **options)
    for shard in (column, RowParallelLinear(layer.weight, split_input=True, **options)):
        Product(x.detach(), layer.weight, activations="mxfp4").check(shard(x))


def check_loading_is_in_place(mesh):
    x = exact_operand("bf16", (3, K))
    for format, n in [*((format, N) for format in FORMATS), ("fp8_block", 100)]:
        first, second = whole(format, n=n), whole(format, n=n)
        for shard in sharded(whole(format, n=n), mesh):
            addresses = [tensor.data_ptr() for tensor in (*shard.buffers(), shard.bias)]
            shard.load_state_dict(first.state_dict())
            Product(x, first.weight, first.bias, exact=True).check(shard(x))
            saved = copy.deepcopy(shard.state_dict())
            shard.load_state_dict(second.state_dict())
            Product(x, second.weight, second.bias, exact=True).check(shard(x))
            shard.load_state_dict(saved)
            Product(x, first.weight, first.bias, exact=True).check(shard(x))
            assert addresses == [tensor.data_ptr() for tensor in (*shard.buffers(), shard.bias)]


def check_shards_share_no_scale(mesh):
    layer = whole("nvfp4", "tensor")
    shards, others = (list(sharded(layer, mesh)) for _ in range(2))
    before = [decode(each.weight) for each in (layer, *others)]
    for shard in shards:
        shard.load_state_dict(whole("nvfp4", "tensor").state_dict())
    assert all(map(torch.equal, (decode(each.weight) for each in (layer, *others)), before))


def check_fused_shards_load_in_place(mesh):
    model = mxmm.fuse_projections(parallelize(Mlp("nvfp4"), mesh, PLAN))
    addresses = [tensor.data_ptr() for tensor in model.buffers()]
    plain, x = Mlp("nvfp4"), torch.randn(3, 64) / 16
    model.load_state_dict(plain.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(x), plain(x), atol=1e-2, rtol=1e-5)
    assert addresses == [tensor.data_ptr() for tensor in model.buffers()]


def check_meta_model_takes_only_its_shards(mesh):
    plain, x = Mlp("nvfp4"), torch.randn(3, 64) / 16
    model = parallelize(copy.deepcopy(plain).to("meta"), mesh, PLAN)
    model.load_state_dict(plain.state_dict(), assign=True)
    torch.testing.assert_close(model(x), plain(x), atol=1e-2, rtol=1e-5)
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in model.state_dict().values())


def check_wrong_state_is_refused(mesh):
    layer, x = whole("fp8"), exact_operand("bf16", (3, K))
    for shard, other in zip(sharded(layer, mesh), sharded(whole("fp8"), mesh), strict=True):
        states = [None, None]
        dist.all_gather_object(states, other.state_dict())
        for state, message in [
            (states[1 - mesh.get_local_rank()], "this rank's own"),
            (whole("fp8_e5m2").state_dict(), "as fp8"),
            (whole("fp8", k=K + 2).state_dict(), "has shape"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                shard.load_state_dict(state)
        Product(x, layer.weight, layer.bias, exact=True).check(shard(x))


def check_bad_arguments(mesh):
    w, model = whole("mxfp4").weight, Mlp("mxfp4")
    model.up_proj = whole("mxfp4", k=32)
    flat = init_device_mesh("cpu", (1, 2))
    for call, error, message in [
        (lambda: RowParallelLinear(w, mesh=mesh, sizes=[176, 176]), ValueError, "multiple of 32"),
        (lambda: ColumnParallelLinear(w, mesh=mesh, sizes=[1, 2]), ValueError, "add up to 300"),
        (lambda: ColumnParallelLinear(w, mesh=None), TypeError, "must be a DeviceMesh"),
        (lambda: ColumnParallelLinear(w, mesh=flat), ValueError, "2 dimensions"),
        (lambda: ColumnParallelLinear(model, mesh=mesh), TypeError, "must be a QTensor"),
        (lambda: RowParallelLinear(w, mesh=mesh)(torch.ones(K)), ValueError, "split_input=False"),
        (lambda: parallelize(model, mesh, {**PLAN, "up_proj": "row"}), ValueError, "up_proj.*few"),
        (lambda: parallelize(model, mesh, {"o_proj": "row"}), ValueError, "matches no module"),
        (lambda: parallelize(model, mesh, {"up_proj": "rows"}), ValueError, "must be one of"),
        (lambda: parallelize(model, mesh, {**PLAN, "*_proj": "row"}), ValueError, "both"),
        (lambda: parallelize(mxmm.fuse_projections(Mlp("fp8")), mesh, PLAN), ValueError, "fused"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert all(type(layer) is Linear for layer in model.children())


def test_two_ranks(tmp_path):
    run_checks(__file__, globals(), tmp_path)


if __name__ == "__main__":
    run_rank(globals())
