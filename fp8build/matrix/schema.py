"""The keys of matrix.toml. A field's description is the advice in its error messages."""

from __future__ import annotations

import datetime
import re
import shlex
from typing import Annotated, Literal, Optional

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, PlainValidator

from fp8build.host.arch import parse_arch
from fp8build.host.cuda import Architecture, Capability
from fp8build.host.module import Toolchain
from fp8build.util.secrets import credentials_in
from fp8build.util.toml import Number, Range, Table, Text, Texts, as_list, as_text, key, matching

FORMAT = 1
SCHEDULER_KEYS = ("sbatch",)  # the keys of a node that hold a scheduler's options
QUEUE_SECONDS = 48 * 3600.0
DRAIN_SECONDS = 60.0
MAX_PACKAGES, MAX_ENTRIES, MAX_NODES, MAX_CELLS, MAX_EXCLUSIONS = 64, 64, 64, 512, 1000


def _at_least(oldest: str) -> AfterValidator:
    def check(text: str) -> str:
        if Version(text) < Version(oldest):
            raise ValueError(f"{text} is older than {oldest}, the oldest that fp8build supports.")
        return text

    return AfterValidator(check)


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a version.") from None


def _number_as_text(value: object) -> object:
    return repr(value) if type(value) in (int, Number) else value


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _requirement(text: str) -> str:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not a requirement for pip.") from None
    if requirement.url:
        raise ValueError(f"{requirement.name} has an address, and a lock holds none.")
    return str(requirement)


def _words(value: object) -> object:
    """Split a string as a shell would."""
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"a shell could not split it: {str(error).lower()}.") from None


def _sbatch_options(options: list[str]) -> list[str]:
    refused = r"(?s)--(array|wrap|export-file|get-user-env)(=.*)?|-a.*|-W|--wait|--test-only"
    for before, option in zip(["", *options], options):
        if re.fullmatch(refused, option):
            raise ValueError(f"{option} is not for a job that fp8build follows.\nRemove it.")
        is_value = before.startswith("-") and "=" not in before
        if re.match(r"-[^=\s]*\s", option) or not (option.startswith("-") or is_value):
            raise ValueError(f'{option!r} is not one option.\nWrite each as in "--partition=gpu".')
    return options


def _secret_name(name: str) -> str:
    if name in ("GITHUB_TOKEN", "GH_TOKEN"):
        cause = f"{name} is for fp8build's reports, and no build or test gets it."
        raise ValueError(f"{cause}\nGive the package a token under another name.")
    return name


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:https?|ftp|file)://([^/\s]*)\S*", text := text.strip())
    if match is None:
        raise ValueError("it is not an address, such as one that starts with https.")
    if "@" in match[1] or credentials_in({"address": text}):
        raise ValueError("it holds a login, and every user can read an easyconfig.\nRemove that.")
    return text


def _as_architectures(value: object) -> object:
    """Split a string as EasyBuild's setting or TORCH_CUDA_ARCH_LIST has it."""
    return re.split(r" *[,;] *", value) if isinstance(value, str) else as_list(value)


def _as_date(value: object) -> datetime.date:
    if isinstance(value, datetime.date):
        return datetime.date(value.year, value.month, value.day)
    try:
        return datetime.date.fromisoformat(as_text(value).strip())
    except ValueError:
        raise ValueError(f"{value!r} is not a date.") from None


