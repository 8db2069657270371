"""Finds secrets, by name or by form, so that no file, log or message holds one."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

MASK = "***"
_REPEATED = f"<{MASK}>"  # Replaces a known secret wherever else its value appears.
_ANY_KEY = "X0" * 16

# Names are matched in lower case, with `_` between their words.
_ALWAYS = re.compile(
    r"pass_?(word|phrase|code)|passwd|(secret(key|string|value)?|credential|(api|access|priv|private|auth)_?key|pwd)s?"
    r"(_|$)|(^|_)(pw|creds)(_|$)"
)
_SERVICES = (
    "api|access|auth|bearer|refresh|session|client|service|account|admin|master|app|bot|license|licence|signing|"
    "encryption|ssh|db|database|smtp|aws|gcp|azure|s3|google|openai|anthropic|hf|hub|huggingface|github|gitlab|slack|"
    "wandb|comet|neptune|mlflow|kaggle"
)
_IF_TEXT = re.compile(
    rf"(^|_)({_SERVICES})_?(key|token|pass|pat)s?(_|$)|(^|_)(key|token)s?_({_SERVICES})$"
    r"|(token|jwt|auth|auth_header|authorization|bearer|cookie|webhook(_url)?)$"
)
_UNLESS_A_WORD = re.compile(r"(^|_)(keys?|pass)$")  # `depth_key="depth"` names a column.
_IF_RANDOM = re.compile(r"(^|_)(key|token|tok|auth|api|pass|pat|dsn|salt|hmac|licen[cs]e|session|sig|signature)s?(_|$)")
_RANDOM = re.compile(r"[\w.+=-]{0,64}?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16}[\w.+=/-]*")
_OF_THE_DATA = re.compile(
    r"(^|_)(pad|padding|bos|eos|unk|unknown|oov|mask|cls|sep|start|end|stop|blank|special|label|target|input|output|"
    r"image|audio|text|feature|column|id|sort|group|join|cache|metric|monitor|loss|weight|x|y|eot|first|last|class|"
    r"placeholder|layer|batch|split)_?(token|key)s?$"
)
_WORD = re.compile(r"[A-Za-z]?[a-z_ ./-]{0,23}")
_SPECIAL_TOKEN = re.compile(r"<[\w|/]{1,16}>|\[\w{1,16}\]|\W{0,2}")

# Secrets that are recognized by format. In each alternative, the secret follows the captured prefix.
_FORMS = re.compile(
    r"(\b(?:sk-|[sr]k_(?:live|test)_|hf_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|pypi-|AIza|eyJ|ya29\.|gsk_|xai-|"
    r"r8_|dapi|wandb_v1_))"
    r"(?=[\w.-]{0,200}?[A-Z\d])(?=[\w.-]{0,200}?[A-Za-z\d]{12})[\w.-]{16,}"
    r"|(\b(?:AKIA|ASIA))[A-Z\d]{16,}"
    r"|(\b(?:[Bb]earer|Basic) )(?=[\w.~+/-]{0,200}?(?:[\d=]|\w[A-Z]))[\w.~+/=-]{6,}"
    r"|(hooks\.slack\.com/services/|discord\.com/api/webhooks/|api\.telegram\.org/bot)\S+"
    r"|([?&;](?i:key|sig|signature|x-amz-signature|x-goog-signature)=)[^&#\s'\"]+"
    r"|(\b[\w.-]{1,64}:)[^\s@]{1,512}(?=@tcp\()|((?<!\S)(?:-u|--user) +[\w.@-]{1,64}:)\S*[A-Za-z]\S*"
    r"|(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[\s\S]+"
)
_LOGIN = re.compile(
    r"(?<!abfs)(?<!abfss)(?<!wasbs)://(?!git@)([^/:@\s]{0,512})(:(?!\d+/)[^\s@]{0,512}(?:@[^/\s@]*)*)?@"
)
_LABEL = re.compile(r"""(?<![\w.-])(?:(--[\w.-]{1,80}) +(?!-)|([\w.-]{1,80})["']? {0,9}([=:]) {0,9})""")
_VALUE = re.compile(r"""(?:(?i:bearer|basic|token) +)?(?:"([^"]*)"|'([^']*)'|([^\s&;'"]+))""")


def masked(value: Any, name: str = "") -> Any:
    """JSON values with each secret replaced. Example: `masked({"api_key": "a1", "key_dim": 8})`"""
    return _masked(value, name, _long_ones(secrets_in(value, name)))


def masked_text(text: str, known: Iterable[str] = ()) -> str:
    """Masks the secrets that are recognizable by format, and those that are `known`."""
    for secret in sorted(known, key=len, reverse=True):
        edge = r"\b" if len(secret) < 8 and secret.isalnum() else ""
        text = re.sub(edge + re.escape(secret) + edge, _REPEATED, text)
    text = _FORMS.sub(lambda found: found[found.lastindex or 0] + MASK, text)
    return _without_labelled(_LOGIN.sub(_without_login, text))


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """Yields the values whose names mark them as secrets."""
    for its_name, member in _members(value, name):
        yield from secrets_in(member, "secret" if _is_secret(name, value) else its_name)
    if isinstance(value, str | int | float) and _is_secret(name, value):
        yield str(value)


def holds_mask(value: Any, name: str) -> bool:
    """Whether the value has a mask where `masked` could have put one. Elsewhere "***" is ordinary text."""
    if isinstance(value, str):
        return _REPEATED in value or (MASK in value and MASK in masked(value.replace(MASK, _ANY_KEY), name))
    return any(holds_mask(member, its_name) for its_name, member in _members(value, name))


def _masked(value: Any, name: str, known: set[str]) -> Any:
    if _is_secret(name, value):
        return MASK
    members = [_masked(member, its_name, known) for its_name, member in _members(value, name)]
    if isinstance(value, dict):
        return dict(zip((masked_text(key) if isinstance(key, str) else key for key in value), members, strict=True))
    if isinstance(value, list | tuple):
        return members
    return masked_text(value, known) if isinstance(value, str) else value


def _long_ones(secrets: Iterable[str]) -> set[str]:
    """The secrets that are too long and unusual to appear in another setting by chance."""
    return {secret for secret in secrets if len(secret) >= 8 and not _WORD.fullmatch(secret)}


def _members(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields (name to check, member) for a container: `keys={"openai": ...}` is checked as `openai_keys`."""
    if isinstance(value, dict):
        for key, member in value.items():
            label = value.get("name") if key == "value" else None  # As in a list of environment variables.
            fuller = f"{key}_{name}" if label is None else str(label)
            yield (fuller if _is_secret(fuller, member) else str(key)), member
    elif isinstance(value, list | tuple):
        for before, member in zip([None, *value], value, strict=False):
            is_flag = isinstance(before, str) and re.fullmatch(r"--[\w.-]+", before)
            is_pair = len(value) == 2 and isinstance(before, str) and isinstance(member, str)  # As a header is.
            is_named = is_flag or (is_pair and not _WORD.fullmatch(member) and _is_secret(str(before), member))
            yield (str(before) if is_named else name), member


def _is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", name)
    words = re.sub(r"[^a-z0-9]+", "_", spaced.lower()).rstrip("_0123456789")
    if _ALWAYS.search(words):
        return True
    if not isinstance(value, str) or _OF_THE_DATA.search(words) or _SPECIAL_TOKEN.fullmatch(value):
        return False
    if _IF_RANDOM.search(words) and _RANDOM.fullmatch(value):
        return True
    return bool(_IF_TEXT.search(words) or (_UNLESS_A_WORD.search(words) and not _WORD.fullmatch(value)))


def _without_login(found: re.Match) -> str:
    """Masks a URL's credentials. The user name stays, unless it looks like the key itself."""
    user, password = found[1], found[2] or ""
    if password in ("", ":", ":x-oauth-basic") or len(user) >= 20:
        return f"://{MASK}@"
    return f"://{user}:{MASK}@"


def _without_labelled(text: str) -> str:
    """Masks the value in `password=x`, `"token": "x"` and `--api-key x`."""
    pieces, done = [], 0
    for label in _LABEL.finditer(text):
        name = label[1] or label[2]
        value = _VALUE.match(text, label.end()) if label.start() >= done and _is_secret(name, _ANY_KEY) else None
        if value is None or name.lower() in ("key", "keys", "pass"):
            continue
        start, end = value.span(value.lastindex or 0)
        is_prose = label[3] != "=" and value.lastindex == 3 and _WORD.fullmatch(value[3].rstrip(","))
        if _is_secret(name, text[start:end]) and not (is_prose and (label[1] or "passw" not in name.lower())):
            pieces += [text[done:start], MASK]
            done = end
    return "".join([*pieces, text[done:]])
