"""What test_trl.py runs in the engine's Python. Each prints what TRL saw, as a last line of JSON."""

import itertools
import json
import queue
import runpy
import sys
from collections import defaultdict

from openai import OpenAI

from examples import recall_task

_arrivals = defaultdict(itertools.count)


def unruly(session, task):
    """Of four rollouts of a task, one crashes before its first call, and one edits its history."""
    place = next(_arrivals[task["prompt"]]) % 4
    if place == 0:
        raise RuntimeError("the sandbox did not start")
    messages = [{"role": "user", "content": task["prompt"]}]
    with OpenAI(base_url=session.base_url, api_key=session.api_key) as llm:
        reply = llm.chat.completions.create(model=session.model, messages=messages, max_tokens=6)
        said = "A summary." if place == 1 else reply.choices[0].message.content or ""
        messages += [{"role": "assistant", "content": said}, {"role": "user", "content": "Go on."}]
        llm.chat.completions.create(model=session.model, messages=messages, max_tokens=4)
    return place + 10 * recall_task.WORDS.index(task["prompt"])


def bonus(completions, **_):
    return [100.0] * len(completions)


def synchronous():
    """The example itself, with the unruly agent."""
    from gateway.client import PaneError
    from gateway.client.trainers.trl import PaneGRPOTrainer

    rows, generate = [], PaneGRPOTrainer._generate_and_score_completions

    def watched(trainer, inputs):
        batch = generate(trainer, inputs)
        trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
        for at, task in enumerate(inputs):
            row = {"word": task["prompt"], "session_id": task["session_id"]}
            row["advantage"] = batch["advantages"][at].item()
            rows.append(row | {"trained": batch["completion_ids"][at][trained[at]].tolist()})
        return batch

    recall_task.play, PaneGRPOTrainer._generate_and_score_completions = unruly, watched
    trainer = runpy.run_module("examples.grpo")["trainer"]

    # The commonest bug of a trainer: position i holds the logprob of token i + 1.
    score, refusal = trainer._get_per_token_logps_and_entropies, None
    trainer._get_per_token_logps_and_entropies = lambda *given: [score(*given)[0].roll(-1, dims=1)]
    try:
        generate(trainer, [{"prompt": "tiger"} for _ in range(8)])
    except PaneError as error:
        refusal = str(error)
    return {"rows": rows, "log": trainer.state.log_history[:2], "refusal": refusal}


def asynchronous():
    """All of the trainer but what needs a GPU: its forward pass, and the transfer of weights by NCCL."""
    import torch
    from datasets import Dataset
    from trl import AsyncGRPOConfig, TrlParser

    from gateway.client.trainers.trl import PaneAsyncGRPOTrainer

    torch.cuda.get_device_name = str  # TRL looks up the speed of its GPU by name
    parser = TrlParser(AsyncGRPOConfig)
    parser.add_argument("--model_name_or_path")
    config, model = parser.parse_args_into_dataclasses()
    tasks = Dataset.from_dict({"prompt": recall_task.WORDS})
    trainer = PaneAsyncGRPOTrainer(
        model.model_name_or_path, bonus, agent=unruly, args=config, train_dataset=tasks
    )
    trainer.weight_transfer.send_weights = list
    worker, rows = trainer.rollout_worker, []

    def take_until(is_enough):
        while not is_enough():
            worker.check_health(stale_after_s=300)
            try:
                rows.append(worker.rollout_buffer.get(timeout=1))
            except queue.Empty:
                continue

    trainer._sync_weight()
    worker.start()
    try:
        take_until(lambda: len(rows) >= 4)
        trainer._sync_weight()
        take_until(lambda: rows[-1].model_version == 2)
    finally:
        worker.rollout_buffer.cancel_join_thread()
        figures = set()
        while not worker.metrics_queue.empty():
            figures |= worker.metrics_queue.get().keys()
        worker.stop()
    first = [row for row in rows if row.group_id == rows[0].group_id]
    sessions = trainer.pane.sessions(limit=1000)
    group = [each for each in sessions if each.group.endswith(f"-{first[0].group_id}")]
    return {
        "rows": [
            [
                row.metrics["reward_trained"],
                row.advantage,
                row.input_ids.tolist(),
                row.completion_mask.tolist(),
            ]
            for row in first
        ],
        "samples": [
            [sample.reward, sample.token_ids.tolist(), sample.loss_mask.tolist()]
            for sample in trainer.pane.samples([each.session_id for each in group])
        ],
        "versions": sorted({each.newest_version for each in sessions if each.trace_count}),
        "problems": sorted(
            {problem for each in sessions if each.reward is not None for problem in each.problems}
        ),
        "figures": sorted(figures),
    }


if __name__ == "__main__":
    print(json.dumps({"synchronous": synchronous, "asynchronous": asynchronous}[sys.argv.pop()]()))
