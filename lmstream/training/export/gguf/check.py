"""Checks that a written GGUF file gives the ids that training saw."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import zip_longest
from pathlib import Path

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.data.tokenizer.patterns import SPACE_MARK
from lmstream.data.tokenizer.sample import TokenSample
from lmstream.engine.tasks.fim import FimFormat, Gap
from lmstream.engine.tasks.special_tokens import offsets_tokenizer
from lmstream.training.export.gguf import llama_cpp
from lmstream.training.export.gguf.prompts import PromptFormat, known_words
from lmstream.training.export.gguf.reader import StoredTokenizer

Tokenize = Callable[
    [str, bool], list[int]
]  # takes a prompt, and whether to parse the names of control tokens

# llama.cpp approximates some patterns and breaks ties in its own way, which no file can change.
_MAX_SHARE_OFF = 0.01


@dataclass(frozen=True)
class GgufReport:
    """What was compared, and any difference that is llama.cpp's own."""

    checked: str
    warning: str | None = None
    infill_warning: str | None = None


class GgufMismatchError(InputError):
    """llama.cpp would give the model other ids than training did."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the GGUF file does not read text as the run did, so it was not written: {cause}",
            "export with --format hf, which keeps the run's own tokenizer",
        )


def check_gguf(path: Path, prompts: PromptFormat, sample: TokenSample | None) -> GgufReport:
    """Tokenizes with llama.cpp if it is installed, and otherwise with the vocabulary in the file."""
    stored = StoredTokenizer(path, offsets_tokenizer(prompts.task.spec, "chat"))
    _check_vocabulary(stored, prompts)
    tokenize: Tokenize = stored.tokenize
    advice = f"with {llama_cpp.TOKENIZER} on PATH, llama.cpp itself does the check"
    if program := llama_cpp.find_program(llama_cpp.TOKENIZER):
        tokenize = partial(llama_cpp.tokenize, program, path)
        means = f"in {program}"
    elif stored.can_tokenize:
        splitting = " and the run's way of splitting words" if stored.borrows_splitting else ""
        means = f"by the vocabulary in the file{splitting}; {advice}"
    else:
        return GgufReport(f"checked the GGUF file's list of tokens, but no text's ids; {advice}")
    subjects = []
    for subject, text, expected in _probes(stored, prompts):
        if (found := tokenize(text, True)) != expected:
            raise GgufMismatchError(f"in {subject}, {_first_difference(found, expected, stored)}")
        subjects.append(subject)
    warning = _check_sample(tokenize, prompts, sample, stored.unspelled_ids) if sample else None
    subjects += [f"{phrases.count(len(sample.texts), 'text')} of the corpus"] if sample else []
    infill_warning = _check_infill(stored, tokenize, prompts, prompts.fim) if prompts.fim else None
    subjects += ["a prompt of /infill"] if prompts.fim and not infill_warning else []
    checked = f"checked the GGUF file's ids for {', '.join(dict.fromkeys(subjects))}, {means}"
    return GgufReport(checked, warning, infill_warning)


def _check_vocabulary(stored: StoredTokenizer, prompts: PromptFormat) -> None:
    pretrained = prompts.task.spec.tokenizer.pretrained
    for name, token in pretrained.get_vocab().items():
        found = stored.tokens[token] if token < len(stored.tokens) else "missing"
        if found.replace(SPACE_MARK, " ") != name.replace(SPACE_MARK, " "):
            raise GgufMismatchError(f"the token {token} is {found!r}, and was {name!r}")
    stops = {stored.id_of(role) for role in ("eos", "eot", "eom")}
    if ignored := [token for token in prompts.task.objective.stop_ids if token not in stops]:
        raise GgufMismatchError(
            f"it would not stop at {', '.join(pretrained.convert_ids_to_tokens(ignored))}"
        )
    if bool(stored.template) != bool(prompts.conversations):
        raise GgufMismatchError(f"it has {'a' if stored.template else 'no'} chat template")


def _probes(stored: StoredTokenizer, prompts: PromptFormat) -> Iterator[tuple[str, str, list[int]]]:
    """Yields prompts that must give exactly the run's ids: what each is, its text, and those ids."""
    tokenizer = prompts.task.spec.tokenizer
    pretrained = tokenizer.pretrained
    backend = offsets_tokenizer(prompts.task.spec, "chat")
    for messages in prompts.conversations:
        render = partial(
            pretrained.apply_chat_template,
            messages,
            tokenize=False,
            add_generation_prompt=True,
            strftime_now=datetime.now().strftime,  # the same moment for both
        )
        names = {f"{role}_token": stored.tokens[stored.id_of(role) or 0] for role in ("bos", "eos")}
        try:
            text = render(chat_template=stored.template, **names)
        except Exception as error:  # a Jinja template can raise anything
            raise GgufMismatchError(f"its chat template fails: {phrases.first_line(error)}") from None
        # llama.cpp drops the template's beginning token where it adds one itself.
        text = text.removeprefix(names["bos_token"]) if stored.adds_bos else text
        yield "a conversation", text, backend.encode(render()).ids

    words = known_words(tokenizer)
    yield "plain words", prompts.text_opening + words, tokenizer.encode_prompt(words)

    # Runs of spaces may be added tokens, but llama.cpp spells them otherwise. The sample covers those.
    added = backend.get_added_tokens_decoder()
    tokens = [token for token, each in sorted(added.items()) if each.content.replace(SPACE_MARK, "").strip()]
    # The end token stands between them, so that no two names make a third.
    ids = [each for token in tokens for each in (token, tokenizer.end_id)]
    if ids:
        text = "".join(pretrained.convert_ids_to_tokens(ids))
        yield "the added tokens", text, tokenizer.opening * prompts.adds_bos + ids


