"""Quantized checkpoints and their dequantized copies, written from the formulas with none of the readers' code."""

import json
import random
import shutil

import torch
from safetensors.torch import load_file, save_file

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "packing_format": "auto_round:auto_gptq"}
FP8_CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel", "group_size": None}
# Whole blocks of FP8, and a last group of 256 that is short.
WIDTHS = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 2}


def words(values, bits):
    """Lowest bits first."""
    count = 32 // bits
    starts = range(0, len(values), count)
    return [sum(value << bits * n for n, value in enumerate(values[start : start + count])) for start in starts]


def int32(rows):
    return torch.tensor([[(word + 2**31) % 2**32 - 2**31 for word in row] for row in rows], dtype=torch.int32)


def gptq(weight, bits=4, group=128, sym=True, layout="gptq", order=None, g_idx=True):
    """The stored tensors, and the weight that they stand for. `order` seeds a shuffle of the inputs."""
    inputs, top = weight.shape[1], 2**bits - 1
    members = [i // (group if group > 0 else inputs) for i in range(inputs)]
    if order is not None:
        random.Random(order).shuffle(members)
    groups = [[i for i in range(inputs) if members[i] == g] for g in range(max(members) + 1)]
    rows = weight.tolist()
    peaks = [[max(abs(row[i]) for i in inside) for row in rows] for inside in groups]
    scales = (torch.tensor(peaks) * 2 / top).half()
    # Asymmetric zero points need not suit the weights: they only have to differ from their neighbours.
    generator, middle, steps = random.Random(0), (top + 1) // 2, scales.tolist()
    zeros = [[middle if sym else middle + generator.randint(-3, 3) for _ in rows] for _ in groups]
    codes, plain = [], []
    for o, row in enumerate(rows):
        codes.append([min(top, max(0, round(row[i] / steps[g][o]) + zeros[g][o])) for i, g in enumerate(members)])
        plain.append([steps[g][o] * (codes[o][i] - zeros[g][o]) for i, g in enumerate(members)])
    stored = {
        "qweight": int32(words(row, bits) for row in codes).T.contiguous(),
        "qzeros": int32(words([zero - (layout == "gptq") for zero in row], bits) for row in zeros),
        "scales": scales,
    }
    return stored | ({"g_idx": torch.tensor(members, dtype=torch.int32)} if g_idx else {}), torch.tensor(plain)


def e4m3(code):
    sign, exponent, fraction = code >> 7, code >> 3 & 15, code & 7
    return (-1) ** sign * (fraction / 8 * 2**-6 if exponent == 0 else (1 + fraction / 8) * 2 ** (exponent - 7))


def fp8(weight, scale_dtype=torch.float32):
    """Every finite code, at random, under scales that give about the weight's own size."""
    (outputs, inputs), generator = weight.shape, random.Random(weight[0, 0].item())
    finite, size = [code for code in range(256) if code & 127 != 127], weight.float().std().item() / 100
    values = {code: e4m3(code) for code in finite}
    codes = [generator.choices(finite, k=inputs) for _ in range(outputs)]
    blocks = [[size * generator.uniform(0.5, 1.5) for _ in range(inputs // 128)] for _ in range(outputs // 128)]
    scales = torch.tensor(blocks).to(scale_dtype)
    steps = scales.tolist()
    plain = [[values[code] * steps[o // 128][i // 128] for i, code in enumerate(row)] for o, row in enumerate(codes)]
    stored = torch.tensor(codes, dtype=torch.uint8).view(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale_inv": scales}, torch.tensor(plain)


def fp8_by_row(weight, rows=None):
    """With a scale for each output, or one of the shape `rows` for them all."""
    peaks = weight.abs().amax(1, keepdim=True) if rows is None else weight.abs().max().view(rows)
    scales = (peaks / 448).bfloat16()
    codes = (weight.float() / scales.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
    values = torch.tensor([e4m3(code) for code in range(256)])[codes.view(torch.uint8).long()]
    return {"weight": codes, "weight_scale": scales}, values * scales.float()


def _integers(weight, bits, group, sym, order=None):
    """Signed codes [outputs, inputs], scales and zero points [outputs, groups], each input's group, and the weight."""
    (outputs, inputs), half = weight.shape, 2 ** (bits - 1)
    members = (torch.arange(inputs) if order is None else torch.randperm(inputs)) // (group or inputs)
    shape = (outputs, inputs // (group or inputs))
    scales = (weight.abs().max() / half * (0.5 + torch.rand(shape))).half()
    zeros = torch.zeros(shape).long() if sym else torch.randint(-3, 4, shape)
    codes = ((weight / scales[:, members].float()).round() + zeros[:, members]).clamp(-half, half - 1).long()
    return codes, scales, zeros, members, (codes - zeros[:, members]) * scales[:, members].float()


def compressed(weight, bits=4, group=32, sym=True, order=None):
    """compressed-tensors' `pack-quantized`. A group of 0 is a whole channel."""
    codes, scales, zeros, members, plain = _integers(weight, bits, group, sym, order)
    half = 2 ** (bits - 1)
    stored = {
        "weight_packed": int32(words(row, bits) for row in (codes + half).tolist()),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if not sym:
        stored["weight_zero_point"] = int32(words(row, bits) for row in (zeros.T + half).tolist()).T.contiguous()
    return stored | ({} if order is None else {"weight_g_idx": members.int()}), plain


def compressed_config(*groups, **fields):
    """Each group is the arguments of its weights, over those of W4A16."""
    usual = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    named = {f"group_{n}": {"targets": ["Linear"], "weights": usual | own} for n, own in enumerate(groups or [{}])}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": named} | fields


def awq(weight, group=128):
    codes, scales, zeros, _, plain = _integers(weight, 4, group, False)
    places = [first + n for first in range(0, len(weight), 8) for n in (0, 2, 4, 6, 1, 3, 5, 7)]
    qweight, qzeros = (int32(words(row, 4) for row in (x.T[:, places] + 8).tolist()) for x in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.contiguous()}, plain


def auto_round(weight, bits=4):
    """AutoRound gives a group's scale the sign that suits its largest weight."""
    stored, plain = gptq(weight, bits, g_idx=False)
    return stored | {"scales": -stored["scales"]}, -plain


def read_weights(folder):
    return {name: x for path in sorted(folder.glob("*.safetensors")) for name, x in load_file(path).items()}


def write_copy(source, folder, tensors=None, **config):
    """The checkpoint with other weights, or other keys in its config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = read_weights(source) if tensors is None else tensors
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def write_quantized(source, folder, declared, write, head=None):
    """The checkpoint and its dequantized copy. `write(stem, weight)` returns as `gptq` does, or None to skip it.

    `head(weight)` quantizes the head, which is then untied in the copy.
    """
    stored, plain = read_weights(source), read_weights(source)
    for name, weight in plain.items():
        stem = name.removesuffix(".weight")
        if ".layers." in name and stem.endswith("_proj") and (written := write(stem, weight)):
            del stored[name]
            stored |= {f"{stem}.{part}": x for part, x in written[0].items()}
            plain[name] = written[1]
    if head:
        parts, plain["lm_head.weight"] = head(next(x for name, x in plain.items() if "embed_tokens" in name))
        stored |= {f"lm_head.{part}": x for part, x in parts.items()}
    return (
        write_copy(source, folder / "quantized", stored, quantization_config=declared),
        write_copy(source, folder / "dequantized", plain, **({"tie_word_embeddings": False} if head else {})),
    )


def mixed(stem, weight):
    """Queries, keys and values are each quantized their own way, and the layers differ."""
    if "k_proj" in stem:
        return None
    bits = 8 if "v_proj" in stem or "1.mlp" in stem else 4
    return gptq(weight, bits, 64, False, "gptq_v2", order=1 if "q_proj" in stem or stem == "lm_head" else None)


MIXED = GPTQ | {"checkpoint_format": "gptq_v2", "sym": False, "desc_act": True, "group_size": 64}
