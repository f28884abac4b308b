"""Loading and saving transformers models, and in `generation` generating with them.

`source` finds a checkpoint's files, `experts` and `matching` pair its tensors with a model's
layers, and `job` swaps those. `quantizer` is how transformers calls a job: that of `load`, or
`feeding`'s after `register`, or `packing`'s for a QuantConfig. `save` goes the other
way, in the dialect that `layout` picks, and `readers` says who would misread the result.
`folders` serves the command.
`interface` refuses a release of transformers that has changed what these use.
"""
