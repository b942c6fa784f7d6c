"""A hint about the layout of a tensor."""

from popxl_addons.ops.linear_layout.linear_layout import linear_layout

__all__ = ["linear_layout"]
