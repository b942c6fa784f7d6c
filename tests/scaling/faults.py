"""A program whose instance 1 goes wrong as its argument says, after printing its process id."""

import os
import signal
import sys

import popdist
import popxl
from popxl import ops
from tests.harness import store

fault = sys.argv[1] if popdist.getInstanceIndex() == 1 else None
ir = popxl.Ir("popdist")
with ir.main_graph:
    store(ops.collectives.replicated_all_reduce(popxl.variable(1.0), "max" if fault == "differ" else "add"))
with popxl.Session(ir, "ipu_model") as session:
    session.run()
    print("running", os.getpid())
    if fault == "raise":
        raise KeyError("on purpose")
    if fault == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    while fault != "stop early":
        session.run()
