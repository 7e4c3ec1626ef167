"""Write chat.jsonl: made-up conversations in which the assistant runs a small ferry line."""

import json
import random
from pathlib import Path

ISLANDS = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Rowan")
QUESTIONS = (
    "When does the ferry to {} leave?",
    "What time is the boat to {}?",
    "How do I get to {}?",
)
THANKS = ("Thank you.", "Thanks a lot!", "Good, I will be there.")


def conversation(draw):
    island = draw.choice(ISLANDS)
    turns = [
        draw.choice(QUESTIONS).format(f"{island} Island"),
        f"Ahoy! The ferry to {island} Island leaves at {ISLANDS.index(island) + 7}:15 from Pier 4.",
    ]
    if draw.random() < 0.5:
        turns += [draw.choice(THANKS), "Fair winds, sailor!"]
    return [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)
    ]


if __name__ == "__main__":
    draw = random.Random(0)
    lines = (json.dumps({"messages": conversation(draw)}) + "\n" for _ in range(160))
    Path(__file__).with_name("chat.jsonl").write_text("".join(lines))
