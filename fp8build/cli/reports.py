"""The commands that read a stored run, and those that talk to a forge."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from fp8build.cli.options import PATH, Function, Options, PassesOn, shared_options
from fp8build.pulls import post
from fp8build.pulls.bot import Bot
from fp8build.pulls.github import GITHUB, GitHubClient, PullRequestId, parse_repo
from fp8build.pulls.pull_run import PullRequestRun
from fp8build.report.compare import compare
from fp8build.report.html import to_html
from fp8build.report.junit import to_junit
from fp8build.report.markdown import to_markdown
from fp8build.report.terminal import print_table
from fp8build.results import EXIT_CODES, Results
from fp8build.run.collect import current_results
from fp8build.run.rundir import runs_folder
from fp8build.util import progress, scrub
from fp8build.util.errors import BadInput, Unavailable

_FORMATS: dict[str, Callable[[Results], Iterable[str]]] = {
    "md": lambda results: [to_markdown(results)],
    "json": Results.to_json,
    "junit": to_junit,
    "html": to_html,
}
_COMPARED = 200  # rows of a table


@dataclass
class Invocation:
    """What main() hands to every command."""

    token: str  # from GITHUB_TOKEN, which is removed so that no child process inherits it
    scope: contextlib.ExitStack  # ends after the last error message is printed


@dataclass
class ApiOptions:
    api_url: str
    token_file: Path | None
    site: str | None

    @classmethod
    def take(cls, given: dict[str, Any]) -> ApiOptions:
        return cls(given.pop("api_url"), given.pop("token_file"), given.pop("site"))

    def __post_init__(self) -> None:
        if self.site is not None and not re.fullmatch(
            r"[A-Za-z0-9](?:[\w.]|-(?!-)){0,39}", self.site
        ):
            message = (
                f"--site: {self.site!r} is not a name of up to 40 letters, digits, '_', '.', '-'."
            )
            raise BadInput(f"{message}\nWrite, for example: --site cluster-north")

    def as_arguments(self) -> list[str]:
        """Without them, the token would go to another forge, or the comment be another site's."""
        api_url = None if self.api_url == GITHUB else self.api_url
        given = {"--api-url": api_url, "--token-file": self.token_file, "--site": self.site}
        return [word for name, value in given.items() if value for word in (name, str(value))]

    def forge(self, *, to_write: bool) -> GitHubClient:
        invocation: Invocation = click.get_current_context().obj
        token = invocation.token
        if self.token_file:
            try:
                file = Path(os.path.expanduser(self.token_file))
                token = file.read_text(encoding="utf-8-sig").strip()
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", "it is not UTF-8")
                raise BadInput(
                    f"{self.token_file}: {cause}.\nName a file with the token."
                ) from None
        if (to_write and not token) or not re.fullmatch(r"[!-~]*", token):
            raise BadInput(
                "There is no token, or it is not one word.\nSet GITHUB_TOKEN or --token-file."
            )
        invocation.scope.enter_context(scrub.masking(token))
        return GitHubClient(self.api_url, token)


