"""The settings that a model goes back to when training has taught it nothing."""

from dataclasses import replace

from functrain import overlays, parallel
from functrain.models import Bundle


def with_original_settings(untrained: Bundle, original: Bundle) -> Bundle:
    """Return the `untrained` model with the chat template and the vocabulary of the `original`.

    A template or a token that was added for training is of use only to weights that have learnt it. This is meant for
    the `untrained` argument of `fit`. The model's overlays are folded into its weights, and its compression stays.

    >>> original = ft.load("tiny-llama")
    >>> with_original_settings(original.with_chat_template("alpaca"), original).tokenizer is original.tokenizer
    True
    """
    model = overlays.fold(untrained)
    if model.tokenizer and original.tokenizer and model.tokenizer.size > original.tokenizer.size:
        model = _with_tables_of(original, model)
    return replace(model, tokenizer=original.tokenizer)


def _with_tables_of(original: Bundle, model: Bundle) -> Bundle:
    """Return the model with the original's embedding and head, and with their masks."""
    tables = {name: original.params[name] for name in model.decoder.axes.leaves_on("vocab")}
    masks = {name: mask for name, mask in model.masks.items() if name not in tables}
    masks |= {name: mask for name, mask in original.masks.items() if name in tables}
    decoder = replace(model.decoder, config=replace(model.decoder.config, vocab=original.model.vocab))
    return replace(model, model=decoder, params=model.params | parallel.whole(tables), masks=masks)
