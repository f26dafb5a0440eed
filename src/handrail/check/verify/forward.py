"""Runs the samples through the reference model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from handrail.check.verify.samples import POSITIONS, Sample, sample_image
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.tower import processor_home
from handrail.media.processor import Processor, RecordingTokenizer
from handrail.runners.gpu.transformers_model import moved


@torch.inference_mode()
def logprobs_of(model: Any, samples: Sequence[Sample], image: Mapping[str, Any]) -> torch.Tensor:
    """Return the reference's logprob for each score of each sample, from one pass per sample with no cache.

    A hook keeps only the last rows of logits. `logits_to_keep` would do the same, but not all models take it.
    """
    found, device = [], model.get_input_embeddings().weight.device
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, -POSITIONS:]):
        for sample in samples:
            ids = torch.tensor([sample.ids], device=device)
            if sample.image_inputs:
                inputs = moved(sample.image_inputs, device, model.get_input_embeddings().weight.dtype)
            else:
                inputs = _with_image(ids, image, model) if sample.has_image else {}
            inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            logits = model(**inputs, use_cache=False, return_dict=True).logits
            rows = logits[0, -POSITIONS:].float().log_softmax(-1)
            positions, tokens, _ = zip(*sample.scores, strict=True)
            found.append(rows[[position - len(sample.ids) for position in positions], list(tokens)].cpu())
    return torch.cat(found)


@torch.inference_mode()
def head_logits(model: Any, samples: Sequence[Sample]) -> torch.Tensor:
    """Return a classifier's logit for each score of each sample."""
    found, device = [], model.get_input_embeddings().weight.device
    for sample in samples:
        logits = model(input_ids=torch.tensor([sample.ids], device=device), use_cache=False, return_dict=True).logits
        found.append(logits[0, [label for _, label, _ in sample.scores]].float().cpu())
    return torch.cat(found)


@torch.inference_mode()
def rewards(model: Any, samples: Sequence[Sample], head: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Apply TRL's value head to the last hidden state of each sample."""
    found, device = [], model.get_input_embeddings().weight.device
    weight, bias = head["v_head.summary.weight"].float(), head.get("v_head.summary.bias", torch.zeros(1)).float()
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, -1:]):
        for sample in samples:
            ids = torch.tensor([sample.ids], device=device)
            output = model(input_ids=ids, use_cache=False, output_hidden_states=True, return_dict=True)
            found.append(weight @ output.hidden_states[-1][0, -1].float().cpu() + bias)
    return torch.cat(found)


def differences(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the absolute differences between two sets of logprobs. A NaN counts as a large difference.

    Values below -100 count as -100, because some models rule a token out with a huge negative number of arbitrary size.
    """
    return (first.clamp_min(-100) - second.clamp_min(-100)).abs().nan_to_num(nan=100.0)


def jittered(embeddings: torch.nn.Module, step: float) -> Any:
    """Add a hook that moves each embedded value by up to one rounding step, and return the hook's handle.

    Every later rounding then falls differently, which shows how far rounding alone can move a logprob.
    """
    chance = torch.Generator().manual_seed(0)

    def jitter(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        factors = torch.empty(output.shape).uniform_(1 - step, 1 + step, generator=chance)
        return (output * factors.to(output.device)).to(output.dtype)

    return embeddings.register_forward_hook(jitter)


def image_inputs(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the model's inputs for the sample image, as the saved processor makes them.

    If plain transformers cannot load that processor, for example without torchvision, Handrail's processor is used.
    """
    config = checkpoint.config.for_transformers()
    ours = Processor(checkpoint.files.places, config, RecordingTokenizer.copy_of(checkpoint.tokenizer))
    home = processor_home(checkpoint.files.places) or checkpoint.files.base
    try:
        processor = transformers.AutoProcessor.from_pretrained(home.path, trust_remote_code=False)
        return dict(processor(images=[sample_image()], text=[ours.format.placeholder], return_tensors="pt"))
    except Exception:
        return dict(ours(sample_image()).inputs)


def _with_image(ids: torch.Tensor, image: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Return the image's inputs for the prompt `ids`.

    `image` holds the inputs for a prompt of the image alone, so any input with a value for each token is made anew.
    """
    dtype = model.get_input_embeddings().weight.dtype
    inputs = {name: value.to(ids.device, dtype if value.is_floating_point() else None) for name, value in image.items()}
    is_image = ids == (getattr(model.config, "image_token_id", None) or model.config.image_token_index)
    return inputs | {name: is_image.long() for name in inputs if name.endswith("token_type_ids")}
