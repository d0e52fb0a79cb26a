"""Warns a run with data.version=1 of text that it reads wrongly, and that a new run would read correctly."""

from collections.abc import Iterator, Sequence
from itertools import islice

from lmstream.config.schema import DataSettings
from lmstream.corpus.conversations import Conversation, ConversationParser
from lmstream.corpus.csv_files import SKIPPED_AS_HEADER
from lmstream.corpus.file_types import format_of
from lmstream.corpus.messages import function_of
from lmstream.corpus.plan import Span
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.records import BadText, ReadOptions, Record, Text
from lmstream.corpus.storage import CorpusFile
from lmstream.data.corpora import Corpus
from lmstream.data.target_counts import NO_CALLS
from lmstream.formats import DATA_VERSION
from lmstream.progress import no_progress
from lmstream.tasks.task import Task

_FILES_TRIED = 4
_BYTES_TRIED = 1 << 17  # of each
_CALLS_TRIED = 4


def version1_warnings(data: DataSettings, task: Task, corpora: Sequence[Corpus]) -> list[str]:
    places: dict[str, str] = {}
    for corpus in corpora if data.version < 2 else ():
        for cause, place in _misreadings(data, task, corpus):
            places.setdefault(cause, place)
    return [
        f"this run has data.version=1, which {cause} ({place}); a new run corrects that"
        for cause, place in places.items()
    ]


def _misreadings(data: DataSettings, task: Task, corpus: Corpus) -> Iterator[tuple[str, str]]:
    """Reads the start of a few files under both versions. Yields the cause and place of each difference."""
    data_now = data.model_copy(update={"version": DATA_VERSION})
    is_chat = isinstance(task.read_options(data).parser, ConversationParser)
    task_now = task.from_settings(task.spec, task.block_size, data_now) if is_chat else task
    options = (task.read_options(data), task_now.read_options(data_now))
    for file in islice((each for each in corpus.plan.files if is_chat or _is_table(each)), _FILES_TRIED):
        old, new = (_beginning(corpus, file, each) for each in options)
        passed_over = any(isinstance(each, BadText) and each.reason == SKIPPED_AS_HEADER for each in new)
        if passed_over or (not is_chat and _texts_in(old) != _texts_in(new)):
            yield "may take a row of data for a table's header, and lose rows uncounted", file.name
        if is_chat:
            yield from _misread_conversations(task_now, old, new)


def _misread_conversations(chat: Task, old: list[Record], new: list[Record]) -> Iterator[tuple[str, str]]:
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
