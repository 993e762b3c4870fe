"""The keys of matrix.toml. A field's description is the way out that its errors give."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Optional

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from fp8build.cuda import Capability

FORMAT = 1


def _matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} is not {what}.")
        return text

    return AfterValidator(check)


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


def parse_range(text: str) -> SpecifierSet:
    """From ">=1.13,<2", or from a version: "2.1" is every 2.1.x."""
    text = text.strip()
    bare = re.fullmatch(r"\d+(\.\d+)*", text)
    try:
        if text:
            return SpecifierSet(f"=={text}.*" if bare else text, prereleases=True)
    except InvalidSpecifier:
        pass
    raise ValueError(f"{text!r} is not a version or a range of versions.")


def _as_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
        raise ValueError(f"{value!r} is not a string.")
    return str(value)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, _matching(r"[^\0]+", "usable: it is empty or holds a NUL")]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]
Name = Annotated[
    str, _matching(r"[A-Za-z0-9][\w.-]{0,39}", "a name of up to 40 letters, digits, '_', '.', '-'")
]
Minor = Annotated[str, _matching(r"[1-9]\d*\.(0|[1-9]\d*)", "a major and a minor version")]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "the name of a variable")]
Range = Annotated[SpecifierSet, PlainValidator(lambda value: parse_range(_as_text(value)))]
ParsedCapability = Annotated[
    Capability, PlainValidator(lambda value: Capability.parse(_as_text(value)))
]


def _key(example: str, default: Any = ..., **limits: Any) -> Any:
    return Field(default, description=f"Write, for example: {example}", **limits)


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class LibraryTable(_Table):
    name: Name = _key('name = "fp8kernels"')
    source: Text = _key('source = "kernels"')


class PackageTable(_Table):
    name: Name = _key('name = "fp8ext"')
    source: Text = _key('source = "extension"')
    tests: Texts = _key('tests = ["--pyargs", "fp8ext.testing"]', min_length=1)
    gpu_tests: Optional[Text] = _key('gpu_tests = "*cuda*"', None)
    timeout: float = _key("timeout = 300", 300, gt=0, allow_inf_nan=False)
    sanity: Texts = _key('sanity = ["python -m fp8ext"]', [])
    version: Optional[Annotated[str, AfterValidator(_version)]] = _key('version = "1.0"', None)
    env: dict[Variable, Annotated[str, _matching(r"[^\0]*", "usable: it holds a NUL")]] = _key(
        'env = { MAX_JOBS = "4" }', {}
    )
    capabilities: Optional[list[ParsedCapability]] = _key(
        'capabilities = ["8.0", "9.0"]', None, min_length=1
    )
    libraries: list[LibraryTable] = _key("[[package.libraries]]", [])


class PyTorchTable(_Table):
    origin: Literal["wheel", "interpreter"] = _key(
        'from = "wheel" or from = "interpreter"', alias="from"
    )
    name: Optional[Name] = _key('name = "lab"', None)
    version: Optional[
        Annotated[str, _matching(r"\d+\.\d+\.\d+(\+\w+)?", "a full version"), _at_least("1.11")]
    ] = _key('version = "2.7.1"', None)
    python: Optional[Annotated[Minor, _at_least("3.9")]] = _key('python = "3.10"', None)
    interpreter: Optional[Text] = _key('interpreter = "envs/lab/bin/python"', None)
    cuda: Optional[Annotated[Minor, _at_least("11.0")]] = _key('cuda = "12.4"', None)


class NodeTable(_Table):
    capability: Optional[ParsedCapability] = _key('capability = "8.0"', None)
    pytorch: Optional[Range] = _key('pytorch = ">=1.13"', None)
    sbatch: Optional[list[Text]] = _key('sbatch = ["--partition=gpu"]', None)


class MatrixFile(_Table):
    format: int = _key(f"format = {FORMAT}")
    package: PackageTable = _key("[package] with name, source and tests")
    pytorch: list[PyTorchTable] = _key("[[pytorch]], once for each release", min_length=1)
    nodes: dict[Name, NodeTable] = _key("[nodes.local]", {"local": NodeTable()}, min_length=1)


TABLES: dict[str, type[BaseModel]] = {
    "": MatrixFile,
    "package": PackageTable,
    "libraries": LibraryTable,
    "pytorch": PyTorchTable,
    "nodes": NodeTable,
}
