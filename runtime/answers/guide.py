"""Enforces a `response_format`: says before each token which ones keep the reply on its way to valid JSON."""

import itertools
import json
import re
import threading
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime import memory
from runtime.answers import rehearsal
from runtime.answers.transcript import Thinking
from runtime.errors import InputError, StillframeError
from runtime.inputs.tokenizer import END_THINK, THINK, Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# One space, or one line break and its indent. Given no bound, a small model may write whitespace until its limit.
_WHITESPACE = r" |\n[ \t]{0,32}"
_NEWLINES_AFTER_THOUGHTS = 2
_DEAD_END = "the model has no token that fits it here"
# llguidance recurses through a schema, with up to 16 kB of stack an object, and an overflow would end the process. A
# usual stack holds a chain of a few hundred `$ref`s. So schemas are bounded, and compiled on a stack that fits them.
MAX_SCHEMA_OBJECTS = 5000
MAX_SCHEMA_BYTES = 500_000
_STACK_LOCK = threading.Lock()
# A schema that is longer than this, or has a pattern, could take hours to compile, so it is rehearsed.
_PLAIN_SCHEMA_BYTES = 4000


class Guides:
    """Starts guides for one model. Thread-safe, and costs nothing until the first."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int], logits: int) -> None:
        self._arguments = tokenizer, end_tokens, logits
        self._vocabulary: _Vocabulary | None = None
        self._lock = threading.Lock()
        self._rehearsals = rehearsal.Rehearsals()

    def start(self, response_format: Mapping[str, Any], thinking: Thinking) -> "Guide":
        """Compiles a format that `read_options` has checked, or refuses it. It may take a while: avoid the loop."""
        grammar = _grammar(response_format, self._rehearsals)
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = _Vocabulary(*self._arguments)
                memory.trim()
        with ThreadPoolExecutor(1, "stillframe-schema") as pool:
            with _STACK_LOCK:  # The size is a setting of the whole process.
                usual = threading.stack_size(rehearsal.STACK_BYTES)
                try:
                    guide = pool.submit(Guide, grammar, self._vocabulary, thinking)
                finally:
                    threading.stack_size(usual)
            return guide.result()


class Guide:
    """Follows one reply."""

    def __init__(self, grammar: str, vocabulary: "_Vocabulary", thinking: Thinking) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self._matcher = LLMatcher(vocabulary.trie, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        # A warning means that llguidance would go on without some part of the schema.
        if problem := self._matcher.get_error() or " ".join(self._matcher.get_grammar_warnings()):
            raise _refusal(problem)
        self._vocabulary = vocabulary
        self._may_think, self._thinking = thinking is Thinking.MAY, thinking is Thinking.ALREADY
        self._newlines = 0  # How many may still come between `</think>` and the JSON.
        self._next: np.ndarray | None = self._match()  # So that a schema with no first token fails before the loop.

    def allowed(self) -> np.ndarray:
        """int32 [ceil(logits / 32)], the caller's to keep. Bit t % 32 of word t // 32 is set if token t may be next."""
        vocabulary = self._vocabulary
        if self._thinking:
            return vocabulary.thoughts.copy()
        if self._next is None:
            self._next = self._match()
        others = [token for token, count in vocabulary.newlines.items() if count <= self._newlines]
        if self._may_think and vocabulary.opener is not None:
            others.append(vocabulary.opener)
        return _allow(self._next.copy(), others)

    def accept(self, token: int) -> None:
        """Moves past a token that `allowed` offered."""
        vocabulary = self._vocabulary
        may_think, self._may_think = self._may_think, False
        if self._thinking:
            if token == vocabulary.closer:
                self._thinking, self._newlines = False, _NEWLINES_AFTER_THOUGHTS
        elif may_think and token == vocabulary.opener:
            self._thinking = True
        elif self._newlines and token in vocabulary.newlines:
            self._newlines -= vocabulary.newlines[token]
        elif token not in vocabulary.ends:
            self._next, self._newlines = None, 0
            if not self._matcher.consume_token(token):
                raise _refusal(self._matcher.get_error())

    def _match(self) -> np.ndarray:
        """The tokens that the JSON may go on with, and the end tokens if it may stop here."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(self._vocabulary.thoughts)].copy()
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())
        if self._matcher.is_accepting():
            _allow(mask, self._vocabulary.ends)
        if not mask.any():
            raise _refusal(_DEAD_END)
        return mask


class _Vocabulary:
    """What every guide needs to know of the model's tokens."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int], logits: int) -> None:
        if not end_tokens:
            raise StillframeError(
                "The model has no end token, so it could not stop after its JSON. Leave response_format out, or "
                "rebuild from a checkpoint that has an eos_token_id."
            )
        self.ends = frozenset(end_tokens)
        self.opener, self.closer = tokenizer.controls.get(THINK), tokenizer.controls.get(END_THINK)
        spellings = {count: tokenizer.encode_text("\n" * count) for count in range(1, _NEWLINES_AFTER_THOUGHTS + 1)}
        self.newlines = {tokens[0]: count for count, tokens in spellings.items() if len(tokens) == 1}
        bits = np.zeros(-(-logits // 32) * 32, bool)
        bits[: min(tokenizer.size, logits)] = True  # The ids beyond have logits but no token.
        bits[list(self.ends)] = False
        self.thoughts = np.packbits(bits, bitorder="little").view(np.int32)
        self.trie = _Spelling(tokenizer, self.ends, logits).build()


class _Spelling:
    """Our tokenizer as llguidance wants one. From tokenizer.json it would load a second, and take twice the memory."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int], logits: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(ends)
        self.special_token_ids = [*tokenizer.controls.values(), *ends]  # No JSON grammar matches these.
        self.tokens = [tokenizer.bytes_of(token) for token in range(logits)]
        self._letters = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes | str) -> list[int]:
        """Spells text that the schema dictates, such as a key, as the model is used to seeing it."""
        data = data.encode() if isinstance(data, str) else data
        tokens = self._tokenizer.encode_text(data.decode())
        if b"".join(map(self._tokenizer.bytes_of, tokens)) == data:
            return tokens
        # The tokenizer normalised the text or lacks one of its bytes, and the schema wants it exactly.
        return [self._letters[byte] for byte in itertools.takewhile(self._letters.__contains__, data)]

    def build(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        trie = LLTokenizer(TokenizerWrapper(self), slices=LLTokenizer.json_slices())
        self.tokens.clear()  # llguidance has copied them, but keeps this object.
        return trie


def _allow(mask: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    for token in tokens:
        mask.view(np.uint8)[token // 8] |= 1 << token % 8
    return mask


def _grammar(response_format: Mapping[str, Any], rehearsals: rehearsal.Rehearsals) -> str:
    from llguidance import LLMatcher

    named = response_format["type"] == "json_schema"
    schema = dict(response_format["json_schema"]["schema"]) if named else {"type": "object"}
    if "x-guidance" in schema:
        raise _refusal("x-guidance is not supported, since it can switch enforcement off")
    try:
        text = json.dumps(schema, allow_nan=False, separators=(",", ":"))
        if len(text) > MAX_SCHEMA_BYTES:
            raise ValueError(f"it takes {len(text):,} bytes, and the most is {MAX_SCHEMA_BYTES:,}")
        objects: list[dict[str, Any]] = []
        json.loads(text, object_hook=objects.append)
        if len(objects) > MAX_SCHEMA_OBJECTS:
            raise ValueError(f"it holds {len(objects):,} objects, and the most is {MAX_SCHEMA_OBJECTS:,}")
        grammar = LLMatcher.grammar_from_json_schema(text, overrides={"whitespace_pattern": _WHITESPACE})
        if (len(text) > _PLAIN_SCHEMA_BYTES or '"pattern' in text) and not rehearsals.fits(grammar):
            limits = f"{rehearsal.MAX_CPU_SECONDS} s or {rehearsal.MAX_MEMORY_BYTES >> 30} GiB"
            raise ValueError(f"it takes more than {limits} to compile")
        return grammar
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(str(error)) from None


def _refusal(problem: str) -> InputError:
    problem = re.split("<backtrace>|<non-verbose/>", problem)[0].replace("NoExtensionBias", _DEAD_END)
    cause = " ".join(problem.split())[:400].rstrip(".")
    return InputError(
        f"The schema in response_format cannot be enforced: {cause}. Remove that part, or simplify the schema.",
        "response_format",
    )
