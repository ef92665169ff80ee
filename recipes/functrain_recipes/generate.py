"""Sampling text from a model."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import functrain as ft
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import Amount, Count, Range
from functrain_recipes.options import memory
from functrain_recipes.options.model import ModelOptions

log = logging.getLogger("functrain")


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Print the prompt and the text that the model continues it with, or with --chat its answers."""

    prompt: str = ""
    """The text to continue. With none, the model starts a new document."""
    chat: bool = False
    """Answer --prompt through the chat template. With no prompt, hold a conversation: a line is a turn."""
    system: str | None = None
    """The system prompt of --chat."""
    max_new_tokens: Count | None = None
    """By default 100, or 512 with --chat, but no more than the model's positions leave after the prompt."""
    num_beams: Count = 1
    """Search with this many beams."""
    temperature: Amount = 0.0
    """0 always takes the likeliest token."""
    top_k: Count | None = None
    """Sample among this many likeliest tokens."""
    top_p: Annotated[float, Range(0, 1, closed=True)] = 1.0
    """Sample among the likeliest tokens that together have this probability."""


def main(options: Options) -> str:
    """Return the text that was printed, or in a conversation the last answer."""
    if not options.temperature and (options.top_k or options.top_p < 1):
        raise ft.InputError("--top-k and --top-p shape the sampling, so they need a --temperature above 0.")
    if options.system is not None and not options.chat:
        raise ft.InputError("--system is a part of a conversation, so it needs --chat.")
    base = options.loader.load_for_inference()
    memory.announce_inference(options.loader, base, 1, 1)
    base = replace(base, params=ft.quant.rounded(base.model, base.params))
    if options.chat:
        return converse(options, base)
    tokenizer = ft.io.tokenizer_of(base)
    ends = [] if tokenizer.eos is None else [tokenizer.eos]
    prompt = tokenizer.encode(options.prompt, special=True) or ends
    return write(options, base, prompt, options.max_new_tokens or 100, lead=options.prompt)


def converse(options: Options, base: ft.Bundle) -> str:
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    turns: list[dict[str, str]] = []
    most = options.max_new_tokens or 512
    ft.io.chat_prompt(base, [*system, {"role": "user", "content": "a"}])  # a mistake shows before anyone types
    positions = base.model.positions or sys.maxsize
    room = positions - min(most, positions // 2)
    messages = [options.prompt] if options.prompt else typed()
    answer = ""
    for message in messages:
        turns.append({"role": "user", "content": message})
        prompt = ft.io.chat_prompt(base, system + turns)
        while len(prompt) > room and len(turns) > 1:
            log.info("The conversation has outgrown the model's positions, so its oldest exchange is left out.")
            del turns[:2]
            prompt = ft.io.chat_prompt(base, system + turns)
        answer = write(options, base, prompt, most)
        turns.append({"role": "assistant", "content": answer})
    return answer


def typed() -> Iterator[str]:
    """Yield the lines of standard input that are not empty."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()


def write(options: Options, base: ft.Bundle, prompt: list[int], most: int, lead: str | None = None) -> str:
    """Print the generated text as it comes, and return it. `lead` is a prompt to print before its continuation."""
    tokenizer = ft.io.tokenizer_of(base)
    tokens = [] if lead is None else [*prompt]
    shown = ""
    # Decoded with the prompt, since some tokenizers drop the space before a first token.
    start = len(tokenizer.decode(tokens))

    def show(last: bool = False) -> None:
        nonlocal shown
        text = (lead or "") + tokenizer.decode(tokens)[start:]
        text = text if last else text.rstrip("\ufffd\r")  # the next token may complete a character or a line end
        print(text[len(shown) :], end="\n" if last else "", flush=True)
        shown = max(shown, text, key=len)

    def on_token(place: int, token: int) -> None:
        tokens.append(token)
        show()

    ft.evaluate.generate(
        base.model,
        base.params,
        [prompt],
        options.max_new_tokens or max(1, min(most, (base.model.positions or sys.maxsize) - len(prompt))),
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        beams=options.num_beams,
        stop=ft.io.stop_tokens(base),
        key=options.seed,
        on_token=on_token,
    )
    show(last=True)
    return shown


COMMAND = Command("generate", Options, main, example="--model runs/narrow --prompt 'def ' --temperature 0.7")

if __name__ == "__main__":
    COMMAND.run()
