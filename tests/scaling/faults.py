"""A program that prints its process id, and whose instance 1 then goes wrong as the argument says."""

import os
import signal
import sys

import popart
import popdist
import popxl
from popxl import ops
from tests.harness import store


def session_with(operator):
    ir = popxl.Ir("popdist")
    with ir.main_graph:
        store(ops.collectives.replicated_all_reduce(popxl.variable(1.0), operator))
    return popxl.Session(ir, "ipu_model")


def show_refusal(action):
    try:
        action()
    except popart.popart_runtime_error as error:
        print(error)


fault, is_second = sys.argv[1], popdist.getInstanceIndex() == 1
with session_with("add") as session:
    if fault == "raise":
        show_refusal(lambda: session_with("max" if is_second else "add"))
        show_refusal(session.weights_to_host if is_second else session.run)
        (variable,) = session.ir.main_graph.variables
        session.write_variable_data(variable, 2 if is_second else 1)
        show_refusal(session.run)
        session.write_variable_data(variable, 3)
    print("running", os.getpid())
    while True:
        session.run()
        if is_second and fault == "raise":
            raise KeyError("on purpose")
        if is_second and fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
