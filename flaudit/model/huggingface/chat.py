"""Turning chat messages into a prompt.

A chat template is a program, so a log holds only its digest. It is read from a model that the operator chose, and
runs in Jinja's sandbox, in a process with limits on time and memory.
"""

import hashlib
import json
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.model.huggingface.base import find_base, read_json, require_base
from flaudit.roundlog.schema import Pretrained
from flaudit.support.tables import read_text

_SECONDS = 20
_ADVICE = "save the prompt as the model received it in a .txt file"
# transformers' own tag, which only marks the replies for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")
_RENDERER = """
import json, resource, sys
from jinja2.sandbox import ImmutableSandboxedEnvironment
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
template, names = json.load(sys.stdin)
jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
jinja.globals["raise_exception"] = sys.exit
json.dump(jinja.from_string(template).render(names)[: 2**20], sys.stdout)
"""


def template_digest(folders: Iterable[Path]) -> str | None:
    """Return the SHA-256 of the nearest chat template."""
    template = next(filter(None, map(_template_in, folders)), None)
    return template and hashlib.sha256(template.encode(errors="replace")).hexdigest()


def prompt_of(request: Mapping[str, Any], described: Pretrained, base: str | None) -> str:
    """Return the conversation as the model reads it. One that generates is asked for its next message.

    The request holds the template's variables: `messages`, and perhaps others such as `tools`.
    """
    if described.chat_template is None:
        raise InsufficientEvidenceError(f"the model was saved without a chat template; {_ADVICE}")
    logged = described.base
    # A folder that only the log names could be part of the evidence.
    folder = (
        require_base(base, None) if base else logged and find_base(logged.name, logged.revision, may_be_folder=False)
    )
    if not folder or template_digest([folder]) != described.chat_template:
        raise InsufficientEvidenceError(
            "a chat template is a program, and flaudit runs none from the evidence; "
            f"pass as --base a model that you trust and that has the same template, or {_ADVICE}"
        )
    if "strftime_now" in (template := _template_in(folder) or ""):
        raise InsufficientEvidenceError(f"the chat template puts the day's date into the prompt; {_ADVICE}")
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    names = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and token
    }
    names |= {"tools": None, "documents": None, "add_generation_prompt": described.generates, **request}
    work = json.dumps([_GENERATION_TAG.sub(r"\1with", template), names])
    try:
        command = [sys.executable, "-I", "-c", _RENDERER]
        done = subprocess.run(command, input=work, capture_output=True, text=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired as error:
        raise InvalidInputError(f"the chat template ran for more than {_SECONDS} seconds; {_ADVICE}") from error
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2][:200]
        raise InvalidInputError(f"the chat template fails on these messages ({cause!r}); {_ADVICE}")
    return str(json.loads(done.stdout))


def _template_in(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja", 2**20)
    template = read_json(folder / "tokenizer_config.json").get("chat_template")
    return template if isinstance(template, str) else None
