"""Quantises a model as it loads, and streams its answer from `model.generate`.

python examples/generate.py
python examples/generate.py --model Qwen/Qwen3-8B --format fp8 --prompt "Why do rivers bend?"
"""

import argparse
import time

import torch
import transformers

import mxmm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--format", default="nvfp4", help="of mxmm.quantize; a packed checkpoint keeps its own")
    add("--prompt", default="Rivers bend because")
    add("--new-tokens", type=int, default=128)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    is_packed = hasattr(transformers.AutoConfig.from_pretrained(args.model), "quantization_config")
    config = mxmm.QuantConfig(args.format, skip="lm_head", activations="auto")
    model = mxmm.from_pretrained(
        args.model, quantization_config=None if is_packed else config, device_map=args.device
    )
    mxmm.optimize(model)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    inputs = tokenizer(args.prompt, return_tensors="pt").to(args.device)
    streamer, start = transformers.TextStreamer(tokenizer), time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=args.new_tokens, streamer=streamer)
    count = tokens.shape[1] - inputs.input_ids.shape[1]
    print(f"{count} new tokens in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
