"""Run it as `make recipes`, `make test-recipes` or `make pytorch-source`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from fp8build.build import committed, hooks
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.recipes.stacks.base import Stack
from fp8build.util import progress
from fp8build.util.errors import BadInput, Error, Failed
from fp8build.util.files import write_atomically
from stock_eb import checks, evidence, index, source_build
from stock_eb.site import ROOT, Site

_BUILT = ("1.11.0", "2.1.2", "2.14.1")  # on the oldest generation, on 2023a and on the newest


def _stacks(tools: HostTools) -> list[Stack]:
    return committed.stacks_in_folder(load_matrix(ROOT / "matrix.toml"), tools.prefix)


@click.group()
@click.option("--prefix", type=click.Path(path_type=Path), required=True, help="One of its own.")
@click.pass_context
def main(context: click.Context, prefix: Path) -> None:
    context.obj = tools = HostTools(Prefix.at(prefix))
    context.call_on_close(
        lambda: write_atomically(index.PATH, index.text(_stacks(tools), evidence.Evidence.read()))
    )


@main.command()
def write() -> None:
    """Write the index, and the list that the hooks read."""
    write_atomically(ROOT / "patches" / "fp8build_hooks.json", hooks.shipped_settings())


@main.command()
@click.pass_obj
def resolve(tools: HostTools) -> None:
    """Resolve every easyconfig."""
    stacks = _stacks(tools)
    for version in {stack.easybuild_version for stack in stacks}:
        site = Site.create(tools, tools.prefix.root / "sites" / "empty", version)
        own = [stack for stack in stacks if stack.easybuild_version == version]
        for stack in own:
            evidence.forget(stack, ["resolved"])
        with progress.step(f"Resolving with EasyBuild {site.version}"):
            checks.resolve(site, own)
        for stack in own:
            evidence.record(stack, "resolved", f"EasyBuild {site.version}")


@main.command()
@click.argument("entries", nargs=-1)
@click.pass_obj
def build(tools: HostTools, entries: tuple[str, ...]) -> None:
    """Build and test these entries of ci/matrix.toml, each on a stand-in site."""
    stacks = {stack.entry.id: stack for stack in _stacks(tools) if stack.toolchain}
    if unknown := set(entries) - stacks.keys():
        raise BadInput(f"There is no entry {unknown.pop()}.\nChoose from {', '.join(stacks)}.")
    for stack in map(stacks.__getitem__, entries or _BUILT):
        evidence.forget(stack, ["built", "tested"])
        site, differences = checks.stand_in_site(tools, stack)
        with progress.step(f"Building {stack.module} at {site.root}"):
            found = checks.build(site, stack, stack.test_tools.recipe_path.name)
        if set(found) != {item.sm for item in stack.capabilities}:
            raise Failed(f"{stack.module} has code for {', '.join(found) or 'no GPU'}.")
        notes = "".join(f", with {difference}" for difference in differences)
        evidence.record(stack, "built", " ".join(found) + notes)
        with progress.step(f"Testing {stack.module}"):
            counts = checks.test(site, f"{stack.test_tools} {stack.module}")
        evidence.record(stack, "tested", counts)


@main.command("pytorch-source")
@click.pass_obj
def pytorch_source(tools: HostTools) -> None:
    """Build PyTorch from source, without and with our hooks, and write docs/support.md."""
    source_build.run(tools)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
