"""Tiny models with the chat syntaxes of Qwen3, Qwen3.5 and gpt-oss, which answer by a script."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte._text import Tokenizer
from tiny_language import edit_json, write_model

QWEN_TAGS = {"<|im_start|>": True, "<|im_end|>": True}  # whether each is a special token
QWEN_TAGS |= dict.fromkeys(("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"), False)
HARMONY_TAGS = {f"<|{name}|>": True for name in ("start", "channel", "constrain", "message", "end", "return", "call")}

_QWEN = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>{% endif %}
{% for message in messages %}
{% if message.role not in ("system", "user", "assistant", "tool") %}{{ raise_exception("no such role") }}{% endif %}
<|im_start|>{{ message.role }}:{{ "<tool_response>" if message.role == "tool" }}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>CALL</tool_call>{% endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant:OPENING"""
_XML_CALL = """<function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}\
<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>"""
# As the released one, it needs descriptions, shows a message's first call, and drops a late system message.
_HARMONY = """\
<|start|>system<|message|>{{ reasoning_effort | default("medium") }}
{%- for tool in tools or () %}{{ " // " + tool.function.description }} {{ tool.function.name }}{% endfor %}<|end|>
{%- for message in messages %}
{% if message.tool_calls %}
{% if message.content and message.thinking %}{{ raise_exception("content and thinking") }}{% endif %}
{% if message.content or message.thinking %}
<|start|>assistant<|channel|>analysis<|message|>{{ message.content or message.thinking }}<|end|>
{%- endif %}
<|start|>assistant to=functions.{{ message.tool_calls[0].function.name }}<|message|>
{{- message.tool_calls[0].function.arguments | tojson }}<|call|>
{%- elif message.role != "system" or loop.first %}<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>
{%- endif %}
{% endfor %}<|start|>assistant"""
TEMPLATES = {
    "qwen3": _QWEN.replace("CALL", "{{ call.function | tojson }}").replace(
        "OPENING", '{{ "<think></think>" if enable_thinking is false }}'
    ),
    "qwen3.5": _QWEN.replace("CALL", _XML_CALL).replace(
        "OPENING", '{{ "<think></think>" if enable_thinking is false else "<think>\\n" }}'
    ),
    "gpt-oss": _HARMONY,
}


def add_tokens(folder: Path, tags: Mapping[str, bool]) -> None:
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    for tag, is_special in tags.items():
        added.append(added[0] | {"id": added[-1]["id"] + 1, "content": tag, "special": is_special})
    edit_json(folder / "tokenizer.json", added_tokens=added)


def write_chat_model(folder: Path, syntax: str, script: Mapping[str, str] | None = None, **changes: Any) -> Path:
    """To a last message that ends in a key of `script`, it gives that key's answer."""
    write_model(folder, vocab_size=272, eos_token_id=..., **changes)
    add_tokens(folder, HARMONY_TAGS if syntax == "gpt-oss" else QWEN_TAGS)
    end = "<|return|>" if syntax == "gpt-oss" else "<|im_end|>"
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES[syntax], eos_token=end)
    tokenizer, biases = Tokenizer(folder), []
    for question, answer in (script or {}).items():
        prompt = tokenizer.render_chat([{"role": "user", "content": question}])
        cue, ids = tokenizer.encode(prompt[prompt.rindex(question) :]), tokenizer.encode(answer)
        biases += [[cue + ids[: length + 1], 99.0] for length in range(len(ids))]
    edit_json(folder / "generation_config.json", sequence_bias=biases)
    return folder
