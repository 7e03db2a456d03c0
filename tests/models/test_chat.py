import tracemalloc
from datetime import date

import pytest
import transformers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sparsegen.models.chat import ChatTemplate
from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.errors import TemplateError
from support.checkpoints import edit_json, save_byte_tokenizer

MESSAGES = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}, {"role": "assistant", "content": "b"}]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {% if loop.index > 1 %}{% break %}{% endif %}
{% endfor %}
{% if add_generation_prompt and tools is none %}{{ strftime_now("%%") }}{% endif %}"""


def render(folder, messages=MESSAGES, continues=False, **variables):
    return ChatTemplate(Checkpoint(str(folder))).render(messages, variables, continues)


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_template_options_act_as_in_transformers(tmp_path, content):
    template = "{{ mood }}{% for m in messages %}<{{ CONTENT }}>{% endfor %}"
    template = template.replace("CONTENT", content) + "{{ add_generation_prompt }}"
    save_byte_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), chat_template=template
    )
    messages = [*MESSAGES, {"role": "assistant", "content": "b "}]
    assert render(tmp_path, messages, continues=True, mood="glad") == reference.apply_chat_template(
        messages, tokenize=False, continue_final_message=True, mood="glad"
    )


@pytest.mark.parametrize("place", ["jinja", "json", "string", "list"])
def test_templates_render_as_in_transformers_wherever_they_are_stored(tmp_path, place):
    save_byte_tokenizer(tmp_path)
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    stored = {"jinja": "outdated", "json": None, "string": TEMPLATE, "list": named}[place]
    edit_json(
        tmp_path / "tokenizer_config.json", chat_template=stored, bos_token={"content": "<s>"}
    )
    if place == "jinja":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    if place == "json":
        edit_json(tmp_path / "chat_template.json", chat_template=TEMPLATE)
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token="<s>", chat_template=TEMPLATE
    )
    expected = reference.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert render(tmp_path) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "broken"),
        ("{{ 1 / 0 }}", "division"),
    ],
)
def test_template_failures(tmp_path, template, message):
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    with pytest.raises(TemplateError, match=message):
        render(tmp_path)


def template_of(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(Checkpoint(str(folder)))


def repeated(times, start, step, end=""):
    return (
        f"{{% set n = namespace(x={start}) %}}{{% for _ in range({times}) %}}"
        f"{{% set n.x = {step} %}}{{% endfor %}}{end}"
    )


LONG = "{% set s = 'a' * 500000 %}"
ENDLESS = [
    "{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3,
    "{% for a in range(99999) %}{{ range(99999) | select | list | length }}{% endfor %}",
    "{% for a in range(99999) %}{{ range(99999) | sum }}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for a in [0] recursive %}{{ loop(range(999)) if loop.depth < 9 }}{% endfor %}",
    "{{ 9 ** 999999999 }}",
    "{{ 1 | round(-999999999) }}",
    repeated(40, 9, "n.x * n.x"),
    repeated(40, 0, "[n.x, n.x]", "{{ n.x | tojson }}"),
    repeated(40, 0, "namespace(a=n.x, b=n.x)", "{{ n.x }}"),
]
HUGE = [
    "{{ 'a' * 200000000 }}",
    "{{ 200000000 * [0] }}",
    "{{ 'a' | center(200000000) }}",
    "{{ ['a'] | map('center', 200000000) | list }}",
    "{{ 'a'.ljust(200000000) }}",
    "{{ '%200000000s' % 'a' }}",
    "{{ '%*s' | format(200000000, 'a') }}",
    "{{ '{:>200000000}'.format('a') }}",
    "{{ '{:{}}'.format('a', 200000000) }}",
    "{{ [[0]] | tojson(indent=200000000) }}",
    "{{ [0] | batch(200000000, 0) | list }}",
    LONG + "{{ s.replace('a', s) }}",
    LONG + "{{ s | replace('', s) }}",
    LONG + "{{ s.join(s) }}",
    LONG + "{{ range(9999) | map('string') | join(s) }}",
    LONG + "{{ ('\\n' * 9999) | indent(s, blank=true) }}",
    LONG + "{{ ('{0}' * 9999).format(s) }}",
    LONG + "{{ [s] * 9999 }}",
    LONG + "{% set all %}{% for _ in range(9999) %}{{ s }}{% endfor %}{% endset %}",
    "{% for _ in range(99999) %}" + "a" * 20000 + "{% endfor %}",
    repeated(40, "'a'", "n.x + n.x"),
    repeated(40, "'a'", "n.x ~ n.x"),
    repeated(40, "[0]", "n.x + n.x"),
    repeated(40, "'\\\\'", "n.x | tojson"),
]


@pytest.mark.parametrize("source", ENDLESS, ids=lambda source: source[:80])
def test_an_endless_template_is_stopped(tmp_path, source):
    with pytest.raises(TemplateError, match="was stopped: it"):
        template_of(tmp_path, source).render(MESSAGES, {}, False)


@pytest.mark.parametrize("source", HUGE, ids=lambda source: source[:80])
def test_a_template_is_stopped_before_it_takes_much_memory(tmp_path, source):
    tracemalloc.start()
    try:
        with pytest.raises(TemplateError, match="was stopped: it"):
            template_of(tmp_path, source).render(MESSAGES, {}, False)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


# The costly habits of published templates: a search for each message, and a growing text.
THOROUGH = """
{%- macro clean(text) %}{{ text.split('</think>')[-1].replace('\\r', '') | trim }}{% endmacro %}
{%- set ns = namespace(out='', seen=[], last=0) %}
{%- for message in messages %}
    {%- for later in messages[loop.index:] %}{% set ns.last = loop.index %}{% endfor %}
    {%- set ns.seen = ns.seen + [message] %}
    {%- set role, number = message.role, '%03d' % loop.index %}
    {%- set ns.out = ns.out + '<{}>'.format(role) + number ~ clean(message.content) | indent(2) %}
{%- endfor %}
{{- ns.out }}{{ ns.seen | selectattr('role', 'eq', 'user') | map(attribute='role') | join(', ') }}
{{- '=' * 20 }}{{ {'items': ns.last}.items() | list }}"""


@pytest.mark.parametrize(("turns", "lines"), [(250, 1), (8, 20_000)])
def test_the_limits_leave_room_for_long_conversations(tmp_path, turns, lines):
    messages = [
        {"role": role, "content": "<think>a</think>" + "word\n" * lines}
        for role in ("user", "assistant") * turns
    ]
    unlimited = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    expected = unlimited.from_string(THOROUGH).render(messages=messages)
    assert template_of(tmp_path, THOROUGH).render(messages, {}, False) == expected


@pytest.mark.parametrize(
    ("roles", "expected"), [("'system'", "system"), ("'system', 'developer'", "developer")]
)
def test_a_developer_is_the_system_unless_the_template_knows_the_role(tmp_path, roles, expected):
    source = "{% for m in messages if m.role in [ROLES] %}{{ m.role }}:{{ m.content }}{% endfor %}"
    template = template_of(tmp_path, source.replace("ROLES", roles))
    assert template.render([{"role": "developer", "content": "a"}], {}, False) == f"{expected}:a"


def calling(arguments):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


CALLS = """{% for m in messages %}[{{ m.content }}]{% if 'tool_calls' in m %}calls {% endif %}
{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}
{% endfor %}"""


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (calling('{"q":"é"}'), '[]calls look{"q": "é"}'),
        (calling({"q": "é"}), '[]calls look{"q": "é"}'),
        (calling(""), "[]calls look{}"),
        (calling(None), "[]calls look{}"),
        ([{"role": "assistant", "content": None, "tool_calls": []}], "[]"),
    ],
)
def test_tool_calls_reach_the_template_as_from_vllm(tmp_path, messages, expected):
    assert template_of(tmp_path, CALLS).render(messages, {}, False) == expected


def test_arguments_that_are_not_json_are_named(tmp_path):
    with pytest.raises(TemplateError, match="message 1 has a tool call whose arguments are not"):
        template_of(tmp_path, CALLS).render(calling("{q"), {}, False)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ f.name + f.arguments }}", 'look{"q":1}'),
        ("{% if messages[0].content is none %}{{ f.name }}{% endif %}", "look"),
        ("[{{ messages[0].content }}]", "[]"),
    ],
)
def test_a_template_written_for_openais_form_still_gets_it(tmp_path, source, expected):
    template = template_of(tmp_path, "{% set f = messages[0].tool_calls[0].function %}" + source)
    assert template.render(calling('{"q":1}'), {}, False) == expected


def test_going_on_with_a_message_never_loses_its_thinking(tmp_path):
    template = template_of(tmp_path, "<a>{{ messages[-1].content.split('</think>')[-1] }}</a>")

    def continued(content):
        return template.render([{"role": "assistant", "content": content}], {}, True)

    assert continued("<think>So ") == "<a><think>So "
    with pytest.raises(TemplateError, match="rewrites the last message"):
        continued("<think>So</think>It is")


def test_today_is_the_given_date_or_else_the_clocks(tmp_path):
    template = template_of(tmp_path, "{{ strftime_now('%Y-%m-%d') }}")
    assert template.render(MESSAGES, {}, False, "2024-02-29") == "2024-02-29"
    assert str(date.today()) <= template.render(MESSAGES, {}, False) <= str(date.today())


def test_deepseek_v32_is_told_what_to_pass(tmp_path):
    edit_json(tmp_path / "config.json", model_type="deepseek_v32")
    with pytest.raises(TemplateError, match=r"pass a prompt such as <.*--chat-template"):
        render(tmp_path)
