"""Two tools, and the same calls of them as each family writes them."""

# ruff: noqa: RUF001

import json

NOTE = {
    "type": "object",
    "properties": {
        "a_text": {"type": "string", "maxLength": 12},
        "b_count": {"type": "integer", "minimum": 0, "maximum": 99},
        "c_done": {"type": "boolean"},
        "d_tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["a_text", "b_count"],
    "$defs": {"tag": {"enum": ["x", "ü"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "note", "parameters": NOTE}},
    {"type": "function", "function": {"name": "ping"}},
]
ARGUMENTS = {"a_text": "007", "b_count": 7, "c_done": True, "d_tags": ["x", "ü"]}
CALLS = [("note", ARGUMENTS), ("ping", {})]
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
BARE = {"a_text": "007", "b_count": "7", "c_done": "true", "d_tags": '["x", "ü"]'}


def pairs(form):
    return "".join(form.format(k, v, str(k == "a_text").lower()) for k, v in BARE.items())


QWEN = pairs("<parameter={}>\n{}\n</parameter>\n")
GLM = pairs("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
MINIMAX = pairs('<parameter name="{}">{}</parameter>\n')
DSML = pairs('<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n')
GLM_CALLS = f"<tool_call>note\n{GLM}</tool_call>\n<tool_call>ping\n</tool_call>"

# The last two have room for only one call.
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "note", "arguments": {JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
    "qwen3_xml": f"<tool_call>\n<function=note>\n{QWEN}</function>\n</tool_call>\n"
    "<tool_call>\n<function=ping>\n</function>\n</tool_call>",
    "glm45": GLM_CALLS,
    "glm47": GLM_CALLS.replace("\n", ""),
    "minimax_m2": f'<minimax:tool_call>\n<invoke name="note">\n{MINIMAX}</invoke>\n'
    '<invoke name="ping">\n</invoke>\n</minimax:tool_call>',
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>note\n"
    f"```json\n{JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>ping\n"
    "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>note<｜tool▁sep｜>{JSON}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>ping<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseek_v32": f'<｜DSML｜function_calls>\n<｜DSML｜invoke name="note">\n{DSML}'
    '</｜DSML｜invoke>\n<｜DSML｜invoke name="ping">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "gemma4": '<|tool_call>call:note{a_text:<|"|>007<|"|>,b_count:7,c_done:true,'
    'd_tags:[<|"|>x<|"|>,<|"|>ü<|"|>]}<tool_call|><|tool_call>call:ping{}<tool_call|>',
    "mistral": f"[TOOL_CALLS]note[ARGS]{JSON}[TOOL_CALLS]ping[ARGS]{{}}",
    "llama3_json": f'{{"name": "note", "parameters": {JSON}}}',
    "openai": f"<|channel|>commentary to=functions.note <|constrain|>json<|message|>{JSON}",
}


def expected_calls(parser):
    return CALLS[:1] if parser in ("llama3_json", "openai") else CALLS


def calls_of(sample):
    functions = [call["function"] for call in sample.tool_calls or []]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
