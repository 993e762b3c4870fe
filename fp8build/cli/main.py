"""The top-level commands, and the program's entry point."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import click

from fp8build.build import committed, export, hooks
from fp8build.cli import reports, shell, site
from fp8build.cli.init import write_matrix
from fp8build.cli.options import PATH, EbCommand, Options, shared_options
from fp8build.cli.patches import patches_group
from fp8build.host import easybuild
from fp8build.host.requirements import module_tool
from fp8build.host.tools import HostTools
from fp8build.jobs.job import JobDir
from fp8build.matrix import exclusions
from fp8build.matrix.cells import Cell
from fp8build.matrix.load import load_matrix
from fp8build.patches.catalog import load_catalog
from fp8build.pulls.github import PullRequestId
from fp8build.report.terminal import print_results, print_table
from fp8build.results import EXIT_CODES, worst
from fp8build.run import doctor, pipeline
from fp8build.run.job import run_job
from fp8build.run.plan import Plan
from fp8build.run.rundir import RunDir
from fp8build.util import progress
from fp8build.util.errors import Error, Unavailable
from fp8build.util.files import write_atomically
from fp8build.util.process import ignore_signal
from fp8build.util.scrub import masking

_INTERRUPTED = 130
_rerun = click.option("--rerun-failed", "rerun", is_flag=True, help="Repeat what did not pass.")
_bench = click.option("--bench", is_flag=True, help="Add the package's benchmark to each cell.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fp8build", prog_name="fp8build")
def cli() -> None:
    """Build a PyTorch extension for many PyTorch releases with EasyBuild, and test it.

    Exit codes: 0 all passed; 1 something failed; 2 bad input; 3 something did not run.
    """


@cli.command("run", cls=EbCommand)
@shared_options
@_rerun
@_bench
@click.option("--from-pr", metavar="OWNER/REPO#N", help="Test this pull request on your nodes.")
@reports.pr_matrix_option
@reports.posting_options
def run_command(
    eb_args: list[str],
    rerun: bool,
    bench: bool,
    from_pr: str | None,
    pr_matrix: str,
    pr: str | None,
    dry_run: bool,
    **given: Any,
) -> int:
    """Check, fetch, build, test, publish and report. eb gets what follows "--"."""
    access = reports.ApiOptions.take(given)
    posting, options = reports.Posting(pr, dry_run, access), Options(**given)
    if from_pr is None:
        matrix, cells, tools, run_dir = options.open_run(rerun=rerun)
        pipeline.check(plan := Plan("run", tools, matrix, cells, eb_args, access.site, bench))
        results = pipeline.execute(plan, run_dir, rerun=rerun)
    else:
        target, client = PullRequestId.parse(from_pr), access.client(to_write=False)
        runner = reports.pull_request_run(options, client, access.site, pr_matrix, eb_args)
        options.set_aside_a_finished_run(rerun=rerun)
        run_dir = RunDir(options.run_dir, runner.prefix)
        results = runner.run(target, client.pull(target), run_dir, rerun=rerun, bench=bench)
    code = posting.send(results, run_dir.path)  # first, since there may be no terminal any more
    print_results(results)
    return code


@cli.command("list")
@shared_options
def list_command(**given: Any) -> None:
    """List the cells and their modules."""
    options = Options(**given)
    _print_cells(load_matrix(options.matrix).select(options.pytorch, options.node, options.package))


@cli.command("init")
@shared_options
def init_command(**given: Any) -> None:
    """Write a first matrix from the site's PyTorch modules and GPU nodes."""
    options = Options(**given)
    _print_cells(write_matrix(options.matrix, options.open_prefix(), options.pytorch).cells)
    progress.say(f"Wrote {options.matrix}. Check it, and start with: fp8build run")


def _print_cells(cells: Sequence[Cell]) -> None:
    rows = []
    for cell in cells:
        gpu, module = cell.node.capability or "-", cell.target.module
        rows.append((str(cell.id), cell.entry.python or "-", str(gpu), str(module)))
    print_table(("Cell", "Python", "GPU", "Module"), rows)


@cli.command("doctor")
@shared_options
def doctor_command(**given: Any) -> int:
    """Check the matrix and this host for problems, without building."""
    findings = doctor.examine(*Options(**given).open())
    for finding in findings:
        text = finding.text.replace("\n", "\n" + " " * 9)
        click.echo(f"{finding.level:9}{text}", err=finding.level == "error")
    return doctor.exit_code(findings)


@cli.command("recipes")
@shared_options
@click.option("--check", is_flag=True, help="Write nothing, and fail if a file would change.")
@click.option("--export", "folder", type=PATH, metavar="DIR", help="Write there, for upstream.")
@click.option("--easystack", type=PATH, metavar="FILE", help="Also list them there, for eb.")
def recipes_command(check: bool, folder: Path | None, easystack: Path | None, **given: Any) -> int:
    """Write easyconfigs/ and locks/ beside the matrix, for all of its entries."""
    if sum(map(bool, (check, folder, easystack))) > 1:
        raise click.UsageError("Give only one of --check, --export and --easystack.")
    options = Options(**given)
    matrix, _, tools = replace(options, pytorch=(), node=(), package=()).open()
    chosen = export.select(matrix, tools.prefix, options.pytorch, options.node, options.package)
    if folder:
        for path in export.for_upstream(matrix, chosen, tools, folder.expanduser()):
            click.echo(f"wrote: {os.path.relpath(path)}")
        return 0
    stack_file = easystack and easystack.expanduser()
    listing = export.easystack(matrix, chosen, stack_file) if stack_file else ""
    changes = committed.check(matrix, tools.prefix) if check else committed.update(matrix, tools)
    if stack_file:
        write_atomically(stack_file, listing)
        changes[stack_file] = "wrote"
    for path, change in changes.items():
        click.echo(f"{change}: {os.path.relpath(path)}")
    lacking = committed.lacking_patches(matrix, generated=bool(check and changes))
    for text in lacking:
        click.echo(text)
    if check and changes:
        raise Error("The recipes are out of date.\nRun fp8build recipes.")
    if lacking:
        raise Error("A recipe lacks a patch.\nAdd it, or name its equal under same_as.")
    progress.say("The recipes are up to date.")
    return 0


