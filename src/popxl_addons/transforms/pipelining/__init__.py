"""Running a block of ops as a pipeline, in which each stage works on another micro-batch."""

from popxl_addons.transforms.pipelining._capture import StageContext, pipelined_execution
from popxl_addons.transforms.pipelining._part import PipelineBoundGraph
from popxl_addons.transforms.pipelining._partition import get_op_pipeline_stage
from popxl_addons.transforms.pipelining._schedule import Pipelining
from popxl_addons.transforms.pipelining._stash import Restore, Stash

__all__ = [
    "PipelineBoundGraph",
    "Pipelining",
    "Restore",
    "StageContext",
    "Stash",
    "get_op_pipeline_stage",
    "pipelined_execution",
]
