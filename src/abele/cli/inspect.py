"""`abele inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from abele.cli._common import checked_kernel
from abele.errors import AbeleError
from abele.viewer import report
from abele.viewer._script import program_of


def inspect(
    script: Annotated[Path, Argument(exists=True, dir_okay=False, help="A Python program that uses PopXL.")],
    arguments: Annotated[list[str] | None, Argument(help="The script's own arguments, after `--`.")] = None,
    output: Annotated[Path, Option(dir_okay=False, help="The page to write.")] = Path("report.html"),
    session: Annotated[int, Option(min=1, help="Which of the script's Sessions to stop at.")] = 1,
    compile: Annotated[bool, Option(help="Compile the program, to report its memory and kernels.")] = True,
) -> None:
    """Run SCRIPT until it makes a Session, and write a page on its graphs, variables, memory and kernels."""
    checked_kernel()
    # The script may change the working directory.
    destination = output.resolve()
    if destination == script.resolve():
        raise AbeleError(f"The report would replace {script}. Give --output another name.")
    if not destination.parent.is_dir():
        raise AbeleError(f"Cannot write {output}: there is no folder {output.parent}.")
    program = program_of(script.absolute(), arguments or [], session)
    page = report.inspect(program, title=script.name, compile=compile)
    try:
        page.save(destination)
    except OSError as error:
        raise AbeleError(f"Cannot write {output}: {error.strerror}.") from error
    print(f"Wrote {output}")
