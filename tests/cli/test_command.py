"""The command, called in this process. Where training is not the point, `fit` only notes what it was given."""

import codecs
import io
import os
import re
import shlex
import shutil
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, Mean, Rate, crash, files, fit, sgd

import callbacks
from trainer import History, Report, Trainer, TrainerWarning, schedules
from trainer.cli import command, launcher, npz

FILE = ROOT / "tests" / "cli" / "cli_project.py"
QUICK = "--accelerator cpu --compile graph --progress false"


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)


@pytest.fixture
def run(capsys):
    """Gives what was printed. @ stands for the user's file."""

    def run(line, code=0):
        try:
            ended = command.main([word.replace("@:", f"{FILE}:") for word in shlex.split(line)])
        except SystemExit as exit:
            ended = exit.code
        printed = capsys.readouterr()
        assert ended == code, printed.err
        return printed.err if code == 2 else printed.out

    return run


@pytest.fixture
def asked(run, monkeypatch):
    """Gives the Trainer and the Module of a `fit`."""
    calls = []
    monkeypatch.setattr(Trainer, "fit", lambda trainer, module: calls.append((trainer, module)))

    def asked(line):
        run(f"fit {line}")
        return calls[-1]

    return asked


def test_fit_resume_compare_and_evaluate(run):
    # At rate 0.25 each step halves the way to y, so w goes 2, 3, 3.5. Validation wants 2.
    line = f"fit @:Target {QUICK} --optimizer sgd --schedule 0.25 --callbacks+=BestCheckpoint --seed 0"
    run(f"{line} --max_epochs 2 --run_dir runs/a")
    run("fit --config runs/a/config.yaml --max_epochs 3")
    run(f"{line} --max_epochs 1 --module.y 8 --run_dir runs/more/b")
    assert History.load("runs/a").history["val_loss"] == [0, 1, 2.25]
    os.symlink("a", "runs/0-latest")
    os.symlink("..", "runs/more/loop")
    table = [row.split() for row in run("runs --sort val_loss").splitlines()]
    assert re.fullmatch(r"time( \d\d:\d\d){2}", " ".join(row.pop(4) for row in table)), table
    assert table == [
        ["run", "max_epochs", "module.y", "status", "step", "loss", "val_loss", "best_step", "best_val_loss"],
        ["runs/more/b", "1", "8", "finished", "1", "64", "0", "1", "0"],
        ["runs/a", "3", "4", "finished", "3", "1", "2.25", "1", "0"],
    ]
    assert "Did you mean 'val_loss'" in run("runs --sort val_los", 2)
    assert run("evaluate runs/a --split test --checkpoint best") == "loss: 4.0\n"
    assert run("evaluate runs/a --split test") == "loss: 12.25\n"
    assert run("evaluate runs/more/b") == "loss: 0.0\n"

    before = Path("runs/a/config.yaml").read_text()
    with pytest.warns(TrainerWarning, match="already finished"):
        run("fit --config runs/a/config.yaml --module.y 5")
    assert "another run" in run("fit --config runs/a/config.yaml --max_epochs 9 --seed 1", 2)
    assert Path("runs/a/config.yaml").read_text() == before and "max_epochs: 3\n" in before


def test_the_config_repeats_a_run_that_drew_its_seed_and_asks_for_its_secret(run):
    run(f"fit @:Noisy {QUICK} --max_epochs 2 --batch_size 11 --module.hf_token hunter2")
    assert not any(b"hunter2" in content for content in files("runs").values())
    again = "fit --config runs/Noisy-1/config.yaml --run_dir b"
    assert "Give --module.hf_token again" in run(again, 2)
    run(f"{again} --module.hf_token hunter2")
    assert History.load("b").history == History.load("runs/Noisy-1").history


def test_a_run_that_a_callback_refuses_has_no_config(run):
    line = f"fit @:Target {QUICK} --run_dir a --callbacks EarlyStopping --callbacks.monitor val_los"
    assert "monitors 'val_los'" in run(line, 2)
    assert not os.path.exists("a/config.yaml")


