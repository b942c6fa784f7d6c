"""Reading a traced program, and tracing an equation back to the user's line."""

from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params


class Unsupported(Exception):
    """Something that a format cannot hold.

    Attributes:
        scopes: JAX's name scopes around it, outermost first.
    """

    scopes = ""


def scopes_of(equation: JaxprEqn) -> str:
    """The name scopes of an equation within its own jaxpr."""
    return f"/{equation.source_info.name_stack}"


def portable_branch(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The branch of a choice between platforms that serves any other; None for other equations."""
    platforms = equation.params.get("branches_platforms")
    if not platforms:
        return None
    return equation.params["branches"][platforms.index(None) if None in platforms else 0]


def all_equations(jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, str]]:
    """Each equation at any depth, once, with its scopes."""
    pending, seen = [(jaxpr, "")], {jaxpr}
    while pending:
        current, outer = pending.pop()
        for equation in current.eqns:
            scopes = outer + scopes_of(equation)
            yield equation, scopes
            inner = set(jaxprs_in_params(equation.params)) - seen
            pending += [(called, scopes) for called in inner]
            seen |= inner
