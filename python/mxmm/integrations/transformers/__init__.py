"""Loading and saving transformers models.

`source` finds a checkpoint's files, `experts` and `matching` pair its tensors with a model's
layers, and `quantizer` has transformers place them. `load` runs those steps. `save` goes the other
way, in the dialect that `layout` picks, and `readers` says who would misread the result.
"""
