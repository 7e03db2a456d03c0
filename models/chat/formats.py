"""How each family writes its reasoning and its tool calls. Parsers and grammars read these."""

# ruff: noqa: RUF001

from dataclasses import dataclass, replace
from typing import Literal, TypeVar


@dataclass(frozen=True)
class ReasoningFormat:
    signs: tuple[str, ...]  # a chat template or a vocabulary that has all of these uses the format
    opener: str
    closer: str
    # Where reasoning, answer and calls are each a message of their own:
    next_message: str = ""  # follows the closer
    answer_opener: str = ""
    framing: str = ""  # a pattern for what stands between the texts of messages


@dataclass(frozen=True)
class CallFormat:
    """Texts are as the model was trained to write them. White space is free when they are read."""

    signs: tuple[str, ...]
    # With $name and $arguments, or else with an $object of JSON that holds both.
    call: str
    notation: Literal["json", "pairs", "gemma"] = "json"  # of the arguments
    pair: str = ""  # one argument, with $key, $value and perhaps $is_string
    arguments_key: str = "arguments"  # in an $object
    opener: str = ""  # before all calls
    separator: str = ""
    closer: str = ""
    is_parallel: bool = True  # a turn may have several calls
    optional_mark: str = ""  # without it, only a tool's name tells a call from an answer
    end_token: str = ""  # ends the turn, though the checkpoint may not say so
    has_short_ids: bool = False  # nine letters and digits
    # Patterns, where the model writes more forms than one.
    any_opener: str = ""
    any_head: str = ""  # the call up to its arguments


THINK = ReasoningFormat(("think>",), "<think>", "</think>")
MISTRAL_THINK = ReasoningFormat(("THINK]",), "[THINK]", "[/THINK]")
GEMMA_THOUGHT = ReasoningFormat(("<channel|>",), "<|channel>thought", "<channel|>")
HARMONY_ANALYSIS = ReasoningFormat(
    ("<|channel|>",),
    "<|channel|>analysis<|message|>",
    "<|end|>",
    next_message="<|start|>assistant",
    answer_opener="<|channel|>final<|message|>",
    framing=(
        r"<\|channel\|>(?:final|commentary)\s*+(?:<\|constrain\|>\w*+)?<\|message\|>"
        r"|<\|channel\|>\w*+\Z|<\|start\|>(?:assistant)?|<\|(?:end|call|return)\|>"
    ),
)

HERMES = CallFormat(("<tool_call>",), "<tool_call>\n$object\n</tool_call>", separator="\n")
QWEN_XML = CallFormat(
    ("<function=", "<parameter="),
    "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    "pairs",
    pair="<parameter=$key>\n$value\n</parameter>\n",
    separator="\n",
)
GLM_45 = CallFormat(
    ("<arg_key>",),
    "<tool_call>$name\n$arguments</tool_call>",
    "pairs",
    pair="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    separator="\n",
)
GLM_47 = replace(
    GLM_45,
    signs=("</arg_key><arg_value>",),
    call=GLM_45.call.replace("\n", ""),
    pair=GLM_45.pair.replace("\n", ""),
    separator="",
)
MINIMAX = CallFormat(
    ("<minimax:tool_call>",),
    '<invoke name="$name">\n$arguments</invoke>',
    "pairs",
    pair='<parameter name="$key">$value</parameter>\n',
    opener="<minimax:tool_call>\n",
    separator="\n",
    closer="\n</minimax:tool_call>",
)
DEEPSEEK_V31 = CallFormat(
    ("<｜tool▁sep｜>",),
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    opener="<｜tool▁calls▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    signs=("<｜tool▁sep｜>", "```json"),
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    separator="\n",
)
DEEPSEEK_V32 = CallFormat(
    ("｜DSML｜",),
    '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>',
    "pairs",
    pair='<｜DSML｜parameter name="$key" string="$is_string">$value</｜DSML｜parameter>\n',
    opener="<｜DSML｜function_calls>\n",
    separator="\n",
    closer="\n</｜DSML｜function_calls>",
)
GEMMA_4 = CallFormat(
    ("<|tool_call>",),
    "<|tool_call>call:$name$arguments<tool_call|>",
    "gemma",
    end_token="<|tool_response>",
)
GEMMA_QUOTE = '<|"|>'
HARMONY = CallFormat(
    ("<|channel|>",),
    "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
    is_parallel=False,
    end_token="<|call|>",
    any_head=(
        r"(?:<\|channel\|>\w++\s++)?to=functions\.(?P<name>[^\s<]++)\s*+(?:<\|channel\|>\w++)?"
        r"\s*+(?:<\|constrain\|>)?\s*+(?:json)?\s*+<\|message\|>"
    ),
)
MISTRAL = CallFormat(
    ("[TOOL_CALLS]", "[ARGS]"),
    "[TOOL_CALLS]$name[ARGS]$arguments",
    has_short_ids=True,
    any_head=r"\[TOOL_CALLS\](?P<name>[^\n\[\]{]++)(?:\[CALL_ID\]\w++)?(?:\[ARGS\])?",
)
MISTRAL_LIST = CallFormat(
    ("[TOOL_CALLS]",),
    "$object",
    opener="[TOOL_CALLS][",
    separator=", ",
    closer="]",
    has_short_ids=True,
)
LLAMA_3 = CallFormat(
    ("<|start_header_id|>", "<|eom_id|>"),
    "$object",
    arguments_key="parameters",
    separator="; ",
    is_parallel=False,
    optional_mark="<|python_tag|>",
    end_token="<|eom_id|>",
    any_opener=r"\A\s*+(?=\{)|<\|python_tag\|>",
)
LLAMA_32 = replace(LLAMA_3, signs=("<|start_header_id|>", '"parameters": '))

# By vLLM's names. A model's own format is the first here whose signs it has.
REASONING_PARSERS: dict[str, tuple[ReasoningFormat, ...]] = {
    "openai_gptoss": (HARMONY_ANALYSIS,),
    "gemma4": (GEMMA_THOUGHT,),
    "mistral": (MISTRAL_THINK,),
    **dict.fromkeys(
        ("think", "qwen3", "deepseek_r1", "deepseek_v3", "glm45", "minimax_m2", "olmo3"), (THINK,)
    ),
}
# A name with several formats reads them all.
CALL_PARSERS: dict[str, tuple[CallFormat, ...]] = {
    "openai": (HARMONY,),
    "gemma4": (GEMMA_4,),
    "minimax_m2": (MINIMAX,),
    "glm47": (GLM_47,),
    "glm45": (GLM_45,),
    "qwen3_xml": (QWEN_XML,),
    "qwen3_coder": (QWEN_XML,),
    "hermes": (HERMES,),
    "mistral": (MISTRAL, MISTRAL_LIST),
    "deepseek_v32": (DEEPSEEK_V32,),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "llama3_json": (LLAMA_3, LLAMA_32),
}

Format = TypeVar("Format", ReasoningFormat, CallFormat)


def choose_formats(
    parsers: dict[str, tuple[Format, ...]], name: str, *evidence: str
) -> tuple[Format, ...]:
    """A parser's formats, with the one that the model writes first. `auto` may find none.

    evidence: the chat template, and then the vocabulary's added tokens
    """
    for text in evidence:
        for formats in parsers.values() if name == "auto" else [parsers[name]]:
            for own in formats:
                if all(sign in text for sign in own.signs):
                    return own, *(other for other in formats if other is not own)
    return () if name == "auto" else parsers[name]
