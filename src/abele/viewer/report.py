"""The report on a program, as one page that needs no other file and no network."""

import base64
import hashlib
import html
import json
from importlib import resources
from os import PathLike
from pathlib import Path
from string import Template

from abele.viewer._contents import Program, contents

_SCRIPTS = (
    "vendor/dagre.min.js.LEGAL.txt",
    "vendor/dagre.min.js",
    *(f"page/{name}.js" for name in ("dom", "drawing", "details", "tables", "main")),
)


class Report:
    """What `inspect` returns. A notebook displays it; `html` is the whole page."""

    def __init__(self, page: str) -> None:
        self.html = page

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page to a file."""
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.html)}" '
            'style="width: 100%; height: 700px; border: 0"></iframe>'
        )


def inspect(program: Program, *, title: str = "PopXL program", compile: bool = True) -> Report:
    """A report on the graphs, variables, FLOPs, memory and kernels of an Ir or a Session.

    The program is compiled but not run, and is left as it is. If it does not compile, the report
    gives the error in place of the compiler's figures. Without `compile` the report is quicker to make,
    and lacks memory and kernels.
    """
    if not isinstance(program, Program):
        raise TypeError(f"inspect takes a popxl.Ir or a popxl.Session, not {type(program).__name__}.")
    script = "\n".join(map(_resource, _SCRIPTS))
    data = json.dumps(contents(program, compile), separators=(",", ":"))
    page = Template(_resource("page/index.html")).substitute(
        title=html.escape(title),
        style=_resource("page/style.css"),
        # Without a `<`, no name can end the element that holds the data.
        data=data.replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return Report(page)


def _resource(name: str) -> str:
    return (resources.files("abele.viewer") / name).read_text("utf-8")
