"""Samples passages of raw text from the sources of a setting."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

from lmstream.base.config.schema import DataSettings
from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback
from lmstream.data import report
from lmstream.data.corpora import Corpus
from lmstream.data.counts import Counts
from lmstream.data.formats.sampling import sample_passages
from lmstream.data.texts.records import BadText, ReadOptions, Record, Text


def sample_corpora(
    corpora: Sequence[Corpus],
    data: DataSettings,
    seed: int,
    size: int,
    warnings: list[str],
    on_progress: ProgressCallback,
) -> list[str]:
    """Samples about `size` bytes of text, divided among the sources of a mix by their weights."""
    return list(chain.from_iterable(sample_each(corpora, data, seed, size, warnings, on_progress)))


def sample_each(
    corpora: Sequence[Corpus],
    data: DataSettings,
    seed: int,
    size: int,
    warnings: list[str],
    on_progress: ProgressCallback,
) -> list[list[str]]:
    """The same sample, with a list of passages for each source."""
    passages = list[list[str]]()
    options = ReadOptions(data.text_field, data.split, data.encoding)
    for corpus in corpora:
        share = int(size * corpus.source.weight / sum(each.source.weight for each in corpora))
        counts = Counts()
        count = partial(_count_record, counts)
        sampled = sample_passages(
            corpus.plan,
            corpus.root,
            corpus.reading(options, data),
            share,
            seed,
            count,
            on_progress,
        )
        passages.append(list(sampled))
        counts = counts.trimmed()
        report.check_bad_share(corpus.place, counts, data.max_bad_fraction)
        warnings += [*corpus.warnings(), *report.warnings_for(counts).values()]
    if not any(passage.strip() for passage in chain.from_iterable(passages)):
        raise InputError(
            f"{', '.join(corpus.place for corpus in corpora)} has no readable text",
            *warnings,
            "name files of raw text: prepared shards hold only ids",
        )
    return passages


def _count_record(counts: Counts, record: Record) -> None:
    if isinstance(record, Text):
        counts.texts += 1
        counts.text_bytes += len(record.content.encode())
    elif isinstance(record, BadText):
        counts.reject_bad(record)
