"""The report as a comment on a pull request. Only what this module writes is posted.

Text from a user or a test is quoted as code, so that it cannot add markup or mention anybody.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from fp8build.report import summary
from fp8build.report.markdown import code, fenced
from fp8build.results import FAILING, CaseResult, CellResult, Results

_SIGNS = {"passed": "✅", "failed": "❌", "incomplete": "⚠️"}
_LINES, _WIDTH = 8, 200  # of one failure's message
# A path may follow a compiler's flag, a colon, or an escaped line break.
_PATH = re.compile(
    r"(?P<before>(?<![\w./~-])(?:--?[A-Za-z][\w-]{0,30})?|(?<=\w-)|\\[nt])(?:~\w*|\.\.)?"
    r"(?:/+[^\s/'\":,()]+)+(?P<name>/[^\s/'\":,()]+)"
)
_URL = re.compile(r"((?<!\w)(?!file)\w+://[^\s/]\S*)")  # one that names a host
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


def to_comment(results: Results, site: str, head: str | None, limit: int) -> str:
    """Return the comment for a pull request at commit `head`, in at most `limit` bytes."""
    writer = _Writer(results)
    passed = sum(cell.verdict == "passed" for cell in results.cells)
    title = f"{_SIGNS[results.verdict]} {results.verdict.capitalize()} at {code(site)}"
    start = [f"### {title}: {passed} of {len(results.cells)} cells passed", writer.subject(head)]
    end = f"To repeat it:\n\n{fenced(writer.repeat_command()[:1000])}"
    sections = [  # each with its share of the room that is left
        ("rows of the grid", 0.3, writer.grid()),
        ("remarks", 0.1, ("", [f"- {writer.remark(text)}" for text in summary.remarks(results)])),
        ("rows on hardware", 0.1, writer.hardware()),
        ("exclusions", 0.2, writer.exclusions()),
        ("problems of cells", 0.3, ("#### Problems\n", writer.problems())),
        ("failing tests", 1.0, ("#### Failing tests\n", writer.failures())),
        ("ratios", 1.0, writer.ratios()),
    ]
    room, parts = limit - _size("".join([*start, end])) - 100 * len(sections), start
    for what, share, (heading, items) in sections:
        parts.append(text := _truncated(heading, items, int(room * share), what))
        room -= _size(text)
    text = "\n\n".join(filter(None, [*parts, end])) + "\n"
    return text.encode(errors="replace").decode()


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _truncated(heading: str, items: Iterable[str], room: int, what: str) -> str:
    taken, cut = [], 0
    room -= _size(heading)
    for item in items:
        room -= 0 if cut else _size(item) + 1
        if room < 0:
            cut += 1
        else:
            taken.append(item)
    note = [f"\n*Cut to fit: {cut} more {what}.*"] if cut else []
    return "\n".join([*([heading] if taken and heading else []), *taken, *note])


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> tuple[str, list[str]]:
    def line(row: Sequence[str]) -> str:
        return "| " + " | ".join(re.sub(r"\\*\|", r"\\|", value) for value in row) + " |"

    return f"{line(columns)}\n{'|---' * len(columns)}|", list(map(line, rows))


class _Writer:
    def __init__(self, results: Results) -> None:
        self._results = results
        hosts = {part for c in results.cells if c.host for part in (c.host, c.host.split(".")[0])}
        nodes = {cell.id.node for cell in results.cells}
        hosts = {host for host in hosts - nodes if len(host) > 3}
        self._hosts = re.compile("|".join(map(re.escape, sorted(hosts, reverse=True))) or "$^")

    def _redacted(self, text: str) -> str:
        """Remove the site's folders and host names."""
        parts = _URL.split(_COLOUR.sub("", text))
        parts[::2] = (_PATH.sub(r"\g<before>…\g<name>", part) for part in parts[::2])
        return self._hosts.sub("(host)", "".join(parts)).replace("\0", "")

    def _code(self, text: str) -> str:
        return code(self._redacted(text[: 2 * _WIDTH])[:_WIDTH]) if text.strip() else ""

    def _block(self, text: str) -> str:
        lines = self._redacted(text).strip().splitlines()
        # pytest marks the lines that say what went wrong.
        relevant = [line for line in lines[:-1] if line.startswith("E ")] or lines
        shown = [line[:_WIDTH] for line in relevant[:_LINES]]
        return fenced("\n".join([*shown, *(["…"] if len(shown) < len(lines) else [])]))

    def remark(self, text: str) -> str:
        plain = re.fullmatch(r"[A-Za-z0-9 ,;:]+\.", text) and not re.search(r"\w{20}|:\S", text)
        return text if plain else self._code(text)

    def subject(self, head: str | None) -> str:
        results = self._results
        commit = code(results.commit[:12]) if results.commit else "a commit that is not known"
        text = f"{self._code(results.package or 'The package')} at {commit}"
        text += ", **with uncommitted changes**" * results.dirty
        if head and results.commit and results.commit != head:
            text += f". **This is not the pull request's head**, which is {code(head[:12])}"
        return text + (f". Started {self._code(results.started)}." if results.started else ".")

    def grid(self) -> tuple[str, list[str]]:
        nodes, rows = summary.grid(self._results)

        def box(cell: CellResult | None) -> str:
            return f"{_SIGNS[cell.verdict]} {cell.verdict}: {summary.tally(cell)}" if cell else ""

        table = ([self._code(entry), *map(box, cells)] for entry, cells in rows.items())
        return _table([summary.row_title(self._results), *map(self._code, nodes)], table)

    def hardware(self) -> tuple[str, list[str]]:
        rows = (list(map(self._code, row)) for row in summary.hardware_rows(self._results))
        return _table(summary.HARDWARE_COLUMNS, rows)

    def exclusions(self) -> tuple[str, list[str]]:
        rows = map(summary.exclusion_row, self._results.exclusions)
        quoted = ([*map(self._code, row[:-1]), row[-1]] for row in rows)
        return _table(summary.EXCLUSION_COLUMNS, quoted)

    def ratios(self) -> tuple[str, list[str]]:
        (title, *cells), rows = summary.ratio_table(self._results)
        named = ([self._code(name), *numbers] for name, *numbers in rows)
        return _table([title, *map(self._code, cells)], named)

    def problems(self) -> Iterator[str]:
        differing = self._results.differing_digests()
        for cell in self._results.cells:
            reasons = cell.problems(differing)
            yield from (f"{self._code(str(cell.id))}\n{self._block(text)}" for text in reasons)

    def failures(self) -> Iterator[str]:
        """Yield each failing test once, however many cells it fails in."""
        by_id: dict[str, list[tuple[str, CaseResult]]] = {}
        for cell in self._results.cells:
            for test in cell.tests:
                if test.outcome in FAILING:
                    by_id.setdefault(test.id, []).append((str(cell.id), test))
        for number, (id, cases) in enumerate(by_id.items()):
            cell_id, test = cases[0]
            more = f" and {len(cases) - 1} more cells" if len(cases) > 1 else ""
            line = f"{self._code(id)}: {test.outcome} in {self._code(cell_id)}{more}"
            yield f"{line}\n{self._block(test.message or '')}" if number < 30 else f"- {line}"

    def repeat_command(self) -> str:
        results = self._results
        options = ""
        if results.left_out and results.cells:
            entries = dict.fromkeys(f" --pytorch {cell.id.entry}" for cell in results.cells)
            nodes = dict.fromkeys(f" --node {cell.id.node or '-'}" for cell in results.cells)
            packages = (f" --package {c.id.package}" for c in results.cells if c.id.package)
            options = "".join([*dict.fromkeys(packages), *entries, *nodes])
        options += " --bench" * any(cell.bench for cell in results.cells)
        if results.pull:
            return f"fp8build run --from-pr '{results.pull}'{options}"
        checkout = f"git checkout {results.commit}\n" if results.commit else ""
        return f"{checkout}fp8build run{options}"
