"""Builds a regular expression for the words whose first unigram token is a bare ▁.

ru_transformers drops that id, and tokenizer.json has no step after the model that could do so. But a word
written without its ▁ gets exactly the remaining ids, so it is enough to recognize such words beforehand.
This module follows the model's Viterbi search letter by letter, until no continuation can change the first
token. There are endlessly many such words, so it follows only those that the model finds at all likely.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from lmstream.data.tokenizer.patterns import SPACE_MARK, literal

_ALWAYS, _NEVER = "", "(?!)"
_UNKNOWN_PENALTY = 10
_MIN_SCORE = -26.0  # a log probability
_MAX_DEPTH = 24  # letters
_MAX_PREFIXES = 2_000_000


class _Path(NamedTuple):
    """The best segmentation up to a point in a word, and the letters of an unfinished token after it."""

    score: float
    is_bare: bool  # its first token is a bare ▁
    letters: str


def words_after_a_bare_mark(scores: Mapping[str, float]) -> str:
    """Returns a pattern that matches at the start of the words whose first token is a bare ▁."""
    search = _Search(scores)
    return search.pattern(_Path(scores[SPACE_MARK], True, ""), [_Path(0.0, False, SPACE_MARK)], 0)


class _Search:
    """Follows the unigram model's search over every likely beginning of a word."""

    def __init__(self, scores: Mapping[str, float]) -> None:
        self._scores = scores
        self._unknown = min(scores.values()) - _UNKNOWN_PENALTY
        self._best = {"": 0.0}
        self._prefixes_left = _MAX_PREFIXES
        # By a token's first letters and the next one: the most that finishing the token can gain
        # over spelling the rest of it with other tokens.
        self._gains: dict[str, dict[str, float]] = defaultdict(dict)
        self._likeliest: dict[str, float] = {}  # the score of the best token that begins with these letters
        for piece, score in sorted(scores.items(), key=lambda item: item[1]):
            for cut in range(1, len(piece)):
                self._likeliest[piece[: cut + 1]] = score
                gains, gain = self._gains[piece[:cut]], score - self._best_score(piece[cut:])
                if gain > gains.get(piece[cut], -math.inf):
                    gains[piece[cut]] = gain

    def pattern(self, finished: _Path, unfinished: list[_Path], depth: int) -> str:
        """Returns the pattern for the rest of a word, given the best path and those that may yet beat it."""
        self._prefixes_left -= 1
        if self._prefixes_left < 0:
            raise ValueError(f"its pieces overlap too much to tell where a bare {SPACE_MARK} is dropped")
        default = _ALWAYS if finished.is_bare else _NEVER
        deciding_letters = {
            letter
            for path in unfinished
            if path.is_bare != finished.is_bare and depth < _MAX_DEPTH
            for letter, gain in self._gains[path.letters].items()
            if path.score + gain >= finished.score
            and path.score + self._likeliest[path.letters + letter] > _MIN_SCORE
        }
        rests = {
            literal(letter): rest
            for letter in sorted(deciding_letters)
            if (rest := self.pattern(*self._advance(finished, unfinished, letter), depth + 1)) != default
        }
        if not rests:
            return default
        letters_by_rest: dict[str, str] = defaultdict(str)
        for letter, rest in rests.items():
            letters_by_rest[rest] += letter
        choices = [f"[{letters}]{rest}" for rest, letters in letters_by_rest.items() if rest != _NEVER]
        choices += [f"(?![{''.join(rests)}])"] if finished.is_bare else []
        return f"(?:{'|'.join(choices)})" if choices[1:] else choices[0]

    def _advance(self, finished: _Path, unfinished: list[_Path], letter: str) -> tuple[_Path, list[_Path]]:
        best, is_bare, continuing = -math.inf, False, []
        for score, bare, letters in (*unfinished, finished):  # in a tie the earliest start wins
            if letters and score + self._gains[letters].get(letter, -math.inf) < finished.score:
                continue
            total = score + self._scores.get(letters + letter, -math.inf if letters else self._unknown)
            if total > best:
                best, is_bare = total, bare
            if letters + letter in self._gains:
                continuing.append(_Path(score, bare, letters + letter))
        return _Path(best, is_bare, ""), continuing

    def _best_score(self, text: str) -> float:
        if text not in self._best:
            best = self._scores.get(text[0], self._unknown) + self._best_score(text[1:])
            for cut in range(2, len(text) + 1):
                if (score := self._scores.get(text[:cut])) is not None:
                    best = max(best, score + self._best_score(text[cut:]))
            self._best[text] = best
        return self._best[text]