def test_a_scripts_run_is_evaluated_with_its_source(run):
    fit(Mean([4.0]), run_dir="a", optimizer=sgd(0.5))
    assert "Give --source" in run("evaluate a", 2)
    assert run(f"evaluate a {QUICK} --source @:Target --module.y 2") == "loss: 9.0\n"


def test_check_gives_its_report(run):
    assert "no blockers" in run("check @:Target --accelerator tpu")


def test_verify_gets_a_new_module_each_time_and_a_problem_is_exit_code_1(run, monkeypatch):
    def verify(trainer, make_module):
        assert make_module() is not make_module()
        return Report("verify", [f"y is {make_module().y} on {trainer.accelerator}"])

    monkeypatch.setattr(Trainer, "verify", verify)
    assert "y is 3.0 on gpu" in run("verify @:Target --module.y 3 --accelerator gpu", 1)


def test_a_fault_in_the_users_code_keeps_its_traceback(run):
    with pytest.raises(ValueError, match="a fault of the user's"):
        run(f"fit @:Broken {QUICK}")


@pytest.mark.parametrize("given", ["--module.api_key hunter2", "--module.api_key=hunter2", "--config a.yaml"])
def test_a_traceback_holds_no_secret(run, capsys, given):
    Path("a.yaml").write_text("module: {api_key: hunter2}")
    with pytest.raises(ConnectionError) as caught:
        run(f"fit @:Refused {QUICK} {given}")
    sys.excepthook(caught.type, caught.value, caught.tb)
    printed = capsys.readouterr().err
    assert 'cli_project.py", line' in printed and "<***> is not accepted" in printed and "db://me:***@host" in printed
    assert "hunter2" not in printed and "swordfish" not in printed


def test_nor_does_a_report(run):
    printed = run(f"verify @:Refused {QUICK} --module.api_key hunter2", 1)
    assert "raised ConnectionError" in printed and "hunter2" not in printed and "swordfish" not in printed


def test_runs_tells_which_have_ended_and_fits_a_terminal(run, monkeypatch):
    quick = {"compile": "eager", "log_every": None, "batch_size": 1}
    fit(Rate(2), run_dir="runs/a", **quick)
    fit(Rate(2), run_dir="runs/b", max_steps=9, callbacks=[callbacks.Lambda(on_step=lambda run: run.stop())], **quick)
    fit(Rate(2), run_dir="runs/c", max_steps=9, max_time="0.000001 s", **quick)
    crash(Rate(2), 1, run_dir="runs/d", **quick)
    fit(Rate(2), run_dir="runs/e", checkpoint_every=None, **quick)
    header, *rows = (re.split(" {2,}", line) for line in run("runs").splitlines())
    assert [row[header.index("status")] for row in rows] == ["finished", "stopped", "unfinished", "unfinished", "-"]

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    printed = run("runs")
    assert max(map(len, printed.splitlines())) <= 40
    headers = [table.splitlines()[0].split() for table in printed.split("\n\n")]
    assert {each[0] for each in headers} == {"run"} and [name for each in headers for name in each[1:]] == header[1:]


def test_flags_make_the_parts(asked):
    trainer, module = asked(
        "--max_steps 1e3 @:halved --module.y 3 --validate_on test --devices [0,1] --log_every null --run_dir 1e-3 "
        "--optimizer adamw --optimizer.weight_decay 1e-2 --update nothing "
        "--schedule StepDecay --schedule.rate 1 --schedule.factor .5 --schedule.at '[3, 2 epochs]' "
        "--callbacks+=EarlyStopping --callbacks.patience 5 --callbacks+ Note --callbacks.folder notes"
    )
    assert (module.y, trainer.max_steps, trainer.validate_on, trainer.devices) == (1.5, 1000, ("test",), (0, 1))
    assert (trainer.log_every, trainer.run_dir, trainer.update[0].__name__) == (None, "1e-3", "nothing")
    assert type(trainer.optimizer) is keras.optimizers.AdamW and trainer.optimizer.weight_decay == 0.01
    assert trainer.schedule == schedules.StepDecay(1, 0.5, at=[3, "2 epochs"])
    stopping, note, _ = trainer.callbacks
    assert (type(stopping), stopping.patience, note.folder) == (callbacks.EarlyStopping, 5, Path("notes"))


