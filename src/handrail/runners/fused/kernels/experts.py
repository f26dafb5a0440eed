"""The routing of a step's rows to a mixture's experts, and the combination of the experts' results.

Each row is copied once for each expert that it takes. These routed rows are sorted by expert, so that a `Matmul` reads
an expert's weights once for all of its rows, and does not read those of an expert that has none.
"""

from dataclasses import dataclass

from handrail.models.config import ClampedSwiGLU
from handrail.runners.fused.kernels import FIRST_ROUTED_ROWS, ForwardBatch, Kernel, Routing
from handrail.runners.fused.kernels.activations import sigmoid
from handrail.runners.fused.language.arguments import F32Ptr, Float, Int, Struct
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import I64, Pointer, Value

_LEAST_EXPONENT = -60.0  # keeps slow subnormal numbers out


@dataclass(frozen=True)
class Route(Kernel):
    """The choice of each row's experts from the router's scores, which fills in a `Routing`. It is one task."""

    num_experts: int
    top_k: int
    renormalize: bool
    stride: int

    class Args(Struct):
        scores: F32Ptr
        expert_scales: F32Ptr  # or None
        routing: Routing
        band_rows: Int  # the most rows in a band
        row_set: Int  # that of the rows before they are routed

    def num_tasks(self, code: Code, args: Args, batch: ForwardBatch, rows: Value) -> Value:
        return code.integer(1)

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        routing, top_k = args.routing, self.top_k
        starts, places, next_places = routing.starts, routing.places, code.stack(self.num_experts, I64)
        for expert in code.range(0, self.num_experts):
            next_places[expert] = code.integer(0)
        for row in code.range(0, rows):
            chosen = places + row * top_k  # holds experts until the sort below
            self._choose(code, args, args.scores + row * self.stride, chosen, routing.shares + row * top_k)
            for rank in code.range(0, top_k):
                next_places[chosen[rank]] = next_places[chosen[rank]] + 1

        starts[0] = code.integer(0)
        for expert in code.range(0, self.num_experts):
            starts[expert + 1] = starts[expert] + next_places[expert]
            next_places[expert] = starts[expert]
        for choice in code.range(0, rows * top_k):
            expert = places[choice]
            places[choice] = place = next_places[expert]
            routing.sources[place], routing.experts[place], next_places[expert] = choice // top_k, expert, place + 1

        num_bands = Variable(code.integer(0))
        for expert in code.range(0, self.num_experts):
            count = starts[expert + 1] - starts[expert]
            first_group, bands = self._group_by_adapter(code, args, batch, expert), count.ceil_div(args.band_rows)
            for index in code.range(0, bands):
                band = routing.bands[num_bands.get() + index]
                band.start = starts[expert] + count * index // bands
                band.stop = starts[expert] + count * (index + 1) // bands
                band.expert, band.first_group = expert, first_group
            num_bands.set(num_bands.get() + bands)
        batch.num_bands[routing.mixture] = num_bands.get()

    def _choose(self, code: Code, args: Args, scores: Pointer, chosen: Pointer, shares: Pointer) -> None:
        """Write one row's experts to `chosen`, best first, and the weights of their results to `shares`."""
        top_k, poison = self.top_k, Variable(scores[0].like(0.0))
        for expert in code.range(0, self.num_experts):
            score, rank = scores[expert], Variable(expert.at_most(top_k))
            poison.set(code.multiply_add(score, 0.0, poison.get()))  # a NaN must not pass for a low score
            for _ in code.loop(lambda: (rank.get() > 0) & (score > shares[(rank.get() - 1).at_least(0)])):  # noqa: B023
                with code.when(rank.get() < top_k):
                    shares[rank.get()], chosen[rank.get()] = shares[rank.get() - 1], chosen[rank.get() - 1]
                rank.set(rank.get() - 1)
            with code.when(rank.get() < top_k):
                shares[rank.get()], chosen[rank.get()] = score, expert

        best, total = shares[0], poison
        terms, count = (shares, top_k) if self.renormalize else (scores, self.num_experts)
        for offset, width in code.vectors(count, code.target.lanes):
            total.set(total.get() + code.exp(((terms + offset).load(width) - best).at_least(_LEAST_EXPONENT)).sum())
        for index in code.range(0, top_k):
            shares[index] = code.exp((shares[index] - best).at_least(_LEAST_EXPONENT)) / total.get()
            with code.when(args.expert_scales.is_set()):
                shares[index] = shares[index] * args.expert_scales[chosen[index]]

    def _group_by_adapter(self, code: Code, args: Args, batch: ForwardBatch, expert: Value) -> Value:
        """Add a `LoraGroup` for each run of an expert's rows with one adapter. Return the first one's index."""
        routing, first = args.routing, Variable(code.integer(0))
        with code.when(batch.lora.is_set()):
            given, routed = batch.lora[args.row_set], batch.lora[routing.mixture + FIRST_ROUTED_ROWS]
            first.set(routed.num_groups)
            place, stop = Variable(routing.starts[expert]), routing.starts[expert + 1]

            def skip_to(row: Value) -> Value:
                for _ in code.loop(lambda: (place.get() < stop) & (routing.sources[place.get()] < row)):
                    place.set(place.get() + 1)
                return place.get()

            for index in code.range(0, routed.groups.is_set().select(given.num_groups, 0)):
                start, end = skip_to(given.groups[index].start), skip_to(given.groups[index].stop)
                with code.when(start < end):
                    group = routed.groups[routed.num_groups]
                    group.start, group.stop, group.layers = start, end, given.groups[index].layers[expert]
                    routed.num_groups += 1
        return first.get()


