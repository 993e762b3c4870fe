"""The commands that show and change what users have: status, history, rollback and their like."""

from __future__ import annotations

from typing import Any

import click

from fp8build.cli.options import Options, option, shared_options
from fp8build.store.prune import KEEP_DAYS, prune


@click.command("prune")
@shared_options
@option(
    "--days",
    "N",
    "Keep what was in use this recently.",
    type=click.FloatRange(0),
    default=KEEP_DAYS,
    show_default=True,
)
@click.option("--all", "everything", is_flag=True, help="Keep nothing for a rollback or an undo.")
def prune_command(days: float, everything: bool, **given: Any) -> None:
    """Remove the builds that users can no longer load."""
    options = Options(**given)
    for prefix in options.prefixes(options.open_prefix()):
        with prefix.locked():
            for build in prune(prefix, days, for_rollback=not everything):
                click.echo(f"removed: {build.record.root}")


COMMANDS = (prune_command,)