def test_a_flag_reaches_the_last_of_a_configs_callbacks_that_takes_it(asked, run):
    Path("c.yaml").write_text("callbacks: [ReduceOnPlateau, EarlyStopping, CSVLog]")
    plateau, stopping, log, _ = asked("@:Target --config c.yaml --callbacks.patience 17 --callbacks.path a")[
        0
    ].callbacks
    assert (plateau.patience, stopping.patience, log.path) == (callbacks.ReduceOnPlateau().patience, 17, "a")
    assert "BestModel" in run("fit @:Target --config c.yaml --callbacks+=BestModel --callbacks.patience 17", code=2)


def test_a_rate_that_the_configs_schedule_overrules_is_warned_of(asked):
    Path("c.yaml").write_text("schedule: 0.25")
    with pytest.warns(TrainerWarning, match="has no effect"):
        asked("@:Target --config c.yaml --optimizer.learning_rate 0.01")
    asked("@:Target --config c.yaml --optimizer.learning_rate 0.01 --schedule null")


def test_an_optimizer_that_is_left_out_stays_the_default(asked):
    assert asked("@:Target")[0].optimizer is Trainer().optimizer
    assert asked("@:Target --optimizer.beta_1 0.5")[0].optimizer.beta_1 == 0.5


CONFIG = f"""\
# Größe
source: {FILE}:Target
module:
  y: 1e-3
optimizer:
  a: sgd
  b: {{class_path: keras.optimizers.SGD, init_args: {{momentum: 9e-1}}}}
schedule:
  a: falling
  b:
    class_path: CosineDecay
    init_args: {{initial_learning_rate: 1e-2, decay_steps: 10}}
update: [a, a, b]
callbacks: [CSVLog]
max_epochs: 2
"""


@pytest.mark.parametrize(
    "content",
    [CONFIG.encode(), codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(), CONFIG.encode("utf-16")],
    ids=["plain", "notepad", "powershell"],
)
def test_a_config_as_people_save_it(asked, content):
    Path("a.yaml").write_bytes(content)
    Path("b.yaml").write_text("max_epochs: 3\nseed: 1\n")
    trainer, module = asked("--seed 2 --config a.yaml --config b.yaml --optimizer.a.momentum 0.5")
    assert (module.y, trainer.max_epochs, trainer.seed, trainer.update) == (0.001, 3, 2, ("a", "a", "b"))
    assert [each.momentum for each in trainer.optimizer.values()] == [0.5, 0.9]
    assert (trainer.schedule["a"](3), trainer.schedule["b"].initial_learning_rate) == (0.25, 0.01)


def test_every_kind_of_argument_comes_back_from_the_config(asked, run):
    secrets = "--module.hub.api_key hunter2 --module.password 1234"
    line = f"@:Everything --module.size 3 --module.name 1e-3 --module.kind LARGE --module.sizes [4] {secrets}"
    first = asked(line)[1].given
    text = run(f"fit {line} --print_config")
    assert "hunter2" not in text and "1234" not in text and "folder: data" in text
    Path("a.yaml").write_text(text)
    assert "--module.hub.api_key and --module.password" in run("fit --config a.yaml", 2)
    second = asked(f"--config a.yaml {secrets}")[1].given
    assert first.pop("table") is second.pop("table") and first == second
    assert (first["name"], first["kind"].name, first["sizes"], first["password"]) == ("1e-3", "LARGE", (4,), 1234)


def test_stars_are_a_mask_only_where_a_secret_stood(asked, run):
    Path("a.yaml").write_text("callbacks: [{class_path: Note, init_args: {folder: a, text: '***'}}]")
    assert asked("@:Target --config a.yaml")[0].callbacks[0].text == "***"
    Path("a.yaml").write_text("callbacks: [{class_path: Note, init_args: {folder: a, text: 'db://me:***@host'}}]")
    assert "Give --callbacks.text again" in run("fit @:Target --config a.yaml", 2)
    assert asked("@:Target --config a.yaml --callbacks.text db://me:pw@host")[0].callbacks[0].text == "db://me:pw@host"


