"""A source at an address: a git repository or an archive. Its lock pins what is there."""

from __future__ import annotations

import contextlib
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from packaging.version import InvalidVersion, Version

from fp8build.sources.archive import read_archive
from fp8build.sources.locks import SourceLock
from fp8build.sources.metadata import Metadata
from fp8build.sources.package import Origin, PackageSource, SourceError, SourceRequest, SourceTar
from fp8build.util.errors import BadInput, Failed
from fp8build.util.files import sha256
from fp8build.util.secrets import credentials_in, is_opaque

_SECRET_NAME = re.compile(r"token|key|pw|pass|auth|secret|sig|x-amz-|x-goog-", re.IGNORECASE)
_REVISION_NAME = re.compile(r"sha|ref|at|commit|rev|id", re.IGNORECASE)


@dataclass(frozen=True)
class Address:
    """A URL, with its login kept apart so that only a download gets that."""

    public: str
    private: str = field(repr=False)
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    secrets: frozenset[str] = field(default=frozenset(), repr=False)

    @classmethod
    def parse(cls, text: str) -> Address:
        parts = _split(text)
        login, _, host = parts.netloc.rpartition("@")
        user, _, password = login.partition(":")
        if parts.scheme == "ssh" and user:  # the account, as in git@host
            host, user = f"{user}@{host}", ""
        items = parts.query.split("&")
        hidden = [item for item in items if _is_secret(*item.partition("=")[::2])]
        query = "&".join(item for item in items if item not in hidden)
        public = f"{parts.scheme}://{host}{parts.path}" + f"?{query}" * bool(query)
        values = [password or user, *(item.partition("=")[2] for item in hidden)]
        secrets = frozenset(s for value in values for s in (value, unquote(value)) if len(s) >= 4)
        return cls(public, text.partition("#")[0], unquote(user), unquote(password), secrets)


def _split(text: str) -> SplitResult:
    """Split a URL. The error does not quote it, since a password may be why it does not parse."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        has_host = parts.hostname or parts.scheme == "file"
        if has_host and parts.port != 0 and "@" not in parts.query + parts.fragment:
            return parts
    raise no_address()


def no_address() -> SourceError:
    advice = "Correct it. In a password, write / as %2F, ? as %3F and # as %23."
    return SourceError(f"it is not an address.\n{advice}", "source")


def _is_secret(name: str, value: str) -> bool:
    is_random = is_opaque("QUERY", value or name) and not _REVISION_NAME.fullmatch(name)
    return bool(_SECRET_NAME.search(name) or is_random or credentials_in({name: value}))


def pin(origin: Origin, stem: str, folder: Path) -> SourceLock:
    """Download the source as it is now into `folder`, and return its lock."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial") as scratch:
        archive, keys = origin.download(Path(scratch), None)
        metadata, checksum = _metadata(origin, archive), sha256(archive)
        # Another source of the same version must not be taken for this one.
        filename = f"{stem}-{keys.get('commit', checksum)[:12]}{''.join(archive.suffixes)}"
        archive.replace(folder / filename)
    return SourceLock(
        format=1,
        source=str(origin),
        filename=filename,
        sha256=checksum,
        project=metadata.name,
        version_variables=tuple(metadata.version_variables),
        takes_data_from_git=metadata.takes_data_from_git,
        **keys,
    )


def _metadata(origin: Origin, archive: Path) -> Metadata:
    try:
        files = read_archive(archive)
        if "setup.py" in files or "pyproject.toml" in files:
            return Metadata(files)
        cause = "it has no setup.py or pyproject.toml.\nName the top of a Python project."
    except (BadInput, SourceError) as error:
        cause = str(error).replace(str(archive), "it")
    raise Failed(f"{origin}: {cause}")


def provide(origin: Origin, lock: SourceLock, folder: Path) -> Path:
    """Return the locked archive, downloading it into `folder` if needed."""
    if not (path := folder / lock.filename).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial") as scratch:
            archive, _ = origin.download(Path(scratch), lock)
            if sha256(archive) != lock.sha256:
                cause = f"{origin} does not give the checksum in its lock, {lock.sha256}."
                raise Failed(f"{cause}\nFind out why. To take it as it is, delete the lock.")
            archive.replace(path)
    return path


def from_origin(request: SourceRequest, origin: Origin, label: str) -> PackageSource:
    """Return the source. Unless the matrix has its version, that must end `label`, as in v1.2."""
    if request.libraries:
        message = "a source at an address is built whole.\nRemove them, or name a folder."
        raise SourceError(message, "libraries")
    stated = re.search(r"(?:^|[-_/])[vV]?(\d+\.\d[\w.+-]*)$|^[vV](\d+)$", label)
    try:
        version = str(Version(request.version or (stated and (stated[1] or stated[2])) or ""))
    except InvalidVersion:
        message = f'{origin} does not name its version.\nWrite, for example: version = "1.0"'
        raise SourceError(message, "version") from None
    description = f"{request.name}, an extension for PyTorch"
    tar = SourceTar(f"{request.name}-{version}", {})
    return PackageSource(version, description, "(none)", {}, tar, {}, origin=origin)
