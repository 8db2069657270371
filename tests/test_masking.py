"""Secrets, by name and by form: in what a run writes, and in what it says."""

import json

import pytest
from helpers import Rate, files, fit

from trainer import History
from trainer.masking import holds_mask, masked

KEY = "Zq7hunter2"
LONG = "Zq7hunter2" * 4
NAMES = """openai_key api_keys HFToken dbpassword APIKey apiKey X-Api-Key OPENAI_API_KEY hftoken wandb_key db_pass pw
aws_secret_access_key client_secret clientsecret access_tokens token token2 hf_token_read auth mistral_key key keys
sshKey slack_webhook passphrase credentials licenseKey"""
TEXTS = [
    f"https://{KEY}@host/a",
    f"https://{KEY}:@host",
    f"https://{KEY}:x-oauth-basic@host",
    f"postgresql://me:{KEY}@host:5432/db",
    f"postgresql://me:a/b@{KEY}@host/db",
    f"redis://:{KEY}@host",
    f"https://host/a?token={KEY}&b=1",
    f"https://host/a?b=1&key={KEY}",
    f"https://host/a?sv=1&sig={KEY}",
    f"https://host/a?X-Amz-Signature={KEY}",
    f"host=a password={KEY} user=me",
    f"Server=a;Pwd={KEY};AccountKey={KEY}==",
    f"Client(api_key='a {KEY}')",
    f'{{"accessToken": "{KEY}"}}',
    f"password: {KEY}",
    f"Authorization: Bearer {KEY}",
    f"Bearer {KEY}",
    f"fetch --api-key {KEY} --n 3",
    f"--password={KEY}",
    f"sk-proj-{LONG}",
    f"use hf_{LONG}",
    f"ghp_{LONG}",
    f"eyJ{LONG}.{LONG}.{KEY}",
    f"https://hooks.slack.com/services/T0/B0/{KEY}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{KEY}\n-----END RSA PRIVATE KEY-----",
]
ORDINARY = {
    "key_dim": 64,
    "pad_token": "PAD0",
    "image_token": "<image>",
    "max_tokens": 9,
    "special_tokens": ["<s>", "CLS"],
    "tokenizer": "bert",
    "num_key_value_heads": 2,
    "label_key": "Class1",
    "depth_key": "depth",
    "keys": ["image", "label"],
    "rng_key": 7,
    "monkey": "X1",
    "author": "Me2",
    "secretion": 0.5,
    "forward_pass": "fast",
    "use_auth_token": True,
    "hf_token": None,
    "api_key": "",
    "urls": ["gs://bucket/a@b", "https://host:8080/a@b?page=2", "ssh://git@host/a.git", "hf://datasets/a/b@main"],
    "folder": "data/hf_datasets_cache_2024/sk-learn-baseline-v2",
    "prompt": "The secret: be kind. Basic arithmetic, sorted with key=len, pad_token=0",
}


def test_a_run_writes_no_secret_and_keeps_all_else():
    module = Rate()
    vars(module).update(ORDINARY, texts=TEXTS, named=dict.fromkeys(NAMES.split(), KEY))
    vars(module).update(options=["--token", KEY], service={"keys": {"openai": "hunter"}}, password=1234)
    history = fit(module, run_dir="run")
    assert [path for path, content in files("run").items() if b"hunter" in content] == []
    stored = History.load("run").settings["module"]
    assert stored == history.settings["module"] and stored["password"] == "***"
    assert {name: stored[name] for name in ORDINARY} == ORDINARY


@pytest.mark.parametrize("name", NAMES.split())
def test_a_name_in_any_spelling(name):
    assert masked({name: KEY}) == {name: "***"}


@pytest.mark.parametrize("text", TEXTS)
def test_a_form_under_any_name_leaves_a_mask_that_is_known_again(text):
    shown = masked(text, "note")
    assert "hunter" not in shown and holds_mask(shown, "note") and masked(shown, "note") == shown


def test_a_secret_is_also_found_inside_another_setting():
    assert KEY not in json.dumps(masked({"api_key": KEY, "url": f"https://host/v1/{KEY}/data"}))


@pytest.mark.parametrize("piece", ["a", "a=", "://a", "sk-", "--a ", "Bearer "])
def test_a_long_text_with_no_secret_stays(piece):
    assert masked(piece * 5000) == piece * 5000
