"""The agent: it is told a word, and must give it back one turn later. It needs only an address and a key."""

from openai import OpenAI

WORDS = """apple tiger river candle window garden pencil rabbit bridge orange mirror castle forest hammer
island jacket kitten ladder monkey needle ocean pillow queen rocket silver turtle violin winter yellow
basket cloud dragon engine flower guitar honey lemon magnet paper stone""".split()


def play(session, task) -> float:
    """Two turns. The reward is 1 if the last reply holds the word, and 0 if not."""
    word, messages = task["prompt"], []
    with OpenAI(base_url=session.base_url, api_key=session.api_key) as llm:
        for question in (f"My word is {word}. Say OK.", "What is my word?"):
            messages.append({"role": "user", "content": question})
            reply = llm.chat.completions.create(model=session.model, messages=messages, max_tokens=6)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content or ""})
    return float(word in messages[-1]["content"].lower())
