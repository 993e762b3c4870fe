"""The command line. It parses and prints; the stages hold the logic."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from fp8build import doctor, easybuild, fetch, pipeline, progress, shell
from fp8build.errors import BadInput, Error
from fp8build.host.needs import Lmod
from fp8build.host.tools import HostTools
from fp8build.matrix import Cell, load_matrix
from fp8build.prefix import Prefix
from fp8build.recipes import committed
from fp8build.report.markdown import to_markdown
from fp8build.report.terminal import print_results, print_table
from fp8build.results import EXIT_CODES, load_results, worst
from fp8build.rundir import RunDir, set_aside
from fp8build.workspace import Workspace, entries_of

Function = TypeVar("Function", bound=Callable[..., Any])
_PATH = click.Path(path_type=Path)
_INTERRUPTED = 130


@dataclass
class Options:
    """The options that the commands share."""

    matrix: Path
    prefix: Path | None
    run_dir: Path | None
    pytorch: tuple[str, ...]
    node: tuple[str, ...]
    offline: bool

    def __post_init__(self) -> None:
        for name in ("matrix", "prefix", "run_dir"):  # a shell leaves the ~ of --prefix=~/x alone
            if path := getattr(self, name):
                expanded = os.path.expanduser(path)
                if expanded.startswith("~"):
                    raise BadInput(f"{path}: there is no such user.\nWrite the path in full.")
                setattr(self, name, Path(expanded))

    def tree(self) -> Prefix:
        return Prefix.at(self.prefix) if self.prefix else Prefix.of_site(easybuild.site_config())

    def open(self) -> tuple[Workspace, list[Cell]]:
        matrix = load_matrix(self.matrix)
        cells = matrix.select(self.pytorch, self.node)
        return Workspace(matrix, self.tree(), offline=self.offline), cells

    def open_run(self) -> tuple[Workspace, list[Cell], RunDir]:
        if self.run_dir:
            set_aside(self.run_dir)  # first, since even a run that cannot start is not the old one
        workspace, cells = self.open()
        return workspace, cells, RunDir(self.run_dir, workspace.prefix)


class PassesOn(click.Command):
    """What follows "--" is for eb. Any other stray argument is a mistake."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["eb_args"] = args[end + 1 :]
        return rest


