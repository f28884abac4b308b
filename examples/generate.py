"""Generates with a static cache, one compiled block for all layers, and one CUDA graph a token.

python examples/generate.py                  # Llama-3.1-8B's shape, with random weights
python examples/generate.py --shape gpt-oss-20b --format mxfp4
python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct --format fp8
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

import mxmm

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gpt_oss")  # those that `block` describes
CHUNK = 128  # the cache holds a multiple of this many tokens

LLAMA_8B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}
GPT_OSS_20B: dict[str, Any] = {"num_hidden_layers": 24, "num_local_experts": 32}
SHAPES = {
    "llama-8b": transformers.LlamaConfig(**LLAMA_8B),
    "gpt-oss-20b": transformers.GptOssConfig(**GPT_OSS_20B),
}


class Cache(NamedTuple):
    """One layer's keys and values, each `[1, heads, capacity, D]`, and where a step writes."""

    keys: Tensor
    values: Tensor
    positions: Tensor  # of the new tokens
    sinks: Tensor | None  # in gpt-oss, each head's score for attending to nothing
    window: Tensor  # how many tokens it sees; a tensor, so that all layers share their code


def visible(cache: Cache, count: int) -> Tensor:
    """For each new token, which of the first `count` positions it attends to."""
    ages = cache.positions[:, None] - torch.arange(count, device=cache.positions.device)
    return ages >= 0 if cache.sinks is None else (ages >= 0) & (ages < cache.window)


