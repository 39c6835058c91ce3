"""`shardwright plan`: what a recipe will cost, and whether it can work."""

import json
from dataclasses import asdict

from shardwright.cli import preflight, recipes
from shardwright.cli.summary import table
from shardwright.planning import plan as planner
from shardwright.system.errors import ShardwrightError
from shardwright.system.resources import format_size


def main(arguments: list[str]) -> int:
    recipe = recipes.load([word for word in arguments if word != "--json"])
    if not (recipe.model.source or recipe.model.config):
        raise ShardwrightError("Say which model to plan for: model.source=<a Hub id or a folder>.")
    plan = preflight.fresh_plan(recipe)
    if "--json" in arguments:
        totals = {
            "fits": not plan.problems,
            "host_bytes": plan.host_bytes,
            "disk_bytes": plan.disk_bytes,
        }
        print(json.dumps(totals | asdict(plan)))
    else:
        print(_describe(plan))
    if plan.problems:
        raise ShardwrightError(plan.refusal())
    return 0


def _describe(plan: planner.Plan) -> str:
    stages = [
        (
            name,
            format_size(size),
            format_size(disk) if (disk := plan.stage_disk_bytes.get(name)) else "",
        )
        for name, size in plan.stage_host_bytes.items()
    ]
    stages.append(("budget", format_size(plan.host_budget_bytes), ""))
    gpu = [(name, format_size(size)) for name, size in plan.gpu_bytes.items()]
    gpu.append(("total", format_size(sum(plan.gpu_bytes.values()))))
    if plan.gpu_budget_bytes is not None:
        gpu.append(("budget", format_size(plan.gpu_budget_bytes)))
    states = f" and recurrent states for {plan.state_slots} requests" if plan.state_slots else ""
    verdict = f"A rank fits its GPU, with a KV cache of {plan.cache_tokens:,} tokens{states}."
    if plan.gpu is None or not plan.gpu_fits:
        verdict = "It does not fit." if plan.problems else "It fits."
    elif plan.problems:
        verdict += " This machine cannot build it."
    size = f"{plan.parameters:,} parameters"
    if plan.active_parameters < plan.parameters:
        size += f", of which {plan.active_parameters:,} are active for a token"
    return "\n\n".join(
        [
            "\n".join([size, *plan.notes]),
            table([("stage", "host memory", "disk"), *stages], right=(1, 2)),
            table(
                [("fullest rank", plan.gpu or "on a GPU (name one with gpu=)"), *gpu], right=(1,)
            ),
            verdict,
        ]
    )
