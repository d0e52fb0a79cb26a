"""Describes a corpus for `prepare` and `check`: its formats, languages and copies, with examples."""

import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from lmstream.base import phrases
from lmstream.base.config.schema import Config
from lmstream.base.key_scan import mask_keys
from lmstream.base.progress import ProgressCallback
from lmstream.data.corpora import Corpus
from lmstream.data.dedup.matching import later_with_equal_keys
from lmstream.data.dedup.signatures import Words, are_similar
from lmstream.data.files.file_types import format_of
from lmstream.data.files.storage import is_remote, locate
from lmstream.data.formats.reader import PieceReader
from lmstream.data.key_search import keys_in
from lmstream.data.order import windows_of
from lmstream.data.texts.drop_list import text_ids
from lmstream.data.texts.language import language_of
from lmstream.data.texts.records import BadText, Example, Reason, Record, Text
from lmstream.engine.tasks.encoder import Encoder
from lmstream.engine.tasks.mixed_encoder import encoder_of

_LANGUAGE_DRAWS, _LANGUAGES_SHOWN = 300, 5
_LETTERS_SHOWN = 1500
_TRIES_FOR_EACH = 50  # texts that are encoded to find one example
_WORTH_DEDUP = 0.02


@dataclass(frozen=True)
class CorpusProfile:
    """All but `formats` come from the first window of each source, which is spread over the whole of it."""

    formats: dict[str, int]  # stored bytes
    languages: dict[str, float]  # shares of the text that is read
    copies_share: float  # of the texts, at least
    sampled_share: float
    shown: list[dict[str, str]]
    shown_rejected: list[dict[str, str]]

    @classmethod
    def of(
        cls,
        corpora: Sequence[Corpus],
        encoder: Encoder,
        config: Config,
        on_progress: ProgressCallback,
        show: int,
        known_copies: float = 0.0,
        samples: bool = True,
    ) -> Self:
        formats, records, sampled, chance = Counter[str](), list[Record](), 0, random.Random(config.seed)
        for corpus in corpora:
            own = encoder_of(corpus.source, encoder).read_options(config.data)
            plan, options = corpus.plan, corpus.reading(own, config.data)
            for file in plan.files:
                formats[format_of(file.name).kind] += file.size
            reader, pieces = (
                PieceReader(corpus.root, options, plan.piece_bytes, on_progress),
                windows_of(plan, config.seed, 0)[0] if samples else [],
            )
            for done, index in enumerate(pieces):
                on_progress("looking at a sample", done / len(pieces))
                records += reader.records(plan.piece(index))
            reader.extractor.close()
            sampled += plan.size_of(pieces)
        texts = [each for each in records if isinstance(each, Text) and each.content.strip()]
        drawn = Counter(
            chance.choices(range(len(texts)), [len(text.content) for text in texts], k=_LANGUAGE_DRAWS)
            if texts
            else ()
        )
        languages = Counter[str]()
        for number, times in drawn.items():
            languages[language_of(texts[number].content) or "unknown"] += times
        shares = {code: times / _LANGUAGE_DRAWS for code, times in languages.most_common()}
        if show:
            with_keys = {id(texts[each.text]) for each in keys_in(texts)}
            records = [each for each in records if id(each) not in with_keys]
        chance.shuffle(records)
        copies = max(known_copies, _copies_share(texts))
        return cls(
            dict(formats.most_common()),
            shares,
            copies,
            sampled / formats.total(),
            *_examples(records, encoder, show),
        )

    def fields(self) -> dict[str, Any]:
        return asdict(self)

    def describe(self) -> list[tuple[str, str | None]]:
        languages = [f"{code} {share:.0%}" for code, share in self.languages.items()]
        bound = "" if self.sampled_share == 1 else "at least "
        advice = "; `lmstream dedup` finds them all" if self.copies_share > _WORTH_DEDUP or bound else ""
        return [
            ("formats", ", ".join(f"{kind} {phrases.size(size)}" for kind, size in self.formats.items())),
            ("languages", phrases.listing(languages, _LANGUAGES_SHOWN)),
            ("copies", f"{bound}{self.copies_share:.1%} of the texts{advice}" if languages else None),
        ]

    def describe_examples(self) -> Iterator[str]:
        for each in self.shown:
            yield f"===== kept: {phrases.one_line(each['file'])} =====\n{each['text']}"
        for each in self.shown_rejected:
            yield f"===== rejected as {each['reason']} =====\n{each['text']}"


def _copies_share(texts: Sequence[Text]) -> float:
    """What `lmstream dedup` would find among these texts alone."""
    distinct = list(dict(zip(text_ids("", 0, texts)[1], texts, strict=True)).values())
    plain, near = [text.content for text in distinct if not isinstance(text, Example)], set[int]()
    if plain:
        parts = [Words.of(plain[first : first + 1000]).signatures() for first in range(0, len(plain), 1000)]
        signatures = np.concatenate(parts)
        for keys in signatures.T:
            order = np.argsort(keys)[np.count_nonzero(keys == 0) :]
            copies, originals = later_with_equal_keys(keys[order], order)
            near.update(copies[are_similar(signatures[copies], signatures[originals])].tolist())
    return (len(texts) - len(distinct) + len(near)) / max(1, len(texts))


def _examples(
    records: Sequence[Record], encoder: Encoder, number: int
) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Returns up to `number` kept texts as the tokenizer decodes them, and some that are rejected."""
    kept, rejected, tries = list[dict[str, str]](), dict[str, list[BadText]](), _TRIES_FOR_EACH * number
    tokenizer = encoder.spec.tokenizer
    for record in records if number else ():
        if isinstance(record, BadText) and record.reason != Reason.MAYBE_MISREAD:
            rejected.setdefault(record.reason, []).append(record)
        elif isinstance(record, Text) and (tries := tries - 1) >= 0:
            shard = encoder.encode([record])
            if reason := next(iter(shard.counts.rejected), None):
                rejected.setdefault(reason, []).append(
                    BadText(reason, 0, record.file, content=record.content)
                )
            elif len(kept) < number:
                arrays = shard.arrays
                ids = (
                    arrays["tokens"][0, : arrays["lengths"][0]]
                    if "lengths" in arrays
                    else tokenizer.encode([record]).ids
                )
                text = mask_keys(tokenizer.decode(ids[:_LETTERS_SHOWN].tolist()))
                is_cut = len(text) > _LETTERS_SHOWN or len(ids) > _LETTERS_SHOWN
                kept.append({"file": record.file, "text": text[:_LETTERS_SHOWN] + " […]" * is_cut})
    each = max(1, number // max(1, len(rejected)))
    return kept, [
        {"reason": reason, "text": bad.quoted()} for reason, own in rejected.items() for bad in own[:each]
    ]


def left_out_bytes(corpora: Sequence[Corpus]) -> dict[str, int]:
    """The bytes left out, by reason. A listing measures folders such as .git only in part, so this does."""
    sizes = Counter[str]()
    for corpus in corpora:
        for reason, names in corpus.left_out.items():
            paths = (locate(corpus.root, name) for name in names)
            sizes[reason] += (
                corpus.left_out_bytes[reason] if is_remote(corpus.root) else sum(map(_bytes_in, paths))
            )
    return dict(sizes)


def _bytes_in(path: str) -> int:
    with suppress(OSError):
        if os.path.isdir(path) and not os.path.islink(path):
            return sum(_bytes_in(os.path.join(path, name)) for name in os.listdir(path))
        return os.path.getsize(path) if os.path.isfile(path) else 0
    return 0
