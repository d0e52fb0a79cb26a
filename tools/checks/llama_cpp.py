"""Compares a run's GGUF export in llama.cpp with its model in transformers. `llama-server` must be on PATH.

Usage: python -m tools.checks.llama_cpp RUN [--dtype f16]
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

TEXTS = (
    "What is the capital of France?",
    "Don't panic:  1234.5 items,\n\n\tindented\n    twice <b>über</b> café.",
    "Где здесь порт? Это недалеко.",
)
_TOKENS, _TIE = 20, 0.03
_PLAIN = {"enable_thinking": False}  # left out, llama-server turns it on, whatever the template's default


@dataclass
class Agreement:
    """How many of the texts gave the same result in both."""

    texts: int
    same_ids: int = 0
    same_greedy_tokens: int = 0
    near_ties: int = 0  # they differ first where two tokens were too close for f16 to tell apart
    same_ending: int = 0  # both ended their turn at the same token, or neither did
    ended_turns: int = 0  # of llama.cpp's replies, when they may be long


def compare(
    gguf: Path, folder: Path, texts: Sequence[str] = TEXTS, dtype: torch.dtype = torch.float16
) -> Agreement:
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(folder), Agreement(len(texts))
    [model_class] = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, model_class).from_pretrained(folder, dtype=dtype)
    stops = torch.tensor(model.generation_config.eos_token_id).reshape(-1).tolist()
    # The server fails on a reply that is not UTF-8, which a random model would write.
    fragments = [token for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([token])]
    with serving(
        [
            "llama-server",
            "--model",
            str(gguf),
            "--parallel",
            "1",
            "--ctx-size",
            "512",
            "--host",
            "127.0.0.1",
            "--port",
        ],
        "/health",
    ) as post:
        for text in texts:
            prompt, ids = text, tokenizer(text)["input_ids"]
            if tokenizer.chat_template:
                messages = [{"role": "user", "content": text}]
                prompt = post("/apply-template", messages=messages, chat_template_kwargs=_PLAIN)["prompt"]
                rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **_PLAIN)
                ids = rendered["input_ids"]
            found.same_ids += post("/tokenize", content=prompt, add_special=True)["tokens"] == ids
            greedy = {"prompt": ids, "temperature": 0, "return_tokens": True, "cache_prompt": False}
            greedy["logit_bias"] = [[token, False] for token in fragments]
            theirs = post("/completion", n_predict=_TOKENS, **greedy)
            ours = model.generate(
                torch.tensor([ids]), max_new_tokens=_TOKENS, do_sample=False, suppress_tokens=fragments
            )[0, len(ids) :].tolist()
            found.same_greedy_tokens += theirs["tokens"] == ours
            found.near_ties += _differ_at_a_tie(model, ids, ours, theirs["tokens"])
            found.same_ending += (theirs["stop_type"] == "eos") == (ours[-1] in stops)
            found.ended_turns += post("/completion", n_predict=300, **greedy)["stop_type"] == "eos"
    return found


def _differ_at_a_tie(model: Any, prompt: list[int], ours: list[int], theirs: list[int]) -> bool:
    for number, pair in enumerate(zip(ours, theirs, strict=False)):
        if pair[0] != pair[1]:
            logits = model(torch.tensor([prompt + ours[:number]])).logits[0, -1]
            return bool(logits[pair[0]] - logits[pair[1]] < _TIE)
    return False


@contextmanager
def serving(command: Sequence[str], health: str) -> Iterator[Callable[..., Any]]:
    """Starts a server, with a free port as its last argument. Yields a function that posts JSON to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path: str, **fields: Any) -> Any:
        body = json.dumps(fields).encode() if fields else None
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{path}", body, {"Content-Type": "application/json"}
        )
        with opener.open(request) as answer:
            return json.load(answer)

    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, str(port)], stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post(health)
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(log.read()[-2000:])
            yield post
        finally:
            server.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--dtype", default="f16")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        export = [sys.executable, "-m", "lmstream", "export", options.run, "--to"]
        subprocess.run([*export, f"{name}/hf", "--dtype", "fp16"], check=True)
        subprocess.run([*export, f"{name}/gguf", "--format", "gguf", "--dtype", options.dtype], check=True)
        found = compare(Path(name, f"gguf/model-{options.dtype}.gguf"), Path(name, "hf"))
    passed = found.texts == found.same_ids == found.same_greedy_tokens == found.same_ending
    print(found, "ok" if passed else "MISSED", sep="\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
