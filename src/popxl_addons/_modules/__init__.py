"""The workings of `Module`: its state, the calls of submodules, and hand-written gradients."""
