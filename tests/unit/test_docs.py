"""The manual agrees with the repository: its links, make targets, commands and flags."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

from fp8build.cli.main import cli

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("easyconfigs/*.md")])
COMMANDS_PAGE = ROOT / "docs/admins/reference/commands.md"
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def tokens(page: Path) -> list[Token]:
    """Return the page's Markdown tokens, each followed by its inline children."""
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def links(page: Path) -> Iterator[tuple[Path, str]]:
    """Yield the file and the anchor of each relative link or image."""
    for token in tokens(page):
        addresses = [str(token.attrs[key]) for key in ("href", "src") if key in token.attrs]
        if token.type in ("html_block", "html_inline"):
            addresses += re.findall(r'(?:href|src)="([^"]*)"', token.content)
        for url in map(urlsplit, addresses):
            if not url.scheme:
                file = page.parent / unquote(url.path) if url.path else page
                yield file.resolve(), url.fragment


def anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives the page's headings."""
    titles = [
        following.content
        for token, following in zip(tokens(page), tokens(page)[1:])
        if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def code_lines(page: Path) -> Iterator[str]:
    """Yield each code span, and each line of a shell block without its comment."""
    for token in tokens(page):
        if token.type == "code_inline":
            yield token.content
        elif token.type == "fence" and token.info == "sh":
            yield from (line.split(" # ")[0] for line in token.content.splitlines())


def invocations(page: Path, program: str) -> Iterator[str]:
    """Yield the arguments of each call of the program, also inside `$(...)`."""
    for line in code_lines(page):
        yield from re.findall(rf"(?:^|\$\(|&& ){program} ([^)|&;]*)", line)


def commands(command: click.Command = cli, name: str = "") -> dict[str, click.Command]:
    """Return the command and all those below it, by names such as "patches check"."""
    found = {name: command}
    if isinstance(command, click.Group):
        for word, subcommand in command.commands.items():
            if not subcommand.hidden:
                found.update(commands(subcommand, f"{name} {word}".strip()))
    return found


def flags_of(command: click.Command) -> set[str]:
    """Return the flags that the command's help lists."""
    options = [param for param in command.params if isinstance(param, click.Option)]
    return {flag for option in options if not option.hidden for flag in option.opts}


def fp8build_calls(page: Path) -> Iterator[tuple[str, set[str]]]:
    """Yield the command's name and the flags of each call of fp8build, without eb's flags."""
    for arguments in invocations(page, "fp8build"):
        name = ""
        for word in arguments.split():
            if word.startswith("-") or not isinstance(commands().get(name), click.Group):
                break
            name = f"{name} {word}".strip()
        yield name, set(FLAG.findall(arguments.split("-- ")[0]))


@each_page
def test_links_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        if anchor:
            assert anchor in anchors(file), file


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


@each_page
def test_make_targets_exist(page):
    rules = re.findall(r"(?m)^([a-z][a-z -]*):(?!=)", (ROOT / "Makefile").read_text())
    for arguments in invocations(page, "make"):
        words = re.sub(r"\w+=('[^']*'|\S*)", "", arguments).split()
        assert {word for word in words if not word.startswith("-")} <= set(" ".join(rules).split())


@each_page
def test_commands_and_their_flags_exist(page):
    for name, flags in fp8build_calls(page):
        assert name in commands()
        assert flags - {"--help"} <= flags_of(commands()[name]), name


def test_flags_in_the_table_of_options_exist():
    shown = {line.split()[0] for line in code_lines(COMMANDS_PAGE) if FLAG.match(line)}
    assert shown - {flag for command in commands().values() for flag in flags_of(command)} == set()


@pytest.mark.parametrize("name", commands(), ids=lambda name: name or "fp8build")
def test_each_command_and_its_flags_are_documented(name):
    """A flag counts if it is shown in a call of this command, or alone on an admins' page."""
    pages = list(ROOT.glob("docs/admins/**/*.md"))
    calls = [flags for page in pages for called, flags in fp8build_calls(page) if called == name]
    alone = {line.split()[0] for page in pages for line in code_lines(page) if FLAG.match(line)}
    assert calls or isinstance(commands()[name], click.Group)
    assert flags_of(commands()[name]) - alone.union(*calls) == set()


def test_the_files_that_the_architecture_page_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?:fp8build|extension|tests|ci)/[\w/.]+)`", text)
    assert paths
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []
