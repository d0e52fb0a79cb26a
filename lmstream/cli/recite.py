"""`eval --recite`: measures how much training text a model and its base give back word for word."""

import gc
import re
from collections.abc import Mapping, Sequence
from functools import partial

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import KIND_OF_TASK, sources_of
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.key_scan import mask_keys
from lmstream.data.tokenizer import hub
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.device.device import Device
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.model.spec import ModelSpec, load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.run.console import Console
from lmstream.run.describe import table
from lmstream.run.records import Record
from lmstream.training.checkpoint.model_source import ModelSource, started_journal
from lmstream.training.evaluation.recital import MOST_TOKENS, PASSAGE_TOKENS, Probe, matched_tokens
from lmstream.training.evaluation.standalone import config_for, load_engine, spec_for
from lmstream.training.export.base_model import BaseModel
from lmstream.training.recital_texts import DrawnText, Sample, sample_corpus, sample_run

_TEXTS = 256
_WORST_SHOWN = 10
_LISTED_FROM = PASSAGE_TOKENS // 2  # tokens; a short licence ends before a whole passage does
# Joining texts would lose the short ones, and what a run leaves out may be just what the user asks about.
_FOR_OTHER_TEXT: dotted.Settings = {
    "data.packing": "whole",
    "data.drop": None,
    "data.where": {},
    "data.exclude": [],
}


def measure_recital(model: str, settings: dotted.Settings, console: Console) -> Record:
    source = ModelSource.find(model, console.warn)
    if not (source.run or settings.get("data.train")):
        raise InputError(
            f"--recite does not know what {model} was trained on", "name that text, as in data.train=corpus/"
        )
    silence_libraries(download_bars=console.is_terminal)
    spec = spec_for(source, settings, None if source.run else settings.get("model.tokenizer"))
    config = config_for(source, spec, settings)
    if config.task not in KIND_OF_TASK:
        raise InputError(f"--recite is for models that generate text, not task={config.task}", "leave it out")
    is_sized = settings.get("eval.blocks", "auto") != "auto"
    most = (is_sized and int(config.eval.blocks)) or _TEXTS
    run = source.run if source.run and _files(config) == _files(started_journal(source.run).config) else None
    if run:
        drawing = sample_run(run, source.step, most, console)
    else:
        defaults = {key: value for key, value in _FOR_OTHER_TEXT.items() if key not in settings}
        drawing = sample_corpus(dotted.with_changes(config, defaults), spec, most, console)
    with drawing as sample:
        probes = [each.probe for each in sample.texts]
        score = partial(_score, probes, sample.task.spec.tokenizer, config, console)
        matched, base, by_base = score(spec, "prompting the model"), None, None
        try:
            if found := _base_of(source, spec, settings):
                name, stored = found
                by_base = score(load_model_spec(stored), "prompting the base model")
                base = {"name": name, **_figures(probes, by_base)}
        except LmstreamError as error:
            console.warn(f"the base model is left out: {phrases.first_line(error)}; name it with model.name")
        worst = _worst(sample, matched, by_base)
    about = {"kind": "recital", "step": source.step, "texts": len(probes), "trained_on": bool(run)}
    return about | _figures(probes, matched) | {"base": base, "worst": worst}


def describe_recital(record: Record) -> str:
    origin = "that the run has trained on" if record["trained_on"] else "from data.train"
    base = record["base"]
    unknown = "not known; name it with model.name" * (not record["trained_on"])
    rows = [
        ("prompts", f"the starts of {record['texts']:,} texts, or blocks of long ones, {origin}"),
        ("model", _describe_figures(record)),
        ("base model", f"{_describe_figures(base)} ({phrases.one_line(base['name'])})" if base else unknown),
    ]
    legend = f"Recited: the next {PASSAGE_TOKENS} tokens, or half of a shorter text, come back word for word."
    sections = [table(*rows), legend]
    if worst := record["worst"]:
        remedy = (
            "To take one out of a run, copy its line into the file of data.drop. `dedup` finds its copies."
        )
        sections += ["\n".join(["It recites these most:", *map(_describe_text, worst)]), remedy]
    return "\n\n".join(sections)


def _describe_figures(figures: Record) -> str:
    longest = phrases.count(figures["longest"], "token") + " or more" * (figures["longest"] == MOST_TOKENS)
    return f"recites {figures['recited_share']:.1%} of them; its longest passage has {longest}"


def _describe_text(text: Record) -> str:
    base = "" if text["base_tokens"] is None else f" (base model: {text['base_tokens']:,})"
    copies = f", also in {phrases.count(text['copies'], 'other text')}" * bool(text["copies"])
    return f"{text['place']}: {phrases.count(text['tokens'], 'token')}{base}{copies}: {text['text']}"


def _files(config: Config) -> list[list[str]]:
    return [each.locations for each in sources_of(config.data.train)]


def _base_of(source: ModelSource, spec: ModelSpec, settings: dotted.Settings) -> tuple[str, str] | None:
    """The base model's name, and what to load it from. None if it has none, or that is not known."""
    journal = source.run and started_journal(source.run)
    given = settings.get("model.name")
    if given and not (journal and given == journal.config.model.name):
        return (name := ModelSource.find(given, lambda _: None).name), name
    if not journal:
        known = spec.name if spec.adapter else hub.base_of(source.name)
        return (known, known) if known else None
    if journal.config.model.from_scratch:
        return None
    base = BaseModel.of(journal)
    return base.name, spec.name if spec.adapter else base.download()


def _score(
    probes: Sequence[Probe],
    tokenizer: Tokenizer,
    config: Config,
    console: Console,
    spec: ModelSpec,
    activity: str,
) -> list[int]:
    """Holds the model only meanwhile, so that the next one has room."""
    device = Device.choose(config.train.device, config.train.precision)
    engine = load_engine(causal_task(spec, spec.block_size(None), "pack"), device, config, console.warn)
    matched = matched_tokens(engine, probes, tokenizer, partial(console.progress, activity))
    del engine
    gc.collect()
    device.empty_cache()
    return matched


def _figures(probes: Sequence[Probe], matched: Sequence[int]) -> Record:
    recited = sum(map(Probe.is_recited, probes, matched))
    return {"recited_share": recited / len(probes), "longest": max(matched)}


def _worst(sample: Sample, matched: Sequence[int], by_base: Sequence[int] | None) -> list[Record]:
    """The texts, by how much further the model gets than its base. Of equal ones, one is named."""
    rows = [
        row
        for row, text in enumerate(sample.texts)
        if matched[row] >= _LISTED_FROM or text.probe.is_recited(matched[row])
    ]
    rows.sort(key=lambda row: (by_base[row] if by_base else 0) - matched[row])
    passages = {row: sample.texts[row].probe.rest[: matched[row]] for row in rows}
    worst = []
    for row, *copies in _grouped(passages)[:_WORST_SHOWN]:
        text = sample.texts[row]
        named = sample.name(text, matched[row])
        worst.append(
            {
                "file": named.file,
                "line": named.line,
                "last_line": named.last_line,
                "place": named.place,
                "tokens": matched[row],
                "base_tokens": by_base and by_base[row],
                "copies": len(copies),
                "text": _first_words(text, sample.task.spec.tokenizer),
            }
        )
    return worst


def _grouped(passages: Mapping[int, Sequence[int]]) -> list[list[int]]:
    """Groups the rows whose passages share a run of tokens. The edge of a block may shift a copy."""
    groups: list[list[int]] = []
    by_run: dict[tuple[int, ...], list[int]] = {}
    for row, passage in passages.items():
        starts = range(max(1, len(passage) - _LISTED_FROM + 1))
        runs = [tuple(passage[start : start + _LISTED_FROM]) for start in starts]
        group = next((by_run[run] for run in runs if run in by_run), [])
        if not group:
            groups.append(group)
        group.append(row)
        for run in runs:
            by_run.setdefault(run, group)
    return groups


def _first_words(text: DrawnText, tokenizer: Tokenizer) -> str:
    """Leaves out the words at a block's edges, which may be parts of keys that no rule recognises."""
    probe = text.probe
    words = mask_keys(tokenizer.decode(probe.prompt[probe.start :] + probe.rest, special=False))
    words = re.sub(r"[!-~]+$", "…", words)
    return phrases.beginning(words if text.begins else re.sub(r"^[!-~]*", "…", words), 70)
