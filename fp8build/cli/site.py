"""The commands that show and change what users have: status, history, rollback and their like."""

from __future__ import annotations

import contextlib
import datetime
import heapq
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Union

import click

from fp8build.cli.options import PATH, Options, option, shared_options
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.site_prefix import adopt_permissions
from fp8build.report import status as report
from fp8build.report.terminal import print_table
from fp8build.run.records import import_runs
from fp8build.store import publish, request, switch, tested
from fp8build.store.ledger import Ledger, Publication
from fp8build.store.prune import KEEP_DAYS, prune
from fp8build.store.rollback import Planner
from fp8build.store.status import status_of
from fp8build.store.tested import RunRecord
from fp8build.util import progress
from fp8build.util.errors import BadInput, Failed
from fp8build.util.files import is_writable, write_atomically
from fp8build.util.process import uninterrupted
from fp8build.util.records import now

Event = Union[RunRecord, Publication]
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_modules = click.argument("names", metavar="MODULE...", nargs=-1, required=True)
_undo = click.option("--undo", is_flag=True, help="Reverse the last one that took MODULE.")


def _with_history(options: Options) -> list[Prefix]:
    main = options.open_prefix()
    for prefix in (prefixes := options.prefixes(main)):
        import_runs(main, prefix)
    return prefixes


def _is_selected(options: Options, module: Module) -> bool:
    return module.name.lower() in map(str.lower, options.package) or not options.package


@click.command("status")
@shared_options
@_json
@option("--html", "FILE", "Write a page for the site's users.", type=PATH)
def status_command(as_json: bool, html: Path | None, **given: Any) -> None:
    """Show what module load gives today, and how it was tested."""
    options, date = Options(**given), now()
    prefixes = _with_history(options)
    own = {p: [m for m in status_of(p) if _is_selected(options, m.parts)] for p in prefixes}
    modules = [each for listed in own.values() for each in listed]
    if html:
        if html.is_dir():
            raise BadInput(f"{html} is a folder.\nName a file, such as {html / 'index.html'}.")
        runs = heapq.merge(*map(tested.runs, prefixes), key=lambda run: run.id, reverse=True)
        write_atomically(html.expanduser(), "".join(report.to_page(modules, runs, date)))
    if as_json:
        listed = [each.model_dump(mode="json") for each in modules]
        click.echo(json.dumps({"format": 1, "date": date, "modules": listed}, indent=1))
    for prefix in () if as_json or html else prefixes:
        click.echo(f"{prefix.module_path}, as of {date}")
        print_table(report.STATUS_COLUMNS, report.status_rows(own[prefix]))


def _events(prefixes: Sequence[Prefix], is_wanted: Callable[[Module], bool]) -> Iterator[Event]:
    """Yield the publications and runs, the newest first, with only the wanted modules in each."""
    streams: Iterable[Iterable[Event]] = (
        s for prefix in prefixes for s in (Ledger(prefix).newest_first(), tested.runs(prefix))
    )
    for event in heapq.merge(*streams, key=_time, reverse=True):
        if isinstance(event, RunRecord):
            event.cells = [cell for cell in event.cells if is_wanted(cell.module)]
            yield from [event] * bool(event.cells)
        else:
            event.changes = [change for change in event.changes if is_wanted(change.module)]
            yield from [event] * bool(event.changes)


def _time(event: Event) -> datetime.datetime:
    return datetime.datetime.fromisoformat(event.date)


@click.command("history")
@click.argument("name", metavar="[MODULE]", required=False)
@shared_options
@_json
@option("--limit", "N", "The newest N; 0 for all.", type=click.IntRange(0), default=50)
def history_command(name: str | None, as_json: bool, limit: int, **given: Any) -> None:
    """List runs and publications, the newest first."""
    options = Options(**given)

    def is_wanted(module: Module) -> bool:
        return _is_selected(options, module) and (name is None or module.is_called(name))

    events = list(
        itertools.islice(_events(_with_history(options), is_wanted), limit + 1 if limit else None)
    )
    if name and not events:
        raise BadInput(f"The history has nothing of {name}.\nfp8build status lists the modules.")
    shown = events[: limit or None]
    if as_json:
        listed = [{"action": "run", **event.model_dump(mode="json")} for event in shown]
        click.echo(json.dumps({"format": 1, "date": now(), "events": listed}, indent=1))
    else:
        print_table(report.HISTORY_COLUMNS, report.history_rows(shown))
    if len(shown) < len(events):
        progress.say("There are earlier ones. --limit 0 shows all.")


def _change(options: Options, action: request.Action, names: Sequence[str], undo: bool) -> None:
    """Plan in every prefix before any is changed."""
    if options.pytorch or options.package:
        raise click.UsageError("Name the modules themselves, without --pytorch or --package.")
    if undo and len(names) > 1:
        raise click.UsageError("--undo takes one module, and gives back all that went with it.")
    if action == "withdraw" and not undo and (bare := [n for n in names if "/" not in n]):
        raise BadInput(f"{bare[0]} names no version.\nfp8build status lists the modules.")
    planners = {}
    with contextlib.ExitStack() as locks:
        for prefix in (p for p in options.prefixes(options.open_prefix()) if p.state.exists()):
            if not is_writable(prefix.state):
                raise BadInput(f"{prefix.root}: cannot write there.\nAsk one of its admins.")
            adopt_permissions(prefix)
            locks.enter_context(switch.locked(prefix))
            planners[prefix] = Planner(prefix)
        if undo:
            plans = request.plan_undo(planners, action, names[0])
        else:
            plans = request.plan(planners, action, names)
        with uninterrupted():
            for prefix, publication in plans.items():
                publish.carry_out(prefix, publication)
    still = []
    for prefix, publication in plans.items():
        changed = {change.module.name for change in publication.changes}
        after = [each for each in status_of(prefix) if each.parts.name in changed]
        for change in publication.changes:
            click.echo(f"{change.module}: {report.describe(change, publication.action)}")
        print_table(report.STATUS_COLUMNS, report.status_rows(after))
        still += [each.module for each in after if each.rolled_back and each.default is True]
    if still and action == "rollback" and not undo:
        cause = f"The module tool still has {still[0]} as the default, by a setting of the site's."
        raise Failed(f"{cause}\nChange that modulerc file.")


@click.command("rollback")
@_modules
@shared_options
@_undo
def rollback_command(names: Sequence[str], undo: bool, **given: Any) -> None:
    """Give users the build or version before MODULE, with all that goes with it."""
    _change(Options(**given), "rollback", names, undo)


@click.command("withdraw")
@_modules
@shared_options
@_undo
def withdraw_command(names: Sequence[str], undo: bool, **given: Any) -> None:
    """Take MODULE away from users, without deleting it."""
    _change(Options(**given), "withdraw", names, undo)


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
        adopt_permissions(prefix)
        with prefix.locked():
            for build in prune(prefix, days, for_rollback=not everything):
                click.echo(f"removed: {build.record.root}")


COMMANDS = status_command, history_command, rollback_command, withdraw_command, prune_command
