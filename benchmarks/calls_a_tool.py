"""Ask `llama-server` on a GGUF file for something that needs a tool. Put the tests' folder on the PYTHONPATH."""

import argparse
import json
from pathlib import Path

from llama_cpp import answer_of_server

WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    question = [{"role": "user", "content": "What is the weather like in Lisbon right now?"}]
    reply = answer_of_server(parser.parse_args().file, question, tools=[{"type": "function", "function": WEATHER}])
    message = reply["choices"][0]["message"]
    print(message)
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    is_right = [(call["name"], json.loads(call["arguments"])) for call in calls] == [
        ("get_weather", {"city": "Lisbon"})
    ]
    raise SystemExit(not is_right)


if __name__ == "__main__":
    main()
