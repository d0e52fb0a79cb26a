"""Writes Ollama's Modelfile. Its templates are in Go, so it renders the Jinja one to learn from it."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from lmstream.data.texts.records import BadRecordError
from lmstream.data.tokenizer.fim import Markers
from lmstream.engine.tasks.chat.task import ChatPresenter
from lmstream.training.export.gguf.prompts import PromptFormat

_MARK = "\ue000text\ue001"  # private-use characters, which no template holds
_OLLAMA_CONTEXT = 2048  # its least default; it silently cuts a prompt that is longer than its context
_ROLES = ("user", "assistant", "user", "assistant", "user")


def modelfile(prompts: PromptFormat, gguf_name: str) -> tuple[str, str | None]:
    """Returns the file's text, and a warning if the chat template could not be translated."""
    template = _go_template(prompts.chat) if prompts.chat else "{{ .Prompt }}"
    if template and prompts.opens_with_space:
        template = _constant(" ") + template
    if template and prompts.fim:
        template = (
            f"{{{{ if .Suffix }}}}{_gap_template(prompts.fim.markers)}{{{{ else }}}}{template}{{{{ end }}}}"
        )
    stops = prompts.task.spec.tokenizer.pretrained.convert_ids_to_tokens(prompts.stop_ids)
    block_size = prompts.task.block_size
    lines = [
        f"FROM ./{gguf_name}",
        *([f'TEMPLATE """{template}"""'] if template else []),
        *([f"PARAMETER num_ctx {block_size}"] if block_size > _OLLAMA_CONTEXT else []),
        # A token that this syntax cannot hold still stops the model, as the GGUF file lists it too.
        *(f'PARAMETER stop "{name}"' for name in stops if re.fullmatch(r'[^"\s]+', name)),
    ]
    warning = "the chat template writes turns in varying ways, so the Modelfile leaves the template to Ollama"
    return "\n".join(lines) + "\n", None if template else warning


def _gap_template(markers: Markers) -> str:
    parts = [_constant(markers.prefix) + "{{ .Prompt }}", _constant(markers.suffix) + "{{ .Suffix }}"]
    ordered = reversed(parts) if markers.suffix_first else parts
    return "".join(ordered) + _constant(markers.middle) * markers.announces_middle


def _go_template(chat: ChatPresenter) -> str | None:
    plain, with_system = _between_texts(chat, None), _between_texts(chat, _MARK)
    if len(plain) != len(_ROLES) + 1 or plain[1:3] != plain[3:5]:
        return None
    opening, before_reply, after_reply, *_, prompting = map(_constant, plain)
    if len(with_system) == len(plain) + 1 and with_system[2:] == plain[1:]:
        system = f"{_constant(with_system[0])}{{{{ .System }}}}{_constant(with_system[1])}"
    else:  # the template has no place for a system prompt, so it goes before the first message
        system = opening + '{{ .System }}{{ "\\n\\n" }}'
    return (
        f"{{{{ if .System }}}}{system}{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if $last }}}}{prompting}{{{{ else }}}}{before_reply}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{after_reply}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )


def _between_texts(chat: ChatPresenter, system: str | None) -> Sequence[str]:
    """What the template writes before, between and after the messages. Empty if it refuses them."""
    try:
        text = replace(chat, system=system).render_prompt(
            [{"role": role, "content": _MARK} for role in _ROLES]
        )
    except BadRecordError:
        return []
    tokenizer = chat.spec.tokenizer
    return text.removeprefix(tokenizer.decode(tokenizer.opening)).split(
        _MARK
    )  # Ollama adds that token itself


def _constant(text: str) -> str:
    """A Go string constant, in which no character can end the template or start an action."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
