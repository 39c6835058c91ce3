"""lm-evaluation-harness on a local multiple-choice task: through a server, and with transformers.

pip install 'lm-eval[api]' accelerate
python benchmarks/harness_scores.py CHECKPOINT http://127.0.0.1:8000/v1

The server's engine must be that checkpoint's, built with `model.dtype=float32`.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import lm_eval

CAPITALS = {
    "Austria": "Vienna",
    "Brazil": "Brasília",
    "Canada": "Ottawa",
    "Colombia": "Bogotá",
    "Egypt": "Cairo",
    "Iceland": "Reykjavík",
    "India": "New Delhi",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Malaysia": "Kuala Lumpur",
    "Norway": "Oslo",
    "Turkey": "Ankara",
}


def write_task(folder):
    draw, lines = random.Random(0), []
    for country, capital in CAPITALS.items():
        choices = [capital, *draw.sample(sorted(set(CAPITALS.values()) - {capital}), 3)]
        draw.shuffle(choices)
        question = f"The capital of {country} is"
        lines.append({"question": question, "choices": choices, "label": choices.index(capital)})
    (folder / "task.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "task.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }


def score(task, model, arguments, **options):
    """Its accuracy, and each choice's log-likelihood and whether it is the greedy one."""
    results = lm_eval.simple_evaluate(model, arguments, [dict(task)], bootstrap_iters=0, **options)
    choices = [one for sample in results["samples"]["capitals"] for one in sample["filtered_resps"]]
    return results["results"]["capitals"]["acc,none"], choices


def main():
    checkpoint, url = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(Path(folder))
        served = {"model": checkpoint, "base_url": f"{url}/completions"}
        accuracy, ours = score(task, "local-completions", served, batch_size=8)
        local = {"pretrained": checkpoint, "dtype": "float32"}
        expected, theirs = score(task, "hf", local, device="cpu")
    pairs = list(zip(ours, theirs, strict=True))
    difference = max(abs(one[0] - other[0]) for one, other in pairs)
    alike = sum(one[1] == other[1] for one, other in pairs)
    print(f"accuracy {accuracy:.4f} served, {expected:.4f} with transformers")
    print(
        f"{len(pairs)} log-likelihoods differ by {difference:.1e} at most; {alike} agree on greedy"
    )
    sys.exit(difference > 1e-3 or accuracy != expected)


if __name__ == "__main__":
    main()
