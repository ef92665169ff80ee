"""Model cards as other tools, and our earlier releases, write them. The word canary stands for what is private."""

FIRST_FORMAT_CARD = """---
license: mit
model-index:
- name: canary
  results: []
---
<!-- functrain: start -->
# How this model was made

## functrain finetune

    base model: "runs/canary"
    steps: 8

<details><summary>Options</summary>

    model: "runs/canary"
    data: "canary, Inc/clients/d.jsonl"
    where: ["client=canary"]
    optimizer: "canary.py:mine"
    schedule: "cosine"
    lr: 0.0002

</details>

<!-- functrain: end -->
# The original
"""

TRAINERS_CARD = """---
license: mit
base_model: /home/me/canary/base
datasets:
- canary/d.jsonl
tags:
- generated_from_trainer
model-index:
- name: canary-out
  results: []
---
# canary-out

This model is a fine-tuned version of [/home/me/canary/base](https://huggingface.co//home/me/canary/base).
"""
