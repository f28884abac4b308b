"""One vLLM engine. Only the process that holds it imports this."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.model_inspection import collect_layer_backends

from benchmarks import timing
from benchmarks.rows import Row
from benchmarks.serving import weights
from mxmm.integrations.vllm import register

_WATCHED = list(range(32))  # the tokens whose probabilities are compared


@register_model_loader("random")
class RandomLoader(DefaultModelLoader):
    """Unlike `dummy`, it takes the way of a file's tensors, and gives each engine the same."""

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> weights.Stream:
        self.counter_before_loading_weights = time.perf_counter()
        config = json.loads((Path(model_config.model) / "config.json").read_text())
        return weights.tensors(config, next(model.parameters()).device)


class Engine:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        register()  # a checkout that isn't installed has no entry point
        self.llm = LLM(str(folder), load_format="random", skip_tokenizer_init=True, **options)
        self.random = torch.Generator().manual_seed(0)

    def kernels(self) -> str:
        (found,) = self.llm.apply_model(collect_layer_backends)
        names = {each.backend for each in found if each.kind != "attention"}
        return " ".join(sorted(names - {"unquantized"}))

    def _generate(self, batch: int, prompt: int, new: int, **options: Any) -> tuple[Any, float]:
        size = self.llm.llm_engine.model_config.get_vocab_size()
        tokens = torch.randint(size, (batch, prompt), generator=self.random).tolist()
        prompts = [{"prompt_token_ids": each} for each in tokens]
        greedy = SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **options
        )
        start = time.perf_counter()
        results = self.llm.generate(prompts, greedy, use_tqdm=False)
        return results, (time.perf_counter() - start) * 1e6

    def microseconds(self, batch: int, prompt: int, new: int) -> float:
        return self._generate(batch, prompt, new)[1]

    def answers(self, batch: int, prompt: int) -> list[list[float]]:
        """Some log probabilities of three steps, whose tokens are forced so that engines agree."""
        results, _ = self._generate(
            batch, prompt, 3, allowed_token_ids=[1], logprob_token_ids=_WATCHED
        )
        self._generate(batch, prompt, 3)  # which compiles what plain sampling needs
        steps = (step for each in results for step in each.outputs[0].logprobs)
        return [[step[token].logprob for token in _WATCHED] for step in steps]

    def profile(self, batch: int, prompt: int, new: int) -> list[Row]:
        return timing.profile(lambda: self._generate(batch, prompt, new))
