"""The plug-in behind `vllm serve --quantization mxmm`."""

NAME = "mxmm"


def register() -> None:
    """The entry point, which each of vLLM's processes calls. It only adds the method's name."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from mxmm.integrations.vllm.config import MxmmConfig

    register_quantization_config(NAME)(MxmmConfig)
