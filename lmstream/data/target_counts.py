"""Counts how much of the text that should carry loss is learned, and why the rest is not."""

from collections.abc import Mapping

from lmstream.base import phrases
from lmstream.data.counts import TOO_LONG, Counts

# Outcomes for target text, counted in characters for conversations and in tokens for running text.
LEARNED = "learned"
UNKNOWN = "lost in the tokenizer"
_CUT_OFF = "beyond the end of a block"  # only in the counts that an earlier release stored
_LEFT_OUT = "left out by the chat template"
# Reasons to reject a conversation. Its record is well formed, so it does not count as a bad text.
NO_CALLS = "with a tool call that the chat template leaves out"
NO_TURN = "with no turn that carries loss"
EMPTY_REPLY = "with an empty reply"
# Remarks about conversations that are kept.
PART_OF_A_REPLY = "with a reply that is learned only in part"
PART_OF_A_PROMPT = "with a message or tool that the chat template leaves out"
ODD_ROLE = "with a role that is not known"
ODD_WEIGHT = "with a weight that is neither 0 nor 1"

REMARKS = {
    PART_OF_A_REPLY: None,  # reported as a share of the text, under "unlearned"
    PART_OF_A_PROMPT: "the model is trained without it; see `lmstream peek`, and data.chat_template",
    EMPTY_REPLY: "an earlier lmstream kept these in portable shards; prepare them again",
    ODD_ROLE: 'such a turn carries no loss; call a reply "assistant"',
    ODD_WEIGHT: "such a turn is learned in full",
}
TOPICS = ("unlearned", *REMARKS)

_WARN_ABOVE_SHARE = 0.01
_CAUSES_SHOWN = 4
_REMEDIES = {
    UNKNOWN: "use a tokenizer that can spell this text, as model.tokenizer",
    _CUT_OFF: "prepare the corpus again",
    TOO_LONG: "raise data.block_size in a new run, or split those conversations",
    NO_CALLS: 'set data.chat_template to one that writes "tool_calls"',
    _LEFT_OUT: "set data.chat_template to one that keeps it; `lmstream peek` shows what is learned",
}


def left_out(field: str) -> str:
    return f'{_LEFT_OUT}, from "{field}"'


def count_targets(counts: Counts, outcomes: Mapping[str, int]) -> None:
    for outcome, amount in outcomes.items():
        if amount:
            counts.targets[outcome] = counts.targets.get(outcome, 0) + amount


def warnings_for(counts: Counts) -> dict[str, str]:
    warnings = {
        remark: f"{number:,} of {phrases.count(counts.texts, 'text')} {remark}: {REMARKS[remark]}"
        for remark, number in counts.noted.items()
        if REMARKS.get(remark)
    }
    total = sum(counts.targets.values())
    shares = {outcome: amount / total for outcome, amount in counts.targets.items() if outcome != LEARNED}
    if (lost := sum(shares.values())) > _WARN_ABOVE_SHARE:
        causes = sorted(shares, key=lambda outcome: -shares[outcome])[:_CAUSES_SHOWN]
        lines = [f"{shares[cause]:.1%} {_with_remedy(cause)}" for cause in causes]
        heading = f"{lost:.1%} of the text that should carry loss is not learned:"
        warnings["unlearned"] = "\n  ".join([heading, *lines])
    return warnings


def _with_remedy(cause: str) -> str:
    remedy = _REMEDIES.get(cause.partition(",")[0], "correct those records")
    is_rejection = cause not in (UNKNOWN, _CUT_OFF) and not cause.startswith(_LEFT_OUT)
    return f"{f'in rejected texts ({cause})' if is_rejection else cause}: {remedy}"
