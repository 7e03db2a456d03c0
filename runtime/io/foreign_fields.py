"""The request fields of OpenAI, vLLM, SGLang and transformers that this engine does not honour."""

from typing import Any, NamedTuple


class Copied(NamedTuple):
    """A field that goes to `meta` like the user's own, but with a warning."""

    advice: str
    idle: Any = None  # the value at which nothing is lost


_LIFT = Copied("move its fields up beside the prompt")
_SCHEMA = Copied("for JSON, give a schema in response_format")
_PATTERN = Copied("give it in structured_outputs, or pass --regex")
_ADAPTER = Copied("pass --lora NAME=PATH, and give the row that NAME as its lora_name")
_TAKEN_FOR_DATA = Copied("a table, --template and a job begun by 0.1.0 take it for data")
_TOOLS = Copied("give tools, and with them tool_choice", "none")
_TEXT_ONLY = Copied("only text and token ids can be fed")
_TOKEN_IDS = Copied("a plain row's result has token_ids, and top_logprobs has each token_id", False)
_NO_PROMPT = Copied("results do not repeat the prompt; keep a copy in a field of your own", False)
_NO_INTERNALS = Copied("this engine returns text, tokens and logprobs only", False)
_NO_CODE = Copied("logit_bias and the penalties are the ways to change logits")
_REPEATS = Copied("use repetition_penalty or frequency_penalty", 0)
_WATERMARK = Copied("this engine cannot watermark its output", False)

COPIED: dict[str, Copied] = {
    # Groups of options
    "extra_body": _LIFT,
    "generation_config": _LIFT,
    "sampling_params": _LIFT,
    # Constraints and tools
    "ebnf": Copied("give it in structured_outputs, as grammar"),
    "function_call": _TOOLS,
    "functions": _TOOLS,
    "guided_whitespace_pattern": Copied("the white space of JSON output is fixed"),
    "json_schema": _SCHEMA,
    "regex": _PATTERN,
    "structural_tag": _SCHEMA,
    "tool_choice": _TOOLS,
    "web_search_options": Copied("put what the model should know in the prompt"),
    # The prompt
    "chat_template": Copied("pass --chat-template; only a Batch body may have its own"),
    "documents": Copied("put it in chat_template_kwargs, if the template takes documents"),
    "enable_thinking": Copied("put it in chat_template_kwargs"),
    "input_ids": Copied("give prompt_token_ids, or pass --prompt-field input_ids"),
    "suffix": Copied("write the model's fill-in-the-middle tokens into the prompt"),
    "audio_data": _TEXT_ONLY,
    "image_data": _TEXT_ONLY,
    "input_embeds": _TEXT_ONLY,
    "multi_modal_data": _TEXT_ONLY,
    "prompt_embeds": _TEXT_ONLY,
    "video_data": _TEXT_ONLY,
    # Reasoning
    "include_reasoning": Copied("--reasoning-parser leaves it out of content", True),
    "reasoning_effort": Copied("pass --reasoning-effort, or put it in chat_template_kwargs"),
    "separate_reasoning": Copied("pass --reasoning-parser auto", False),
    # Adapters
    "lora_name": _TAKEN_FOR_DATA,
    "lora_path": _ADAPTER,
    "lora_request": _ADAPTER,
    # Sampling
    "custom_logit_processor": _NO_CODE,
    "custom_params": _NO_CODE,
    "do_sample": Copied("a temperature above 0 samples, and 0 is greedy"),
    "logits_processors": _NO_CODE,
    "min_new_tokens": Copied("name it min_tokens", 0),
    "no_repeat_ngram_size": _REPEATS,
    "num_beams": Copied("there is no beam search; n draws several samples", 1),
    "num_return_sequences": Copied("name it n", 1),
    "repetition_detection": _REPEATS,
    "sampling_seed": Copied("name it seed"),
    "typical_p": Copied("use top_p or min_p", 1),
    "vllm_xargs": _NO_CODE,
    "watermark": _WATERMARK,
    "watermarking": _WATERMARK,
    # Stopping
    "no_stop_trim": Copied("token_ids keeps the stop, though the text does not", False),
    "stop_regex": Copied("list the texts in stop"),
    "stop_sequences": Copied("name it stop"),
    "stop_strings": Copied("name it stop"),
    # What is returned
    "logprob_token_ids": Copied("give the candidates as score_continuations"),
    "return_hidden_states": _NO_INTERNALS,
    "return_logprob": Copied("set logprobs", False),
    "return_prompt_text": _NO_PROMPT,
    "return_routed_experts": _NO_INTERNALS,
    "return_sampling_mask": _NO_INTERNALS,
    "return_token_ids": _TOKEN_IDS,
    "return_tokens_as_token_ids": _TOKEN_IDS,
    "score_continuations": _TAKEN_FOR_DATA,
    "spaces_between_special_tokens": Copied("none are ever added", True),
    "top_logprobs_num": Copied("name it logprobs", 0),
}

# These steer a server's routing, billing or streaming, and would change no result.
SERVING = frozenset(
    {
        "cache_salt",
        "custom_labels",
        "data_parallel_rank",
        "extra_key",
        "kv_transfer_params",
        "metadata",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "rid",
        "routed_dp_rank",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "stream_interval",
        "stream_options",
        "stream_reasoning",
        "user",
    }
)
