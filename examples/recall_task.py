"""The task: be told a word, and give it back one turn later. Like any harness, it knows nothing of Pane."""

from openai import OpenAI

WORDS = """apple tiger river candle window garden pencil rabbit bridge orange mirror castle forest hammer
island jacket kitten ladder monkey needle ocean pillow queen rocket silver turtle violin winter yellow
basket cloud dragon engine flower guitar honey lemon magnet paper stone""".split()


def play(llm: OpenAI, model: str, word: str) -> float:
    """Two turns. The reward is 1 if the last reply holds the word, and 0 if not."""
    messages = []
    for question in (f"My word is {word}. Say OK.", "What is my word?"):
        messages.append({"role": "user", "content": question})
        reply = llm.chat.completions.create(model=model, messages=messages, max_tokens=6)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content or ""})
    return float(word in messages[-1]["content"].lower())
