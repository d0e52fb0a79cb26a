"""Applies the settings that choose what to train on: data.where, data.template, data.language, data.drop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from lmstream.base import phrases
from lmstream.base.config.conditions import Condition, around_text, fill_template, satisfies
from lmstream.data.texts.cutting import lines_of_passage, passages, rejected, without_lines
from lmstream.data.texts.drop_list import DropList
from lmstream.data.texts.fields import as_text, value_of
from lmstream.data.texts.language import check_languages, language_of
from lmstream.data.texts.records import BadRecordError, Example, Reason, Record, SpanPlace, Text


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
        return bool(self.drop and any(place.first for place in self.drop.places_in(root, file)))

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

    def _rest_of(self, text: Text, paragraphs: Sequence[range], span: SpanPlace) -> list[Record]:
        """What is left without the repeated paragraphs, and without what the list names by its place."""
        location = text.location
        named: list[range] = []  # lines, counted from the text's first
        for place in self.drop.places_in(span.root, text.file) if self.drop else ():
            if place.from_byte not in (0, location.start + location.skipped):
                continue
            if place.by_record:
                if place.from_byte == location.skipped and place.first <= location.record <= place.last:
                    return [rejected(text, Reason.LISTED)]
            elif place.first:
                first = (location.line or 1) + (0 if place.from_byte else span.lines_before(location.start))
                named.append(range(place.first - first, place.last + 1 - first))
            elif not place.id or place.id == str(location.id):
                return [rejected(text, Reason.LISTED)]
        # A document's lines are those of its extracted text.
        has_lines = not isinstance(text, Example) and (location.runs_on or not location.line)
        if not has_lines and any(0 in each for each in named):
            return [rejected(text, Reason.LISTED)]
        if not (paragraphs or (named and has_lines)):
            return [text]
        lines = text.content.split("\n")
        before, after = (around_text(self.template or "") if has_lines else None) or ("", "")
        own = range(before.count("\n") * text.begins, len(lines) - after.count("\n") * text.ends)
        repeated = (
            number for each in passages(lines, paragraphs) for number in lines_of_passage(lines, each)
        )
        reasons = dict.fromkeys(repeated, Reason.REPEATED)
        for each in named if has_lines else ():
            reasons |= dict.fromkeys(own[max(0, each.start) : max(0, each.stop)], Reason.LISTED)
        return without_lines(text, lines, reasons, own)
