"""Run it as `make sweep`. It goes on where it was stopped."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.recipes.stacks import stacks_of
from fp8build.report.terminal import print_table
from fp8build.util.errors import Error
from fp8build.util.files import write_atomically
from sweep import processors, releases, table
from sweep.ledger import HERE, ROOT, Ledger

_PARTS = ("releases", "processors")
_PAGE = ROOT / "docs" / "support.md"


@click.command()
@click.option(
    "--prefix", type=click.Path(path_type=Path), required=True, help="A prefix of its own."
)
@click.option("--pytorch", multiple=True, metavar="SPEC", help="Only these releases.")
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, help="Only this part.")
@click.option("--keep", is_flag=True, help="Keep each PyTorch, so that the next sweep is faster.")
@click.option(
    "--docs", is_flag=True, help="Run nothing, and write docs/support.md as things stand."
)
def main(
    prefix: Path, pytorch: tuple[str, ...], parts: tuple[str, ...], keep: bool, docs: bool
) -> None:
    """Builds and tests fp8ext everywhere that this host can. A whole sweep writes the docs."""
    tools, sweep = HostTools(Prefix.at(prefix)), load_matrix(HERE / "matrix.toml")
    stacks = stacks_of(sweep, tools.prefix)
    steps = [*processors.steps(sweep, tools), *releases.steps(stacks, tools, keep=keep)]
    names = [cell.entry.id for cell in sweep.select(pytorch)]
    chosen = [
        step
        for step in steps
        if step.part in (parts or (["releases"] if pytorch else _PARTS))
        if step.part != "releases" or step.name in names
    ]
    ledger = Ledger(tools.prefix.root / "findings")
    taken = [(step, ledger.current(step) if docs else ledger.take(step)) for step in chosen]
    findings = {step.name: found for step in steps if (found := ledger.current(step))}
    if docs or chosen == steps:
        before, _, rest = _PAGE.read_text().partition(table.START)
        text = table.START + table.tables(stacks, findings) + table.END
        write_atomically(_PAGE, before + text + rest.partition(table.END)[2])

    problems = [f"{s.name}: {f.error if f else 'not run'}" for s, f in taken if not f or f.error]
    shared, differing = table.digests(findings)
    if any(step.part == "releases" for step in chosen) and (differing or not shared):
        problems.append(f"digests differ: {', '.join(differing)}" if differing else "no digest")
    rows = [(s.part, s.name, "passed" if f and not f.error else "failed") for s, f in taken]
    print_table(("Part", "Step", "Verdict"), rows)
    if problems:
        raise Error("\n".join(problems))
    click.echo(f"All passed. {table.agreement(findings)}.")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