def test_a_runs_own_config_resumes_it_wherever_it_has_moved(run):
    run(f"fit @:Target {QUICK} --max_epochs 1 --run_dir a")
    os.renames("a", "elsewhere/b")
    run("fit --config elsewhere/b/config.yaml --max_epochs 2")
    assert History.load("elsewhere/b").steps == [1, 2]
    assert not os.path.exists("a")


def test_a_number_is_one_also_for_a_setting_that_takes_text(asked):
    trainer, _ = asked("@:Target --devices 2 --log_every 3 --validate_every 4 --checkpoint_every 5")
    assert (trainer.devices, trainer.log_every, trainer.validate_every, trainer.checkpoint_every) == (2, 3, 4, 5)


def test_a_number_in_quotes_is_a_number_but_for_a_path(asked):
    Path("a.yaml").write_text('{schedule: "1e-3", max_epochs: "20", run_dir: "010"}')
    trainer, _ = asked("@:Target --config a.yaml")
    assert (trainer.schedule, trainer.max_epochs, trainer.run_dir) == (0.001, 20, "010")


def test_a_configs_source_is_found_from_another_folder(asked):
    os.makedirs("project/runs/a")
    Path("project/moved_project.py").write_text("from helpers import Rate")
    Path("project/runs/a/config.yaml").write_text("source: moved_project.py:Rate")
    assert type(asked("--config project/runs/a/config.yaml")[1]).__name__ == "Rate"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fitt", "no verb 'fitt'. Did you mean 'fit'"),
        ("fit", "Name the Module"),
        ("fit nowhere.py:Target", "no file nowhere.py"),
        ("fit nowhere.at_all:Target", "No module named 'nowhere'"),
        (f"fit {FILE}", "Name the Module after a colon"),
        ("fit @:Targt", "Did you mean 'Target'"),
        ("fit @:Hub", "not a subclass of Module"),
        ("fit @:Target --max-epochs 3", "no setting 'max-epochs'. Did you mean 'max_epochs'"),
        ("fit @:Target --y 3", "Did you mean 'module.y'"),
        ("fit @:Target --module.z 3", "no setting 'module.z'. The choices are 'y'"),
        ("fit @:Target --module.y far", '"module.y": Expected float. Got value: far'),
        ("fit @:Target --max_epochs 2.5", "max_epochs must be a whole number"),
        ("fit @:Target --progress", "Each flag takes one value"),
        ("fit @:Target --workers 0", "workers must be a whole number"),
        ("fit @:Everything", "Give --module.size"),
        ("fit @:Target --optimizer adamm", "Did you mean 'Adam"),
        ("fit @:Target --optimizer sgd --optimizer.momentun 1", "Did you mean 'momentum'"),
        ("fit @:Target --optimizer '{name: sgd}'", "Describe a class as"),
        ("fit @:Target --schedule Cosine", "Give --schedule.peak"),
        ("fit @:Target --schedule.peak 1", "Name that class first"),
        ("fit @:Target --schedule '{class_path: Cosine, peak: 1}'", "go under `init_args`"),
        ("fit @:Target --callbacks+=EarlyStoping", "Did you mean 'EarlyStopping'"),
        ("fit @:Target --devices 0 1", "Each flag takes one value"),
        ("fit @:Target --max_epochs.x 1", "no setting 'max_epochs.x'"),
        ("fit @:Holder --module.value '#f00'", "would be read as a comment"),
        ("fit @:Everything --module.size 1 --module.hub.retrys 1", "Did you mean 'retries'"),
        ("export nowhere", "export RUN_DIR PATH"),
        ("fit @:Target --config nowhere.yaml", "no config file nowhere.yaml"),
        ("evaluate", "Name the run's directory"),
        ("evaluate nowhere", "no run in nowhere"),
        ("runs nowhere", "no run in nowhere"),
    ],
)
def test_a_mistake_gets_a_message(run, line, message):
    assert message in run(line, 2)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_epoch: 3", "no setting 'max_epoch'. Did you mean 'max_epochs'"),
        ("module: {z: 3}", "no setting 'module.z'"),
        ("trainer: {max_epochs: 3}", "no setting 'trainer"),
        ("module: a.py:A", "`source: file.py:Class`"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("module:\n\ty: 3", "a.yaml is not valid YAML"),
        ("max_epochs = 3", "must hold settings by name"),
    ],
)
def test_a_mistake_in_a_config_gets_a_message(run, text, message):
    Path("a.yaml").write_text(text)
    assert message in run("fit @:Target --config a.yaml", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a: &a [1, 1, 1]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "50,000 values",
        ),
        (
            "a: &a {k: 1}\n"
            + "".join(f"{b}: &{b} {{<<: [{f'*{a},' * 9}]}}\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "5,000 keys",
        ),
        ("a: &a [*a]", "32 levels"),
        (f"callbacks: [{'CSVLog,' * 3000}]", "200 members"),
        ("module:\n" + "".join(f"  key{index}: 1\n" for index in range(10_000)), "5,000 keys"),
        ("a: " + "[" * 200_000, "32 levels"),
        ("".join(" " * depth + "a:\n" for depth in range(2000)), "1,000,000 characters"),
        (f"a: &a {'x' * 500_000}\nb: [*a, *a, *a]", "1,000,000 characters"),
    ],
    ids=["aliases", "merges", "cycle", "parts", "keys", "brackets", "indents", "long aliases"],
)
def test_a_config_past_a_limit_is_refused(run, text, message):
    Path("a.yaml").write_text(text)
    assert message in run("fit @:Target --config a.yaml", 2)


