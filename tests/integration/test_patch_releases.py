"""`patches check` on real releases of PyTorch."""

import functools
import http.server
import shutil
import threading

from fp8build.patches.snapshot import open_source
from support import FP16, HOPPER, PKG_RESOURCES, PREPACK, fits, fp8build, write_files


def test_the_fp16_patch_applies_to_1_13_1_and_is_upstream_in_2_6_0(sources):
    rows = fits(FP16, "--source", sources["1.13.1"], "--source", sources["2.6.0"])
    assert [(row["status"], row["in_range"]) for row in rows] == [
        ("applies", True),
        ("upstream", False),
    ]


def test_a_rewritten_fault_is_not_taken_for_merged(sources, tmp_path):
    text = open_source(sources["1.13.1"]).read([PREPACK]).files[PREPACK].content.decode()
    write_files(tmp_path, {PREPACK: text.replace("weight_contig", "dense")})
    assert fits(FP16, "--source", tmp_path, expect=1)[0]["status"] == "fails"


def test_the_python_patches_on_the_index_s_real_wheels(tmp_path):
    result = fp8build("patches", "check", PKG_RESOURCES, HOPPER, cwd=tmp_path)
    head, *rows = (line.split()[1:] for line in result.stdout.splitlines()[:3])
    assert head == ["1.10.2", "1.11.0", "1.12.1", "1.13.1", "2.0.1", "2.1.2", "2.2.0"]
    for row in rows:
        assert set(row[1:-1]) == {"applies", "offset"}
        assert row[-1] == "(upstream)"
    assert result.stderr.count("the bug is still there in 1.10.2") == 2


def test_a_range_that_ends_too_early_is_warned_of(sources, tmp_path):
    """With a mock of PyTorch's repository, whose 2.0.0 is 1.13.1 with other indentation."""
    text = open_source(sources["1.13.1"]).read([PREPACK]).files[PREPACK].content.decode()
    for release in ("1.10.2", "1.11.0", "1.12.1", "1.13.1", "2.0.0"):
        file = text.replace("\n  ", "\n    ") if release == "2.0.0" else text
        write_files(tmp_path / "served" / release, {"version.txt": release, PREPACK: file})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        address = f"http://127.0.0.1:{server.server_port}/{{version}}/{{path}}"
        write_files(tmp_path, {"patches/PyTorch-1.12.1_forgotten.patch": ""})
        try:
            env = {"FP8BUILD_PYTORCH_FILES": address}
            result = fp8build("patches", "check", cwd=tmp_path, env=env)
        finally:
            server.shutdown()
    assert f"{FP16.name}: the bug is still there in 2.0.0" in result.stderr
    assert "forgotten.patch is not in patches.toml" in result.stderr
    assert fits(FP16, "--pytorch", "1.12", "--offline", cwd=tmp_path)[0]["status"] == "applies"


def test_a_named_file_is_what_is_checked_and_proved(sources, tmp_path):
    write_files(tmp_path, {f"new/{HOPPER.name}": HOPPER.read_text().replace("arch[0] + ", "")})
    (tmp_path / "prefix/sources").mkdir(parents=True)
    shutil.copy(sources["1.13.1"], tmp_path / "prefix/sources")
    file, debian = tmp_path / "new" / HOPPER.name, ["--interpreter", "/usr/bin/python3"]
    assert fits(file, "--pytorch", "1.13.1", "--offline", expect=1)[0]["status"] == "fails"
    said = fp8build("patches", "prove", file, *debian, cwd=tmp_path, expect=1).stdout
    assert "does not apply" in said
    fp8build("patches", "prove", tmp_path / HOPPER.name, *debian, cwd=tmp_path, expect=2)