@dataclass(frozen=True)
class Dispatch(Kernel):
    """The copy of each row to its places among the routed rows."""

    size: int
    stride: int

    class Args(Struct):
        source: F32Ptr
        routing: Routing
        target: F32Ptr

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        source, target = args.source + args.routing.sources[task] * self.stride, args.target + task * self.stride
        for offset, width in code.vectors(self.size, 4 * code.target.lanes):
            target[offset] = (source + offset).load(width)


@dataclass(frozen=True)
class ClampedGate(Kernel):
    """The gating of `ClampedSwiGLU`, whose result replaces the gates."""

    gating: ClampedSwiGLU
    size: int
    stride: int

    class Args(Struct):
        gates: F32Ptr
        values: F32Ptr

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        gates, values, limit = args.gates + task * self.stride, args.values + task * self.stride, self.gating.limit
        for offset, width in code.vectors(self.size, code.target.lanes):
            gate = (gates + offset).load(width).at_most(limit)
            value = (values + offset).load(width).at_least(-limit).at_most(limit)
            gates[offset] = gate * sigmoid(code, gate * self.gating.alpha) * (value + 1.0)


@dataclass(frozen=True)
class Combine(Kernel):
    """The weighted sum of the results of each row's experts, best expert first, and then of any shared MLP."""

    size: int
    top_k: int
    stride: int

    class Args(Struct):
        results: F32Ptr
        routing: Routing
        shared: F32Ptr  # the shared MLP's results, or None
        shared_gates: F32Ptr  # one in each row, or None
        multiplier: Float
        adds: Int  # whether the sum is added to the target, and not stored there
        target: F32Ptr

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        first, row = task * self.top_k, task * self.stride
        results = [args.results + args.routing.places[first + rank] * self.stride for rank in range(self.top_k)]
        shares = [args.routing.shares[first + rank] for rank in range(self.top_k)]
        gate, target = Variable(shares[0].like(1.0)), args.target + row
        with code.when(args.shared_gates.is_set()):
            gate.set(sigmoid(code, args.shared_gates[row]))
        for offset, width in code.vectors(self.size, 2 * code.target.lanes):
            total = Variable(code.floats(0, width))
            for result, share in zip(results, shares, strict=True):
                total.set(code.multiply_add((result + offset).load(width), share, total.get()))
            with code.when(args.shared.is_set()):
                total.set(code.multiply_add((args.shared + (row + offset)).load(width), gate.get(), total.get()))
            total.set(total.get() * args.multiplier)
            with code.when(args.adds > 0):
                total.set(total.get() + (target + offset).load(width))
            target[offset] = total.get()
