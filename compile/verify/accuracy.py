"""What `quantize` costs: the rounded model beside the original, both in transformers in FP32, on a fixed text."""

import numpy as np
import torch

from compile.plan import Plan
from compile.verify.reference import Reference
from compile.verify.verdict import Cost
from runtime.inputs.prompts import Prompter

_MOST_TOKENS = 512
# Prose, a dialogue, a sum, code and data, as no one kind stands for all.
_TEXT = """\
The harbour was quiet when the first boat came in, a little after five in the morning. Its crew had been out for three
days, and the wind had turned against them twice. They tied up beside the ice house, washed the deck, and carried forty
boxes of fish to the market, where the buyers were already waiting with their coffee.

Water boils at a lower temperature on a mountain than at sea level, because the air above it presses less. That is why
rice takes longer to cook in a high village, and why a pressure cooker, which does the opposite, saves time. The same
rule lets engineers cool a machine with a liquid that boils at the temperature they want to keep.

"Is the front door locked?" she asked.
"I think so, but I didn't check. The parcel is still on the step, and the cat is sitting on top of it."
"Then bring them both inside before it starts to rain."

A train leaves at 9:15 and travels 180 kilometres at 90 kilometres an hour. The journey takes 180 / 90 = 2 hours, so it
arrives at 11:15. If it stops twice for ten minutes, it arrives at 11:35 instead.

def count_words(path):
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)

{"camera": "garden", "time": "2024-05-03T18:42:10", "objects": [{"label": "person", "score": 0.93},
{"label": "dog", "score": 0.88}], "summary": "A person walks a dog along the path and leaves through the gate."}

To make the soup, chop two onions and fry them gently in butter until they are soft. Add the carrots, a litre of stock
and a pinch of salt, and let it simmer for twenty minutes. Blend it until smooth, and serve it hot with fresh bread.
"""


def measure_cost(plan: Plan, prompter: Prompter, rounded: Reference) -> Cost:
    prompt = prompter.place(prompter.tokenizer.encode_text(_TEXT)[:_MOST_TOKENS], None)
    original = Reference(plan, torch.float32, original=True)
    before, after = (model.logprobs(None, prompt, range(len(prompt))) for model in (original, rounded))
    divergences = [float(np.exp(p) @ (p - q)) for p, q in zip(before, after, strict=True)]
    return Cost(len(prompt), float(np.mean(divergences)), float(np.mean(before.argmax(1) == after.argmax(1))))
