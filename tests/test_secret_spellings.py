"""Secrets as people hold them, and ordinary settings that only look like them."""

from helpers import Rate, files, fit

from trainer import History
from trainer.masking import holds_mask

KEY = "Zq8xT31kLm9PvB27"
NAMES = "jwt passcode secretkey dbpwd privkey token_hf key_openai auth_header groq_api sentry_dsn hmac pat signing_salt"
FORMS = [
    f"sk_test_{KEY}",
    f"gsk_{KEY}",
    f"wandb_v1_{KEY}",
    f"me:{KEY}@tcp(host:3306)/db",
    f"https://api.telegram.org/bot12345:{KEY}/sendMessage",
    f"curl -u me:{KEY} host",
    f"https://host/?a=1&amp;sig={KEY}",
    [["Authorization", f"{KEY}1"]],
    {"name": "HF_TOKEN", "value": f"{KEY}2"},
]
ORDINARY = {
    "layer_key": "block3",
    "split_key": "train[:80%]",
    "class_token": "mean",
    "api": "v2",
    "license": "Apache-2.0",
    "commit": "7e04972c1c5fc54e1ac015e1c7899",
    "columns": ["token", "label"],
    "setting": {"name": "depth", "value": "B16"},
    "command": "docker run -u 1000:1000 image",
}


def test_none_reaches_a_file_and_the_ordinary_ones_stay():
    secrets = {name: f"{KEY}x{index}" for index, name in enumerate(NAMES.split())}  # None gives another away.
    secrets |= {f"note{index}": form for index, form in enumerate(FORMS)}
    module = Rate()
    vars(module).update(ORDINARY | secrets)
    fit(module, run_dir="run", compile="eager")
    assert [path for path, content in files("run").items() if KEY.encode() in content] == []
    stored = History.load("run").settings["module"]
    assert {name: stored[name] for name in ORDINARY} == ORDINARY
    assert [name for name in secrets if not holds_mask(stored[name], name)] == []
