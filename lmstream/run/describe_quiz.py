"""Describes a model's answers in words: how many are correct and end, and each beside its references."""

from collections.abc import Sequence

from lmstream.base import phrases
from lmstream.run.records import Record


def describe_quiz(quiz: Record | None) -> list[str]:
    """The lines for the `quiz` field of an evaluation record."""
    if not quiz:
        return []
    lines = [f"everyday questions: {_describe_shares(quiz['everyday'])}"] if quiz["everyday"] else []
    if quiz["correct"] is not None:
        sampled = (
            f", a sample of its {quiz['total']:,} questions" if quiz["questions"] < quiz["total"] else ""
        )
        lines.append(f"quiz{sampled}: {_describe_shares(quiz)}")
    if quiz["sample"]:
        lines.append(f"the sample that each evaluation asks: {_describe_shares(quiz['sample'])}")
    return lines


def describe_answers(answers: Sequence[Record]) -> str:
    return "\n\n".join(
        labelled(
            ("question", each["question"]),
            ("reference", " | ".join(each["references"])),
            ("answer", each["answer"] or "(nothing)"),
            ("verdict", describe_verdict(each)),
        )
        for each in answers
    )


def describe_verdict(answer: Record) -> str:
    ending = "ends" if answer["ended"] else "does not end" if answer["answer"] else "is empty"
    if answer["correct"] is None:
        return f"it {ending}"
    in_passing = answer["mentioned"] and not answer["correct"]
    verdict = "correct" if answer["correct"] else "only mentioned in passing" if in_passing else "wrong"
    return verdict if answer["ended"] else f"{verdict}, and it {ending}"


def labelled(*rows: tuple[str, str]) -> str:
    """Further lines of a text are indented, so that none can pass for a label."""
    width = max(len(label) for label, _ in rows) + 2
    indent = "\n" + " " * width
    return "\n".join(
        f"{label}:".ljust(width) + indent.join(phrases.printable(text).splitlines())
        for label, text in rows
        if text
    )


def out_of(figures: Record, name: str) -> str:
    return f"{round(figures[name] * figures['questions']):,} of {figures['questions']:,}"


def _describe_shares(figures: Record) -> str:
    parts = []
    for name, words in (("correct", "correct"), ("ended", "replies end")):
        if figures[name] is not None:
            base = figures[f"base_{name}"]
            beside = "" if base is None else f" (base model: {round(base * figures['questions']):,})"
            parts.append(f"{out_of(figures, name)} {words}{beside}")
    return ", ".join(parts)
