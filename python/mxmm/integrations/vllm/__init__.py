"""The plug-in behind `vllm serve --quantization mxmm`."""

import logging

NAME = "mxmm"
RELEASE = "0.36"  # of vLLM, whose interfaces for layers and loading change with each minor one


def register() -> None:
    """The entry point, which each of vLLM's processes calls. It only adds the method's name."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from mxmm.integrations.vllm.config import MxmmConfig
    except ImportError as error:  # raising would also stop a vLLM that was not asked for mxmm
        message = "--quantization %s is not available, since it needs vLLM %s: %s"
        logging.getLogger(__name__).warning(message, NAME, RELEASE, error)
        return
    register_quantization_config(NAME)(MxmmConfig)
