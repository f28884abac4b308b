"""FSDP2, DDP and accelerate's offloading treat packed weights as any frozen ones."""

import copy

import pytest
import torch
from packaging.version import Version
from support.ranks import run_checks, run_rank
from support.reference import FORMATS
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mxmm

SHARDED = ["nvfp4", "fp8_block", "mxfp8_e5m2", "mxfp6_e3m2"]


class Block(nn.Module):
    def __init__(self, format):
        super().__init__()
        self.first, self.trained = nn.Linear(64, 64), nn.Linear(64, 64)
        self.gate_proj, self.up_proj = nn.Linear(64, 64, False), nn.Linear(64, 64, False)
        weights = [mxmm.quantize(torch.randn(2, n, 64) / 8, format) for n in (128, 64)]
        self.experts = mxmm.nn.Experts(*weights)
        mxmm.quantize_model(self, format, skip="trained", progress=False)

    def forward(self, x):
        x = self.first(self.trained(x))
        x = self.gate_proj(x) * self.up_proj(x)
        routes = torch.arange(len(x), device=x.device)[:, None] % 2
        return self.experts(x, routes, torch.ones_like(routes, dtype=x.dtype))


def gradient(model, x):
    y = model(x)
    y.float().square().sum().backward()
    return y, getattr(model, "module", model).trained.weight.grad


def check_fsdp_shards_the_bytes(mesh):
    x = torch.randn(4, 64)
    for format in SHARDED:
        whole, other = Block(format), Block(format)
        model = fully_shard(
            mxmm.fuse_projections(copy.deepcopy(whole))
            if format == "nvfp4"
            else copy.deepcopy(whole),
            mesh=mesh,
        )
        for codes in (model.first.weight_codes, model.experts.down_codes):
            assert 2 * codes.to_local().numel() == codes.numel()
        y, grad = gradient(model, x)
        torch.testing.assert_close((y, grad.full_tensor()), gradient(whole, x))
        if "e5m2" not in format:  # gloo gathers no such dtype
            full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
            other.load_state_dict(full)
            assert torch.equal(other(x), y)
        sharded = fully_shard(Block(format), mesh=mesh)
        sharded.load_state_dict(model.state_dict())
        assert torch.equal(sharded(x), y)


def check_fsdp_with_mixed_precision(mesh):
    x = torch.randn(4, 64).bfloat16()
    for format in SHARDED:
        whole, policy = Block(format), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = fully_shard(copy.deepcopy(whole), mesh=mesh, mp_policy=policy)
        assert torch.equal(gradient(model, x)[0], whole.bfloat16()(x))


def check_ddp_broadcasts_the_bytes_once(mesh):
    x, first = torch.randn(4, 64), Block("nvfp4")
    own = Block("nvfp4") if mesh.get_local_rank() else copy.deepcopy(first)
    model = nn.parallel.DistributedDataParallel(own)
    assert {buffer.dtype for buffer in model.modules_buffers} == {torch.float32}
    torch.testing.assert_close(gradient(model, x), gradient(first, x))


if Version(torch.__version__).release < (2, 14):  # fully_shard raises for any integer parameter
    del check_fsdp_shards_the_bytes, check_fsdp_with_mixed_precision


def test_two_ranks(tmp_path):
    run_checks(__file__, globals(), tmp_path)


@pytest.mark.parametrize("format", FORMATS)
@torch.no_grad()
def test_accelerate_offloads_the_bytes(tmp_path, format, device):
    accelerate = pytest.importorskip("accelerate")
    whole, x = Block(format), torch.randn(4, 64, device=device)
    on_cpu = accelerate.cpu_offload(copy.deepcopy(whole), torch.device(device))
    for _ in range(2):
        assert on_cpu.first.weight_codes.is_meta
        assert on_cpu.experts.down_codes.is_meta
        assert torch.equal(on_cpu(x), whole.to(device)(x))
    if "e5m2" not in format:  # accelerate writes through numpy, which has no such dtype
        on_disk = accelerate.disk_offload(
            copy.deepcopy(whole).cpu(), tmp_path, torch.device(device)
        )
        assert torch.equal(on_disk(x), whole(x))


if __name__ == "__main__":
    run_rank(globals())
