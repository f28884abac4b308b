"""Quantised mixture-of-experts layers, which checkpoints lay out in one of three ways.

    model.layers.0.mlp.experts.7.up_proj.weight_scale   a linear layer for each expert's projection
    model.layers.0.mlp.experts.gate_up_proj_blocks      gpt-oss: all experts in one tensor
    model.layers.0.mlp.experts.gate_up_codes            the same, as in nn.Experts' state dict

`reading` turns any of them into `nn.Experts`, with `stacking` for the first; `writing` goes back.
"""
