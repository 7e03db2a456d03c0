"""`gen eval`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from . import flags

# A task says how its prompts are made and how its answers are drawn.
SET_BY_TASKS = (
    *("prompt_field", "chat", "system", "limit", "max_tokens", "temperature", "top_p", "top_k"),
    *("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens"),
    *("logprobs", "stop", "ignore_eos", "return_prompt_token_ids", "reasoning_parser"),
    *("thinking_token_budget", "reasoning_effort", "tools", "tool_choice", "tool_call_parser"),
    *("enable_auto_tool_choice", "json_schema", "regex", "choice"),
)


@partial(flags.with_shared, without=SET_BY_TASKS)
def evaluate(
    tasks: Annotated[str, Option(metavar="A,B", help="Tasks, groups or patterns of the harness.")],
    include_path: Annotated[
        list[Path] | None, Option(metavar="FOLDER", help="Your own task files; may be repeated.")
    ] = None,
    num_fewshot: Annotated[
        int | None, Option(min=0, metavar="N", help="Examples in a prompt.  [default: the task's]")
    ] = None,
    limit: Annotated[
        float | None,
        Option(metavar="N", help="Take each task's first N documents, or below 1 that share."),
    ] = None,
    apply_chat_template: Annotated[
        bool, Option("--apply-chat-template", "--chat", help="Send prompts as conversations.")
    ] = False,
    system_instruction: Annotated[
        str | None, Option(metavar="TEXT", help="Put this before each prompt.")
    ] = None,
    gen_kwargs: Annotated[
        str | None, Option(metavar="NAME=X,...", help="Lay these over the tasks' own sampling.")
    ] = None,
    confirm_run_unsafe_code: Annotated[
        bool, Option("--confirm-run-unsafe-code", help="Allow tasks that run the model's code.")
    ] = False,
    log_samples: Annotated[
        bool, Option("--log-samples", help="Add every prompt and answer to --output-json.")
    ] = False,
    output_json: flags.ReportFile = None,
    model: flags.Model = flags.DEFAULT_MODEL,
    **shared: Any,
) -> None:
    """Run tasks of lm-evaluation-harness. Several modes are shown side by side."""
    from ..runtime.errors import SetupError
    from ..runtime.eval.evaluation import Evaluation, resolve_modes
    from .console import reported_failures, say
    from .evaluate_report import show

    with reported_failures():
        if limit is not None and not (0 < limit < 1 or (limit >= 1 and limit.is_integer())):
            raise SetupError(f"--limit takes a number of documents or a share, not {limit:g}")
        if log_samples and not output_json:
            raise SetupError("--log-samples needs --output-json, which holds the samples")
        evaluation = Evaluation(
            model=model,
            modes=resolve_modes(flags.chosen_presets(shared), flags.engine_settings(shared)),
            tasks=list(filter(None, map(str.strip, tasks.split(",")))),
            task_folders=include_path or [],
            harness_options={
                "num_fewshot": num_fewshot,
                "limit": int(limit) if limit and limit >= 1 else limit,
                "apply_chat_template": apply_chat_template,
                "system_instruction": system_instruction,
                "gen_kwargs": gen_kwargs,
                "confirm_run_unsafe_code": confirm_run_unsafe_code,
                "log_samples": log_samples,
            },
            report_file=output_json,
        )
        evaluation.run(on_stage=say, on_report=show)
