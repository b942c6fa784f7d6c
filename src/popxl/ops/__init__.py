"""The ops. Each adds to the current graph; a name that ends in `_` is a view or works in place."""

import inspect as _inspect

from popxl._ir.operators import OPS as _FOR_OPERATORS
from popxl.ops import collectives, subscript, utils, var_updates
from popxl.ops.arithmetic import *
from popxl.ops.branches import *
from popxl.ops.calls import *
from popxl.ops.convolution import *
from popxl.ops.copies import *
from popxl.ops.elementwise import *
from popxl.ops.float8 import *
from popxl.ops.indexing import *
from popxl.ops.logic import *
from popxl.ops.loops import *
from popxl.ops.losses import *
from popxl.ops.normalisation import *
from popxl.ops.pooling import *
from popxl.ops.printing import *
from popxl.ops.products import *
from popxl.ops.random import *
from popxl.ops.ranking import *
from popxl.ops.reductions import *
from popxl.ops.resampling import *
from popxl.ops.scatters import *
from popxl.ops.shapes import *
from popxl.ops.slices import *
from popxl.ops.transfers import *
from popxl.ops.windows import *

# Without this, a star import would bring in submodules too, such as `random`.
__all__ = [name for name, member in vars().items() if name[0] != "_" and not _inspect.ismodule(member)]
__all__ += ["collectives", "var_updates"]

vars(_FOR_OPERATORS).update({name: globals()[name] for name in [*__all__, "subscript"]})
