"""SmolLM2-135M after one cut and no training, with and without the repair, as `functrain shrink -k 1 -m prune` cuts it.

It calibrates on 32 evenly spaced windows of 512 from one text, and scores the first 16 of another.
"""

import argparse

import functrain as ft

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M", 512
CUTS = {"MLP 1,536 to 1,152": (ft.prune.Widths(3, 3, 1152), 42), "and 9 heads to 6": (ft.prune.Widths(3, 2, 1152), 55)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="WikiText-2's validation split, as one text file")
    parser.add_argument("test", help="its test split")
    options, base = parser.parse_args(), ft.load(MODEL)
    data = ft.data.prepare(
        options.calibration, base.tokenizer, length=LENGTH, batch_size=2, eval_text=options.test, eval_windows=16
    )
    met = True
    for name, (widths, target) in CUTS.items():
        for repair in (True, False):
            params = ft.prune.narrow(base.decoder, base.params, data.calibration(32), widths, repair=repair).params
            found = ft.evaluate.perplexity(base.model, params, data.held_out)["perplexity"]
            print(f"{name:<22}{f'repaired (at most {target})' if repair else 'no repair':<24}{found:8.2f}", flush=True)
            met &= not repair or found <= target
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
