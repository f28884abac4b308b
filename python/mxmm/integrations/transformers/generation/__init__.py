"""What `optimize` puts behind `model.generate`.

`entry` sends a call either to transformers' own loop or to `loop`. For the latter, `reading`
describes the model as it is now, with `modules` for its parts, `checking` compares that with the
model's forward, and `prompt` takes in the call's tensors and hands its cache back.
`picking` turns logits into tokens.
"""
