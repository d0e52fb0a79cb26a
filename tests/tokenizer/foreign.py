"""Small SentencePiece and YouTokenToMe files, and plain encoders to compare with."""

import io
import re
from collections import Counter
from functools import cache
from itertools import groupby, pairwise

import regex
import sentencepiece

from tools import tiny

TEXT = tiny.prose(1500, letters=tiny.CYRILLIC) + tiny.prose(300) + "(да), «нет» - 12!\n"
UNKNOWN = 1


@cache
def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        vocab_size=400 if options.get("byte_fallback") else 150,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


class YouTokenToMe:
    """That library's file, and its way of encoding, a merge at a time."""

    def __init__(self, text, merges=120):
        words = Counter(tuple(f"▁{word}") for word in text.split())
        self.letters = sorted({letter for word in words for letter in word})
        self.ids = {letter: token for token, letter in enumerate(self.letters, 4)}
        self.merges = []
        for _ in range(merges):
            pairs = Counter(pair for word in words.elements() for pair in pairwise(word))
            pair = next(pair for pair, _ in pairs.most_common() if "".join(pair) not in self.ids)
            self.ids["".join(pair)] = len(self.ids) + 4
            self.merges.append(pair)
            words = Counter({_merged(word, pair): number for word, number in words.items()})

    @property
    def file(self):
        lines = [
            f"{len(self.letters)} {len(self.merges)}",
            *(f"{ord(letter)} {self.ids[letter]}" for letter in self.letters),
            *(f"{self.ids[left]} {self.ids[right]} {self.ids[left + right]}" for left, right in self.merges),
            f"{UNKNOWN} 0 2 3",
        ]
        return "".join(f"{line}\n" for line in lines).encode()

    def encode(self, text):
        ids = []
        for word in re.findall("[^ \t-\r▁]+", text):
            parts = tuple(f"▁{word}")
            for pair in self.merges:
                parts = _merged(parts, pair)
            for known, run in groupby(parts, self.ids.__contains__):
                ids += map(self.ids.get, run) if known else [UNKNOWN]
        return ids


@cache
def youtokentome(knows_line_breaks):
    return YouTokenToMe(TEXT.replace("\n", " <|n|> ") if knows_line_breaks else TEXT)


def spaced_as_in_ru_transformers(text):
    return regex.sub(r"(?<=[^ \w])(?=\w)", " ", f" {text}")


def _merged(parts, pair):
    merged = []
    for part in parts:
        if merged and (merged[-1], part) == pair:
            merged[-1] += part
        else:
            merged.append(part)
    return tuple(merged)
