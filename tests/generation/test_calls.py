"""The arguments of `generate` mean what they did, whether or not the call is sped up."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.decoders import (
    CACHE,
    PAD,
    assert_same,
    generate,
    log_lines,
    pair,
    prompts,
    tiny,
    transformers,
    word_tokenizer,
)

import mxmm
from mxmm._generation.graphs import capture


@pytest.fixture
def models(device):
    return pair("llama", "nvfp4", device)


def random_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


class Witness:
    """A streamer, a processor and a criterion in one, which notes all that it is shown."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(("put", tokens.device.type, tokens.tolist()))

    def end(self):
        self.seen.append("end")

    def process(self, input_ids, scores):
        self.seen.append(("process", input_ids.tolist(), scores.dtype, scores.device))
        return scores.mul_(1.5)

    def stop(self, input_ids, scores, **_):
        self.seen.append(("stop", input_ids.tolist(), scores and len(scores)))
        return input_ids[:, -1] % 7 == 0

    def options(self):
        return {
            "streamer": self,
            "logits_processor": [self.process],
            "stopping_criteria": [self.stop],
        }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
        {"do_sample": True, "num_return_sequences": 2, "typical_p": 0.9},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 5},
        {"bad_words_ids": [[5], [7, 9]], "prefix_allowed_tokens_fn": lambda _, ids: [len(ids), 50]},
        {"do_sample": True, "output_scores": False},
        {"do_sample": True, "output_scores": False, "temperature": 1.7, "top_p": 0.8},
        {"do_sample": True, "output_scores": False, "top_k": 9, "repetition_penalty": 2.0},
        {"do_sample": True, "output_scores": False, "top_k": 0, "top_p": 0.8},
        {"max_new_tokens": 1},
        {"max_new_tokens": 2},
    ],
    ids="+".join,
)
def test_options(options, models, device):
    ends = {"eos_token_id": list(range(10, 22)), "output_scores": True, "max_new_tokens": 30}
    inputs = prompts(9, 3, 5, device=device)
    assert_same(*models, inputs, **ends | options)
    states = []
    for model in models:
        generate(model, inputs, **ends | options)
        states.append(random_state(device))
    assert torch.equal(*states)


@pytest.mark.parametrize("eos", [None, 30])
def test_callbacks_get_the_same_calls(eos, models, device):
    inputs, witnesses, outputs = prompts(9, 3, device=device), [Witness(), Witness()], []
    options = {"do_sample": True, "max_new_tokens": 60, "eos_token_id": eos, "output_scores": True}
    with log_lines() as lines:
        for model, witness in zip(models, witnesses, strict=True):
            outputs.append(generate(model, inputs, **options, **witness.options()))
    assert not lines
    assert witnesses[0].seen == witnesses[1].seen
    assert 11 < outputs[1].sequences.shape[1] < 69
    assert outputs[1][CACHE].get_seq_length() == outputs[0][CACHE].get_seq_length()


def test_a_step_that_ran_ahead_leaves_no_trace(device, monkeypatch):
    """Even if it began a stretch, and so moved a window's cache."""
    monkeypatch.setattr("mxmm._generation.sequences.STRETCH", 3)
    plain, fast = pair("gpt_oss", None, device)
    inputs = prompts(9, device=device)
    for count in range(1, 6):
        stop = [
            lambda ids, _, count=count: torch.tensor([ids.shape[1] == 9 + count], device=device)
        ]
        _, found = assert_same(plain, fast, inputs, stopping_criteria=stop)
        turn = {"input_ids": found.sequences, "attention_mask": torch.ones_like(found.sequences)}
        again = generate(fast, turn | {CACHE: found[CACHE]}, max_new_tokens=4)
        assert torch.equal(again.sequences, generate(plain, turn, max_new_tokens=4).sequences)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_an_interrupted_call_leaves_its_tokens_in_the_cache(family, device):
    class Impatient(Witness):
        def put(self, tokens):
            super().put(tokens)
            if len(self.seen) == 5:
                raise KeyboardInterrupt

    inputs, caches = prompts(9, device=device), []
    for model in pair(family, None, device):
        caches.append(transformers.DynamicCache(config=model.config))
        with pytest.raises(KeyboardInterrupt):
            generate(model, inputs | {CACHE: caches[-1]}, streamer=Impatient())
    assert caches[0].get_seq_length() == caches[1].get_seq_length() == 12
    for expected, found in zip(*(cache.layers for cache in caches), strict=True):
        torch.testing.assert_close(found.values, expected.values, atol=2e-4, rtol=1e-4)


