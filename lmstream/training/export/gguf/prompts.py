"""Decides how llama.cpp must build a prompt, so that the model gets the ids that it was trained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import gguf
import tokenizers

from lmstream.base.errors import InputError
from lmstream.data.texts.messages import Message
from lmstream.data.texts.records import BadRecordError
from lmstream.data.tokenizer.patterns import SPACE_MARK
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.model.side_files import as_ids
from lmstream.engine.model.vocabulary import read_generation_settings
from lmstream.engine.tasks.chat.task import ChatPresenter, chat_task
from lmstream.engine.tasks.fim import FimFormat
from lmstream.engine.tasks.special_tokens import offsets_tokenizer
from lmstream.engine.tasks.task import Task

_TURNS = ("user", "assistant", "user")
_TOKENS_READ = 200
_WORDS = 8
_MARKER_KEYS = (
    gguf.Keys.Tokenizer.FIM_PRE_ID,
    gguf.Keys.Tokenizer.FIM_SUF_ID,
    gguf.Keys.Tokenizer.FIM_MID_ID,
)


@dataclass(frozen=True)
class PromptFormat:
    """The part of a GGUF file that turns a prompt into ids and ends a reply, whoever writes the rest."""

    task: Task  # a chat task if the file carries a template
    conversations: Sequence[list[Message]]  # short ones that the template accepts
    adds_bos: bool
    adds_space: bool  # before a prompt, and after every added token in it
    opens_with_space: bool  # the template must write the space that the run's tokenizer put before it

    @classmethod
    def of(cls, task: Task, texts: Sequence[str]) -> Self:
        """`texts` are a sample of what the run trained on."""
        task = _as_chat_if_base_chats(task)
        tokenizer = task.spec.tokenizer
        backend = offsets_tokenizer(task.spec, "chat")
        if not isinstance(chat := task.presenter, ChatPresenter):
            return cls(task, [], bool(tokenizer.opening), _adds_space(backend, texts), False)
        conversations = _conversations(chat)
        prompts = [chat.render_prompt(each) for each in conversations]
        ids = backend.encode(prompts[0]).ids
        # A chat run trains on a beginning token only if its template writes one.
        adds_bos = bool(tokenizer.opening) and ids[:1] == tokenizer.opening
        adds_space = _adds_space(backend, prompts)
        opens_with_space = not adds_space and backend.encode(f" {prompts[0]}").ids == ids
        return cls(task, conversations, adds_bos, adds_space, opens_with_space)

    @property
    def chat(self) -> ChatPresenter | None:
        return self.task.presenter if isinstance(self.task.presenter, ChatPresenter) else None

    @cached_property
    def fim(self) -> FimFormat | None:
        """Set if the vocabulary has markers for filling in the middle, from this run or from before it."""
        tokenizer = self.task.spec.tokenizer
        return FimFormat(tokenizer) if tokenizer.markers else None

    @property
    def stop_ids(self) -> list[int]:
        """llama.cpp takes the first as its end token, which is also what a template calls `eos_token`."""
        end_id = self.task.spec.tokenizer.end_id
        is_named = any("eos_token" in each for each in self.templates.values())
        stops = [*([end_id] if is_named else []), *self.task.objective.stop_ids, end_id]
        return list(dict.fromkeys([*stops, *([self.fim.end_id] if self.fim else [])]))

    @property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. A model that continues text has none."""
        if not self.chat:
            return {}
        own = self.task.spec.tokenizer.pretrained.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        return {name: "{{ ' ' }}" * self.opens_with_space + text for name, text in named.items()}

    @property
    def text_opening(self) -> str:
        """What training put before a plain text, and llama.cpp leaves to the user."""
        tokenizer = self.task.spec.tokenizer
        beginning = "" if self.adds_bos else tokenizer.decode(tokenizer.opening)
        return beginning + " " * self.lacks_space

    @property
    def lacks_space(self) -> bool:
        """Whether the run's tokenizer puts a space before a plain text, and llama.cpp will not."""
        first: str = self.task.spec.tokenizer.pretrained.tokenize("a")[0]
        return not self.adds_space and first.startswith((SPACE_MARK, " "))

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        """Writes the keys for which `sets_key` is true."""
        tokenizer = self.task.spec.tokenizer
        begin_id = tokenizer.pretrained.bos_token_id
        writer.add_bos_token_id(tokenizer.end_id if begin_id is None else begin_id)
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in zip(adders, self.stop_ids, strict=False):
            add(token)
        for key, token in zip(_MARKER_KEYS, tokenizer.marker_ids, strict=False):
            writer.add_uint32(key, token)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        writer.add_add_space_prefix(self.adds_space)
        writer.add_chat_template([{"name": name, "template": text} for name, text in self.templates.items()])

    def sets_key(self, key: str) -> bool:
        keys = gguf.Keys.Tokenizer
        ids = (keys.BOS_ID, keys.EOS_ID, keys.EOT_ID, keys.EOM_ID, *(_MARKER_KEYS if self.fim else ()))
        switches = (keys.ADD_BOS, keys.ADD_EOS, keys.ADD_PREFIX)
        return key in (*ids, *switches) or key.startswith(keys.CHAT_TEMPLATE)


def known_words(tokenizer: Tokenizer) -> str:
    """A few words from all over the vocabulary. A fixed text could have letters that it lacks."""
    added = tokenizer.pretrained.added_tokens_decoder
    spread = range(0, tokenizer.size, max(1, tokenizer.size // _TOKENS_READ))
    spelled = (tokenizer.decode([token]).strip() for token in spread if token not in added)
    words = [each for each in spelled if len(each) > 1 and each.isalpha() and each == each.lower()]
    return " ".join(words[:: max(1, len(words) // _WORDS)]) or "a"


def _as_chat_if_base_chats(task: Task) -> Task:
    """Many a base model comes with a template that it never learned. One that chats stops at a turn's end."""
    spec = task.spec
    if isinstance(task.presenter, ChatPresenter) or not spec.tokenizer.pretrained.chat_template:
        return task
    settings = read_generation_settings(spec.side_files) or spec.config.get_text_config().to_dict()
    stops = {spec.tokenizer.end_id, *as_ids(settings.get("eos_token_id"))}
    with suppress(InputError):  # the template does not work
        chat = chat_task(spec, task.block_size)
        if chat.objective.stop_ids[0] in stops:
            return chat
    return task


def _conversations(chat: ChatPresenter) -> list[list[Message]]:
    words = known_words(chat.spec.tokenizer)
    accepted = []
    for roles in (_TURNS[:1], _TURNS, ("system", *_TURNS)):
        messages = [{"role": role, "content": words} for role in roles]
        with suppress(BadRecordError):
            chat.render_prompt(messages)
            accepted.append(messages)
    return accepted


def _adds_space(backend: tokenizers.Tokenizer, texts: Sequence[str]) -> bool:
    """Whether a space belongs before a text, and after each added token in `texts`.

    llama.cpp has one switch for both. Llama's tokenizer in transformers puts a space only before the text.
    """
    if not backend.encode("a").tokens[0].startswith((SPACE_MARK, " ")):
        return False
    added = backend.get_added_tokens_decoder()
    for text in texts:
        encoding = backend.encode(text)
        for place, (token, following) in enumerate(zip(encoding.ids, encoding.ids[1:], strict=False)):
            if token in added and following not in added:
                written = text[encoding.offsets[place][1] :]
                if _leading_spaces("".join(encoding.tokens[place + 1 :])) <= _leading_spaces(written):
                    return False
    return True


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(f" {SPACE_MARK}"))
