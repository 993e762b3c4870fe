"""The options that the commands share."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from fp8build.host.prefix import Prefix
from fp8build.host.site_prefix import open_prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Cell, Matrix, canonical_name
from fp8build.matrix.load import load_matrix, load_nodes
from fp8build.run.attach import refuse_if_busy
from fp8build.run.rundir import RunDir, is_finished, latest_run, set_aside
from fp8build.store import switch
from fp8build.util.errors import BadInput

Function = TypeVar("Function", bound=Callable[..., Any])
_MATRIX = "matrix.toml"
PATH = click.Path(path_type=Path)


@dataclass
class Options:
    matrix: Path
    prefix: Path | None
    run_dir: Path | None
    pytorch: tuple[str, ...]
    node: tuple[str, ...]
    package: tuple[str, ...]
    offline: bool

    def __post_init__(self) -> None:
        for name in ("matrix", "prefix", "run_dir"):  # a shell leaves the ~ of --prefix=~/x alone
            if path := getattr(self, name):
                expanded = os.path.expanduser(path)
                if expanded.startswith("~"):
                    raise BadInput(f"{path}: there is no such user.\nWrite the path in full.")
                setattr(self, name, Path(expanded))

    @property
    def folder(self) -> Path:
        return self.matrix.absolute().parent

    def matrix_if_any(self) -> Matrix | None:
        """Load the matrix for a command that can do without. One that was named must exist."""
        return load_matrix(self.matrix) if self.matrix_path_if_any() else None

    def matrix_path_if_any(self) -> Path | None:
        unnamed = self.matrix == Path(_MATRIX) and not self.matrix.exists()
        return None if unnamed else self.matrix

    def open_prefix(self) -> Prefix:
        switch.recover(prefix := open_prefix(self.prefix))
        return prefix

    def prefixes(self, main: Prefix) -> list[Prefix]:
        """Return the main prefix and the nodes' own, or those of --node. No source is read."""
        path = self.matrix_path_if_any()
        nodes = {node.name: node for node in (load_nodes(path) if path else ())}
        names = [canonical_name(name, list(nodes)) for name in self.node]
        for name in (name for name in names if name not in nodes):
            raise BadInput(f"There is no node {name}.\nName its matrix with --matrix.")
        own = [main.for_node(nodes[name].prefix) for name in names or nodes]
        for prefix in (prefixes := list(dict.fromkeys(own if names else [main, *own]))):
            switch.recover(prefix)
        return prefixes

    def host_tools(self) -> HostTools:
        return HostTools(self.open_prefix(), offline=self.offline)

    def open(self) -> tuple[Matrix, list[Cell], HostTools]:
        matrix = load_matrix(self.matrix)
        return matrix, matrix.select(self.pytorch, self.node, self.package), self.host_tools()

    def set_aside_a_finished_run(self, *, rerun: bool) -> None:
        """Move a finished run aside, so that it is not taken for a new one that fails to start."""
        if self.run_dir and not rerun and is_finished(self.run_dir):
            refuse_if_busy(self.run_dir)
            set_aside(self.run_dir)

    def open_run(self, *, rerun: bool = False) -> tuple[Matrix, list[Cell], HostTools, RunDir]:
        self.set_aside_a_finished_run(rerun=rerun)
        matrix, cells, tools = self.open()
        chosen = self.run_dir or (latest_run(tools.prefix, self.matrix) if rerun else None)
        return matrix, cells, tools, RunDir(chosen, tools.prefix)


class EbCommand(click.Command):
    """A command that passes what follows "--" to eb. Any other stray argument is an error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["eb_args"] = args[end + 1 :]
        return rest


def option(name: str, metavar: str, help: str, **settings: Any) -> Callable[[Function], Function]:
    return click.option(name, metavar=metavar, help=help, **settings)


def shared_options(command: Function) -> Function:
    prefix_help = "The install prefix. Default: the site's in EasyBuild, else one of your own."
    run_dir_help = "For results and logs. Default: a new folder under the prefix."
    options = [
        option("--matrix", "FILE", "The matrix.", type=PATH, default=_MATRIX, show_default=True),
        option("--prefix", "DIR", prefix_help, type=PATH, envvar="FP8BUILD_PREFIX"),
        option("--run-dir", "DIR", run_dir_help, type=PATH),
        option("--pytorch", "SPEC", "Only this name, version or range.", multiple=True),
        option("--node", "NAME", "Only this node.", multiple=True),
        option("--package", "NAME", "Only this package and what it requires.", multiple=True),
        click.option("--offline", is_flag=True, help="Download nothing."),
    ]
    for add_option in reversed(options):
        command = add_option(command)
    return command
