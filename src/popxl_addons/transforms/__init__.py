"""Transforms of graphs."""

from popxl_addons.transforms.autodiff import autodiff, autodiff_with_accumulation
from popxl_addons.transforms.recomputation import recompute_graph
