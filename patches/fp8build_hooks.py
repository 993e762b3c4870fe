"""EasyBuild hooks that give each build of PyTorch our patches and exclusions: eb --hooks FILE.

The JSON file of the same name lists them, and is generated. This one runs in eb's own Python, which
may be 3.6, and imports nothing of fp8build.
"""

import argparse
import datetime
import json
import logging
import os
import re
import runpy
import subprocess
from typing import Any
from urllib.parse import unquote

from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option
from easybuild.tools.options import EasyBuildOptions

_BY_NAME = {"8.0": r"\bA(100|30|800)\b", "8.6": r"\bA(2|10G?|16|40)\b|RTX (30|A)\d"}
_HERE = os.path.dirname(os.path.abspath(__file__))
with open(os.path.splitext(__file__)[0] + ".json", encoding="utf-8") as _file:
    _SETTINGS = json.load(_file)


def _site_hooks() -> "str | None":
    """Return the hooks file that these have replaced, and so must call."""
    if "site_hooks" in _SETTINGS:
        return _SETTINGS["site_hooks"]  # type: ignore[no-any-return]
    if "FP8BUILD_STOCK_EB" in os.environ:
        return json.loads(os.environ["FP8BUILD_STOCK_EB"])["site_hooks"]  # type: ignore[no-any-return]
    if os.path.realpath(build_option("hooks", default=None) or "") != os.path.realpath(__file__):
        return None  # the site's hooks have called these
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfiles")
    parser.add_argument("--ignoreconfigfiles")
    given = [
        "--" + "=".join(pair) for pair in vars(parser.parse_known_args()[0]).items() if pair[1]
    ]
    options = EasyBuildOptions(go_args=given, envvar_prefix="EASYBUILD", with_include=False).options
    if options.hooks and not os.path.isfile(options.hooks):
        raise EasyBuildError("The hooks file of the configuration is missing: %s", options.hooks)
    return (
        options.hooks if options.hooks and not os.path.samefile(options.hooks, __file__) else None
    )


_SITE_FILE = _site_hooks()
_SITE = runpy.run_path(_SITE_FILE) if _SITE_FILE else {}
if "FP8BUILD_STOCK_EB" in os.environ:  # these hooks replace those of "fp8build env --eb"
    _SITE = runpy.run_path(json.loads(os.environ["FP8BUILD_STOCK_EB"])["script"], {"SITE": _SITE})
globals().update((name, hook) for name, hook in _SITE.items() if name.endswith("_hook"))


def _mask_proxy_passwords() -> None:
    """Keep them out of eb's logs, which it installs for all to read while it goes on building."""
    proxies = [value for name, value in os.environ.items() if name.lower().endswith("_proxy")]
    found = re.findall(r"(?m)^(?:\w+://)?[^:\n]*:(?!//)(.+)@", "\n".join(proxies))
    passwords = [re.escape(form) for password in found for form in (password, unquote(password))]
    # A short one would match ordinary words.
    pattern = "|".join(word if len(word) > 5 else "(?<=:)" + word + "(?=@)" for word in passwords)
    plain = logging.Handler.format
    if pattern:
        logging.Handler.format = lambda *args: re.sub(pattern, "***", plain(*args))  # type: ignore[method-assign]


_mask_proxy_passwords()


def _covers(intervals: "list[Any]", version: str) -> bool:
    release = [*map(int, re.findall(r"\d+", version)), 0, 0, 0][:3]
    return any(first <= release < end for first, end in intervals)


def _name(item: Any) -> str:
    """Return the file name of a source or a patch, in any form that an easyconfig allows."""
    if isinstance(item, dict):
        item = item.get("name") or item["filename"]
    return os.path.basename(item if isinstance(item, str) else item[0])


def _add_patches(ec: Any) -> None:
    if any(_name(source).endswith(".conda") for source in ec["sources"]):
        return  # fp8build's own recipe, which already lists every patch that can apply
    from_wheels = all(".whl" in _name(source) for source in ec["sources"])
    for patch in _SETTINGS["patches"]:
        listed = [_name(item) for item in [*ec["patches"], *ec["postinstallpatches"]]]
        needed = _covers(patch["releases"], ec["version"]) and (patch["python"] or not from_wheels)
        if not needed or {patch["name"], *patch["same_as"]} & set(listed):
            continue
        item = {"name": os.path.join(_HERE, patch["file"]), "level": patch["level"]}
        place = len(ec["sources"]) + (len(listed) if from_wheels else len(ec["patches"]))
        if from_wheels:
            item["sourcepath"] = "lib/python%(pyshortver)s/site-packages"
        key = "postinstallpatches" if from_wheels else "patches"
        ec[key] = [*ec[key], item]
        checksums = list(ec["checksums"])  # they are matched to the files by position
        checksums += [None] * (place - len(checksums))
        ec["checksums"] = [*checksums[:place], patch["sha256"], *checksums[place:]]
        ec.log.info("fp8build adds the patch %s", patch["name"])


def _query_gpus(field: str) -> "list[str]":
    command = ["nvidia-smi", "--query-gpu=" + field, "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in output.decode(errors="replace").splitlines()]


def _capabilities() -> "set[str]":
    """Return the compute capabilities of this host's GPUs. Older drivers give only names."""
    found = set(_query_gpus("compute_cap"))
    names = "" if found else " ".join(_query_gpus("name"))
    return found | {gpu for gpu, pattern in _BY_NAME.items() if re.search(pattern, names)}


def _add_exclusions(ec: Any) -> None:
    here, today = _capabilities(), datetime.date.today().isoformat()
    for rule in _SETTINGS["exclusions"]:
        if not _covers(rule["releases"], ec["version"]):
            continue
        if rule["capabilities"] and here.isdisjoint(rule["capabilities"]):
            continue
        excluded = dict(ec["excluded_tests"])  # by processor; "" is any
        if rule["expires"] < today:
            message = "fp8build's exclusion of %s expired on %s"
            ec.log.warning(message, rule["test"], rule["expires"])
        elif rule["test"] not in excluded.get("", []):
            ec["excluded_tests"] = {**excluded, "": [*excluded.get("", []), rule["test"]]}
            ec.log.info("fp8build excludes %s: %s", rule["test"], rule["reason"])


def parse_hook(ec: Any, *args: Any, **kwargs: Any) -> None:
    if "parse_hook" in _SITE:
        _SITE["parse_hook"](ec, *args, **kwargs)
    if ec.name == "PyTorch":
        with ec.disable_templating():
            if ec["sources"] or ec["exts_list"]:  # else it only wraps an installation
                _add_patches(ec)
            if "excluded_tests" in ec:
                _add_exclusions(ec)
