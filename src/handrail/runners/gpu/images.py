"""Gives a request's encoded images to a transformers model that has no vision tower.

The model is given the ids of the images' placeholder tokens, as in training, so whatever it derives from the ids is
unchanged. Hooks then replace those tokens' embeddings by the images'.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.core.engine_request import EngineRequest, ImageSpan
from handrail.core.errors import EngineError, InputError
from handrail.models import image_attention
from handrail.runners.gpu import transformers_model as hf


class ImagePiece(NamedTuple):
    """The part of an image's tokens that falls within one forward pass."""

    span: ImageSpan
    own: slice  # which of the image's tokens these are
    rows: slice  # the rows that they take in the forward pass


def pieces_of(request: EngineRequest, start: int, stop: int, first: int = 0) -> list[ImagePiece]:
    """Return the parts of the request's images that lie between the positions `start` and `stop`.

    `first` is the row of the forward pass that holds position `start`.
    """
    pieces = []
    for span in request.image_spans:
        if (low := max(start, span.start)) < (high := min(stop, span.stop)):
            own, shift = slice(low - span.start, high - span.start), first - start
            pieces.append(ImagePiece(span, own, slice(low + shift, high + shift)))
    return pieces


def rope_positions(request: EngineRequest, start: int, stop: int) -> NDArray[np.int64]:
    """Return the positions from `start` to `stop` as [axes, tokens], with one axis unless the request has more."""
    if (given := request.rope_positions) is None:
        return np.arange(start, stop)[None]
    later = np.arange(max(start, given.shape[1]), stop) + (given.max() + 1 - given.shape[1])
    return np.concatenate([given[:, start:stop], np.broadcast_to(later, (len(given), len(later)))], axis=1)


def refuse(request: EngineRequest, runner: str, what: str) -> NoReturn:
    """Raise the InputError which says that this runner cannot do `what` for the request's image."""
    raise InputError(request.field, f"has an image, and the {runner} runner cannot {what} on this model.")


class ImageEmbedder:
    """Puts images' embeddings into a model's forward pass, and knows how the family attends within an image."""

    def __init__(self, model: hf.Model) -> None:
        self._model = base = hf.unwrapped(model)
        attention = image_attention(base.config)
        self.sliding_only = attention.sliding_only if attention else None  # None if images are always causal
        self.longest_span = attention.max_span if attention else 0
        # The sliding window, in a family whose image tokens see each other even from further apart than that.
        spares = attention and attention.window_spares_spans
        self.spared_window = hf.text_config(base).sliding_window if spares else None

    @contextmanager
    def embedding(self, pieces: Sequence[ImagePiece]) -> Iterator[None]:
        """Replace the embeddings of the pieces' placeholder tokens by the images', during one forward pass."""
        depth = max((len(span.deepstack) for span, *_ in pieces if span.deepstack is not None), default=0)
        layers = self._model.get_decoder().layers[:depth] if depth else ()
        modules = [self._model.get_input_embeddings(), *layers] if pieces else []
        fed: list[int] = []

        def feed(level: int, _: torch.nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
            fed.append(level)
            output = output.clone()  # or a fused norm would recognise the tensor, and reuse its result for it
            for span, own, rows in pieces:
                if level == 0:
                    output[0, rows] = output.new_tensor(span.embeddings[own])
                elif span.deepstack is not None:
                    output[0, rows] += output.new_tensor(span.deepstack[level - 1, own])
            return output

        with ExitStack() as hooks:
            for level, module in enumerate(modules):
                hooks.enter_context(module.register_forward_hook(partial(feed, level)))
            yield
        if pieces and fed != list(range(1 + depth)):
            raise EngineError("The model does not embed its tokens in a way that an image can take the place of.")
