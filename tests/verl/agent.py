"""In each group, verl's rollout 0 is plain, 1 edits its history, and 2 crashes after its first turn."""

import httpx

TOKENS = 6


def agent(session, task):
    def say(messages):
        reply = httpx.post(
            f"{session.base_url}/chat/completions",
            headers={"authorization": f"Bearer {session.api_key}"},
            json={"model": session.model, "messages": messages, "max_tokens": TOKENS, "temperature": 0.1},
            timeout=600,
            verify=False,
        )
        return reply.raise_for_status().json()["choices"][0]["message"]["content"]

    first = say(task["raw_prompt"])
    if task["session_id"] == 2:
        raise RuntimeError("the sandbox is gone")
    shown = "Something else." if task["session_id"] == 1 else first
    return say(
        [*task["raw_prompt"], {"role": "assistant", "content": shown}, {"role": "user", "content": "More."}]
    )


def reward(task, answer):
    return 10 * task["extra_info"]["index"] + task["session_id"]
