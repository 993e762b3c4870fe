"""Publishing and pruning builds. Mock module files stand in for what eb installs."""

import pytest

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.results import BuildResult
from fp8build.store.builds import BuildStore
from fp8build.store.history import Failures, PassingRun
from fp8build.store.prune import prune
from fp8build.store.publish import StagedBuild, publish
from fp8build.util.records import read_json, read_record
from support import SAMPLES, write_files


def mock_build(prefix, name, against=()):
    """A module file and an empty folder stand in for what eb installs."""
    build = BuildStore(prefix).begin(Module(name, "1"), against)
    build.record.root.mkdir(parents=True)
    write_files(build.file.parent, {build.file.name: f'local root = "{build.record.root}"\n'})
    build.record.finished = True
    build.save()
    return build.installation


def test_a_shared_library_is_replaced_only_if_all_on_it_pass(tmp_path):
    prefix = Prefix.at(tmp_path)
    store = BuildStore(prefix)

    def stage():
        library = mock_build(prefix, "library")
        return {
            name: StagedBuild(
                result=BuildResult(status="built"),
                installations=(own := [library, mock_build(prefix, name, [library])]),
                live_before=[live for one in own if (live := store.published(one.module))],
                target=f"{name}/1",
            )
            for name in ("a", "b")
        }

    assert list(publish(prefix, stage(), {"b": "failed"})) == [
        "b"
    ]  # users have no b that could suffer
    assert publish(prefix, old := stage(), {}) == {}
    held = publish(prefix, stage(), {"b": "failed"})
    assert held["a"] == "it would replace library/1 under b, which is held back"

    publish(prefix, {"a": stage()["a"]}, {})  # as under --pytorch
    prune(prefix, 0)
    assert all(one.root.exists() for one in old["b"].installations)
    assert not old["a"].installations[1].root.exists()


@pytest.mark.parametrize(("name", "model"), [("failures", Failures), ("passing-run", PassingRun)])
def test_a_history_of_format_1_opens_whole(name, model):
    sample = SAMPLES / f"{name}-1.json"
    assert {"format": 1, **read_record(sample, model).model_dump()} == read_json(sample)