def test_a_criterion_that_writes_to_the_ids(models, device):
    def overrule(ids, _):
        ids[:, -1] = ids.shape[1]
        return ids[:, -1] < 0

    assert_same(*models, prompts(5, device=device), stopping_criteria=[overrule])


def test_a_temperature_that_a_processor_changes(models, device):
    warper = transformers.TemperatureLogitsWarper(1.0)

    def schedule(ids, scores):
        warper.temperature = 0.05 if ids.shape[1] % 2 else 20.0
        return scores

    inputs = prompts(5, 3, device=device)
    assert_same(*models, inputs, do_sample=True, logits_processor=[schedule, warper])


def test_the_usual_sampling_needs_no_sort(models, device):
    options = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    generate(models[1], prompts(5, device=device))  # the first call's check sorts for a median
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        generate(models[1], prompts(5, device=device), **options)
    assert {event.name for event in trace.events()} & {"aten::sort", "mxmm::_pick_tokens"} == {
        "mxmm::_pick_tokens"
    }


def test_plain_results_and_positional_arguments(models, device):
    ids = prompts(7, device=device)["input_ids"]
    config = transformers.GenerationConfig(max_length=15, pad_token_id=PAD)
    with log_lines() as lines:
        expected, found = (model.generate(ids.int(), config) for model in models)
        with torch.inference_mode():
            assert torch.equal(models[1].generate(ids, config), expected)
    assert not lines
    assert found.dtype == expected.dtype
    assert torch.equal(found, expected)


def test_other_kinds_of_input(models, device):
    inputs = prompts(7, 4, device=device)
    embeds = models[0].get_input_embeddings()(inputs["input_ids"]).detach()
    assert_same(*models, {"inputs_embeds": embeds, "attention_mask": inputs["attention_mask"]})
    assert_same(*models, inputs | {"position_ids": torch.arange(7, device=device)[None] * 3})
    assert_same(*models, prompts(7, 4))  # on the CPU, wherever the model is


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("knows_windows", [False, True])
def test_a_cache_of_the_caller_s_is_filled_in_place(family, knows_windows, device):
    (plain, fast), inputs = pair(family, None, device), prompts(12, device=device)
    cache = transformers.DynamicCache(config=plain.config if knows_windows else None)
    with log_lines() as lines:
        first = fast.generate(**inputs, max_new_tokens=5, **{CACHE: cache})
        assert cache.get_seq_length() == 16
        mask = torch.ones_like(first)  # for all tokens, though only the new one is passed
        rest = fast.generate(first[:, -1:], attention_mask=mask, max_new_tokens=4, **{CACHE: cache})
    assert not lines
    expected = generate(plain, inputs)
    assert torch.equal(torch.cat([first, rest[:, 1:]], 1), expected.sequences[:, :-1])
    with torch.no_grad():
        logits = plain(rest[:, -1:], **{CACHE: cache}).logits[:, -1]
    torch.testing.assert_close(logits, expected.logits[-1], atol=2e-4, rtol=0)


def test_a_static_cache_that_nobody_sees_is_not_needed(models, device):
    inputs = prompts(7, device=device)
    with log_lines() as lines:
        found = models[1].generate(**inputs, max_new_tokens=10, cache_implementation="static")
    assert not lines
    assert torch.equal(found, generate(models[0], inputs).sequences)