Name = Annotated[
    str, matching(r"[A-Za-z0-9][\w.-]{0,39}", "a name of up to 40 letters, digits, '_', '.', '-'")
]
Numeral = Annotated[str, BeforeValidator(_number_as_text)]
Minor = Annotated[
    Numeral, matching(r"[1-9]\d{0,3}\.(0|[1-9]\d{0,3})", "a major and a minor version")
]
_Release = Annotated[Numeral, matching(r"\d{1,4}\.\d{1,4}(\.\d{1,4}(\+\w+)?)?", "a version")]
Variable = Annotated[str, matching(r"[A-Za-z_]\w*", "the name of a variable")]
Variables = dict[Variable, Annotated[Numeral, matching(r"[^\0]*", "usable: it holds a NUL")]]
_SecretNames = Annotated[
    list[Annotated[Variable, AfterValidator(_secret_name)]], BeforeValidator(as_list)
]
_Capability = Annotated[Capability, PlainValidator(lambda value: Capability.parse(as_text(value)))]
_Capabilities = Annotated[list[_Capability], BeforeValidator(as_list)]
_Architecture = Annotated[Architecture, PlainValidator(lambda v: Architecture.parse(as_text(v)))]
_Architectures = Annotated[list[_Architecture], BeforeValidator(_as_architectures)]
_Toolkit = Annotated[Numeral, matching(r"[1-9]\d?\.\d{1,2}(\.\d{1,2})?", "a version of CUDA")]
_Address = Annotated[Text, AfterValidator(_address)]
_Addresses = Annotated[list[_Address], BeforeValidator(as_list)]
_SbatchOptions = Annotated[list[Text], BeforeValidator(_words), AfterValidator(_sbatch_options)]
Origin = Literal["wheel", "conda", "easyconfig", "interpreter"]
_Requirement = Annotated[str, AfterValidator(_requirement)]
_Requirements = Annotated[list[_Requirement], BeforeValidator(as_list)]
_Import = Annotated[str, matching(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", "the name of a module")]
_Imports = Annotated[list[_Import], BeforeValidator(as_list)]
_BuildString = Annotated[str, matching(r"[\w*.]{1,60}", "a build string")]
_Toolchain = Annotated[Toolchain, PlainValidator(lambda value: Toolchain.parse(as_text(value)))]
_FullVersion = Annotated[Numeral, matching(r"\d\.\d{1,2}\.\d{1,2}", "a full version")]
_EasyBuildVersion = Annotated[_FullVersion, _at_least("4.9")]


class LibraryTable(Table):
    name: Name = key('name = "fp8kernels"')
    source: Text = key('source = "kernels"')


class ExpectedSkip(Table):
    reason: Annotated[str, matching(r"[^\0]*", "a reason")] = key('reason = "needs two GPUs"')
    tests: Text = key('tests = "*test_ring*"', "*")
    capability: _Capabilities = key('capability = "8.0"', [])
    pytorch: Optional[Range] = key('pytorch = "<2.4"', None)


def _as_skips(value: object) -> object:
    """Read a string in the list as a table with only a reason."""
    items = value if isinstance(value, list) else [value]
    return [{"reason": item} if isinstance(item, str) else item for item in items]


class PackageTable(Table):
    name: Name = key('name = "fp8ext"')
    source: Text = key('source = "extension"')
    requires: Annotated[list[Name], BeforeValidator(as_list)] = key('requires = ["labops"]', [])
    imports: Optional[_Imports] = key('imports = ["fp8ext"]', None, min_length=1)
    tests: Texts = key('tests = ["--pyargs", "fp8ext.testing"]', min_length=1)
    gpu_tests: Optional[Text] = key('gpu_tests = "*cuda*"', None)
    expected_skips: Annotated[list[ExpectedSkip], BeforeValidator(_as_skips)] = key(
        'expected_skips = ["needs two GPUs"]', [], max_length=MAX_EXCLUSIONS
    )
    timeout: float = key("timeout = 300", 300, gt=0, allow_inf_nan=False)
    retries: int = key("retries = 1", 1, ge=0, le=100)
    sanity: Texts = key('sanity = ["python -m fp8ext"]', [])
    bench: Optional[Text] = key('bench = "python -m fp8ext.bench --json -"', None)
    bench_timeout: float = key("bench_timeout = 3600", 3600, gt=0, allow_inf_nan=False)
    version: Optional[Annotated[Numeral, AfterValidator(_version)]] = key('version = "1.0"', None)
    env: Variables = key('env = { MAX_JOBS = "4" }', {})
    secrets: _SecretNames = key('secrets = ["HF_TOKEN"]', [])
    dependencies: _Requirements = key('dependencies = ["einops>=0.7"]', [])
    test_dependencies: _Requirements = key('test_dependencies = ["pytest-mock"]', [])
    capabilities: Optional[_Architectures] = key(
        'capabilities = ["8.0", "9.0"]', None, min_length=1
    )
    homepage: Optional[_Address] = key('homepage = "https://example.org/myext"', None)
    source_urls: _Addresses = key('source_urls = ["https://example.org/myext/v%(version)s"]', [])
    download_instructions: Optional[Text] = key('download_instructions = "Ask the lab."', None)
    patches: Texts = key('patches = ["patches/myext-1.0_fix-build.patch"]', [])
    dependency_patches: Texts = key('dependency_patches = ["einops-0.8.2_fix.patch"]', [])
    libraries: list[LibraryTable] = key("[[package.libraries]]", [])


class PyTorchTable(Table):
    origin: Annotated[Origin, BeforeValidator(_lower)] = key(
        'from = "wheel", "conda", "easyconfig" or "interpreter"', alias="from"
    )
    name: Optional[Name] = key('name = "lab"', None)
    version: Optional[Annotated[_Release, _at_least("1.11")]] = key('version = "2.7.1"', None)
    python: Optional[Annotated[Minor, _at_least("3.9")]] = key('python = "3.10"', None)
    interpreter: Optional[Text] = key('interpreter = "envs/lab/bin/python"', None)
    cuda: Optional[Annotated[_Toolkit, _at_least("11.0")]] = key('cuda = "12.4"', None)
    hotfix: bool = key("hotfix = true", False)
    build: Optional[_BuildString] = key('build = "cuda112*"', None)
    toolchain: Optional[_Toolchain] = key('toolchain = "foss/2023a"', None)
    easyconfig: Optional[Text] = key('easyconfig = "PyTorch-2.1.2-foss-2023a-CUDA-12.1.1.eb"', None)
    easybuild: Optional[_EasyBuildVersion] = key('easybuild = "4.9.4"', None)
    env: Variables = key('env = { FORCE_CUDA = "1" }', {})


class NodeTable(Table):
    capability: Optional[_Capability] = key('capability = "8.0"', None)
    arch: Optional[Annotated[str, AfterValidator(parse_arch)]] = key('arch = "aarch64"', None)
    pytorch: Optional[Range] = key('pytorch = ">=1.13"', None)
    sbatch: Optional[_SbatchOptions] = key('sbatch = ["--partition=gpu"]', None)
    prefix: Optional[Text] = key('prefix = "/apps/zen2"', None)
    setup: Texts = key('setup = ["source /etc/profile"]', [])
    queue_timeout: float = key("queue_timeout = 86400", QUEUE_SECONDS, gt=0)
    drain_timeout: float = key("drain_timeout = 600", DRAIN_SECONDS, gt=0)

    def takes(self, release: str) -> bool:
        return self.pytorch is None or release in self.pytorch


class ExclusionTable(Table):
    tests: Text = key('tests = "*test_ring_attention*"')
    suite: Literal["package", "pytorch"] = key('suite = "pytorch"', "package")
    package: Optional[Text] = key('package = "labops"', None)
    node: Optional[Text] = key('node = "a100"', None)
    capability: _Capabilities = key('capability = "8.0"', [])
    pytorch: Optional[Range] = key('pytorch = "<2.0"', None)
    reason: Annotated[str, matching(r"\s*\S[^\0]*", "a reason")] = key('reason = "hangs in NCCL"')
    expires: Annotated[datetime.date, PlainValidator(_as_date)] = key("expires = 2027-06-30")


def _as_tables(value: object) -> object:
    return value if isinstance(value, list) else [value]


class MatrixFile(Table):
    format: int = key(f"format = {FORMAT}")
    packages: Annotated[list[PackageTable], BeforeValidator(_as_tables)] = key(
        "[package] with name, source and tests",
        alias="package",
        min_length=1,
        max_length=MAX_PACKAGES,
    )
    pytorch: list[PyTorchTable] = key(
        "[[pytorch]], once for each release", min_length=1, max_length=MAX_ENTRIES
    )
    nodes: dict[Name, NodeTable] = key(
        "[nodes.local]", {"local": NodeTable()}, min_length=1, max_length=MAX_NODES
    )
    exclusions: list[ExclusionTable] = key(
        "[[exclusions]], once for each", [], max_length=MAX_EXCLUSIONS
    )
    extra_recipes: Texts = key('extra_recipes = ["ci/matrix.toml"]', [], max_length=MAX_ENTRIES)
