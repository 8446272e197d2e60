"""A command line with only the words that are known to be harmless."""

import re
from collections.abc import Sequence
from itertools import pairwise

HIDDEN = "***"

_PROGRAM = re.compile(r"[\w.+?-]{1,64}")
_SCRIPT = re.compile(r"[\w .+?-]{1,100}\.(py|sh)")
_MODULE = re.compile(r"[A-Za-z_][\w.]{0,100}")
_RUNS_MODULES = re.compile(r"python[\d.]*t?|torchrun")
# In one letter case, unlike a key in base64.
_NAME = re.compile(r"(--?|\+\+?)?([a-z][a-z0-9_./-]{0,63}|[A-Z][A-Z0-9_]{0,63})")
_NUMBER = re.compile(r"-?(\d{1,9}(\.\d{0,9})?|\.\d{1,9})(e[-+]?\d{1,2})?")
_SENSITIVE = re.compile(
    r"(token|key|secret|pass(word|wd|phrase|code)?|pwd?|(?<![a-z])pin|auth|credentials?)$", re.IGNORECASE
)
_QUANTITIES = (
    "batch batches bs size steps iters iterations epoch epochs lr rate decay momentum dropout warmup interval "
    "accumulation accum layer layers head heads dim embd hidden width depth experts len length seq tokens samples "
    "workers threads processes gpus devices node nodes nnodes nproc rank ranks tp pp dp cp ep stage"
)
"""A number is kept only after a name that ends in one of these. After any other it may be a PIN."""
_CHOICES = (
    "true false yes no none auto cpu cuda gpu nccl gloo ddp fsdp fp32 tf32 fp16 bf16 fp8 float32 float16 bfloat16 "
    "adam adamw sgd eager sdpa flash full train eval python python3 torchrun run launch"
)
_IS_QUANTITY, _IS_CHOICE = frozenset(_QUANTITIES.split()), frozenset(_CHOICES.split())
_SHORTEST_SECRET = 6


def redact_command(words: Sequence[str]) -> tuple[str, ...]:
    """The program, the script or module, the names of flags and overrides, sizes, and a few common choices."""
    kept: list[str] = []
    flag, has_program, has_script = "", False, False
    for word in words:
        name, equals, value = word.partition("=")
        file = "" if "://" in word or equals else re.split(r"[/\\]", word)[-1]
        if _SENSITIVE.search(flag) or (flag == "-c" and not has_script):
            shown = HIDDEN
        elif equals and value.strip("=") and _is_name(name):
            shown = f"{name}={_value(name, value)}"
        elif word == "--" or (word.startswith("-") and not equals and _is_name(word)):
            shown = word
        elif re.match(r"-[A-Za-z]", word):
            shown = word[:2] + HIDDEN
        elif not has_program and _PROGRAM.fullmatch(file):
            shown, has_program = file, True
            has_script = bool(_SCRIPT.fullmatch(file))
        elif not has_script and _SCRIPT.fullmatch(file):
            shown, has_script = file, True
        elif (
            not has_script
            and flag == "-m"
            and _MODULE.fullmatch(word)
            and any(map(_RUNS_MODULES.fullmatch, kept))
        ):
            shown, has_script = word, word not in ("torch.distributed.run", "torch.distributed.launch")
        else:
            shown = _value(flag, word)
        has_script |= flag == "-c"
        kept.append(shown)
        flag = word if shown == word and word.startswith("-") and not equals else ""
    return tuple(kept)


def secrets_in(words: Sequence[str]) -> set[str]:
    """The values that a command line itself calls a token, a key or a password, which a script may repeat."""
    # Split again, for the command inside `bash -c`.
    parts = [part.strip("'\"") for word in words for part in word.split()]
    named = [
        (flag, value) for each in (words, parts) for flag, value in pairwise(each) if flag.startswith("-")
    ]
    named += [word.partition("=")[::2] for word in (*words, *parts)]
    found = {value for name, value in named if _SENSITIVE.search(name) and not value.startswith("--")}
    found |= {match[1] for part in parts if (match := re.search(r"://[^/:@]*:([^/]+)@", part))}
    return {value for value in found if len(value) >= _SHORTEST_SECRET}


def _is_name(name: str) -> bool:
    """After a single dash, all but the first letter may be a value, as in -pSECRET."""
    if re.fullmatch(r"-[^-].+", name):
        return name[1:] in _IS_QUANTITY
    return bool(_NAME.fullmatch(name))


def _value(name: str, value: str) -> str:
    if _SENSITIVE.search(name):
        return HIDDEN
    is_quantity = re.split(r"[-_./+]", name.lower())[-1] in _IS_QUANTITY
    return value if value.lower() in _IS_CHOICE or (is_quantity and _NUMBER.fullmatch(value)) else HIDDEN
