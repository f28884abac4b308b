"""A release of transformers that changes what mxmm uses is refused at the call, with the reason.

Each such release is made by taking a name out of the real one.
"""

import importlib
import inspect
import sys

import pytest
import torch
from support.checkpoints import Checkpoint, llama, packed_layers, transformers

import mxmm
from mxmm.integrations.transformers import feeding, interface, packing, quantizer

OURS = "mxmm.integrations.transformers"


@pytest.fixture
def take_away(monkeypatch):
    """Removes a name from transformers, in a process that has not yet used it through mxmm."""
    names = [f"{OURS}.{name}" for name in ("quantizer", "load", "save", "generation.entry")]
    for module in [*map(importlib.import_module, names)]:
        monkeypatch.delitem(sys.modules, module.__name__)
    return lambda path: monkeypatch.delattr(f"transformers.{path}")


def refusal(name):
    version = transformers.__version__
    message = (
        rf"cannot use transformers {version}: .*{name}.*pip install 'transformers==5\.\d+\.\*'"
    )
    return pytest.raises(ImportError, match=message)


@pytest.mark.parametrize(
    "path",
    ["quantizers.base.HfQuantizer.update_weight_conversions", "quantizers.auto.register_quantizer"],
)
def test_every_way_in_names_what_is_missing_and_changes_nothing(path, take_away, tmp_path):
    Checkpoint().write(tmp_path)
    model = llama()
    take_away(path)
    calls = [
        lambda: mxmm.from_pretrained(tmp_path),
        lambda: mxmm.quantize_model(model, "nvfp4"),
        lambda: mxmm.quantize_model(model.model.layers, "nvfp4"),
        lambda: mxmm.QuantConfig("nvfp4"),
        mxmm.register,
    ]
    for call in calls:
        with refusal(path.rpartition(".")[2]):
            call()
    assert not packed_layers(model)


def test_modules_that_are_not_from_transformers_still_pack(take_away):
    take_away("quantizers.base.HfQuantizer.update_dtype")
    model = mxmm.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 64)), "nvfp4")
    assert isinstance(model[0], mxmm.nn.Linear)


def test_optimize_refuses_where_it_would_lose_the_streamer(take_away):
    model = llama()
    take_away("generation.utils.GenerationMixin._extract_generation_mode_kwargs")
    with refusal("_extract_generation_mode_kwargs"):
        mxmm.optimize(model)
    assert "generate" not in vars(model)


def test_a_later_number_alone_is_no_obstacle(monkeypatch, tmp_path):
    Checkpoint().write(tmp_path)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.99.0")
    assert packed_layers(mxmm.from_pretrained(tmp_path))


def test_every_hook_that_mxmm_overrides_is_checked():
    listed = {
        (path.rpartition(".")[2], name)
        for path, members in interface.LOADING.items()
        for name in "|".join(members).split("|")
    }
    overridden = {
        (base.__name__, name)
        for module in (feeding, packing, quantizer)
        for _, ours in inspect.getmembers(module, inspect.isclass)
        for base in ours.__bases__
        if ours.__module__.startswith("mxmm") and base.__module__.startswith("transformers")
        for name in vars(ours)
        if hasattr(base, name) and not name.startswith(("__", "_abc"))
    }
    assert ("HfQuantizer", "update_dtype") in overridden
    assert overridden - listed == set()