@pytest.mark.parametrize(
    ("options", "because"),
    [
        ({"num_beams": 3}, "beam search"),
        ({"prompt_lookup_num_tokens": 3}, "assisted generation"),
        ({"output_hidden_states": True}, "hidden states"),
        ({"output_attentions": True}, "attentions"),
        ({"use_cache": False}, "use_cache"),
        ({"is_causal": False}, "is_causal"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_calls_that_run_the_ordinary_way(options, because, device):
    plain, fast = pair("llama", "nvfp4", device, attn_implementation="eager")
    inputs = prompts(7, device=device)
    assert_same(plain, fast, inputs, because, **options)
    assert_same(plain, fast, inputs, **options)  # once is enough
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        assert_same(plain, fast, inputs)
    assert "mxmm::_rotate" in {event.name for event in trace.events()}


@pytest.mark.parametrize("hole", [3, 6])
def test_padding_that_is_not_on_the_left(hole, models, device):
    inputs = prompts(7, 7, device=device)
    inputs["attention_mask"][1, hole] = 0
    assert_same(*models, inputs, "padding elsewhere")


def test_beams_from_either_config():
    models, inputs = pair(), prompts(5)
    beams = transformers.GenerationConfig(num_beams=2, pad_token_id=PAD)
    assert_same(*models, inputs, "beam search", generation_config=beams)
    for model in models:
        model.generation_config = beams
    assert_same(*models, inputs, "beam sample", do_sample=True)
    assert_same(*models, inputs, num_beams=1)


def test_assistants(models, device):
    inputs, assistant = prompts(7, device=device), mxmm.optimize(tiny(device=device))
    with log_lines() as lines:
        found = generate(models[1], inputs, assistant_model=assistant)
    assert len(lines) == 2
    assert torch.equal(found.sequences, generate(models[0], inputs).sequences)


def test_bad_calls_raise_what_they_did():
    for model in pair():
        with pytest.raises(ValueError, match="not used by the model"):
            generate(model, prompts(3), no_such_option=1)
        with pytest.raises(RuntimeError, match="inf"):
            generate(model, prompts(3), do_sample=True, suppress_tokens=list(range(96)))
        with pytest.raises(IndexError):
            model.generate(torch.tensor([[1000]]), max_new_tokens=2)
    with pytest.raises(TypeError, match="model is a dict"):
        mxmm.optimize({})
    with pytest.raises(TypeError, match="that can generate"):
        mxmm.optimize(tiny().model)


def test_pipelines_and_stop_strings(models, device):
    tokenizer, texts = word_tokenizer(), ["w3 w4 w5", "w9"]
    options = {"max_new_tokens": 12, "do_sample": False, "batch_size": 2}
    pipelines = [
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
        for model in models
    ]
    with log_lines() as lines:
        expected, found = (pipeline(texts, **options) for pipeline in pipelines)
        assert found == expected
        inputs = tokenizer(texts[:1], return_tensors="pt", return_token_type_ids=False).to(device)
        word = tokenizer.decode(generate(models[0], inputs).sequences[0, 6])
        _, found = assert_same(*models, inputs, stop_strings=word, tokenizer=tokenizer)
    assert not lines
    assert found.sequences.shape[1] <= 7


def test_threads_generate_at_once(device):
    _, model = pair("llama", "nvfp4", device, torch.bfloat16)
    barrier = threading.Barrier(3, timeout=60)

    def run(inputs, processors=()):
        options = {
            "max_new_tokens": 20,
            "do_sample": True,
            "top_k": 1,
            "logits_processor": processors,
        }
        with torch.inference_mode():
            return model.generate(**inputs, **options)

    def in_step(ids, scores):
        barrier.wait()
        return scores - torch.arange(scores.shape[1], device=device) * 1e-5  # parts ties

    batches = [prompts(5 + at, 3, device=device) for at in range(6)]
    with log_lines() as lines, ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda inputs: run(inputs, [in_step]), batches))
    assert not lines
    barrier = threading.Barrier(1)
    for inputs, tokens in zip(batches, found, strict=True):
        assert torch.equal(tokens, run(inputs, [in_step]))


def test_the_cache_grows_with_the_text_and_not_the_limit(models, device):
    inputs = prompts(7, device=device)
    eos = int(generate(models[0], inputs).sequences[0, -1])
    assert_same(*models, inputs, max_new_tokens=10**12, eos_token_id=eos)


def test_steps_are_replayed_and_leave_no_memory_behind(cuda, monkeypatch):
    _, model = pair("llama", "nvfp4", cuda, torch.bfloat16)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(0) or replay(g))
    memory = []
    for _ in range(12):
        model.generate(**prompts(9, device=cuda), max_new_tokens=20)
        memory.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert len(replays) == 12 * 19
    assert memory[-1] == memory[2]


def test_another_thread_draws_random_numbers_during_a_capture(cuda):
    total, drawn = torch.zeros(1, device=cuda), []

    def work():
        total.add_(1)
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(torch.rand, 5, device=cuda).result())

    torch.manual_seed(0)
    expected = torch.rand(5, device=cuda)
    torch.manual_seed(0)
    capture(work, total.device)()
    assert total == 1
    assert torch.equal(drawn[0], expected)


def test_on_a_stream_of_the_caller_s(cuda):
    models, inputs = pair("llama", "nvfp4", cuda), prompts(9, 4, device=cuda)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_same(*models, inputs)
    assert_same(*models, inputs)
