"""Adapters that PEFT writes."""

import peft
import torch

from tests.support.reference import TextTransformers, Transformers


def train(base, folder, vocabulary=None, save="auto", headless=False, **config):
    """Saves an adapter whose every weight has moved, and returns the reference, which now runs it."""
    reference = (Transformers if (base / "preprocessor_config.json").exists() else TextTransformers)(base)
    if vocabulary:
        reference.model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | config)
    model = peft.get_peft_model(reference.model.model if headless else reference.model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.eval().save_pretrained(folder, save_embedding_layers=save)
    return reference
