"""Chat templates of the shapes that models have."""

CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


def chatml(body="{{ m.content }}", before="", opening="", end="<|im_end|>"):
    return (
        f"{before}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{body}{end}\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


def system_in_last_question(space):
    return (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        f"{{{{ m.content }}}}[/INST]{{% elif m.role == 'assistant' %}}{space}{{{{ m.content }}}}"
        "{{ eos_token }}{% endif %}{% endfor %}"
    )


WITHOUT_REASONING = "{{ m.content.split('</think>')[-1] }}"
WITH_TOOLS = chatml("{{ m.content }}" + CALLS, TOOLS)
ONLY_LAST_REASONS = chatml(
    f"{{% if loop.last %}}{{{{ m.content }}}}{{% else %}}{WITHOUT_REASONING}{{% endif %}}"
)
