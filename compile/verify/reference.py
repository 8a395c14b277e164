"""transformers' own model, fed our ids and pixels. accelerate streams its large weights in, a layer at a time."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from compile.formats import fp8
from compile.hardware import enter
from compile.models.families import build_model
from compile.models.family import VisionFamily
from compile.plan import Plan
from compile.verify.twin import Twin
from runtime.backends.operators import cache
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.prompts import Prompt
from runtime.scoring.job import Job, Scores


class _Weights:
    """One module's weights, read when accelerate asks for them."""

    def __init__(self, twin: Twin, module: str) -> None:
        self._twin, self._module = twin, module

    def __getitem__(self, name: str) -> Tensor:
        return self._twin.read(f"{self._module}.{name}")


def _linear_in_float32(module: nn.Linear, x: Tensor) -> Tensor:
    """As BF16 hardware computes it, rounding once. A CPU without that emulates it up to a hundred times slower."""
    bias = None if module.bias is None else module.bias.float()
    return nn.functional.linear(x.float(), module.weight.float(), bias).to(x.dtype)


class _RoundingCache(transformers.DynamicCache):
    """Rounds keys and values as an FP8 cache does, and keeps none."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        entries = torch.stack([keys[0], values[0]]).permute(2, 0, 1, 3)
        rounded = cache.decode(cache.encode(entries, torch.uint8), keys.dtype).permute(1, 2, 0, 3)
        return rounded[:1], rounded[1:]


class Reference:
    def __init__(self, plan: Plan, dtype: torch.dtype, original: bool = False) -> None:
        """In BF16, it also rounds to FP8 wherever the package does. For `original`, see `Twin`."""
        # A GPU would otherwise round FP32 to ten bits in convolutions.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._device, self._dtype = enter(plan.sites["language"]), dtype
        self._rounds_cache = bool(plan.cache) and dtype != torch.float32
        self._family = build_model(plan.config, plan.processor, "float32")
        with init_empty_weights(include_buffers=False):
            config = transformers.AutoConfig.from_pretrained(plan.checkpoint, trust_remote_code=False)
            loader = getattr(transformers, self._family.AUTO_CLASS)
            model = loader.from_config(config, dtype=dtype, attn_implementation="sdpa")
        self._model = model.eval()
        self._family.mend_reference(model)
        twin, embedding = Twin(plan, original), model.get_input_embeddings()
        paths = {module: path for path, module in model.named_modules()}
        if self._family.text.head is None:
            paths[model.lm_head] = paths[embedding]
        for module, path in paths.items():
            weights = _Weights(twin, path)
            if dtype != torch.float32 and path in twin.schemes and twin.schemes[path].activations == fp8.ROUNDED:
                module.register_forward_pre_hook(lambda _, inputs: fp8.rounded(inputs[0]))
            for name, _ in module.named_buffers(recurse=False):
                set_module_tensor_to_device(module, name, plan.device)
            # Small ones stay, as some of the model's code reads them outside their module's `forward`.
            streamed = isinstance(module, nn.Linear) or module is embedding
            for name, parameter in list(module.named_parameters(recurse=False)):
                value = parameter if streamed else weights[name]
                setattr(module, name, nn.Parameter(value.detach().to(dtype), requires_grad=False))
            if isinstance(module, nn.Linear) and plan.device == "cpu":
                vars(module)["forward"] = functools.partial(_linear_in_float32, module)
            if streamed:
                add_hook_to_module(module, AlignDevicesHook(plan.device, offload=True, weights_map=weights))

    @torch.no_grad()
    def logprobs(self, picture: Picture | None, prompt: Prompt, rows: Sequence[int]) -> np.ndarray:
        """[rows, vocabulary]: what follows each of these tokens."""
        ids = torch.tensor(prompt.ids, dtype=torch.int64)[None]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "logits_to_keep": torch.tensor(rows)}
        if picture and isinstance(self._family, VisionFamily):
            accepted = inspect.signature(self._model.forward).parameters
            inputs |= {key: x for key, x in self._family.reference_inputs(prompt, picture).items() if key in accepted}
        moved: dict[str, Any] = {
            key: x.to(self._device, self._dtype if x.is_floating_point() else None) for key, x in inputs.items()
        }
        if self._rounds_cache:
            moved["past_key_values"] = _RoundingCache()
        self._model.model.rope_deltas = None  # Qwen3-VL keeps the last call's, for generation.
        logits: Tensor = self._model(**moved, use_cache=False).logits[0]
        return logits.float().log_softmax(-1).cpu().numpy()

    def score(self, job: Job) -> Scores:
        """Answers a job as a package does, with one pass for each sequence that no other goes on from."""
        sequences = [query.prompt.extended(query.extra) for query in job.queries]
        rows: dict[int, np.ndarray] = {}
        for longest in sorted(sequences, key=len, reverse=True):
            if within := [n for n, s in enumerate(sequences) if n not in rows and s.shared_length(longest) == len(s)]:
                found = self.logprobs(job.picture, longest, [len(sequences[n]) - 1 for n in within])
                rows.update(zip(within, found, strict=True))
        return Scores([rows[n] if q.wanted is None else rows[n][list(q.wanted)] for n, q in enumerate(job.queries)])
