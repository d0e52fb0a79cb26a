"""Warnings for the start of a run: what it cannot learn, or learns wrongly under data version 1."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from lmstream.config.schema import Config
from lmstream.corpus.conversations import Conversation
from lmstream.corpus.csv_files import NOT_A_ROW
from lmstream.corpus.file_types import format_of
from lmstream.corpus.messages import function_of
from lmstream.corpus.plan import Span
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.records import BadText, ReadOptions, Record, Text
from lmstream.corpus.storage import CorpusFile
from lmstream.data.corpora import Corpus
from lmstream.data.target_counts import NO_CALLS
from lmstream.engine.engine import Engine
from lmstream.formats import DATA_VERSION
from lmstream.progress import no_progress
from lmstream.tasks.chat import ChatTask
from lmstream.tasks.task import Task

_FILES_TRIED = 4
_BYTES_TRIED = 1 << 17  # of each
_CALLS_TRIED = 4


def unlearnable(config: Config, engine: Engine, corpora: Sequence[Corpus]) -> list[str]:
    found = []
    if tokens := getattr(engine.model, "untrained_tokens", None):
        found.append(
            f"{config.model.name} was never trained on {', '.join(tokens)}, and LoRA leaves the embeddings"
            " frozen, so the model may never learn to end its turn: set lora.rank=null, start from an"
            " instruction-tuned model, or end turns with {{ eos_token }} in data.chat_template"
        )
    if config.data.version < 2:
        places: dict[str, str] = {}
        for corpus in corpora:
            for cause, place in _misreadings(config, engine.task, corpus):
                places.setdefault(cause, place)
        found += [
            f"this run has data.version=1, which {cause} ({place}); a new run corrects that"
            for cause, place in places.items()
        ]
    return found


def _misreadings(config: Config, task: Task, corpus: Corpus) -> Iterator[tuple[str, str]]:
    """Each cause with a place, from the beginnings of a few files read under both versions."""
    files = (each for each in corpus.plan.files if isinstance(task, ChatTask) or _is_table(each))
    chat = replace(task, version=DATA_VERSION) if isinstance(task, ChatTask) else None
    newest = replace((chat or task).read_options(config.data), version=DATA_VERSION)
    for file in islice(files, _FILES_TRIED):
        old, new = (_beginning(corpus, file, reading) for reading in (task.read_options(config.data), newest))
        passed_over = any(isinstance(each, BadText) and each.reason == NOT_A_ROW for each in new)
        if passed_over or (not chat and _texts_in(old) != _texts_in(new)):
            yield "may take a row of data for a table's header, and lose rows uncounted", file.name
        if chat:
            yield from _misread_conversations(chat, old, new)


def _misread_conversations(chat: ChatTask, old: list[Record], new: list[Record]) -> Iterator[tuple[str, str]]:
    before = {each.place: each for each in old if isinstance(each, Conversation)}
    conversations = [each for each in new if isinstance(each, Conversation)]
    for each in conversations:
        if cause := _difference(before.get(each.place), each):
            yield cause, each.place
    for each in islice((x for x in conversations if _calls(x) and x.place in before), _CALLS_TRIED):
        if NO_CALLS in chat.encode([each]).counts.rejected:
            yield "learns a reply without the tool call that the chat template leaves out", each.place


def _is_table(file: CorpusFile) -> bool:
    return format_of(file.name).kind in ("csv", "tsv")


def _texts_in(records: list[Record]) -> int:
    return sum(isinstance(each, Text) for each in records)


def _beginning(corpus: Corpus, file: CorpusFile, reading: ReadOptions) -> list[Record]:
    reader = PieceReader(corpus.root, reading, _BYTES_TRIED, no_progress)
    return reader.records((Span(file, 0, min(file.size, _BYTES_TRIED)),))


def _difference(old: Conversation | None, new: Conversation) -> str | None:
    if not old:
        return "skips Alpaca records, and messages that are stored as JSON text"
    if [each["role"] for each in old.messages] != [each["role"] for each in new.messages]:
        return "does not know roles such as function_call and observation"
    if old.learned != new.learned:
        return "learns turns that have the weight 0"
    if _calls(old) != _calls(new) or old.tools != new.tools:
        return "may learn tools and their calls encoded twice, with nulls added, or not at all"
    return None


def _calls(conversation: Conversation) -> list[object]:
    listed = (each.get("tool_calls") for each in conversation.messages)
    return [function_of(call) for calls in listed if isinstance(calls, list) for call in calls]
