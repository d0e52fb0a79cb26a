"""Applies the settings that choose what to train on: data.where, data.template, data.language, data.drop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from lmstream.base import phrases
from lmstream.base.config.conditions import Condition, fill_template, satisfies
from lmstream.data.texts.drop_list import DropList
from lmstream.data.texts.fields import as_text, value_of
from lmstream.data.texts.language import check_languages, language_of
from lmstream.data.texts.records import BadRecordError, BadText, Reason, Record, Text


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
                raise BadRecordError(Reason.OUTSIDE_WHERE, f"its {name} is {value!r:.60}")

    def text_from(self, record: Any) -> str:
        def text_of(name: str) -> str:
            value = value_of(record, name, "data.template")
            return (
                ""
                if value is None
                else as_text(value if isinstance(value, str | dict | list) else str(value), name)
            )

        return fill_template(self.template or "", text_of)

    def choose(self, records: list[Record], span_start: int) -> list[Record]:
        """Rejects those of one span's texts that data.drop lists, or that are in another language."""
        texts = [each for each in records if isinstance(each, Text)] if self.drop else []
        listed = iter(self.drop.reasons(self.source, span_start, texts) if self.drop else ())
        chosen: list[Record] = []
        for record in records:
            if isinstance(record, Text):
                reason, detail = next(listed, None), ""
                if (
                    not reason
                    and self.languages
                    and (found := language_of(record.content)) not in (None, *self.languages)
                ):
                    reason, detail = Reason.OTHER_LANGUAGE, f" ({found})"
                if reason:
                    shown = f"{record.file}{detail}: {phrases.beginning(record.content)}"
                    record = BadText(reason, len(record.content.encode()), shown)
            chosen.append(record)
        return chosen
