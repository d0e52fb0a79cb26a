"""What a chat model recalls of facts in its training documents, and whether its replies still end.

Usage: python -m tools.benchmarks.chat SQUAD_FILE [--wide] [--seeds 0,1,2] [--graft BASE] [KEY=VALUE ...]

Plain transformers asks the exported model, greedily. The run's own figures stand beside the result.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
import transformers

from lmstream.run.records import RecordFile
from tools.benchmarks.chat_facts import GENERAL, Fact, facts, write_documents

ALONE, DEFAULT, GRAFT = "documents alone", "default", "grafted"
_REPLY_TOKENS = 64
_COMMON = ["data.block_size=128", "train.batch_size=2", "train.lr=2e-4", "sample.every=off"]
_LEAST_RECALL, _LEAST_ENDED, _LEAST_SHARE_OF_ALONE = 5 / 6, 7 / 8, 0.9


class Score(NamedTuple):
    """The shares of the facts that are recalled, and of the replies that end."""

    recalled: float
    at_once: float  # in the first sentence: a model that recites its documents hits some answers by chance
    ended: float

    def __str__(self) -> str:
        return f"recalls {self.recalled:4.0%}, {self.at_once:4.0%} at once, ends {self.ended:4.0%}"


def load(name: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def ask(model: Any, chat_model: str, known: list[Fact], show: bool) -> Score:
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model, padding_side="left")
    questions = [*(fact.question for fact in known), *GENERAL]
    chats = [[{"role": "user", "content": each}] for each in questions]
    inputs: Any = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    end = tokenizer.eos_token_id
    written = model.generate(**inputs, do_sample=False, max_new_tokens=_REPLY_TOKENS, eos_token_id=end)
    rows = written[:, inputs["input_ids"].shape[1] :].tolist()
    replies = tokenizer.batch_decode(rows, skip_special_tokens=True)
    for question, reply in zip(questions, replies, strict=True) if show else ():
        print(f"    {question} {reply!r}")
    answers = list(zip(known, replies, strict=False))
    return Score(
        mean(fact.is_in(reply) for fact, reply in answers),
        mean(fact.is_in(reply.partition(". ")[0]) for fact, reply in answers),
        mean(end in row for row in rows),
    )


def grafted(trained: Any, base: str, chat_model: str) -> Any:
    """Adds what the chat model learned over its base (arXiv 2504.21023)."""
    with torch.no_grad():
        for own, before, after in zip(
            trained.parameters(), load(base).parameters(), load(chat_model).parameters(), strict=True
        ):
            own += after - before
    return trained


def own_figures(run: Path) -> str:
    *_, last = RecordFile(run / "metrics.jsonl").of_kind("eval")
    quiz, rise = last["quiz"], last["retain"]["rise"]
    ended = f"{quiz['ended']:.0%} and {quiz['everyday']['ended']:.0%} of everyday ones"
    return f"{quiz['correct']:.0%} correct, ends {ended}, forgetting {rise:+.0%}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path, help="its sentences stand between the facts")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--wide", action="store_true", help="30 facts, asked in other words")
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--graft", metavar="BASE", help="also train the model's base, on the first seed")
    parser.add_argument("--show", action="store_true", help="print the replies")
    options = parser.parse_intermixed_args()
    transformers.logging.disable_progress_bar()
    known = facts(options.wide)
    steps, filler = (96, 1) if options.wide else (32, 3)
    recipes = {ALONE: ["data.replay=0"], DEFAULT: list[str]()}
    if options.graft:
        recipes[GRAFT] = [f"model.name={options.graft}", "eval.every=off", "eval.quiz=null"]
    untrained = ask(load(options.model), options.model, known, options.show)
    print(f"{'untrained':24}{untrained}")
    scores: dict[str, list[Score]] = {name: [] for name in recipes}
    with tempfile.TemporaryDirectory() as folder:
        run, quiz = Path(folder, "run"), Path(folder, "quiz.json")
        quiz.write_text(json.dumps([{"question": each.question, "answer": each.answer} for each in known]))
        for seed in options.seeds:
            write_documents(documents := Path(folder, str(seed)), known, options.squad, filler, seed)
            common = [
                *_COMMON,
                f"run={run}",
                f"data.cache={folder}/cache",
                f"data.train={documents}",
                f"seed={seed}",
            ]
            common += [f"model.name={options.model}", f"train.steps={steps}", f"eval.quiz={quiz}"]
            for name, settings in recipes.items():
                if name == GRAFT and scores[name]:
                    continue
                command = [sys.executable, "-m", "lmstream", "train", *common, *settings, *options.settings]
                if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                    sys.exit(done.stderr)
                model = load(run / "model")
                model = grafted(model, options.graft, options.model) if name == GRAFT else model
                scores[name].append(score := ask(model, options.model, known, options.show))
                figures = "" if name == GRAFT else f"; the run says: {own_figures(run)}"
                label = f"{name}, seed {seed}"
                print(f"{label:24}{score}{figures}", flush=True)
                shutil.rmtree(run)
    alone, default = (Score(*map(mean, zip(*scores[name], strict=True))) for name in (ALONE, DEFAULT))
    least_recalled = _LEAST_SHARE_OF_ALONE * alone.recalled if options.wide else _LEAST_RECALL
    least_ended = untrained.ended if options.wide else _LEAST_ENDED
    is_met = default.recalled >= least_recalled and default.ended >= least_ended
    print(f"{ALONE:24}{alone}\n{DEFAULT:24}{default}")
    print(f"the targets are {least_recalled:.0%} and {least_ended:.0%}: {'ok' if is_met else 'MISSED'}")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
