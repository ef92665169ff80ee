"""Requests for five tools, each with the call that answers it. Two wordings of each tool are never trained on.

`python tool_requests.py FOLDER` writes them as train.json, seen.json and held-out.json.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

VALUES: dict[str, list[Any]] = {
    "city": ["Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Quito", "Porto", "Delhi", "Lagos", "Boston", "Hanoi", "Turin"],
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday", "today", "tomorrow"],
    "minutes": list(range(2, 120)),
    "amount": list(range(5, 900)),
    "source": ["euros", "dollars", "pounds"],
    "target": ["yen", "pesos", "rupees", "francs"],
    "name": ["Ada", "Omar", "Mei", "Ravi", "Lena", "Tom", "Sofia", "Kofi", "Ivan", "Nora"],
    "text": ["I am late", "dinner is ready", "the meeting moved", "call me back", "the train is here", "good luck"],
    "room": ["kitchen", "bedroom", "hall", "garage", "office", "bathroom", "attic"],
    "state": ["on", "off"],
}
WORDINGS = {
    "get_weather": [
        "What is the weather in {city} {day}?",
        "Will it rain in {city} {day}?",
        "Forecast for {city}, {day}.",
        "{day} I am in {city}. How warm will it be?",
        "Tell me {day}'s weather for {city}.",
        "Check if it is sunny in {city} {day}.",
        "Do I need an umbrella in {city} {day}?",
        "How do the skies look over {city} {day}?",
    ],
    "set_timer": [
        "Set a timer for {minutes} minutes.",
        "Start a {minutes} minute timer.",
        "Ring in {minutes} minutes.",
        "Count down {minutes} minutes, please.",
        "I need an alarm in {minutes} minutes.",
        "Timer: {minutes} min",
        "Let me know when {minutes} minutes have passed.",
        "Wake me after {minutes} minutes.",
    ],
    "convert_money": [
        "Convert {amount} {source} to {target}.",
        "How many {target} are {amount} {source}?",
        "{amount} {source} in {target}?",
        "Change {amount} {source} into {target}.",
        "I have {amount} {source}. What is that in {target}?",
        "In {target}, how much is {amount} {source}?",
        "What would {amount} {source} get me in {target}?",
        "Give me the {target} equivalent of {amount} {source}.",
    ],
    "send_message": [
        "Tell {name} that {text}.",
        "Send {name} a message: {text}",
        "Text {name}: {text}",
        'Write "{text}" to {name}.',
        "Message {name} and say {text}.",
        "Please let {name} know that {text}.",
        "Drop {name} a line saying {text}.",
        'Could you pass "{text}" on to {name}?',
    ],
    "set_light": [
        "Turn {state} the {room} light.",
        "Switch the light in the {room} {state}.",
        "{room} lights {state}",
        "I want the {room} lamp {state}.",
        "Please put the {room} light {state}.",
        "Lights {state} in the {room}.",
        "Can you make sure the lamps in the {room} are {state}?",
        "Flip the {room} lighting to {state}.",
    ],
}
HELD_OUT = 2  # of each tool's wordings, the last


def requests(count: int, part: slice, seed: int) -> list[dict[str, Any]]:
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        tool = draw.choice(list(WORDINGS))
        wording = draw.choice(WORDINGS[tool][part])
        arguments = {name: draw.choice(values) for name, values in VALUES.items() if f"{{{name}}}" in wording}
        call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
        turns = [{"role": "user", "content": wording.format(**arguments)}, {"role": "assistant", "tool_calls": [call]}]
        rows.append({"messages": turns})
    return rows


def as_text(answer: dict[str, Any]) -> str:
    """What a model with the template `chatml` must write."""
    return f"<tool_call>\n{json.dumps(answer['tool_calls'][0]['function'])}\n</tool_call>"


def write(folder: Path, count: int = 2000) -> None:
    parts = {
        "train": requests(count, slice(-HELD_OUT), 0),
        "seen": requests(50, slice(-HELD_OUT), 1),
        "held-out": requests(200, slice(-HELD_OUT, None), 2),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in parts.items():
        (folder / f"{name}.json").write_text(json.dumps(records))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