def shared_options(command: Function) -> Function:
    def path(name: str, metavar: str, help: str, **more: Any) -> Callable[[Function], Function]:
        return click.option(name, type=_PATH, metavar=metavar, help=help, **more)

    options = [
        path("--matrix", "FILE", "The matrix.", default="matrix.toml", show_default=True),
        path(
            "--prefix",
            "DIR",
            "The software tree. Default: the site's in EasyBuild, else one of your own.",
            envvar="FP8BUILD_PREFIX",
        ),
        path("--run-dir", "DIR", "For results and logs. Default: a new folder under the prefix."),
        click.option(
            "--pytorch", metavar="SPEC", multiple=True, help="Only this name, version or range."
        ),
        click.option("--node", metavar="NAME", multiple=True, help="Only this node."),
        click.option("--offline", is_flag=True, help="Download nothing."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fp8build", prog_name="fp8build")
def cli() -> None:
    """Builds a PyTorch extension for many PyTorch releases with EasyBuild, and tests it.

    Exit codes: 0 all passed; 1 something failed; 2 bad input; 3 something did not run.
    """


@cli.command("run", cls=PassesOn)
@shared_options
def run_command(eb_args: list[str], **given: Any) -> int:
    """Do it all: doctor, fetch, build, test, report. eb gets what follows "--"."""
    results = pipeline.run(*Options(**given).open_run(), eb_args)
    print_results(results)
    return EXIT_CODES[results.verdict]


@cli.command("list")
@shared_options
def list_command(**given: Any) -> None:
    """List the cells and their modules."""
    options = Options(**given)
    matrix = load_matrix(options.matrix)
    rows = [
        (cell.id, cell.entry.python, str(cell.node.capability or "-"), str(module))
        for cell in matrix.select(options.pytorch, options.node)
        for module in [matrix.module_of(cell.entry)]
    ]
    print_table(("Cell", "Python", "GPU", "Module"), rows)


@cli.command("doctor")
@shared_options
def doctor_command(**given: Any) -> int:
    """Name in seconds what would fail after minutes."""
    findings = doctor.examine(*Options(**given).open())
    for finding in findings:
        text = finding.text.replace("\n", "\n" + " " * 9)
        click.echo(f"{finding.level:9}{text}", err=finding.level == "error")
    return doctor.exit_code(findings)


@cli.command("recipes")
@shared_options
@click.option("--check", is_flag=True, help="Write nothing, and fail if a file would change.")
def recipes_command(check: bool, **given: Any) -> int:
    """Write easyconfigs/ and locks/ beside the matrix, for all of its entries."""
    workspace, _ = Options(**given).open()
    changes = committed.check(workspace) if check else committed.update(workspace)
    for path, change in changes.items():
        click.echo(f"{change}: {os.path.relpath(path)}")
    if check and changes:
        raise Error("The recipes are out of date.\nRun fp8build recipes.")
    progress.say("The recipes are up to date.")
    return 0


@cli.command("fetch")
@shared_options
def fetch_command(**given: Any) -> int:
    """Gather sources and host tools, so that a build needs no network."""
    workspace, cells = Options(**given).open()
    errors = fetch.fetch(workspace, entries_of(cells))
    return min((error.exit_code for error in errors), default=0)


@cli.command("build", cls=PassesOn)
@shared_options
def build_command(eb_args: list[str], **given: Any) -> int:
    """Build the modules that are missing or out of date. eb gets what follows "--"."""
    workspace, cells = Options(**given).open()
    builds = pipeline.build(workspace, cells, RunDir(given["run_dir"], workspace.prefix), eb_args)
    rows = [
        (str(workspace.matrix.module_of(entry)), build.status, " ".join(build.architectures))
        for entry, build in builds
    ]
    print_table(("Module", "Build", "GPU code"), rows)
    return EXIT_CODES[worst(build.verdict for _, build in builds)]


@cli.command("test")
@shared_options
def test_command(**given: Any) -> int:
    """Run the package's tests in the modules that are built."""
    results = pipeline.test(*Options(**given).open_run())
    print_results(results)
    return EXIT_CODES[results.verdict]


@cli.command("report")
@click.argument("run_dir", type=_PATH)
@click.option("--format", type=click.Choice(["md", "json"]), default="md", show_default=True)
@click.option("--matrix", hidden=True, expose_value=False)  # for scripts that give these to all
@click.option("--prefix", hidden=True, expose_value=False)
@click.option("--offline", is_flag=True, hidden=True, expose_value=False)
def report_command(run_dir: Path, format: str) -> int:
    """Print a stored run, and exit as it did."""
    results = load_results(run_dir)
    text = results.text() if format == "json" else to_markdown(results)
    click.echo(text.encode(errors="backslashreplace"), nl=False)
    return EXIT_CODES[results.verdict]


@cli.command("env")
@shared_options
@click.option("--eb", is_flag=True, help="For stock eb, rather than for module load.")
def env_command(eb: bool, **given: Any) -> None:
    """Print bash lines that set up Lmod and the modules: eval "$(fp8build env)"."""
    options = Options(**given)
    prefix = options.tree()
    lmod = HostTools(prefix).require(Lmod())
    recipes = [options.matrix.absolute().parent / "easyconfigs"]
    lines = shell.for_stock_eb(prefix, lmod, recipes) if eb else shell.for_modules(prefix, lmod)
    click.echo("\n".join(lines))


def main() -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        code = cli.main(prog_name="fp8build", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        progress.say("Interrupted.", "red")
        code = _INTERRUPTED
    except (Error, OSError) as error:
        progress.say(str(error), "red")
        code = getattr(error, "exit_code", Error.exit_code)
    sys.exit(code or 0)
