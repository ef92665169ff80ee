"""Any `nn.Module` as a `Model`, with no code for its family.

`skeleton` keeps the module's code without its tensors. `trace` runs it once on made-up weights to find its `wiring`:
its blocks, its groups of matrices and its head. `call` runs it on real ones, and `model` puts that behind the protocol.
"""
