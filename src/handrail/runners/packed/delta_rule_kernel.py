"""Gated DeltaNet's delta rule in Triton: one launch for decoded tokens, drafts and short prompts alike.

flash-linear-attention's kernel for decoding takes its states side by side and returns only the last. This kernel reads
and writes states in their slots, which spares two copies, and can keep the state after any token, which a draft needs.
"""

import torch
import triton
import triton.language as tl

from handrail.runners.packed.attention import current_device
from handrail.runners.packed.recurrent.layers import DeltaInputs
from handrail.runners.packed.recurrent.state import EPSILON, StepKernel
from handrail.runners.packed.triton_kernel import as_rows, padded

_LANES = 32  # of a head's values, for each program


def delta_steps(
    inputs: DeltaInputs, states: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    count, (_, heads, key_size, value_size) = len(offsets), states.shape
    query, key, value = (as_rows(part.flatten(1)) for part in inputs[:3])
    output = value.new_empty((count, heads, value_size))
    with current_device(states.device):
        advance_states[count, heads, -(-value_size // _LANES)](
            query, key, value, inputs.g.contiguous(), inputs.beta.contiguous(), output, states,
            sources, targets, offsets, count, query.stride(0), key.stride(0), value.stride(0),
            HEADS=heads, GROUP=heads // inputs.key.shape[1], KEY=key_size, KEY_PAD=padded(key_size), VALUE=value_size,
            LANES=_LANES, SCALE=key_size**-0.5, EPSILON=EPSILON,
        )  # fmt: skip
    return output


# Token by token is slower than in chunks, but up to this length it costs less than a chunk's launches.
TRITON = StepKernel(delta_steps, longest=256)


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def advance_states(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    query, key, value, g, beta, output, states, sources, targets, offsets,
    count, query_stride, key_stride, value_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEY_PAD: tl.constexpr, VALUE: tl.constexpr,
    LANES: tl.constexpr, SCALE: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    """Advance some columns of one head's state through all the tokens of one work, and write their outputs.

    The grid has a program for every token. Only the program of a work's first token does anything.
    """
    token, head = tl.program_id(0), tl.program_id(1)
    if tl.load(offsets + token) != 0:
        return
    rows, lanes = tl.arange(0, KEY_PAD), tl.program_id(2) * LANES + tl.arange(0, LANES)
    in_key, in_value = rows < KEY, lanes < VALUE
    inside = in_key[:, None] & in_value[None, :]
    at_state = states + (head * KEY + rows[:, None]) * VALUE + lanes[None, :]
    source = tl.load(sources + token)  # 64 bits
    state = tl.load(at_state + source * (HEADS * KEY * VALUE), mask=inside & (source >= 0), other=0.0)
    more = token < count
    while more:
        asked = tl.load(query + token * query_stride + head // GROUP * KEY + rows, mask=in_key, other=0.0).to(
            tl.float32
        )
        keyed = tl.load(key + token * key_stride + head // GROUP * KEY + rows, mask=in_key, other=0.0).to(tl.float32)
        given = tl.load(value + token * value_stride + head * VALUE + lanes, mask=in_value, other=0.0).to(tl.float32)
        asked *= SCALE / tl.sqrt(tl.sum(asked * asked, 0) + EPSILON)
        keyed /= tl.sqrt(tl.sum(keyed * keyed, 0) + EPSILON)
        place = token * HEADS + head
        state *= tl.exp(tl.load(g + place).to(tl.float32))
        correction = (given - tl.sum(state * keyed[:, None], 0)) * tl.load(beta + place).to(tl.float32)
        state += keyed[:, None] * correction[None, :]
        result = tl.sum(state * asked[:, None], 0)
        tl.store(output + place * VALUE + lanes, result.to(output.dtype.element_ty), mask=in_value)
        target = tl.load(targets + token)
        tl.store(at_state + target * (HEADS * KEY * VALUE), state, mask=inside & (target >= 0))
        token += 1
        more = tl.load(offsets + token, mask=token < count, other=0) != 0
