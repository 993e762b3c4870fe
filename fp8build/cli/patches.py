"""The commands under "fp8build patches"."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from fp8build.cli.options import PATH, Options, shared_options
from fp8build.host import easybuild
from fp8build.host.arch import host_arch
from fp8build.host.interpreter import inspect_interpreter
from fp8build.patches import catalog, overview, prove
from fp8build.patches.easyconfig import find_easyconfig
from fp8build.patches.port.patch import port_file
from fp8build.patches.releases import Releases, matching
from fp8build.patches.series import Series
from fp8build.patches.snapshot import open_source
from fp8build.recipes.stacks import stacks_of
from fp8build.report.terminal import print_checks, print_table
from fp8build.results import EXIT_CODES, worst
from fp8build.run import pipeline
from fp8build.sources.diff import read_patch
from fp8build.util import progress
from fp8build.util.errors import BadInput

_Paths = Sequence[Path]
_files = click.argument("files", metavar="[FILE]...", nargs=-1, type=PATH)
_sources = click.option(
    "--source", "sources", type=PATH, multiple=True, metavar="DIR_OR_ARCHIVE", help="A source tree."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")


@click.group("patches")
def patches_group() -> None:
    """Check, port and prove patches."""


@patches_group.command("check")
@_files
@click.option("--easyconfig", type=PATH, metavar="EB", help="Check this recipe's whole series.")
@_sources
@_json
@shared_options
def check_command(
    files: _Paths, easyconfig: Path | None, sources: _Paths, as_json: bool, **given: Any
) -> int:
    """Show which patch applies to which release: each FILE alone, or all of patches.toml."""
    options = Options(**given)
    patches = catalog.load_catalog(options.folder)
    warnings = []
    if easyconfig:
        if files:
            raise click.UsageError("Name patch files or --easyconfig, not both.")
        prefix, robot = options.open_prefix(), easybuild.robot_paths()
        recipe = find_easyconfig(easyconfig, [options.folder / "easyconfigs", *robot])
        series = Series(recipe, [prefix.sources, *robot], patches)
        releases = Releases(prefix, offline=options.offline)
        named: Sequence[Path | None] = sources or (None,)
        rows = [row for source in named for row in series.check(source, releases)]
        warnings = [f"{recipe.path.name} {problem}" for problem in recipe.patch_problems(patches)]
    elif sources:
        chosen = overview.patches_to_check(files, patches)
        rows = overview.on_sources(chosen, list(map(open_source, sources)), patches)
    else:
        chosen, matrix = overview.patches_to_check(files, patches), options.matrix_if_any()
        own = {entry.id: entry.release for entry in matrix.entries} if matrix else {}
        releases = Releases(options.open_prefix(), offline=options.offline)
        asked = matching(options.pytorch, own)
        rows = overview.on_releases(chosen, releases, patches, list(own.values()), asked)
    if not files and not easyconfig:
        for path in catalog.unlisted(options.folder, patches):
            warnings.append(f"{path} is not in {catalog.FILENAME}, so no recipe has it")
    if as_json:
        click.echo(json.dumps([row.as_json() for row in rows], indent=1))
    else:
        print_checks(rows)
    for text in [*(f"{row.patch}: {row.warning}" for row in rows if row.warning), *warnings]:
        progress.say(f"warning: {text}.", "yellow")
    return overview.exit_code(rows)


@patches_group.command("port")
@click.argument("file", type=PATH)
@click.option("--onto", type=PATH, required=True, metavar="SOURCE", help="A folder or an archive.")
@click.option("--output", type=PATH, required=True, metavar="NEW", help="The patch to write.")
@shared_options
def port_command(file: Path, onto: Path, output: Path, **_: Any) -> None:
    """Move a patch onto code that was reformatted or shifted."""
    ported = port_file(read_patch(file), onto, output)
    lines = [*ported.notes, "", *(line for part in ported.patch.sections for line in part.body)]
    text = "".join(line.removesuffix("\n") + "\n" for line in [*lines, "", f"Wrote {output}"])
    click.echo(text.encode(errors="backslashreplace"), nl=False)


@patches_group.command("prove")
@_files
@click.option("--interpreter", "programs", type=PATH, multiple=True, help="A Python with torch.")
@_sources
@_json
@shared_options
def prove_command(
    files: _Paths, programs: _Paths, sources: _Paths, as_json: bool, **given: Any
) -> int:
    """Run each reproducer without and with its patch, on the matrix's releases."""
    options = Options(**given)
    patches, tools = catalog.load_catalog(options.folder), options.host_tools()
    try:
        interpreters = [inspect_interpreter(program.absolute()) for program in programs]
    except ValueError as error:
        raise BadInput(f"--interpreter: {error}") from None
    matrix = options.matrix_if_any()
    cells = matrix.select(options.pytorch, options.node) if matrix else []
    cells = [cell for cell in cells if cell.node.arch == host_arch()]
    stacks = stacks_of(matrix, tools.prefix, cells) if matrix else ()
    candidates = [
        prove.Candidate(stack.entry.id, stack.entry.release, partial(stack.unpatched_torch, tools))
        for stack in {stack.entry: stack for stack in stacks}.values()
    ]
    for extra in interpreters:
        set_up = partial(prove.UnpatchedTorch.of, extra)
        candidates.append(prove.Candidate(str(extra.program), extra.release, set_up))
    releases = Releases(tools.prefix, offline=options.offline, sources=sources)
    proofs = prove.Prover(*catalog.with_files(patches, files), releases, tools).prove(candidates)
    if as_json:
        click.echo(json.dumps([vars(proof) for proof in proofs], indent=1))
    else:
        print_table(("Patch", "PyTorch", "Verdict", "Why"), [[*vars(p).values()] for p in proofs])
    if (code := prove.exit_code(proofs)) == 3:
        progress.say("Not every patch is proved. Name one more torch with --interpreter.", "yellow")
    return code


@patches_group.command("hotfix")
@shared_options
def hotfix_command(**given: Any) -> int:
    """Build only the hotfix modules of the entries that have hotfix = true."""
    builds = pipeline.build_hotfixes(*Options(**given).open_run())
    print_table(("Module", "Build"), [(module, build.status) for module, build in builds])
    return EXIT_CODES[worst(build.verdict for _, build in builds)]
