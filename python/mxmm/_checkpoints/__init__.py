"""Tensors and JSON to QTensors and back. Nothing here knows a model library.

`tensors` maps safetensors files, `dialects` turns a config into `scheme`s, and `weights` and
`stacking` read a layer by those. `origin` remembers what saving has to give back, `notes` and
`guards` add to a saved config, and `commit` replaces a folder's checkpoint.
"""