@cli.command("fetch")
@shared_options
def fetch_command(**given: Any) -> int:
    """Gather sources and host tools, so that a build needs no network."""
    matrix, cells, tools = Options(**given).open()
    errors = pipeline.fetch(matrix, cells, tools)
    return min((error.exit_code for error in errors), default=0)


@cli.command("build", cls=EbCommand)
@shared_options
@click.option("--force", is_flag=True, help="Publish a build that has failed or was taken back.")
def build_command(eb_args: list[str], force: bool, **given: Any) -> int:
    """Build the modules that are missing or out of date. eb gets what follows "--"."""
    options = Options(**given)
    matrix, cells, tools = options.open()
    run_dir = RunDir(options.run_dir, tools.prefix)
    builds = pipeline.build(matrix, cells, tools, run_dir, eb_args, force=force)
    rows = []
    for module, build in builds:
        code = "not compiled" if build.prebuilt else " ".join(build.architectures)
        rows.append((str(module), build.status, code))
    print_table(("Module", "Build", "GPU code"), rows)
    return EXIT_CODES[worst(build.verdict for _, build in builds)]


@cli.command("test")
@shared_options
@_rerun
@_bench
def test_command(rerun: bool, bench: bool, **given: Any) -> int:
    """Run the package's tests in the published modules."""
    matrix, cells, tools, run_dir = Options(**given).open_run(rerun=rerun)
    pipeline.check(plan := Plan("test", tools, matrix, cells, bench=bench))
    results = pipeline.execute(plan, run_dir, rerun=rerun)
    print_results(results)
    return EXIT_CODES[results.verdict]


@cli.command("env")
@shared_options
@click.option("--eb", is_flag=True, help="For stock eb, rather than for module load.")
def env_command(eb: bool, **given: Any) -> None:
    """Print bash lines that make the modules loadable: eval "$(fp8build env)"."""
    options = Options(**given)
    prefix = options.open_prefix()
    if options.node:
        prefix = options.open()[1][0].node.prefix_in(prefix)
    tool = HostTools(prefix).require(module_tool(prefix.naming))
    recipes = [options.folder / "easyconfigs"]
    lines = shell.for_stock_eb(prefix, tool, recipes) if eb else shell.for_modules(prefix, tool)
    click.echo("\n".join(lines))


@cli.command("hooks")
@shared_options
@click.option("--output", type=PATH, metavar="DIR", help="Default: a folder under the prefix.")
@click.option("--site-hooks", type=PATH, metavar="FILE", help="Hooks to keep. Default: the site's.")
def hooks_command(output: Path | None, site_hooks: Path | None, **given: Any) -> None:
    """Write hooks for source builds of PyTorch: eb --hooks "$(fp8build hooks)"."""
    options = Options(**given)
    theirs = site_hooks or easybuild.site_config().get("hooks")
    folder = output or options.open_prefix().state / "hooks"
    excluded = exclusions.for_source_builds(options.matrix_if_any())
    catalog = load_catalog(options.folder)
    click.echo(hooks.write(folder, catalog, Path(theirs) if theirs else None, excluded))


@cli.group("exclusions")
def exclusions_group() -> None:
    """Maintain the matrix's test exclusions."""


@exclusions_group.command("audit")
@shared_options
def audit_command(**given: Any) -> int:
    """Run the excluded tests, and name the exclusions that are no longer needed."""
    matrix, cells, tools, run_dir = Options(**given).open_run()
    cells = exclusions.cells_to_audit(matrix, cells)
    results = pipeline.execute(Plan("audit", tools, matrix, cells), run_dir).cells if cells else []
    audited = exclusions.audit(matrix, cells, results)
    rows = [(a.exclusion.tests, exclusions.where(a.exclusion), a.verdict, a.why) for a in audited]
    print_table(("Tests", "Where", "Verdict", "Why"), rows)
    return exclusions.audit_exit_code(audited)


@cli.command("job", hidden=True)
@click.argument("folder", type=PATH)
def job_command(folder: Path) -> None:
    """Do the work of the job in FOLDER. Its script calls this."""
    run_job(JobDir(folder))


for _command in (patches_group, *reports.COMMANDS, *site.COMMANDS):
    cli.add_command(_command)


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        ignored = signal.getsignal(number) is signal.SIG_IGN  # as under nohup
        signal.signal(number, ignore_signal if ignored else signal.default_int_handler)
    token = os.environ.pop("GITHUB_TOKEN", "").strip()
    with masking(token), contextlib.ExitStack() as scope:
        try:
            invocation = reports.Invocation(token, scope)
            code = cli.main(prog_name="fp8build", standalone_mode=False, obj=invocation)
        except click.ClickException as error:
            error.show()
            code = error.exit_code
        except (click.Abort, KeyboardInterrupt):
            progress.say("Interrupted.", "red")
            code = _INTERRUPTED
        except Error as error:
            progress.say(str(error), "red")
            code = error.exit_code
        except OSError as error:  # such as a full disk, which says nothing of the package
            cause = f"{error.filename}: {error.strerror}." if error.filename else str(error)
            progress.say(cause, "red")
            code = Unavailable.exit_code
    sys.exit(code or 0)
