"""The machine code in the built modules, from each toolkit of the matrix."""

import collections
import re
import shlex

import pytest

Kernel = collections.namedtuple("Kernel", "arch name hardware format instructions")
CASTS = {"cast", "cast_transpose", "cast_rows", "cast_tall"}
PRODUCERS = {"quantize_operand", "norm_backward", "activation_backward", "adamw"}
WIDE_LOADS = {*CASTS, *PRODUCERS, "amax", "checksum", "transpose", "rescale", "linear"}
WIDE_LOADS |= {"moments", "norm_sums", "group_amaxes", "cast_groups"}
WIDE_STORES = {"cast_transpose", "transpose", "dequantize", "dequantize_blocks", "rescale"}
WIDE_STORES |= PRODUCERS
OTHERS = {"clear", "observe", "update_histories", "count_steps", "linear_mma", "finish_groups"}
NAMES = WIDE_LOADS | WIDE_STORES | OTHERS
LIBRARY = '"$EBROOTFP8KERNELS/lib/libfp8kernels.so"'


@pytest.fixture(scope="module")
def cuobjdump(release):
    return lambda *options: release.shell(f"cuobjdump {shlex.join(options)} {LIBRARY}")


@pytest.fixture(scope="module", params=["newest", pytest.param("oldest", marks=pytest.mark.long)])
def kernels(request, prefix):
    """Disassembling takes a minute for each toolkit."""
    found, release = [], request.getfixturevalue(request.param)
    for code in release.shell(f"cuobjdump -sass {LIBRARY}").split("code for ")[1:]:
        for function in code.split("Function : ")[1:]:
            symbol = function.split()[0]
            name = re.search(r"\d+([a-z_]+)_kernel", symbol)[1]
            format = "E4M3" if "FormatILi3E" in symbol else "E5M2"
            instructions = set(re.findall(r"\*/\s+(?:@!?U?P\d +)?([A-Z][\w.]+)", function))
            found.append(Kernel(code.split()[0], name, "Lb1E" in symbol, format, instructions))
    # On sm_80 the hardware kernels only trap, and are never launched.
    found = [k for k in found if k.name != "probe" and not (k.hardware and k.arch == "sm_80")]
    assert {(k.arch, k.name) for k in found} == {
        (arch, name) for arch in ("sm_80", "sm_89", "sm_90") for name in NAMES
    }
    return found


def has(kernel, pattern):
    return any(re.match(pattern, instruction) for instruction in kernel.instructions)


def test_the_wide_side_moves_16_bytes_at_a_time(kernels):
    for kernel in kernels:
        if kernel.name in WIDE_LOADS:
            assert has(kernel, r"LDG\.E\.128"), kernel[:4]
        if kernel.name in WIDE_STORES:
            assert has(kernel, r"STG\.E\.128"), kernel[:4]


def test_only_the_hardware_path_uses_the_fp8_convert(kernels):
    casts = [k for k in kernels if k.name in CASTS and k.hardware]
    assert len(casts) == 2 * 4 * 3 * 2  # architectures, kernels, input types, formats
    for kernel in casts:
        assert has(kernel, rf"F2FP\.SATFINITE\.{kernel.format}\.F32"), kernel[:4]
    for kernel in kernels:
        assert has(kernel, r"F2FP.*E[45]M[32]") == kernel.hardware, kernel[:4]


def test_fp8_weights_reach_tensor_cores_through_asynchronous_copies(kernels):
    linears = [kernel for kernel in kernels if kernel.name == "linear_mma"]
    assert len(linears) == 3 * 3  # architectures, input types
    assert sum(has(kernel, r"HMMA\.16816\.F32\.BF16") for kernel in linears) == 3 * 2
    for kernel in linears:
        assert has(kernel, r"HMMA\.16816\.F32"), kernel[:4]
        assert has(kernel, r"LDGSTS\.E\.BYPASS\..*128"), kernel[:4]


def test_no_kernel_touches_local_memory(kernels):
    assert [kernel[:4] for kernel in kernels if has(kernel, "LDL|STL")] == []


def test_nothing_spills(cuobjdump):
    assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", cuobjdump("-res-usage"))) == {"0"}


def test_there_is_ptx_for_newer_gpus(cuobjdump):
    assert ".sm_90.ptx" in cuobjdump("--list-ptx")


def test_the_runtime_is_linked_in_and_hidden(release):
    assert "libcud" not in release.shell(f"readelf -d {LIBRARY} | grep NEEDED")
    exported = release.shell(f"nm -D --defined-only {LIBRARY}").split()[2::3]
    assert "fp8k_quantize" in exported
    assert [name for name in exported if "cuda" in name.lower()] == []
