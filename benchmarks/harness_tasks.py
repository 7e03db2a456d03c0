"""Writes three small tasks for lm-evaluation-harness, one for each kind of request."""

import json
import random
from pathlib import Path
from typing import Any

import yaml

TASKS = CHOICE, GENERATION, PERPLEXITY = "shop_choice", "shop_generation", "shop_perplexity"
SHOTS = 5
PEOPLE = ["Ada", "Bruno", "Chen", "Dora", "Emil", "Farah"]
GOODS = ["a bag of apples", "two green pens", "a loaf of rye bread", "some warm socks", "a red cap"]
PLACES = ["at the market", "near the station", "in the old town", "by the harbour"]


def purchases(count: int, seed: int) -> list[dict[str, Any]]:
    draws, documents = random.Random(seed), []
    for _ in range(count):
        person, choices, label = draws.choice(PEOPLE), draws.sample(GOODS, 4), draws.randrange(4)
        story = f"{person} bought {choices[label]} {draws.choice(PLACES)}."
        question = f"{story}\nQuestion: What did {person} buy?\nAnswer:"
        documents.append({"story": story, "question": question, "choices": choices, "label": label})
    return documents


def _metric(name: str) -> dict[str, Any]:
    """In full, or the harness warns of each default."""
    aggregation = {"word_perplexity": "weighted_perplexity", "bits_per_byte": name}.get(
        name, "mean"
    )
    return {"metric": name, "aggregation": aggregation, "higher_is_better": aggregation == "mean"}


def write_tasks(folder: Path, questions: int, stories: int) -> None:
    """stories: in the longer of the perplexity task's two texts"""
    texts = [" ".join(each["story"] for each in purchases(n, n)) for n in (stories, 2)]
    data = {
        "shots": purchases(SHOTS, 0),
        "questions": purchases(questions, 1),
        "texts": [{"text": text} for text in texts],
    }
    for name, documents in data.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in documents))

    def write(task: str, files: dict[str, str], metrics: list[str], **settings: Any) -> None:
        paths = {split: str(folder / f"{name}.jsonl") for split, name in files.items()}
        settings |= {
            "task": task,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": paths, "cache_dir": str(folder / "cache")},
            "test_split": "test",
            "metric_list": [_metric(name) for name in metrics],
        }
        (folder / f"{task}.yaml").write_text(yaml.safe_dump(settings))

    asked = {"test": "questions", "train": "shots"}
    shots = {"fewshot_split": "train", "fewshot_config": {"sampler": "first_n"}}
    write(
        CHOICE,
        asked,
        ["acc", "acc_norm"],
        output_type="multiple_choice",
        doc_to_text="question",
        doc_to_choice="choices",
        doc_to_target="label",
        num_fewshot=SHOTS,
        **shots,
    )
    write(
        GENERATION,
        asked,
        ["exact_match"],
        output_type="generate_until",
        doc_to_text="{{question}}",
        doc_to_target=" {{choices[label]}}",
        target_delimiter="",
        generation_kwargs={"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        num_fewshot=1,
        **shots,
    )
    write(
        PERPLEXITY,
        {"test": "texts"},
        ["word_perplexity", "bits_per_byte"],
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="text",
    )
