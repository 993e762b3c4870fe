"""source = "git+URL@TAG". Its lock pins the commit, and those of its submodules."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from fp8build.sources.address import Address, from_origin, no_address
from fp8build.sources.locks import SourceLock
from fp8build.sources.package import Origin, PackageSource, SourceError, SourceRequest
from fp8build.util import progress
from fp8build.util.errors import Failed, Unavailable
from fp8build.util.process import capture, python_command, stderr_tail

_PLAIN = re.compile(r"\w[\w.~%+@:/=-]*", re.ASCII)  # eb hands an address to a shell unquoted
_SCP = re.compile(r"(?:[\w.-]+@)?[\w.-]+:(?!//)[^:@]+(@[^:@]+)?")  # as in git@host:lab/ops.git
_COMMIT = re.compile(r"[0-9a-f]{7,64}")
_OF_A_REPOSITORY = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|OBJECT_DIRECTORY|COMMON_DIR)")
# The login goes by the environment, since every user can read a command line.
_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$FP8BUILD_USER" "$FP8BUILD_PASSWORD"; }; f'
_CLONE_SECONDS, _ASK_SECONDS = 3600, 30


class GitOrigin(Origin):
    def __init__(self, address: Address, ref: str, folder: str | None = None) -> None:
        """`folder` is a path as the matrix has it, which means the same in every checkout."""
        self._folder = folder
        self.address, self.secrets, self._ref = address, address.secrets, ref
        self._parent, self._name = re.findall(r"(.*[/:])(.+)", address.public)[0]

    def __str__(self) -> str:
        return f"git+{self._folder or self.address.public}" + f"@{self._ref}" * bool(self._ref)

    def _git(
        self, *arguments: str | Path, timeout: float = _CLONE_SECONDS
    ) -> subprocess.CompletedProcess[str]:
        address = self.address
        env = {n: value for n, value in os.environ.items() if not _OF_A_REPOSITORY.fullmatch(n)}
        protocols = "git:http:https:ssh" + ":file" * address.public.startswith("file:")
        env.update(GIT_TERMINAL_PROMPT="0", GIT_ALLOW_PROTOCOL=protocols)
        options = ["-c", "core.hooksPath=/dev/null", "-c", "core.autocrlf=false"]
        if address.user or address.password:
            env.update(FP8BUILD_USER=address.user, FP8BUILD_PASSWORD=address.password)
            helper = f"credential.{'/'.join(address.public.split('/')[:3])}.helper"
            options += ["-c", f"{helper}=", "-c", f"{helper}={_HELPER}"]  # and none stores it
        return capture(["git", *options, *arguments], env=env, timeout=timeout)

    def _require(self, *arguments: str | Path) -> str:
        if (result := self._git(*arguments)).returncode:
            advice = "Check the address and its login." if shutil.which("git") else "Install git."
            raise Unavailable(f"git cannot fetch {self}:\n{stderr_tail(result)}\n{advice}")
        return result.stdout

    def download(self, scratch: Path, lock: SourceLock | None) -> tuple[Path, dict[str, Any]]:
        # Not in `scratch`, where a site's setgid bit would change the archive.
        with progress.step(f"Cloning {self}"), tempfile.TemporaryDirectory() as parent:
            clone = Path(parent, self._name.removesuffix(".git"))
            self._require("clone", "--quiet", "--no-checkout", "--", self.address.public, clone)
            commit = self._find_commit(clone, lock)
            self._require("-C", clone, "checkout", "--quiet", "--detach", commit)
            self._require("-C", clone, "submodule", "--quiet", "update", "--init", "--recursive")
            each = 'printf "%s %s\\0" "$sha1" "$displaypath"'
            said = self._require("-C", clone, "submodule", "-q", "foreach", "--recursive", each)
            submodules = {line.partition(" ")[2]: line.split()[0] for line in said.split("\0")[:-1]}
            archive = scratch / "source.tar"
            command = python_command("fp8build.sources.eb_archive", str(clone), str(archive))
            if (result := capture(command, timeout=_CLONE_SECONDS)).returncode:
                raise Unavailable(f"{self} cannot be packed: {stderr_tail(result, 1)}")
        return archive, {"commit": commit, "submodules": submodules}

    def _find_commit(self, clone: Path, lock: SourceLock | None) -> str:
        names = [f"refs/tags/{self._ref}", f"refs/remotes/origin/{self._ref}", self._ref or "HEAD"]
        for name in [lock.commit] if lock else names:
            found = self._git("-C", clone, "rev-parse", "--verify", "-q", f"{name}^{{commit}}")
            if found.returncode == 0:
                return found.stdout.strip()
        if lock:
            cause = f"{self.address.public} no longer has the locked commit {lock.commit}."
            raise Failed(f"{cause}\nRestore it. To take {self} as it is now, delete the lock.")
        cause = f"{self.address.public} has no tag, branch or commit {self._ref or 'HEAD'}."
        raise Failed(f"{cause}\nCorrect the source.")

    @functools.cached_property
    def _refs(self) -> dict[str, str]:
        """The commit of each ref that may be meant, or nothing if the server is out of reach."""
        patterns = [f"{self._ref}*" if self._ref else "HEAD"]
        said = self._git("ls-remote", "--", self.address.public, *patterns, timeout=_ASK_SECONDS)
        return {name: commit for commit, name in map(str.split, said.stdout.splitlines())}

    def moved(self, lock: SourceLock) -> tuple[str, bool] | None:
        ref, commit = self._ref, lock.commit or ""
        if _COMMIT.fullmatch(ref) and commit.startswith(ref):
            return None
        short = re.sub(r"^refs/(tags|heads)/", "", ref)
        tag = self._refs.get(f"refs/tags/{short}^{{}}") or self._refs.get(f"refs/tags/{short}")
        now = tag or self._refs.get(f"refs/heads/{short}" if ref else "HEAD")
        if now in (None, commit):
            return None
        what = f"The {'tag' if tag else 'branch'} {short or 'HEAD'} of {self.address.public}"
        cause = f"{what} has moved from {commit[:12]} to {str(now)[:12]}."
        return cause + f' To stay, write "@{commit}" in the source.' * bool(tag), not tag

    def for_eb(self, lock: SourceLock) -> dict[str, Any]:
        name = self._name.removesuffix(".git")
        config: dict[str, Any] = {"url": self._parent.removesuffix("/"), "repo_name": name}
        config.update(commit=lock.commit, **({"recursive": True} if lock.submodules else {}))
        if (url := self.address.public).startswith("file:"):
            # eb appends ".git", which a server ignores and a file system does not.
            as_named = f"url.{url}.insteadOf={self._parent}{name}.git"
            config["extra_config_params"] = ["protocol.file.allow=always", as_named]
        return {"git_config": config}


def open_repository(request: SourceRequest) -> PackageSource:
    text = request.source.strip()[len("git+") :]
    if _SCP.fullmatch(text):
        address = Address(text, text)
    elif ":" in text:
        address = Address.parse(text)
    else:
        path = request.matrix.absolute().parent / os.path.expanduser(text)
        address = Address.parse(f"file://{os.path.normpath(path)}")
    start, path_and_ref = re.findall(r"(\w+://[^/]*|[^:]*:)(.*)", address.public)[0]
    place, at, ref = path_and_ref.rpartition("@") if "@" in path_and_ref else (path_and_ref, "", "")
    public = start + place.rstrip("/").removesuffix("/.git")
    if ref.endswith(".git") or ("@" in place and start != "file://"):  # the @ ends a password
        raise no_address()
    if "#" in text:
        message = "nothing may follow a #: a repository is built from its top.\nRemove that."
        raise SourceError(message, "source")
    if public == start or not _PLAIN.fullmatch(public) or (at and not _PLAIN.fullmatch(ref)):
        cause = "it is not a repository's address, in letters, digits and . ~ % + @ : / = - _"
        raise SourceError(f'{cause}\nWrite it as "git+ADDRESS@TAG".', "source")
    login = address.user, address.password, address.secrets
    folder = None if ":" in text else text.removesuffix(at + ref)
    return from_origin(request, GitOrigin(Address(public, public, *login), ref, folder), ref)
