"""Runs the attention kernel in a process of its own, as Triton's interpreter cannot be switched off again."""

import os


def begin():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patched(tensor, *rest):
        original(tensor, *rest)
        tensor.__index__ = lambda self: self.handle.data.item()  # Its own calls int(), which numpy 2.4 refuses.

    interpreter._patch_lang_tensor = patched


def attend(qkv, heads, mask, causal, tiling, device="cpu"):
    from compile.backends.kernels import flash

    q, k, v = qkv.to(device).split(heads, 1)
    return flash.launch(flash.kernel, q, k, v, [x.to(device) for x in mask], causal, tiling).cpu()
