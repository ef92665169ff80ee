"""Laws of records and mixtures that hold for any text, weights and stops."""

import csv
import json
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
from hypothesis import given
from hypothesis import strategies as st

import functrain as ft
from helpers import assert_same_bits
from strategies import SEEDS, examples

TEXTS = st.text(st.sampled_from("a1 ,;\t\"'\\\n=[{}é語😀"), max_size=12).map(lambda text: f"x{text}y")
CHATML = ft.load("tiny-llama").with_chat_template("chatml").tokenizer


def write(file, rows):
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.suffix == ".csv":
        with file.open("w", encoding="utf-8-sig", newline="") as stream:
            cells = ([x if isinstance(x, str) else json.dumps(x) for x in row.values()] for row in rows)
            csv.writer(stream).writerows([list(rows[0]), *cells])
    else:
        file.write_text(json.dumps(rows) if file.suffix == ".json" else "\n".join(map(json.dumps, rows)))


SHAPES = {
    "messages": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "alpaca": lambda q, a: {"instruction": q, "output": a},
}


@examples(60)
@given(
    st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4), st.sampled_from(sorted(SHAPES)),
    st.sampled_from([".json", ".jsonl", ".csv", ".parquet"]),
)  # fmt: skip
def test_any_text_in_any_shape_and_file_is_shown_as_it_was_written(pairs, shape, suffix):
    with tempfile.TemporaryDirectory() as folder:
        write(file := Path(folder, f"a{suffix}"), [SHAPES[shape](*pair) for pair in pairs])
        records = ft.data.read_records(str(file))
    for record, (question, answer) in zip(records, pairs, strict=True):
        (row,) = ft.data.shown(record, CHATML, length=512)
        assert row[0] == (f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n", False)
        assert [text for text, target in row if target] == [f"{answer}<|im_end|>"]


@examples(20)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 20)), min_size=2, max_size=4),
    st.integers(1, 4),
    SEEDS,
    st.data(),
)
def test_a_mixture_keeps_any_weights_and_resumes_from_any_cursor(sources, batch_size, seed, data):
    def mixture(folder):
        how = {"length": 8, "batch_size": batch_size, "eval_windows": 0, "seed": seed}
        parts = [
            ft.data.prepare(f"{folder}/{n}.json", ft.io.load_tokenizer("bytes"), **how) for n in range(len(sources))
        ]
        return ft.data.mix(parts, [weight for _, weight in sources]).source

    with tempfile.TemporaryDirectory() as folder:
        for n, (count, _) in enumerate(sources):
            write(Path(folder, f"{n}.json"), [{"prompt": str(n), "completion": str(k)} for k in range(count + 3)])
        source, batches, cursors = mixture(folder), [], [None]
        for _ in range(12):
            rows, cursor = source(cursors[-1])
            batches.append(rows)
            cursors.append(json.loads(json.dumps(cursor)))
        stop = data.draw(st.integers(1, 11))
        assert_same_bits(mixture(folder)(cursors[stop])[0], batches[stop])
    drawn, total = [chr(token) for rows in batches for token in rows["inputs"][:, 0]], sum(w for _, w in sources)
    for n, (_, weight) in enumerate(sources):
        assert abs(drawn.count(str(n)) - len(drawn) * weight / total) < len(sources) - 0.5
