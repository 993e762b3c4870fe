"""The package index that pip is configured to use."""

from __future__ import annotations

import ast
import functools
import os
import sys

import requests

from fp8build.util.errors import Unavailable
from fp8build.util.process import capture

_SECONDS = 30


class Index:
    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        said = capture([sys.executable, "-m", "pip", "config", "list"], env=os.environ).stdout
        pairs = dict(line.partition("=")[::2] for line in said.splitlines() if "=" in line)
        return {
            name.removeprefix(section): ast.literal_eval(value)
            for section in ("global.", "download.", ":env:.")  # the last wins
            for name, value in pairs.items()
            if name.startswith(section)
        }

    def session(self) -> requests.Session:
        session = requests.Session()
        session.verify = self._settings.get("cert", True)
        if proxy := self._settings.get("proxy"):
            session.proxies = {"http": proxy, "https": proxy}
        return session

    def files(self, project: str) -> dict[str, str]:
        """The address of each file, by its name."""
        import pypi_simple  # slow to import, and seldom needed

        if self._settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            raise Unavailable("pip is set to use no index")
        address = self._settings.get("index-url", pypi_simple.PYPI_SIMPLE_ENDPOINT)
        try:
            with pypi_simple.PyPISimple(address, session=self.session()) as index:
                page = index.get_project_page(project, timeout=_SECONDS)
        except (OSError, ValueError, pypi_simple.NoSuchProjectError) as error:
            raise Unavailable(f"pip's index gives no {project} ({type(error).__name__})") from None
        return {file.filename: file.url for file in page.packages}