@pytest.mark.parametrize(
    ("text", "value"),
    [("010", 10), ("off", "off"), ("NO", "NO"), ("-1e-3", -0.001), ("1:30", "1:30"), ("2024-01-02", "2024-01-02"),
     ("1_000", 1000), ("false", False), ("[010, on]", [10, "on"]), ("précision", "précision"), ("=", "=")],
)  # fmt: skip
def test_a_value_is_what_was_typed_in_a_flag_a_config_and_a_printed_config(asked, run, text, value):
    Path("a.yaml").write_text(f"module:\n  value: {text}", encoding="utf-8")
    Path("b.yaml").write_text(run("fit @:Holder --config a.yaml --print_config"), encoding="utf-8")
    for line in (f"@:Holder --module.value '{text}'", "@:Holder --config a.yaml", "--config b.yaml"):
        assert repr(asked(line)[1].value) == repr(value)


@pytest.mark.parametrize("text", ["#ff0000", "Q: why", "- a", "a # b"])
def test_a_flag_that_only_looks_like_yaml_is_text(asked, text):
    assert asked(f"@:Holder --module.label '{text}'")[1].label == text


def test_an_argument_that_is_an_object_comes_back_with_its_default_secret_left_to_the_code(asked, run):
    Path("a.yaml").write_text(run("fit @:Holder --module.store cli_project.Store --module.store.size 3 --print_config"))
    assert vars(asked("--config a.yaml")[1].store) == {"size": 3, "api_key": "from the code"}


def test_an_empty_dict_is_a_value(asked):
    assert asked("@:Everything --module.size {}")[1].given["size"] == {}


def test_a_switch_takes_the_words_of_old_yaml_and_typed_text_stays_text(asked):
    Path("a.yaml").write_text("shuffle: no\nmodule.augment: off\ncallbacks: [{class_path: EarlyStopping}]")
    flags = "--progress off --module.name 010 --callbacks.restore_best_weights yes --callbacks.monitor 010"
    trainer, module = asked(f"@:Holder --config a.yaml {flags}")
    assert (trainer.shuffle, trainer.progress, module.augment, module.name) == (False, False, False, "010")
    assert (trainer.callbacks[0].restore_best_weights, trainer.callbacks[0].monitor) == (True, "010")


