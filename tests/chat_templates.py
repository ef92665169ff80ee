"""Small chat templates in the styles of several families, with the habits that make their targets hard to find."""

from helpers import CONFIGS, bundle_of

# A call stands in place of the text, and the header of an answer always comes last.
LLAMA3 = r"""<|begin_of_text|>
{%- if tools %}<|start_header_id|>system<|end_header_id|>{{ '\n\n' }}{{ tools | tojson }}<|eot_id|>{% endif %}
{%- for m in messages %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>{{ '\n\n' }}
{%- if m.tool_calls %}<|python_tag|>{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content | trim }}{% endif -%}
<|eot_id|>{% endfor %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}{% endif %}"""

# Reasoning is shown only since the user's last turn, and the last answer always has its tags.
QWEN3 = r"""{%- set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\n' }}{{ tools | tojson }}{{ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{% if m.role != 'critic' %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' and loop.index0 > ns.asked and (loop.last or m.reasoning_content) %}
{{- '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{- '<|im_end|>\n' }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# The system prompt joins the first turn, the assistant is called model, and texts are trimmed.
GEMMA = r"""{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if system else 0:] %}
{%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Turns must alternate') }}{% endif %}
{{- '<start_of_turn>' + ('user' if m.role == 'user' else 'model') + '\n' + (system if loop.first else '') }}
{{- m.content | trim }}{{ '<end_of_turn>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

# The system prompt is shown only while the user's turn is the last, as in Mistral's.
MISTRAL = r"""{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if system else 0:] %}
{%- if m.role == 'user' %}{{ '<|inst|> ' + (system if loop.last else '') + m.content + '<|answer|>' }}
{%- else %}{{ ' ' + m.content + '<|end|>' }}{% endif %}{% endfor %}"""

# The generation prompt opens the reasoning, which an answer with none does not show.
THINKING = r"""{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
{{- m.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"""


def chat_model(template, folder, family="llama"):
    """A base model that reads bytes, and has just been given this template."""
    if "{" in template:
        (folder / "template.jinja").write_text(template)
    base = bundle_of(CONFIGS[family] | {"max_position_embeddings": 256, "n_positions": 256})
    return base.with_chat_template(str(folder / "template.jinja") if "{" in template else template)
