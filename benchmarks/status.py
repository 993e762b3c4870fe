"""Measures `status` and `history` on a prefix with 200 modules and 2,000 runs of 20 cells.

The prefix is made up, with mock module files for what eb installs. The module tool is real.
"""

from __future__ import annotations

import datetime
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.site_prefix import open_prefix
from fp8build.host.tools import HostTools
from fp8build.results import Verdict, worst
from fp8build.store import tested
from fp8build.store.builds import BuildStore, Installation
from fp8build.store.ledger import Change, Ledger, Publication
from fp8build.store.tested import CellRecord, LastTest, RunRecord
from fp8build.testing.cell import processor
from fp8build.util.files import write_atomically
from fp8build.util.records import fingerprint, write_record

RELEASES = ("1.13.1", "2.1.2", "2.7.1", "2.9.1", "2.14.1")
NODES = {"a100": "NVIDIA A100-SXM4-80GB", "h100": "NVIDIA H100 80GB HBM3"}
VERDICTS: list[Verdict] = ["passed", "failed", "incomplete"]


def install(prefix: Prefix, module: Module, below: list[Installation]) -> Installation:
    build = BuildStore(prefix).begin(module, below)
    loads = "".join(f'depends_on("{each.module}")\n' for each in below)
    for file in (build.file, prefix.module_file(module)):
        write_atomically(file, f'local root = "{build.record.root}"\n{loads}')
    build.file.unlink()
    build.file.symlink_to(prefix.module_file(module))
    build.record.finished, build.record.revision = (
        True,
        fingerprint(module.version + module.name)[:40],
    )
    build.save()
    assert build.installation
    return build.installation


def make_site(prefix: Prefix, versions: int, runs: int) -> None:
    """Two packages for five releases on two nodes. Every run publishes."""
    tools = HostTools(open_prefix(None))
    record = prefix.state / f"host/{tools.module_tool.module.stem}.json"
    write_record(record, tools.require(tools.module_tool))
    chance = random.Random(0)
    torches = [install(prefix, Module("PyTorch", release, "-whl"), []) for release in RELEASES]
    stacks: list[list[Installation]] = []
    for number in range(runs):
        if number % (runs // versions) == 0:
            version, stacks = f"1.{number * versions // runs}", []
            for torch in torches:
                below, suffix = [torch], f"-PyTorch-{torch.module.full_version}"
                for name in ("labops", "labmodels"):
                    below = [*below, install(prefix, Module(name, version, suffix), below)]
                    stacks.append(below)
        time = datetime.datetime.now().astimezone() - datetime.timedelta(days=runs - number)
        id, date, tests = f"{time:%Y%m%d-%H%M%S}-0000", time.isoformat(timespec="seconds"), []
        for stack in stacks:
            for node, gpu in NODES.items():
                (verdict,) = chance.choices(VERDICTS, [30, 2, 2])
                counts = {"passed": "412 passed", "failed": "409 passed, 3 failed"}
                cell = CellRecord(
                    module=stack[-1].module,
                    node=node,
                    verdict=verdict,
                    tests=counts.get(verdict, "96 passed, 316 not-run"),
                    gpu=gpu,
                    driver="580.65.06",
                    ratios={
                        name: chance.gauss(1 + number / runs, 0.05) for name in ("cast", "linear")
                    },
                )
                tests.append(LastTest(run=id, date=date, host="n1", cell=cell, installations=stack))
        cells, verdict = [test.cell for test in tests], worst(test.cell.verdict for test in tests)
        run = RunRecord(id=id, date=date, folder=prefix.root, verdict=verdict, cells=cells)
        tested.record(prefix, run, tests if (number + 1) % (runs // versions) == 0 else ())
        changes = [Change(module=stack[-1].module, after=stack[-1]) for stack in stacks]
        published = Publication(action="publish", changes=changes, date=date)
        write_record(Ledger(prefix).prepare(published), published)


def main() -> None:
    print(f"{processor()}\n\n| Command | Seconds, best of 3 |\n|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        make_site(Prefix.at(Path(folder)), versions=20, runs=2000)
        for command in ("status", "status --json", "status --html page.html", "history"):
            arguments, times = [*command.split(), "--prefix", folder], []
            for _ in range(3):
                start = time.perf_counter()
                call = [sys.executable, "-m", "fp8build", *arguments]
                subprocess.run(call, cwd=folder, check=True, capture_output=True)
                times.append(time.perf_counter() - start)
            print(f"| {command} | {min(times):.1f} |")


if __name__ == "__main__":
    main()
