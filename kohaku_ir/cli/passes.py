"""`kohaku-ir passes`"""

from typing import Annotated

import typer

from kohaku_ir.cli.catalogue import pass_entries
from kohaku_ir.cli.console import print_json, print_table
from kohaku_ir.cli.options import Json, Load
from kohaku_ir.runtime.compiler import default_pipeline
from kohaku_ir.support.errors import unknown
from kohaku_ir.support.plugins import load_file


def passes(
    name: Annotated[str | None, typer.Argument(metavar="[PASS]", help="Describe this pass in full.")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print a target's pipeline instead.")
    ] = None,
    load: Load = None,
    as_json: Json = False,
) -> None:
    """List the registered passes.

    \b
    Examples:
      kohaku-ir passes --load my_passes.py
      kohaku-ir passes fold-constants
      kohaku-ir passes --target tpu
    """
    for path in load or ():
        load_file(path)
    if target is not None:
        pipeline = default_pipeline(target)
        print_json([str(step) for step in pipeline]) if as_json else print(pipeline)
        return
    entries = {entry.name: entry for entry in pass_entries()}
    if name is not None and name not in entries:
        raise unknown("pass", name, entries)
    if as_json:
        print_json(entries[name].as_dict() if name else [entry.as_dict() for entry in entries.values()])
    elif name is not None:
        print(entries[name])
    else:
        rows = [(e.name, " ".join(field.name for field in e.fields), e.summary) for e in entries.values()]
        print_table(("pass", "options", "what it does"), rows, "<<<")
