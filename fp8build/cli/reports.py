"""The commands that read a stored run, and those that talk to GitHub or Gitea."""

from __future__ import annotations

import contextlib
import functools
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

from fp8build.cli.options import PATH, EbCommand, Function, Options, option, shared_options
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
from fp8build.run.rundir import current_results, runs_folder
from fp8build.util import progress, scrub
from fp8build.util.errors import BadInput, Unavailable

_FORMATS: dict[str, Callable[[Results], Iterable[str]]] = {
    "md": lambda results: [to_markdown(results)],
    "json": Results.to_json,
    "junit": to_junit,
    "html": to_html,
}
_COMPARED = 200  # rows of a table
_SITE_NAME = re.compile(r"[A-Za-z0-9](?:[\w.]|-(?!-)){0,39}")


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
        if self.site is not None and not _SITE_NAME.fullmatch(self.site):
            cause = f"{self.site!r} is not a name of up to 40 letters, digits, '_', '.', '-'."
            raise BadInput(f"--site: {cause}\nWrite, for example: --site cluster-north")

    def as_arguments(self) -> list[str]:
        """Return the options again, so that a later command posts to the same server and site."""
        api_url = None if self.api_url == GITHUB else self.api_url
        given = {"--api-url": api_url, "--token-file": self.token_file, "--site": self.site}
        return [word for name, value in given.items() if value for word in (name, str(value))]

    def client(self, *, to_write: bool) -> GitHubClient:
        read = functools.partial(self._token, click.get_current_context().obj, required=to_write)
        return GitHubClient(self.api_url, read(), renew=read)

    def _token(self, invocation: Invocation, *, required: bool) -> str:
        token = invocation.token
        if self.token_file:
            try:
                file = Path(os.path.expanduser(self.token_file))
                token = file.read_text(encoding="utf-8-sig").strip()
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", "it is not UTF-8")
                advice = "Name a file with the token."
                raise BadInput(f"{self.token_file}: {cause}.\n{advice}") from None
        if (required and not token) or not re.fullmatch(r"[!-~]*", token):
            advice = "Set GITHUB_TOKEN or --token-file."
            raise BadInput(f"There is no token, or it is not one word.\n{advice}")
        invocation.scope.enter_context(scrub.masking(token))
        return token


def api_options(command: Function) -> Function:
    api_help = "The API of GitHub Enterprise or Gitea. Default: GitHub's."
    site_help = "The site that reports. Default: the token's user."
    command = option("--site", "NAME", site_help, envvar="FP8BUILD_SITE")(command)
    command = option("--token-file", "FILE", "Default: $GITHUB_TOKEN.", type=PATH)(command)
    return option("--api-url", "URL", api_help, default=GITHUB, envvar="GITHUB_API_URL")(command)


def posting_options(command: Function) -> Function:
    command = click.option("--dry-run", is_flag=True, help="Show what --pr would send.")(command)
    return option("--pr", "OWNER/REPO#N", "Report to this pull request.")(api_options(command))


pr_matrix_option = option("--pr-matrix", "PATH", "The matrix in the PR.", default="matrix.toml")


class Posting:
    """Posts results. It is made before a run, so that wrong options are reported at once."""

    def __init__(self, pr: str | None, dry_run: bool, options: ApiOptions) -> None:
        if dry_run and pr is None:
            raise click.UsageError("--dry-run needs --pr.")
        self.target = None if pr is None else PullRequestId.parse(pr)
        self._site, self._options = options.site, options
        self._client = options.client(to_write=True) if self.target and not dry_run else None

    def send(self, results: Results, folder: Path) -> int:
        """Post the results or print a dry run, and return the exit code."""
        code, site = EXIT_CODES[results.verdict], self._site or results.site
        if self.target and self._client is None:
            click.echo(post.dry_run(results, self.target, site or "USER"), nl=False)
        elif self.target and self._client:
            try:
                site = site or self._client.default_site
                post.Reporter(self._client, self.target, site).post(results)
            except Unavailable as error:
                given = ["--pr", str(self.target), *self._options.as_arguments()]
                later = shlex.join(["fp8build", "report", str(folder), *given])
                progress.say(f"{error}\nThe run is kept. Post it later with: {later}", "red")
                return code or error.exit_code
        return code


def pull_request_run(
    options: Options, client: GitHubClient, site: str | None, pr_matrix: str, eb_args: Sequence[str]
) -> PullRequestRun:
    prefix, site_matrix = options.open_prefix(), options.matrix_path_if_any()
    chosen = options.pytorch, options.node, options.package, options.offline
    return PullRequestRun(client, prefix, site_matrix, pr_matrix, *chosen, eb_args, site)


def _stored(path: Path) -> Results:
    results = current_results(Path(os.path.expanduser(path)))
    results.scrub(scrub.Scrubber().text)
    return results


@click.command("report")
@click.argument("run_dir", type=PATH)
@click.option("--format", type=click.Choice(list(_FORMATS)), default="md", show_default=True)
@posting_options
@click.option("--matrix", hidden=True, expose_value=False)  # ignored, for scripts that pass it
@click.option("--prefix", hidden=True, expose_value=False)
@click.option("--offline", is_flag=True, hidden=True, expose_value=False)
def report_command(run_dir: Path, format: str, pr: str | None, dry_run: bool, **given: Any) -> int:
    """Print a stored run, or post it with --pr, and exit with its code."""
    posting = Posting(pr, dry_run, ApiOptions.take(given))
    results = _stored(run_dir)
    for piece in () if posting.target else _FORMATS[format](results):
        click.echo(piece.encode(errors="backslashreplace"), nl=False)
    return posting.send(results, run_dir)


@click.command("compare")
@click.argument("run_a", type=PATH)
@click.argument("run_b", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print every change as JSON.")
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


@click.command("bot", cls=EbCommand)
@click.option("--repo", required=True, metavar="OWNER/REPO")
@option("--allow", "USER", "Who may ask; may be repeated.", required=True, multiple=True)
@pr_matrix_option
@api_options
@shared_options
def bot_command(
    repo: str, allow: Sequence[str], pr_matrix: str, eb_args: list[str], **given: Any
) -> int:
    """Run and report what /fp8-ci comments ask for. Makes one pass, for cron."""
    access, repo = ApiOptions.take(given), parse_repo(repo)
    options, client = Options(**given), access.client(to_write=True)
    runs = (options.run_dir or runs_folder(options.open_prefix())).absolute()
    client.connection.leave_rate_limits_to_next_call(runs)
    site = access.site or client.default_site
    runner = pull_request_run(options, client, site, pr_matrix, eb_args)
    own = hashlib.sha256(f"{client.api} {repo.lower()} {site}".encode()).hexdigest()[:12]
    users = [name.strip().removeprefix("@") for names in allow for name in names.split(",")]
    return Bot(runner, repo, users, runs / f"bot-{own}", site).one_pass()


COMMANDS = report_command, compare_command, bot_command
