"""Applies the settings that choose what to train on: data.where, data.template, data.language, data.drop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from lmstream.base import phrases
from lmstream.base.config.conditions import Condition, around_text, fill_template, satisfies
from lmstream.data.texts.cutting import lines_of_passage, passages, rejected, without_lines
from lmstream.data.texts.drop_file import Place
from lmstream.data.texts.drop_list import DropList
from lmstream.data.texts.fields import as_text, value_of
from lmstream.data.texts.file_places import has_lines
from lmstream.data.texts.language import check_languages, language_of
from lmstream.data.texts.records import BadRecordError, Reason, Record, SpanPlace, Text


@dataclass(frozen=True)
class Selection:
    """The choices for one source. Here `exclude` is for archives' members: the listing has applied it."""

    where: Mapping[str, Condition] = field(default_factory=dict)
    template: str | None = None
    languages: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    drop: DropList | None = None
    source: str = ""

    def __post_init__(self) -> None:
        check_languages(self.languages or ())

    @property
    def key(self) -> str:
        """What a shard's cache key must include."""
        languages = self.languages and (self.languages, metadata.version("py3langid"))
        return ascii(
            (
                self.where,
                self.template,
                languages,
                self.exclude,
                self.drop and (self.drop.digest, self.source),
            )
        )

    def check_fields(self, record: Any) -> None:
        """Raises BadRecordError unless the record meets data.where."""
        for name, condition in self.where.items():
            if not satisfies(value := value_of(record, name, "data.where"), condition):
                raise BadRecordError(
                    Reason.OUTSIDE_WHERE, f"its {name} is {phrases.excerpt(repr(value), 60)}"
                )

    def text_from(self, record: Any) -> str:
        def text_of(name: str) -> str:
            value = value_of(record, name, "data.template")
            return (
                ""
                if value is None
                else as_text(value if isinstance(value, str | dict | list) else str(value), name)
            )

        return fill_template(self.template or "", text_of)

    def depends_on_lines(self, root: str, file: str) -> bool:
        """Whether data.drop names lines of this file, so that a piece depends on those before it."""
        return bool(self.drop and self.drop.places and self.drop.places_in(root, file).has_numbers)

    def choose(self, records: list[Record], span: SpanPlace) -> list[Record]:
        """Rejects those of one span's texts that data.drop lists, or that are in another language.

        What data.drop cuts out of a text follows that text, as rejected texts of its own.
        """
        texts = [each for each in records if isinstance(each, Text)]
        listed = iter(self.drop.verdicts(self.source, span.start, texts) if self.drop else ())
        chosen: list[Record] = []
        for record in records:
            if not isinstance(record, Text):
                chosen.append(record)
                continue
            reason, paragraphs = next(listed, (None, []))
            if reason:
                chosen.append(rejected(record, reason))
            elif self.languages and (found := language_of(record.content)) not in (None, *self.languages):
                chosen.append(rejected(record, Reason.OTHER_LANGUAGE, f" ({found})"))
            else:
                chosen += self._rest_of(record, paragraphs, span)
        return chosen

    def places_of(self, text: Text, span: SpanPlace) -> set[Place]:
        """The places in data.drop that take more than empty lines out of this text."""
        named = self._named(text, span)
        lines = text.content.split("\n") if named else []
        return {place for place, own in named if own is None or any(lines[each].strip() for each in own)}

    def _named(self, text: Text, span: SpanPlace) -> list[tuple[Place, range | None]]:
        """Each place with its lines of the text's content, or with None for all of it."""
        if not (self.drop and self.drop.places):
            return []
        named = list(self.drop.places_in(span.root, text.file).of(text, span))
        own = self._own_lines(text) if named else range(0)
        return [(place, lines and own[lines.start : lines.stop]) for place, lines in named]

    def _own_lines(self, text: Text) -> range:
        """Those that do not come from data.template."""
        before, after = (around_text(self.template or "") if has_lines(text) else None) or ("", "")
        lines = text.content.count("\n") + 1
        return range(before.count("\n") * text.begins, lines - after.count("\n") * text.ends)

    def _rest_of(self, text: Text, paragraphs: Sequence[range], span: SpanPlace) -> list[Record]:
        """What is left without the repeated paragraphs, and without what the list names by its place."""
        named = [own for _, own in self._named(text, span)]
        if None in named:
            return [rejected(text, Reason.LISTED)]
        if not (paragraphs or named):
            return [text]
        lines = text.content.split("\n")
        repeated = (
            number for each in passages(lines, paragraphs) for number in lines_of_passage(lines, each)
        )
        reasons = dict.fromkeys(repeated, Reason.REPEATED)
        for each in filter(None, named):
            reasons |= dict.fromkeys(each, Reason.LISTED)
        return without_lines(text, lines, reasons, self._own_lines(text))