def _check_infill(
    stored: StoredTokenizer, tokenize: Tokenize, prompts: PromptFormat, fim: FimFormat
) -> str | None:
    """Builds a prompt as `/infill` does. Only warns, as the file's other uses do not depend on it."""
    if fim.end_id not in {stored.id_of(role) for role in ("eos", "eot", "eom")}:
        return f"/infill will not stop at {stored.tokens[fim.end_id]} by itself: give it that as a stop word"

    def part(role: str, text: str) -> list[int]:
        return [stored.id_of(role) or 0, *tokenize(text, False)[stored.adds_bos :]]

    words = known_words(prompts.task.spec.tokenizer)
    gap = Gap(words, "", f"  {words}")
    parts = [part("fim_pre", gap.prefix), part("fim_suf", gap.suffix)]
    first, second = reversed(parts) if fim.markers.suffix_first else parts
    found = [*[stored.id_of("bos") or 0] * stored.adds_bos, *first, *second, stored.id_of("fim_mid") or 0]
    (own, _), (served, _) = fim.encode([(gap, fim.own_layout), (gap, fim.served_layout)])
    if own == found or served == [*fim.served_headings, *found]:
        return None
    return f"/infill builds another prompt than data.fim does: {_first_difference(found, own, stored)}"


def _check_sample(
    tokenize: Tokenize, prompts: PromptFormat, sample: TokenSample, excused: set[int]
) -> str | None:
    """Returns a warning if few tokens differ, beside the `excused`. No message quotes the private sample."""
    tokenizer = prompts.task.spec.tokenizer
    opening = tokenizer.opening * prompts.adds_bos
    absorbs_space = tokenizer.encode_prompt(" a") == tokenizer.encode_prompt("a")

    def encode(text: str) -> list[int]:
        # An excerpt may begin anywhere. Give it the one first space that the run's tokenizer saw.
        if absorbs_space and prompts.adds_space:
            text = text.removeprefix(" ")
        elif prompts.lacks_space and tokenizer.encode_prompt(f" {text}") == tokenizer.encode_prompt(text):
            text = f" {text}"
        return tokenize(text, not tokenizer.pretrained.split_special_tokens)[len(opening) :]

    found = {text: encode(text) for text in sample.texts}
    if not (place := sample.first_difference(found.__getitem__)):
        return None
    differing = 0
    unexplained = 0
    for text, ids in zip(sample.texts, sample.ids, strict=True):
        if found[text] != ids:
            differing += max(1, _count_differing(found[text], ids))
            composed = encode(unicodedata.normalize("NFC", text))  # llama.cpp does not compose accents
            unexplained += min(_count_differing(each, ids, excused) for each in (found[text], composed))
    total = sum(map(len, sample.ids))
    cause = (
        f"llama.cpp gives other ids for {differing:,} of {total:,} tokens sampled from the corpus: {place}"
    )
    if unexplained > _MAX_SHARE_OFF * total:
        raise GgufMismatchError(cause)
    return cause


def _count_differing(found: list[int], expected: list[int], excused: Collection[int] = ()) -> int:
    surplus = Counter(found) - Counter(expected)
    lacking = Counter(expected) - Counter(found)
    return max(sum(each[token] for token in each if token not in excused) for each in (surplus, lacking))


def _first_difference(found: list[int], expected: list[int], stored: StoredTokenizer) -> str:
    place, pair = next(
        each for each in enumerate(zip_longest(found, expected), 1) if each[1][0] != each[1][1]
    )
    now, before = ("missing" if token is None else repr(stored.tokens[token]) for token in pair)
    return f"token {place} is {now}, and was {before} in training"