def attend_prompt_with_sinks(q: Tensor, k: Tensor, v: Tensor, cache: Cache, scale: float) -> Tensor:
    """SDPA has no sinks, so they become one more key, which meets them in features of its own."""
    assert cache.sinks is not None
    _, heads, tokens, size = q.shape
    extra = 16 - tokens % 16  # SDPA's fast kernels want aligned rows; the last of these is the sink
    sinks = (cache.sinks / scale).to(q.dtype).view(1, heads, 1, 1)
    q = torch.cat([q, sinks.expand(1, heads, tokens, 8)], -1)
    k, v = (F.pad(t, (0, 8, extra, 0)).repeat_interleave(heads // k.shape[1], 1) for t in (k, v))
    k[:, :, extra - 1, size] = 1
    mask = F.pad(visible(cache, tokens), (extra, 0))
    mask[:, extra - 1] = True
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)[..., :size]


def attend_one(query: Tensor, cache: Cache, scale: float) -> Tensor:
    """For one new token. Query heads that share a key head are the rows of one product."""
    _, heads, capacity, size = cache.keys.shape
    scores = (query.reshape(heads, -1, size) @ cache.keys[0].mT).float() * scale
    scores = scores.masked_fill(~visible(cache, capacity), -torch.inf)
    if cache.sinks is None:
        weights = scores.softmax(-1).to(query.dtype)
    else:
        total = scores.logsumexp(-1, keepdim=True).logaddexp(cache.sinks.view(heads, -1, 1).float())
        weights = (scores - total).exp().to(query.dtype)
    # Summing each chunk on its own gives every SM some of the work.
    weights = weights.view(heads, -1, capacity // CHUNK, CHUNK).transpose(1, 2)
    return (weights @ cache.values.view(heads, -1, CHUNK, size)).sum(1)


def attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls in each attention layer. It returns `[1, tokens, heads, D]`."""
    cache: Any = options.get("kv")  # transformers keeps the name `cache` for its own
    if cache is None:  # the model is being used in the ordinary way
        plain: Any = eager_attention_forward if "s_aux" in options else sdpa_attention_forward
        return plain(module, q, k, v, mask, **options)[0], None
    cache.keys[:, :, cache.positions] = k
    cache.values[:, :, cache.positions] = v
    scale = options["scaling"]
    if q.shape[2] == 1:
        return attend_one(q, cache, scale).reshape(1, 1, q.shape[1], -1), None
    if cache.sinks is not None:
        return attend_prompt_with_sinks(q, k, v, cache, scale).transpose(1, 2), None
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2), None


transformers.AttentionInterface.register("static_cache", attention)
transformers.AttentionMaskInterface.register("static_cache", sdpa_mask)
transformers.AttentionInterface.register("static_cache_sinks", attention)
transformers.AttentionMaskInterface.register("static_cache_sinks", eager_mask)


def block(
    layer: Any, hidden: Tensor, update: Tensor, rotary: tuple[Tensor, Tensor], cache: Cache
) -> tuple[Tensor, Tensor]:
    """One layer. Its last sum is left to the next, whose norm can do it in the same kernel."""
    hidden = hidden + update
    angles = tuple(table[:, cache.positions] for table in rotary)
    hidden = hidden + layer.self_attn(layer.input_layernorm(hidden), angles, None, kv=cache)[0]
    out = layer.mlp(layer.post_attention_layernorm(hidden))
    return hidden, out[0] if isinstance(out, tuple) else out  # gpt-oss adds its routing weights


def head(model: Any, hidden: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    logits = model.lm_head(model.model.norm(hidden + update))[0]
    return logits, logits.argmax(-1)


class Generator:
    """Greedy generation for one sequence of at most `capacity` tokens."""

    @torch.no_grad()
    def __init__(self, model: Any, capacity: int, backend: str = "inductor") -> None:
        config, device = model.config, model.device
        window = getattr(config, "sliding_window", None) or capacity
        has_sinks = config.model_type == "gpt_oss"
        if config.model_type not in MODEL_TYPES or (window < capacity and not has_sinks):
            raise ValueError(f"the model must be one of {MODEL_TYPES}; only the last has a window")
        config._attn_implementation = "static_cache_sinks" if has_sinks else "static_cache"
        self.model, self.capacity = model, capacity
        self.block, self.head = (
            torch.compile(function, fullgraph=True, dynamic=False, backend=backend)
            for function in (block, head)
        )
        slots = torch.arange(-(-capacity // CHUNK) * CHUNK, device=device)
        like = model.model.norm.weight
        self.rotary = model.model.rotary_emb(like, slots[None])
        attentions = [layer.self_attn for layer in model.model.layers]
        shape = (1, config.num_key_value_heads, len(slots), attentions[0].head_dim)
        self.reaches = [
            (each.sinks, slots.new_tensor(each.sliding_window or len(slots)))
            if has_sinks
            else (None, slots.new_tensor(len(slots)))
            for each in attentions
        ]
        self.caches = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in model.model.layers]
        self.tokens = torch.zeros_like(slots)
        self.position = slots.new_zeros(1)  # of the last token, which is not yet in the cache
        self.logits = like.new_zeros(1, config.vocab_size)  # that gave the last token
        self.step: Callable[[], None] = self._step
        if device.type == "cuda":
            self._step()  # compiles, which cannot happen during capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._step()
            self.step = graph.replay

    @torch.no_grad()
    def prefill(self, prompt: Tensor) -> None:
        """Starts a sequence, and appends its first new token."""
        self.tokens[: len(prompt)] = prompt
        self.position.fill_(len(prompt) - 1)
        self._append(torch.arange(len(prompt), device=self.tokens.device))

    def generate(self, prompt: Tensor, count: int) -> Tensor:
        """The `count` tokens that follow `prompt`. The host waits for none of them."""
        if len(prompt) < 1 or count < 1 or len(prompt) + count > self.capacity:
            raise ValueError(
                f"{len(prompt)} tokens and {count} new ones were asked for; each must be at least "
                f"1, and together at most {self.capacity}"
            )
        self.prefill(prompt)
        for _ in range(count - 1):
            self.step()
        return self.tokens[len(prompt) : len(prompt) + count].clone()

    @torch.no_grad()
    def _step(self) -> None:
        self._append(self.position)

    def _append(self, positions: Tensor) -> None:
        hidden = self.model.model.embed_tokens(self.tokens[positions][None])
        update = torch.zeros_like(hidden)
        for layer, held, reach in zip(
            self.model.model.layers, self.caches, self.reaches, strict=True
        ):
            cache = Cache(*held, positions, *reach)
            hidden, update = self.block(layer, hidden, update, self.rotary, cache)
        last = (tensor[0, -1].view(1, 1, -1) for tensor in (hidden, update))
        logits, token = self.head(self.model, *last)
        self.logits.copy_(logits)
        self.position += 1
        self.tokens.index_copy_(0, self.position, token)


class DenseShare(torch.nn.Module):
    """One of some dense layers whose product the first computes for all, in every forward."""

    def __init__(self, joined: torch.nn.Linear | None, sizes: list[int], outputs: list[Tensor]):
        super().__init__()
        self.joined, self.sizes, self.outputs = joined, sizes, outputs

    def forward(self, x: Tensor) -> Tensor:
        if self.joined is not None:
            self.outputs.extend(self.joined(x).split(self.sizes, -1))
        return self.outputs.pop(0)


def fuse_dense(parent: Any, names: list[str]) -> None:
    """Gives bf16 the fusion that packed layers get. `parent` calls the layers in this order."""
    layers = [getattr(parent, name) for name in names]
    sizes = [layer.out_features for layer in layers]
    joined = torch.nn.Linear(layers[0].in_features, sum(sizes), layers[0].bias is not None, "meta")
    state = {key: torch.cat([getattr(each, key) for each in layers]) for key in joined.state_dict()}
    joined.load_state_dict(state, assign=True)
    outputs: list[Tensor] = []
    for name in names:
        setattr(parent, name, DenseShare(joined if name == names[0] else None, sizes, outputs))


@torch.no_grad()
def prepare(layer: Any, format: str) -> None:
    """Quantises and fuses one layer. Beside experts attention stays dense, as gpt-oss's does."""
    has_experts = hasattr(layer.mlp, "experts")
    if format != "bf16":
        mxmm.quantize_model(layer.mlp if has_experts else layer, format, progress=False)
    mxmm.fuse_projections(layer)
    if type(layer.self_attn.q_proj) is torch.nn.Linear:
        fuse_dense(layer.self_attn, ["q_proj", "k_proj", "v_proj"])
    if not has_experts and type(layer.mlp.gate_proj) is torch.nn.Linear:
        fuse_dense(layer.mlp, ["gate_proj", "up_proj"])


@torch.no_grad()
def random_model(config: Any, format: str, device: str) -> Any:
    """Made and quantised a layer at a time, so that the dense model never exists."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    body = model.model
    for module in (body.embed_tokens, *body.layers, body.norm, model.lm_head):
        for name, weight in module.to_empty(device=device).named_parameters():
            weight.normal_(1.0 if weight.ndim == 1 and not name.endswith("bias") else 0.0, 0.02)
        if module in body.layers:
            prepare(module, format)
    body.rotary_emb = type(body.rotary_emb)(config).to(device)
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", help="a hub name or a folder; what it holds packed stays as it is")
    add("--shape", choices=SHAPES, default="llama-8b", help="of the random model, without --model")
    add("--format", default="nvfp4", help="bf16, or a format of mxmm.quantize")
    add("--prompt", default="Rivers bend because", help="needs --model")
    add("--new-tokens", type=int, default=128)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    show: Callable[[list[int]], object]
    if args.model is None:
        model = random_model(SHAPES[args.shape], args.format, args.device)
        prompt, show = torch.randint(model.config.vocab_size, (2048,)), str
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        prompt, show = tokenizer(args.prompt, return_tensors="pt").input_ids[0], tokenizer.decode
        packed = hasattr(transformers.AutoConfig.from_pretrained(args.model), "quantization_config")
        load: Any = mxmm.from_pretrained if packed else AutoModelForCausalLM.from_pretrained
        model = load(args.model, dtype=torch.bfloat16)
        if model.config.model_type not in MODEL_TYPES:
            parser.error(f"--model is a {model.config.model_type}; it must be in {MODEL_TYPES}")
        for layer in model.model.layers:
            prepare(layer.to(args.device), args.format)
        model.to(args.device)

    generator = Generator(model, len(prompt) + args.new_tokens)
    generator.generate(prompt, min(2, args.new_tokens)).tolist()  # compiles
    start = time.perf_counter()
    tokens = generator.generate(prompt, args.new_tokens).tolist()
    seconds = time.perf_counter() - start
    print(show(tokens))
    print(f"{len(tokens)} tokens after a prompt of {len(prompt)}, in {seconds:.2f} s")


if __name__ == "__main__":
    main()
