"""The run's directory: whose it is, which files a run may touch, and what becomes of an earlier run's."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import tensorflow as tf
from helpers import Rate, fit

from callbacks import Lambda
from trainer import History, TrainerWarning
from trainer.backend import files
from trainer.checkpoints.directory import RunDirectory, read_settings, stored_seed
from trainer.checkpoints.store import Checkpoints

OUTPUTS = ["best.keras", "history.csv", "ood/events.out.tfevents.1.host.trainer", "tables/mine.csv"]
USERS = ["data.csv", "best-yet.keras", "inner/events.out.tfevents.1.host.trainer", "train/cat.jpg", "train.py"]


def writing(text):
    return lambda path: Path(path).write_text(text)


def exporting(text):
    return lambda path: [files.write(f"{path}/{name}", text) for name in ("graph", "variables/data")]


def start(saves=True, seed=0, resumed=False, checkpoint=False):
    with RunDirectory("run", True) as directory:
        directory.begin(seed, resumed, saves)
        directory.write_settings({"seed": seed, "trainer": {"validate_on": ["ood"]}})
        for name in OUTPUTS:
            if "tfevents" in name:
                files.write(f"run/{name}", str(seed))
            else:
                directory.write(name, writing(str(seed)))
        if checkpoint:
            Path("run/.no-checkpoint-yet").unlink()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("saves", [False, True], ids=["never saved", "checkpoints deleted"])
def test_an_earlier_runs_outputs_are_set_aside_and_the_users_files_stay(saves):
    start(saves, seed=1, checkpoint=saves)
    for name in USERS:
        files.write(f"run/{name}", "mine")
    with pytest.warns(TrainerWarning, match="earlier-1"):
        start(saves=False, seed=2)
    with pytest.warns(TrainerWarning, match="earlier-2"):
        start(seed=2)
    for seed in (1, 2):
        aside = f"run/earlier-{seed}"
        assert contents(aside).keys() == {*OUTPUTS, "settings.json"}
        assert {contents(aside)[name] for name in OUTPUTS} == {str(seed)}
        assert read_settings(aside)["seed"] == seed
    assert all(contents("run")[name] == "mine" for name in USERS)


def test_a_run_killed_before_its_first_checkpoint_starts_again_in_place():
    start()
    start(checkpoint=True)
    start(resumed=True)
    assert not list(Path("run").glob("earlier-*")) and not list(Path("run").glob("trainer-*"))


def test_another_seed_does_not_overwrite_even_a_run_that_was_killed_early():
    start(seed=1)
    start(seed=2)
    assert contents("run/earlier-1")["best.keras"] == "1"
    assert stored_seed("run") == 2


def write_results(run):
    for name in ("history.csv", "best.keras"):
        run.write_file(name, writing(f"step {run.step}"))
    run.write_file("saved_model", exporting(f"step {run.step}"))
    assert Path(run.path("best.keras")).read_text() == f"step {run.step}"


def test_the_users_files_keep_their_names_and_the_run_resumes_beside_them():
    names = ["run.json", "settings.json", "history.csv", "best.keras", "saved_model/graph", "train/notes.trainer"]
    for name in names:
        files.write(f"run/{name}", '{"seed": 5, "mine": true}')
    options = {"run_dir": "run", "seed": None, "callbacks": [Lambda(on_end=write_results)]}
    with pytest.warns(TrainerWarning, match="not written by this run.*writes run/trainer-") as caught:
        first = fit(Rate(), max_epochs=1, **options)
    assert len([warning for warning in caught if warning.category is TrainerWarning]) == 3
    fit(Rate(), max_epochs=2, **options)
    assert {Path("run", name).read_text() for name in names} == {'{"seed": 5, "mine": true}'}
    assert contents("run/trainer-saved_model") == {"graph": "step 2", "variables/data": "step 2"}
    stored = History.load("run")
    assert stored.steps == [1, 2] and stored.settings["trainer"]["seed"] == first.settings["trainer"]["seed"]


def test_a_config_becomes_the_users_once_it_is_edited():
    for text in ("a", "b", "c"):
        with RunDirectory("run", True) as directory:
            directory.begin(0, resumed=True, saves=True)
            directory.write("config.yaml", writing(text))
        if text == "b":
            Path("run/config.yaml").write_text("b  # and a comment")
    assert (contents("run")["config.yaml"], contents("run")["trainer-config.yaml"]) == ("b  # and a comment", "c")


def test_nothing_outside_the_directory_is_moved():
    for name in ("notes.txt", "data/table.csv", "all.csv"):
        files.write(name, "mine")
    outputs = ["../notes.txt", os.path.abspath("notes.txt"), "link/table.csv", "..", "", "own.txt"]
    files.write("run/run.json", json.dumps({"seed": 1, "outputs": outputs}))
    files.write("run/own.txt", "")
    os.symlink("../data", "run/link")
    for _ in range(2):
        with pytest.warns(TrainerWarning, match="earlier-"), RunDirectory("run", True) as directory:
            directory.begin(0, resumed=False, saves=False)
            directory.write("../all.csv", writing("asked for"))
            directory.write("own.txt", writing(""))
    assert [Path(name).read_text() for name in ("notes.txt", "data/table.csv")] == ["mine", "mine"]
    assert Path("all.csv").read_text() == "asked for"
    assert os.listdir("run/earlier-1") == os.listdir("run/earlier-2") == ["own.txt"]


def test_other_workers_write_nothing():
    with RunDirectory("run", False) as directory:
        directory.begin(0, resumed=False, saves=True)
        directory.write_settings({})
        directory.write("best.keras", writing(""))
        directory.check_still_ours()
        directory.mark_finished()
    assert os.listdir() == []
    assert (read_settings("run"), stored_seed("run")) == ({}, None)


def test_a_replaced_directory_gets_no_write_from_the_first_run():
    with RunDirectory("run", True) as first:
        store = Checkpoints(first.path)
        first.check_still_ours()
        shutil.rmtree("run")
        with RunDirectory("run", True):
            store.save(1, {})
            for call in (store.wait, first.check_still_ours, first.mark_finished, lambda: first.write_settings({})):
                with pytest.raises(OSError, match="deleted or replaced"):
                    call()
    assert os.listdir("run") == []


def test_a_file_is_replaced_whole_or_not_at_all():
    files.write("new/model.weights.h5", "old")
    with pytest.raises(KeyError), files.replacing("new/model.weights.h5") as scratch:
        assert scratch.endswith(".weights.h5")
        Path(scratch).write_text("half")
        raise KeyError
    assert contents("new") == {"model.weights.h5": "old"}


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_folder_is_replaced_and_what_the_user_added_to_it_stays(scheme):
    path = scheme + os.path.abspath("out/model")
    for text in ("first", "second", "third"):
        with files.replacing(path) as scratch:
            exporting(text)(scratch)
        if text == "second":
            files.write("out/model/assets.extra/warmup", "mine")
    with pytest.raises(KeyError), files.replacing(path) as scratch:
        exporting("half")(scratch)
        raise KeyError
    assert contents("out") == {
        "model/graph": "third",
        "model/variables/data": "third",
        "model/assets.extra/warmup": "mine",
    }


def test_a_finished_run_opens_on_a_read_only_disk(monkeypatch):
    options = {"run_dir": "run", "callbacks": [Lambda(on_start=write_results)]}
    first = fit(Rate(), **options)

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    for owner, name in [(os, "remove"), (os, "replace"), (os, "rename"), (Path, "touch"), (Path, "write_text")]:
        monkeypatch.setattr(owner, name, refuse)
    options["callbacks"] = [Lambda(on_end=lambda run: [run.write_file(name, refuse) for name in ("best.keras", "new")])]
    with pytest.warns(TrainerWarning) as caught:
        assert fit(Rate(), **options) == first
    finished, unwritten = (str(warning.message) for warning in caught if warning.category is TrainerWarning)
    assert "already finished" in finished and "read-only, so new is not written" in unwritten
    with pytest.raises(OSError, match="Cannot write to run"):
        fit(Rate(), max_epochs=2, **options)


def test_a_child_that_outlives_a_killed_run_holds_no_lock():
    ready, release = os.pipe(), os.pipe()
    run = os.fork()
    if not run:
        try:
            with RunDirectory("run", True):
                if not os.fork():
                    os.close(release[1])
                    os.write(ready[1], b"x")
                    os.read(release[0], 1)
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.close(ready[1])
    try:
        assert os.read(ready[0], 1) == b"x"
        os.waitpid(run, 0)
        with RunDirectory("run", True), pytest.raises(RuntimeError, match="Another fit"), RunDirectory("run", True):
            pass
    finally:
        for descriptor in (ready[0], *release):
            os.close(descriptor)


def test_a_scheme_that_tensorflow_lacks_is_named():
    assert "nosuch" not in tf.io.gfile.get_registered_schemes()
    for verb in (lambda path: fit(Rate(), run_dir=path), History.load):
        with pytest.raises(OSError, match="no file system for the scheme nosuch://") as caught:
            verb("nosuch://bucket/run")
        assert "Free some space" not in str(caught.value)
