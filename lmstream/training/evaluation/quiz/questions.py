"""Reads the file in eval.quiz, and keeps its questions with the run."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from lmstream.base import atomic, phrases
from lmstream.base.errors import InputError
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.base.progress import no_progress
from lmstream.base.run_directory import RunDirectory
from lmstream.data.corpora import Corpus
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.messages import Message
from lmstream.data.texts.quiz import QuizExample, QuizParser
from lmstream.data.texts.records import BadText, ReadOptions, Reason, Record
from lmstream.training.evaluation.quiz.matching import gives_away, key_words

_MOST_QUESTIONS, _MOST_CHARS = 20_000, 32_000_000
_LONGEST_REFERENCE = 30  # in words; no reply would repeat a longer one word for word
_HOW_TO_WRITE = 'write each as {"question": "…", "answer": "…"}, or as a row of a table with those columns'


@dataclass(frozen=True)
class Question:
    """The messages that a model replies to, and the answers that count as correct."""

    messages: list[Message]
    references: list[str]
    id: str | int | None = None

    @classmethod
    def of(cls, text: str) -> "Question":
        return cls([{"role": "user", "content": text}], [])

    @property
    def text(self) -> str:
        return str(self.messages[-1]["content"])


def open_quiz(path: str | None, run: RunDirectory | None, warn: Callable[[str], None]) -> list[Question]:
    """Reads eval.quiz. If the file is gone, the copy that the run has made of it stands in."""
    if not path:
        return []
    if run and run.quiz.exists() and not Path(path).exists() and _stored_path(run) == path:
        return stored_quiz(run)
    return read_quiz(Corpus.find_all("eval.quiz", path)[0], warn)


def keep_quiz(path: str, run: RunDirectory, warn: Callable[[str], None]) -> None:
    """Checks eval.quiz, and copies its questions into the run."""
    questions = list(map(asdict, open_quiz(path, run, warn)))
    text = to_json({"format": RUN_FORMAT, "path": path, "questions": questions}) + "\n"
    if not run.quiz.exists() or run.quiz.read_bytes() != text.encode():
        atomic.write_file(run.quiz, text)


def stored_quiz(run: RunDirectory) -> list[Question]:
    return [Question(**each) for each in read_document(run.quiz, RUN_FORMAT)["questions"]]


def read_quiz(corpus: Corpus, warn: Callable[[str], None]) -> list[Question]:
    """A single bad record refuses the file, as a score over fewer questions would mislead."""
    examples, problems, size = list[QuizExample](), list[str](), 0
    for record in _records(corpus):
        if isinstance(record, BadText) and record.reason in (Reason.MAYBE_MISREAD, Reason.OTHER_SHEET):
            warn(record.problem)
        elif isinstance(record, BadText):
            problems.append(record.problem)
        elif isinstance(record, QuizExample):
            examples.append(record)
            size += len(record.content)
            if not all(map(key_words, record.references)):
                problems.append(f"{record.place}: its answer has no letter or digit to look for in a reply")
        if len(examples) + len(problems) > _MOST_QUESTIONS or size > _MOST_CHARS:
            limit = f"{_MOST_QUESTIONS:,} questions or {_MOST_CHARS:,} characters"
            raise InputError(f"the quiz {corpus.place} has over {limit}", "give it a sample of them")
    if problems or not examples:
        cause = "cannot be read" if problems else "has no question"
        raise InputError(f"the quiz {corpus.place} {cause}", *phrases.first_few(problems), _HOW_TO_WRITE)
    for warning in [*corpus.warnings(), *_doubts(examples)]:
        warn(f"eval.quiz: {warning}")
    return [Question(each.messages, each.references, each.id) for each in examples]


def is_only_a_quiz(corpus: Corpus) -> bool:
    """Whether the file begins with a question and its answer, in a form that task=chat does not read."""
    first = next(_records(corpus), None)
    return isinstance(first, QuizExample) and not first.is_chat_record


def _records(corpus: Corpus) -> Iterator[Record]:
    plan = corpus.plan
    reader = PieceReader(corpus.root, ReadOptions(parser=QuizParser()), plan.piece_bytes, no_progress)
    for index in range(len(plan)):
        yield from reader.records(plan.piece(index))


def _doubts(examples: list[QuizExample]) -> Iterator[str]:
    if places := [each.place for each in examples if gives_away(each.content, each.references)]:
        yield (
            f"the answer is part of {phrases.count(len(places), 'question')}, as in {places[0]},"
            " so a model can be right without knowing it"
        )
    lengths = {each.place: min(len(key_words(answer)) for answer in each.references) for each in examples}
    if places := [place for place, length in lengths.items() if length > _LONGEST_REFERENCE]:
        yield (
            f"the answer to {phrases.count(len(places), 'question')} is long, as in {places[0]},"
            " and a correct reply must hold all of it: give only its key words"
        )


def _stored_path(run: RunDirectory) -> str:
    return str(read_document(run.quiz, RUN_FORMAT)["path"])
