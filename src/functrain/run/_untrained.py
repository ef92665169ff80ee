"""The settings that a model goes back to when training has taught it nothing."""

from dataclasses import replace

from functrain import overlays, parallel
from functrain.models import Bundle
from functrain.quant._format import with_overlays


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
    tables = {name: original.params[name] for name in original.model.token_leaves}
    masks = {name: mask for name, mask in model.masks.items() if name not in tables}
    masks |= {name: mask for name, mask in original.masks.items() if name in tables}
    with_old_vocabulary = with_overlays(original.model, model.model.overlaid(model.params))
    params = model.params | parallel.whole(tables)
    return replace(model, model=with_old_vocabulary, params=params, config=original.config, masks=masks)
