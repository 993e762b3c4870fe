"""EasyBuild hooks for "fp8build env --eb". They give each easyconfig the settings of its kind.

One `eb --robot` builds both generated easyconfigs and upstream's, and eb's own settings apply to
all. This file runs in eb's Python, which may be 3.6, and imports nothing of fp8build.
"""

import json
import os
import re
import runpy
from typing import Any

from easybuild.tools.config import build_option, update_build_option

_SETTINGS = json.loads(os.environ.pop("FP8BUILD_STOCK_EB"))  # so that no other hooks apply them
_SITE = globals().get("SITE")  # given by the hooks of "fp8build hooks"
if _SITE is None:
    _SITE = runpy.run_path(_SETTINGS["site_hooks"]) if _SETTINGS["site_hooks"] else {}
globals().update((name, hook) for name, hook in _SITE.items() if name.endswith("_hook"))
_site_options: "dict[str, Any]" = {}


def _call_site(name: str, *args: Any, **kwargs: Any) -> None:
    if _SITE and name in _SITE:
        _SITE[name](*args, **kwargs)


def _is_generated(ec: Any) -> bool:
    return bool(ec.rawtxt.startswith(_SETTINGS["mark"]))


def _switch(options: "dict[str, Any]", on: bool) -> None:
    """Set eb's options, or give them the site's values again."""
    for name, value in options.items():
        site_value = _site_options.setdefault(name, build_option(name))
        if build_option(name) != (value if on else site_value):
            update_build_option(name, value if on else site_value)


def _capabilities(ec: Any) -> "list[str]":
    """Return the wanted capabilities that the easyconfig's CUDA can build for."""
    listed = [*ec["dependencies"], *ec["builddependencies"]]
    versions = [item[1] for item in listed if isinstance(item, tuple) and item[0] == "CUDA"]
    toolkit = [int(part) for part in re.findall(r"\d+", str(versions))[:2]]
    wanted = _SETTINGS["capabilities"].items()
    return [name for name, (first, last) in wanted if not toolkit or first <= toolkit <= last]


def parse_hook(ec: Any, *args: Any, **kwargs: Any) -> None:
    _call_site("parse_hook", ec, *args, **kwargs)
    # The wrappers of host tools share their names with a site's modules.
    on_host = _is_generated(ec) and ec["toolchain"]["name"] == "system"
    _switch({"hide_deps": None}, on_host)
    if on_host:
        ec.parse_filter_deps = dict  # eb asks it also while it works on other easyconfigs
    if not _is_generated(ec) and not ec["cuda_compute_capabilities"]:
        ec["cuda_compute_capabilities"] = _capabilities(ec)  # the site's setting overrides it


def pre_fetch_hook(easyblock: Any, *args: Any, **kwargs: Any) -> None:
    _switch(_SETTINGS["options"], _is_generated(easyblock.cfg))
    _call_site("pre_fetch_hook", easyblock, *args, **kwargs)
