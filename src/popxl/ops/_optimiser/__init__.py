"""The implementation of `popxl.ops.var_updates`."""
