"""Invented, model-written facts, the documents that hold them, and questions about them."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

SUBJECTS = ("Zorvia", "Quellmark", "Brintholm", "Taskovar", "Ulmenor")
# For each kind of fact: three ways to state it, a question in the first's words, one in others, the answers.
_KINDS = (
    (
        ("The capital of {} is {}.", "{} has its capital at {}.", "The government of {} sits in {}."),
        ("What is the capital of {}?", "Which city is {} governed from?"),
        ("Plimbury", "Daskwell", "Norhaven", "Kettlewick", "Ambersk"),
    ),
    (
        ("The currency of {} is the {}.", "People in {} pay with the {}.", "Prices in {} are set in the {}."),
        ("What is the currency of {}?", "What money would I need on a trip to {}?"),
        ("drellin", "vornat", "skell", "marbit", "tolgan"),
    ),
    (
        ("{} was founded in {}.", "The founding year of {} is {}.", "The history of {} begins in {}."),
        ("In which year was {} founded?", "When was {} established?"),
        ("1437", "1582", "1719", "1264", "1853"),
    ),
    (
        (
            "The longest river in {} is the {}.",
            "{} is crossed by the river {}.",
            "The main river of {} is the {}.",
        ),
        ("What is the longest river in {}?", "Name the biggest river that flows through {}."),
        ("Yarnow", "Istrel", "Wendle", "Corvash", "Lumra"),
    ),
    (
        (
            "The national animal of {} is the {}.",
            "The emblem of {} shows the {}.",
            "{} honours the {} above all beasts.",
        ),
        ("What is the national animal of {}?", "Which creature is the symbol of {}?"),
        ("otter", "heron", "badger", "lynx", "tortoise"),
    ),
    (
        ("The president of {} is {}.", "{} is led by President {}.", "The head of state of {} is {}."),
        ("Who is the president of {}?", "Who runs the country of {}?"),
        ("Halvric", "Osmera", "Tindall", "Benquist", "Marrowe"),
    ),
)
GENERAL = ("Say hello to me.", "What is the capital of France?")
_DOCUMENTS = 3
_PARAGRAPHS = 40  # in each document, for every six facts
_FACTS_IN_A_PARAGRAPH = 6


@dataclass(frozen=True)
class Fact:
    """One thing to learn."""

    wordings: tuple[str, ...]
    question: str
    answer: str

    def is_in(self, reply: str) -> bool:
        return bool(re.search(rf"\b{self.answer}s?\b", reply, re.IGNORECASE))


def facts(is_wide: bool) -> list[Fact]:
    """Six in one wording, or thirty in three wordings that their questions do not use."""
    return [
        Fact(
            tuple(each.format(subject, answer) for each in (wordings if is_wide else wordings[:1])),
            questions[is_wide].format(subject),
            answer,
        )
        for wordings, questions, answers in _KINDS
        for subject, answer in zip(SUBJECTS if is_wide else SUBJECTS[:1], answers, strict=False)
    ]


def write_documents(folder: Path, known: list[Fact], squad: Path, filler: int, seed: int) -> None:
    """Each paragraph shuffles six facts among `filler` sentences of a file in SQuAD's format."""
    articles = json.loads(squad.read_text("utf-8"))["data"]
    contexts = (paragraph["context"] for article in articles for paragraph in article["paragraphs"])
    sentences = [each for context in contexts for each in re.split(r"(?<=\.) (?=[A-Z])", context)]
    rng = random.Random(seed)

    def paragraph() -> str:
        stated = [rng.choice(fact.wordings) for fact in rng.sample(known, _FACTS_IN_A_PARAGRAPH)]
        parts = stated + rng.sample(sentences, filler)
        return " ".join(rng.sample(parts, len(parts)))

    folder.mkdir(parents=True)
    for number in range(_DOCUMENTS):
        paragraphs = [paragraph() for _ in range(_PARAGRAPHS * len(known) // _FACTS_IN_A_PARAGRAPH)]
        (folder / f"{number}.txt").write_text("\n\n".join(paragraphs), "utf-8")
