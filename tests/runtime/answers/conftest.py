import json

import pytest
import tokenizers

from compile.checkpoints.source import fetch_description
from runtime.inputs.tokenizer import Tokenizer


class Words:
    """One tokenizer.json, read by us and by `tokenizers`. As in Qwen3, the tags of thoughts are added, not special."""

    def __init__(self, folder):
        self.reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.reference.add_tokens(["<think>", "</think>"])
        fields = json.loads(self.reference.to_str()) | {"normalizer": {"type": "NFC"}}
        self.tokenizer = Tokenizer(json.dumps(fields).encode())
        self.ends = [self.tokenizer.controls[name] for name in ("<|im_end|>", "<|endoftext|>")]
        self.logits = self.tokenizer.size + 41
        self.encode = self.tokenizer.encode


@pytest.fixture(scope="session", params=["tiny", "SmolLM2"])
def words(request):
    if request.param == "tiny":
        return Words(request.getfixturevalue("qwen_checkpoint"))
    return Words(fetch_description("HuggingFaceTB/SmolLM2-135M-Instruct"))
