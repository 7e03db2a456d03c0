import pytest
import tokenizers
import transformers

from sparsegen.models.chat import ChatTemplate
from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.errors import TemplateError
from sparsegen.models.tokenizer import Tokenizer
from support.checkpoints import edit_json, save_byte_tokenizer
from support.vocabularies import byte_fallback, byte_level, saved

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


def test_a_continuation_keeps_its_leading_space_and_prompts_are_never_cut(tmp_path):
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    codec.decoder = tokenizers.decoders.Metaspace()
    codec.enable_truncation(2)
    codec.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(Checkpoint(str(tmp_path)))
    assert tokenizer.encode("a b a") == [0, 1, 0]
    assert tokenizer.spell(1) == " b"
    assert tokenizer.continuation([0], [1, 1]) == " b b"
    assert tokenizer.streamer([0])(1) == " b"


def test_a_reference_that_goes_on_with_a_word_gets_no_space(tmp_path):
    codec = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "a": 1, "b": 2}, []))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    codec.decoder = tokenizers.decoders.Metaspace()
    codec.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(Checkpoint(str(tmp_path)))
    assert tokenizer.encode("b a") == [0, 2, 0, 1]
    assert tokenizer.encode_continuation([0, 1], "b a") == [2, 0, 1]


@pytest.mark.parametrize(("build", "start"), [(byte_level, ""), (byte_fallback, "<s> ")])
def test_the_bytes_of_a_texts_tokens_spell_it(tmp_path, build, start):
    tokenizer = Tokenizer(Checkpoint(str(saved(build(), tmp_path))))
    text = "aéb a 😀\n" + "".join(map(chr, range(256)))
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == (start + text).encode()
    assert tokenizer.token_bytes(2) == b"</s>"
    assert tokenizer.token_bytes(tokenizer.size) == b""