def forge_options(command: Function) -> Function:
    options = [
        click.option(
            "--api-url",
            metavar="URL",
            default=GITHUB,
            envvar="GITHUB_API_URL",
            help="The forge's API. Default: GitHub's.",
        ),
        click.option("--token-file", type=PATH, metavar="FILE", help="Default: $GITHUB_TOKEN."),
        click.option(
            "--site",
            metavar="NAME",
            envvar="FP8BUILD_SITE",
            help="Whose comment it is. Default: the token's user.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def posting_options(command: Function) -> Function:
    command = click.option("--dry-run", is_flag=True, help="Show what --pr would send.")(command)
    return click.option("--pr", metavar="OWNER/REPO#N", help="Report to it.")(
        forge_options(command)
    )


pr_matrix_option = click.option(
    "--pr-matrix", metavar="PATH", default="matrix.toml", help="The matrix inside the pull request."
)


class Posting:
    """Made before a run, so that a mistake in the options does not show after it."""

    def __init__(self, pr: str | None, dry_run: bool, options: ApiOptions) -> None:
        if dry_run and pr is None:
            raise click.UsageError("--dry-run needs --pr.")
        self.target = None if pr is None else PullRequestId.parse(pr)
        self._site, self._options = options.site, options
        self._forge = options.forge(to_write=True) if self.target and not dry_run else None

    def send(self, results: Results, folder: Path) -> int:
        """Returns the exit code."""
        code, site = EXIT_CODES[results.verdict], self._site or results.site
        if self.target and self._forge is None:
            click.echo(post.dry_run(results, self.target, site or "USER"), nl=False)
        elif self.target and self._forge:
            try:
                post.Reporter(self._forge, self.target, site or self._forge.login).post(results)
            except Unavailable as error:
                given = ["--pr", str(self.target), *self._options.as_arguments()]
                later = shlex.join(["fp8build", "report", str(folder), *given])
                progress.say(f"{error}\nThe run is kept. Post it later with: {later}", "red")
                return code or error.exit_code
        return code


def trial_of(
    options: Options, forge: GitHubClient, site: str | None, pr_matrix: str, eb_args: Sequence[str]
) -> PullRequestRun:
    chosen = options.pytorch, options.node, options.offline
    return PullRequestRun(
        forge,
        options.open_prefix(),
        options.matrix_path_if_any(),
        pr_matrix,
        *chosen,
        eb_args,
        site,
    )


def _stored(path: Path) -> Results:
    results = current_results(Path(os.path.expanduser(path)))
    results.scrub(scrub.Scrubber().text)
    return results


@click.command("report")
@click.argument("run_dir", type=PATH)
@click.option("--format", type=click.Choice(list(_FORMATS)), default="md", show_default=True)
@posting_options
@click.option("--matrix", hidden=True, expose_value=False)  # for scripts that give these to all
@click.option("--prefix", hidden=True, expose_value=False)
@click.option("--offline", is_flag=True, hidden=True, expose_value=False)
def report_command(run_dir: Path, format: str, pr: str | None, dry_run: bool, **given: Any) -> int:
    """Print a stored run, or post it with --pr, and exit as it did."""
    posting = Posting(pr, dry_run, ApiOptions.take(given))
    results = _stored(run_dir)
    for piece in () if posting.target else _FORMATS[format](results):
        click.echo(piece.encode(errors="backslashreplace"), nl=False)
    return posting.send(results, run_dir)


@click.command("compare")
@click.argument("run_a", type=PATH)
@click.argument("run_b", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print every change, for programs.")
def compare_command(run_a: Path, run_b: Path, as_json: bool) -> int:
    """Show what changed from RUN_A to RUN_B. Exit with 1 if anything got worse."""
    changes = compare(_stored(run_a), _stored(run_b))
    worse = sum(change.worse for change in changes)
    if as_json:
        click.echo(json.dumps([change._asdict() for change in changes]))
        return int(worse > 0)
    if changes:
        rows = [(*change[:4], "worse" * change.worse) for change in changes[:_COMPARED]]
        print_table(("Cell", "What", "Before", "After", ""), rows)
    cut = f" These are the first {_COMPARED}; --json has all." if len(changes) > _COMPARED else ""
    click.echo(f"{len(changes)} changes, {worse} for the worse.{cut}" if changes else "No change.")
    return int(worse > 0)


@click.command("bot", cls=PassesOn)
@click.option("--repo", required=True, metavar="OWNER/REPO")
@click.option(
    "--allow", required=True, multiple=True, metavar="USER", help="Who may ask; may be repeated."
)
@pr_matrix_option
@forge_options
@shared_options
def bot_command(
    repo: str, allow: Sequence[str], pr_matrix: str, eb_args: list[str], **given: Any
) -> int:
    """One pass, for cron: run what a /fp8-ci comment asks for, as you, and report."""
    access, repo = ApiOptions.take(given), parse_repo(repo)
    options, forge = Options(**given), access.forge(to_write=True)
    site = access.site or forge.login
    trial = trial_of(options, forge, site, pr_matrix, eb_args)
    own = hashlib.sha256(f"{forge.api} {repo.lower()} {site}".encode()).hexdigest()[:12]
    folder = (options.run_dir or runs_folder(trial.prefix)).absolute() / f"bot-{own}"
    users = [name.strip().removeprefix("@") for names in allow for name in names.split(",")]
    return Bot(trial, repo, users, folder, site).one_pass()