@pytest.mark.parametrize(
    "given",
    ["password: hunter2: x", "password: *hunter2", "password: !hunter2 x", 'password: "hunter2', "password: @hunter2",
     "password: !!int hunter2", "password: hunter2", "hub: {api_key: [hunter2]}", "--module.password hunter2",
     "--module.pasword=hunter2", "--module.password= hunter2", "--module.hub '{api_key: hunter2, retries: x}'"],
)  # fmt: skip
def test_a_message_holds_no_secret(run, given):
    Path("a.yaml").write_text("" if given.startswith("--") else f"module:\n  {given}")
    flags = given if given.startswith("--") else ""
    assert "hunter2" not in run(f"fit @:Everything --module.size 1 --config a.yaml {flags}", 2)


def test_a_config_in_the_runs_directory_stays_the_users_and_the_same_command_resumes(run):
    mine = f"# Mine\nsource: {FILE}:Noisy\nmodule:\n  hf_token: hunter2  # Private\n"
    os.mkdir("exp")
    Path("exp/config.yaml").write_text(mine)
    for epochs in (1, 2):
        run(f"fit --config exp/config.yaml --run_dir exp {QUICK} --max_epochs {epochs}")
    assert History.load("exp").steps == [1, 2] and Path("exp/config.yaml").read_text() == mine
    assert [path.name for path, content in files("exp").items() if b"hunter2" in content] == ["config.yaml"]
    assert "max_epochs: 2" in Path("exp/trainer-config.yaml").read_text()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run whose w goes 2, 3, 3.5, of which the first is the best."""
    path = tmp_path_factory.mktemp("finished") / "run"
    flags = f"{QUICK} --optimizer sgd --schedule 0.25 --callbacks+=BestCheckpoint --max_epochs 3 --batch_size 2"
    with mock.patch.object(sys, "path", list(sys.path)):
        assert command.main(["fit", f"{FILE}:Served", "--run_dir", str(path), *flags.split()]) == 0
    return path


@pytest.mark.parametrize("source", ["planted_a.py:M", "theirs/planted_b.py:M", "theirs.planted_c:M"])
def test_code_in_a_runs_directory_is_imported_only_if_source_names_it(run, finished, source):
    shutil.copytree(finished, "theirs")
    name = re.search(r"planted_.", source)[0]
    Path(f"theirs/{name}.py").write_text("open('ran', 'w').close()\nfrom cli_project import Served as M")
    config = Path("theirs/config.yaml")
    config.write_text(config.read_text().replace(f"{FILE}:Served", source))
    for line in ("evaluate theirs", "export theirs out", "predict theirs --output a.npz"):
        assert "name the Module with --source" in run(line, 2)
    assert not os.path.exists("ran")
    assert run(f"evaluate theirs --source theirs/{name}.py:M") == "loss: 2.25\n"


def test_predict_writes_the_outputs_for_a_split_in_order(run, finished):
    for flags, w in [("", 3.5), ("--checkpoint best --devices 2", 2)]:
        assert "predictions (5, 1)" in run(f"predict {finished} --split test --output out/a.npz {flags}")
        assert np.load("out/a.npz")["predictions"].ravel().tolist() == [w * x for x in range(5)]
    assert "Name the .npz file" in run(f"predict {finished} --output a.csv", 2)
    assert "no setting 'max_epochs'" in run(f"predict {finished} --output a.npz --max_epochs 1", 2)
    assert os.listdir() == ["out"] and os.listdir("out") == ["a.npz"]


def test_export_serves_the_checkpoint_that_is_asked_for(run, finished):
    run(f"export {finished} served --checkpoint best")
    assert tf.saved_model.load("served").serve(tf.constant([[3.0]])).numpy().tolist() == [[6]]


def test_any_outputs_load_with_no_pickle():
    def batch(word):
        return {"text": np.array([word], object), "heads": (np.ones((1, 2), tf.bfloat16.as_numpy_dtype), np.arange(1))}

    npz.write("a.npz", [batch(b"a"), batch("été".encode())])
    assert {name: array.tolist() for name, array in np.load("a.npz", allow_pickle=False).items()} == {
        "text": [b"a", "été".encode()],
        "heads.0": [[1, 1], [1, 1]],
        "heads.1": [0, 0],
    }
    with pytest.raises(ValueError, match="Pad all inputs"):
        npz.write("a.npz", [np.ones((1, 2)), np.ones((1, 3))])
    with pytest.raises(ValueError, match="one name"):
        npz.write("a.npz", [{"a.b": np.ones(1), "a": {"b": np.zeros(1)}}])
    assert os.listdir() == ["a.npz"] and "text" in np.load("a.npz")


def test_the_outputs_are_never_all_in_memory():
    tracemalloc.start()
    npz.write("a.npz", (np.full((100, 1000), index, "float32") for index in range(100)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4e6 and np.load("a.npz")["predictions"][::100, 0].tolist() == list(range(100))


def test_text_prints_under_an_ascii_locale(asked, finished, monkeypatch):
    os.symlink(finished, "précis")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert command.main(["fit", f"{FILE}:Holder", "--module.name", "précision", "--print_config"]) == 0
    Path("a.yaml").write_bytes(sys.stdout.buffer.getvalue())
    assert command.main(["runs", "précis"]) == 0 and b"pr\\xe9cis" in sys.stdout.buffer.getvalue()
    assert asked("--config a.yaml")[1].name == "précision"


def test_a_branch_and_keras_callbacks_are_flags_and_come_back_from_the_config(asked, run):
    flags = "--start_from [runs/a,best] --overfit_batches 2 --shard_optimizer true --callbacks+=EarlyStopping "
    flags += "--callbacks+=keras.callbacks.EarlyStopping --callbacks+=ModelCheckpoint --callbacks.filepath a.keras"
    Path("a.yaml").write_text(run(f"fit @:Target {flags} --print_config"))
    for trainer, _ in (asked(f"@:Target {flags}"), asked("--config a.yaml")):
        assert (tuple(trainer.start_from), trainer.overfit_batches, trainer.shard_optimizer) == (
            ("runs/a", "best"),
            2,
            True,
        )
        ours, adapter, _ = trainer.callbacks
        theirs, saving = adapter.callbacks
        assert (type(ours), type(theirs)) == (callbacks.EarlyStopping, keras.callbacks.EarlyStopping)
        assert saving.filepath == "a.keras"


def test_a_config_that_the_last_release_stored_gives_the_same_trainer(asked):
    trainer, module = asked(f"--config {ROOT}/tests/cli/released_config.yaml @:Everything --module.hub.api_key a")
    assert (module.given["name"], module.given["kind"].name, module.given["sizes"]) == ("off", "LARGE", (1, 2))
    assert (trainer.optimizer.weight_decay, trainer.schedule) == (0.01, schedules.Cosine(0.01, warmup=5))
    assert [type(each).__name__ for each in trainer.callbacks[:2]] == ["CSVLog", "EarlyStopping"]
    assert (trainer.callbacks[1].patience, trainer.validate_on, trainer.checkpoint_every) == (5, ("val",), "5 min")


def test_help_comes_from_the_signatures(run):
    words = " ".join(run("fit @:Target --help").split())
    assert "--module.y Y What the weight is drawn to. (default: 4.0)" in words
    assert "--accumulate X Batches in a step. (default: 1)" in words
    assert "--schedule.restarts" in run("fit --schedule.help Cosine")
    for verb, purpose in command.VERBS.items():
        assert purpose in run("--help") and f"tf-trainer {verb}" in run(f"{verb} --help")


def test_workers_are_launched_once_and_before_the_users_file_is_imported(run, asked, monkeypatch):
    launched = []
    monkeypatch.setattr(launcher, "launch", lambda *given: launched.append(given) or 7)
    Path("a.yaml").write_text("workers: 3")
    run("fit nowhere.py:A --workers 2", 7)
    run("fit --config a.yaml", 7)
    assert launched == [(2, ["fit", "nowhere.py:A", "--workers", "2"]), (3, ["fit", "--config", "a.yaml"])]
    monkeypatch.setenv(
        "TF_CONFIG", '{"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}, "task": {"type": "worker", "index": 0}}'
    )
    monkeypatch.setattr(launcher, "join", lambda: launched.append("joined"))
    asked("@:Target --workers 2")
    assert launched[2:] == ["joined"]
