"""`fp8build init` on a host without torch, EasyBuild modules and Slurm."""

from fp8build.matrix.load import load_matrix
from support import fp8build, mock_program, toy_source, write_files

NO_TORCH = {"PATH": "/nonexistent"}


def init(folder, *more, env=NO_TORCH):
    fp8build("init", *more, cwd=folder, env=env)
    return load_matrix(folder / "matrix.toml")


def test_with_nothing_it_takes_the_newest_and_overwrites_nothing(tmp_path):
    matrix = init(tmp_path)
    assert [(str(cell.id), cell.entry.cuda) for cell in matrix.cells] == [("2.14.1@local", None)]
    assert list(matrix.packages[0].source.libraries) == ["fp8kernels"]
    text = matrix.path.read_text()
    assert "is there already" in fp8build("init", cwd=tmp_path, expect=2).stderr
    assert matrix.path.read_text() == text


def test_in_a_project_it_takes_that(tmp_path):
    matrix = init(toy_source(tmp_path), "--pytorch", "2.7")
    (toy,) = matrix.packages
    assert (toy.name, toy.source.version, toy.table.tests) == ("toy", "1.0", ["tests"])
    assert [(entry.version, entry.origin) for entry in matrix.entries] == [("2.7.1", "conda")]


def test_a_matrix_that_would_not_load_is_not_left_behind(tmp_path):
    write_files(tmp_path, {"pyproject.toml": '[project]\nname = "python"'})
    assert "another module" in fp8build("init", cwd=tmp_path, env=NO_TORCH, expect=2).stderr
    assert not (tmp_path / "matrix.toml").exists()


def test_other_ways_to_name_a_gpu_from_a_mock_of_sinfo(tmp_path):
    rows = [
        "up|cpu|(null)|zen2",
        "up|big|gpu:NVIDIA_A100-SXM4-80GB:4(S:0,1),gpu:a100_1g.10gb:7,tmp:100|zen3",
        "up|new|gpu:8(S:0-1)|ib,H200",
        "up|gpu-l40s|gpu:2|(null)",
        "up|odd|gpu:tesla:1|(null)",
        "down|old|gpu:v100:4|(null)",
    ]
    mock_program(tmp_path / "bin", "sinfo", "\n".join(f"echo '{row}'" for row in rows))
    nodes = [cell.node for cell in init(tmp_path, env={"PATH": tmp_path / "bin"}).cells[1:]]
    assert [(node.name, node.capability, node.options[1:-2]) for node in nodes] == [
        ("nvidia_a100-sxm4-80gb", (8, 0), ("--gres=gpu:NVIDIA_A100-SXM4-80GB:1",)),
        ("gpu-l40s", (8, 9), ("--gres=gpu:1",)),
        ("h200", (9, 0), ("--gres=gpu:1", "--constraint=H200")),
        ("tesla", None, ("--gres=gpu:tesla:1",)),
    ]
