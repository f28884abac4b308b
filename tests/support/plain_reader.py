"""Reads saved folders with transformers alone, in a process that has never seen mxmm.

Run as a script, it leaves `FOLDER.safetensors`, the output, or `FOLDER.txt`, the error.
"""

import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.arange(3, 35).reshape(2, 16)


@torch.no_grad()
def output(model):
    options = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **options)[0].float()


def read_plainly(folders):
    """For each folder, the model's output or the text of the error."""
    subprocess.run([sys.executable, __file__, *map(str, folders)], check=True, capture_output=True)
    return [
        load_file(f"{folder}.safetensors")["output"]
        if Path(f"{folder}.safetensors").exists()
        else Path(f"{folder}.txt").read_text()
        for folder in folders
    ]


def _read(folder):
    try:
        name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        model = getattr(transformers, name).from_pretrained(folder)
        save_file({"output": output(model).contiguous()}, f"{folder}.safetensors")
    except Exception as error:
        Path(f"{folder}.txt").write_text(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        _read(each)
    assert "mxmm" not in sys.modules
