"""The workings of variable factories, modules and their gradients."""
