"""PyTorch's source from the Debian mirror that this host uses. It needs no root."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.files import is_writable
from fp8build.util.process import capture, stderr_tail

SUITES = {"1.13.1": "bookworm", "2.6.0": "trixie"}
_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"


def run_apt(kind: str, suite: str, arguments: Sequence[str], scratch: Path) -> None:
    """Run apt-get in `scratch` for any suite, with signatures checked."""
    query = ["apt-get", "indextargets", "--no-release-info", "--format=$(RELEASE) $(REPO_URI)"]
    listed = [line.split() for line in capture(query).stdout.splitlines()]
    mirror = next((row[1] for row in listed if row and row[0] in SUITES.values()), None)
    if mirror is None:
        raise Unavailable("this host uses no mirror of Debian")
    (scratch / "lists" / "partial").mkdir(parents=True)
    (scratch / "sources.list").write_text(f"{kind} [signed-by={_KEYS}] {mirror} {suite}\n")
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::Cache": scratch,
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    for step in (["update"], arguments):
        result = capture([*apt, *step], env=os.environ, timeout=1800, cwd=scratch)
    if result.returncode:
        raise Unavailable(f"Debian's mirror gave none ({stderr_tail(result, 1)})")


def fetch(release: str, folder: Path) -> Path:
    """Download the release's archive into `folder`."""
    if not is_writable(folder):
        raise Unavailable(f"{folder} is read-only")
    folder.mkdir(parents=True, exist_ok=True)
    progress.say(f"Downloading Debian's source of PyTorch {release}")
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial") as name:
        arguments = ["source", "--download-only", "--tar-only", "pytorch"]
        run_apt("deb-src", f"{SUITES[release]} main", arguments, Path(name))
        for archive in Path(name).glob(f"pytorch_{release}*.orig.tar.*"):
            return archive.replace(folder / archive.name)
    raise Unavailable(f"Debian's mirror has no {release}")
