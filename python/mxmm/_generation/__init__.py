"""Runs a decoder for generation, and knows no model library.

`layers` describes a model by the tensors that it holds. `sequences` takes a batch through it: the
prompt at once, then step by step from a CUDA graph. Nothing here outlives one call of `generate`.
"""
