"""Finds how an architecture can run, by comparing a shrunken copy, cut and packed, with the plain model."""

import contextlib
import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.data.images.processor import Processor
from stagerun.data.samples import Sample, join
from stagerun.models import attention, latent_attention, mixers, wrappers
from stagerun.models.cut import carried
from stagerun.models.cut.context_trial import MIXES_TOKENS, Replayed
from stagerun.models.cut.image_trial import ImageTrial
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.shrink import shrunken
from stagerun.models.cut.skeleton import Route, Skeleton, find_layers, meta_model, plain_model
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.families.base import family_of
from stagerun.models.kv_cache import BatchLayout, DecodeBatch, KVCache, PromptChunk
from stagerun.models.vision.parts import vision_modules
from stagerun.models.weights.loading.fill import filled_units, from_tensors

_LENGTHS = (11, 5, 14)
# Chunk sizes for the cache check, a row for each pass. They cover all but each document's last token.
_PIECES = ((4, 1, 3), (1, 0, 1), (1, 2, 8), (4, 1, 1))
_PREFIX = 6
_MOST_PARAMETERS = 150e6
_TOLERANCE = 2e-3
_CPU = torch.device("cpu")


def find_route(
    config: Any,
    cut: list[range],
    dtype: torch.dtype,
    generates: bool = False,
    has_shared_prefixes: bool = False,
    processor: Processor | None = None,
    divides_context: bool = False,
) -> tuple[Route, str | None]:
    """The fastest route that matches the plain model, and the reason if that route is not packed."""
    with _quietly(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        plain = _plain_copy(config, cut[-1].stop)
        if wrappers.is_wrapper(config) and plain.sees_later_tokens():
            raise JobError(
                f"In this {config.model_type} model a token sees later ones. Choose a causal language model."
            )
        faults = []
        for route in plain.routes():
            try:
                route = dataclasses.replace(route, chunks_head=plain.compare(route, cut))
            except Exception as error:
                faults.append(_reason(error))
            else:
                why_not_packed = None if route.packed else faults[0]
                if generates and route.packed:
                    route = plain.with_cache(route, cut)
                elif generates:
                    route = dataclasses.replace(route, why_no_cache=why_not_packed)
                if has_shared_prefixes and route.packed:
                    route = dataclasses.replace(route, shares_prefixes=plain.shares_prefixes(route, cut))
                if divides_context and (why := why_not_packed or plain.context_fault(route, cut)):
                    raise JobError(
                        f"This {config.model_type} model cannot run with context parallelism: {why}. Set "
                        "parallel.cp=1, and shorten the rows if they do not fit."
                    )
                if processor:
                    route = plain.with_images(route, cut, processor, why_not_packed)
                wide = dtype != torch.float32 and plain.has_fp32_stream(dtype)
                return dataclasses.replace(route, fp32_stream=wide), why_not_packed
    advice = " It may run whole on each rank, with parallel.pp=1." if len(cut) > 1 else ""
    raise JobError(f"This {config.model_type} model cannot run in a pipeline: {faults[-1]}.{advice}")


def noisy_model(config: Any) -> Any:
    """A model with noise in its weights. New norms and biases are ones or zeros, which hide faults."""
    torch.manual_seed(0)
    model = plain_model(config, torch.float32, attn_implementation="eager").eval()
    for module in model.modules():
        family_of(config).initialize(module)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def _plain_copy(config: Any, depth: int) -> "_Plain":
    reason = "no small copy of its config could be built"
    for small in shrunken(config):
        try:
            outline = meta_model(small, torch.float32)
            if outline.num_parameters() <= _MOST_PARAMETERS and len(find_layers(outline)[1]) == depth:
                return _Plain(small)
        except Exception as error:
            reason = f"a small copy of it fails in plain transformers ({_reason(error)})"
    raise JobError(
        f"This {config.model_type} model cannot be checked: {reason}. With parallel.pp=1 and "
        "model.self_check=false it runs whole on each rank, a document at a time."
    )


class _Plain:
    """A small copy of the model with its results in plain transformers, which each route must match."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._model = model = noisy_model(config)
        random = np.random.RandomState(0)
        self._samples = [Sample(random.randint(10, 90, n), np.arange(n) > 0, 0) for n in _LENGTHS]
        self._pack = join(self._samples)
        outputs: list[Any] = []
        with find_layers(model)[1][0].register_forward_hook(lambda _, __, output: outputs.append(output)):
            self._logits = torch.cat([self._run(sample)[:-1] for sample in self._samples])
        self.layer_outputs = len(outputs[0]) if outputs and isinstance(outputs[0], tuple | list) else 0
        self._loss(self._logits).backward()
        layers = find_layers(model)[1]
        # A module inside a layer, such as an expert, may be unused only on these few tokens.
        inside = set(layers.modules()) - set(layers)
        self._unused = frozenset(
            f"{name}."
            for name, module in model.named_modules()
            if module not in inside
            and {p.grad is None or not p.grad.any() for p in module.parameters()} == {True}
        )
        self._gradients = {
            name: parameter.grad
            for name, parameter in model.named_parameters()
            if parameter.grad is not None and not name.startswith(tuple(self._unused))
        }
        if not all(tensor.isfinite().all() for tensor in (self._logits, *self._gradients.values())):
            raise ValueError("its results are not finite")

    def routes(self) -> Iterator[Route]:
        """The routes to try, fastest first."""
        (layers_name, layers), first = find_layers(self._model), self._samples[0]
        outside = frozenset(name for name in self._unused if not name.startswith(f"{layers_name}."))
        of_vision = tuple(f"{name}." for name in vision_modules(self._model))
        route = Route(
            layer_outputs=self.layer_outputs,
            unused=self._unused,
            carried=carried.trace(layers, lambda: self._run(first), len(first.tokens)),
            towers=frozenset(it for it in outside if not it.startswith(of_vision))
            if wrappers.is_wrapper(self._config)
            else frozenset(),
        )
        if mixers.find(layers):
            yield dataclasses.replace(route, mixers=True)
        for kind in (attention.NAME, None, "eager"):
            yield dataclasses.replace(route, attention=kind)

    @torch.no_grad()
    def sees_later_tokens(self) -> bool:
        first = self._samples[0]
        shorter = self._run(Sample(first.tokens[:-2], first.labelled[:-2], 0))
        return not _close(shorter, self._logits[: len(shorter)])

    def compare(self, route: Route, cut: list[range]) -> bool:
        """Raises at any difference. Returns whether the head can also run in chunks."""
        # One rank model runs all middle stages, since they all lack the same parts.
        last = len(cut) - 1
        groups = [group for group in ([0], list(range(1, last)), [last] if last else []) if group]
        stages = [self._stage(route, cut, group) for group in groups]
        head_inputs: list[Tensor] = []
        if head := stages[-1].head.module:
            head.register_forward_hook(lambda _, args, __: head_inputs.extend(args[:1]))
        output: Any = ()
        forms: dict[int, carried.TokenForm] = {}
        for stage in stages:
            stage.boundaries.carried_forms = forms
            for index in stage.stages:
                output = stage(index, Work(self._pack), *output)
                if index < last and output[0].shape[1:] != stage.boundary(index)[0].shape[1:]:
                    raise ValueError("its layers change the shape of the hidden state")
        if not _close(output, self._logits):
            raise ValueError(
                "a document's logits depend on its neighbours, or on more than one stage passes on"
            )
        self._loss(output).backward()
        summed: dict[str, Any] = defaultdict(int)
        for stage in stages:
            for name, parameter in stage.model.named_parameters():
                summed[name] += 0 if parameter.grad is None else parameter.grad
        floor = 1e-2 * max(gradient.norm() for gradient in self._gradients.values())
        for name, gradient in self._gradients.items():
            if not _close(summed[name], gradient, floor, family_of(self._config).gradient_tolerance):
                raise ValueError(f"the gradient of {name} differs from the plain model's")
        return bool(head_inputs) and self._head_stands_alone(stages[-1], torch.cat(head_inputs, -2))

    def _head_stands_alone(self, stage: TransformersRankModel, hidden: Tensor) -> bool:
        """Whether the logits depend on no other position, and on no parameter outside the head."""
        assert stage.head.module
        stage.zero_grad()
        try:
            logits = stage.head.logits_from(hidden.detach()[..., 3:, :], stage.without_layers)
            logits.sum().backward()
        except Exception:
            return False
        reached = {parameter for parameter in stage.parameters() if parameter.grad is not None}
        return _close(logits, self._logits[3:]) and reached <= set(stage.head.module.parameters())

    def with_cache(self, route: Route, cut: list[range]) -> Route:
        smaller = dataclasses.replace(route, caches_latents=True, why_no_cache=None)
        if latent_attention.has_latents(self._model) and not self.cache_fault(smaller, cut):
            return smaller
        return dataclasses.replace(route, why_no_cache=self.cache_fault(route, cut))

    @torch.no_grad()
    def cache_fault(self, route: Route, cut: list[range]) -> str | None:
        """Feeds the documents through caches in uneven pieces, as generation does."""
        stage = self._stage(route, cut, list(range(len(cut))))
        caches = [KVCache(len(_LENGTHS), max(_LENGTHS), len(_LENGTHS), _CPU) for _ in cut]
        for cache in caches:
            cache.assign(np.array([(slot, 0, slot + 1) for slot in range(len(_LENGTHS))]))
        starts, logits = [0] * len(_LENGTHS), defaultdict(list)
        try:
            for sizes in _PIECES:
                pieces = [
                    PromptChunk(slot, starts[slot], size, _LENGTHS[slot])
                    for slot, size in enumerate(sizes)
                    if size
                ]
                pieces.sort(key=lambda piece: piece.length > 1)
                tokens = np.concatenate(
                    [self._samples[slot].tokens[at : at + size] for slot, at, size, _ in pieces]
                )
                output: Any = ()
                for index, cache in enumerate(caches):
                    batch = DecodeBatch(cache, BatchLayout(pieces, tokens, np.arange(len(tokens))))
                    output = stage(index, Work(batch), *output)
                for piece, part in zip(pieces, output.split([piece.length for piece in pieces]), strict=True):
                    logits[piece.slot].append(part)
                    starts[piece.slot] += piece.length
        except Exception as error:
            return _reason(error)
        joined = torch.cat([part for slot in sorted(logits) for part in logits[slot]])
        return None if _close(joined, self._logits) else "with a cache its logits differ"

    @torch.no_grad()
    def shares_prefixes(self, route: Route, cut: list[range]) -> bool:
        """Whether the logits stay the same when a prefix of two documents is computed only once."""
        first, second, third = self._samples
        forks = [
            np.concatenate([it.tokens[:_PREFIX], second.tokens[:n]]) for it, n in ((first, 5), (third, 2))
        ]
        forked = [Sample(tokens, np.arange(len(tokens)) > 0, 0) for tokens in forks]
        documents = [first, forked[0], third, forked[1]]
        stage = self._stage(dataclasses.replace(route, shares_prefixes=True), cut, list(range(len(cut))))
        output: Any = ()
        try:
            for index in stage.stages:
                output = stage(index, Work(join(documents)), *output)
        except Exception:
            return False
        return _close(output, torch.cat([self._run(sample)[:-1] for sample in documents]))

    @torch.no_grad()
    def context_fault(self, route: Route, cut: list[range]) -> str | None:
        """Why the logits change when two ranks divide the pack's tokens, if they do."""
        stage, record = self._stage(route, cut, list(range(len(cut)))), list[Any]()
        predictors = np.flatnonzero(self._pack.labelled) - 1
        for rank, size in ((0, 1), (0, 2), (1, 2)):
            # With these budgets there is no padding, so the ranks' tokens add up to the record's.
            stage.context, stage.budget = Replayed(rank, size, record, _close), len(self._pack) // size
            output: Any = ()
            try:
                for index in stage.stages:
                    output = stage(index, Work(self._pack), *output)
            except NotImplementedError:
                return MIXES_TOKENS
            except Exception as error:
                return _reason(error)
            if not _close(output, self._logits[predictors % size == rank]):
                return MIXES_TOKENS
        return None

    @torch.no_grad()
    def with_images(self, route: Route, cut: list[range], processor: Processor, why: str | None) -> Route:
        """`why` is the reason if the route is not packed."""
        if route.packed:
            try:
                trial = ImageTrial(self._model, processor)
                for images in trial.routes():
                    own = dataclasses.replace(route, images=images, unused=route.unused - trial.modules)
                    stage = self._stage(own, cut, list(range(len(cut))), 2 * len(trial.pack))
                    if all(_close(it, trial.logits) for it in trial.logits_of(stage)):
                        return own
                why = "with images its logits differ from the plain model's"
            except Exception as error:
                why = _reason(error)
        raise JobError(
            f"This {self._config.model_type} model cannot run with images: {why}. Choose one that "
            "docs/reference/architectures.md lists for them. To use only the text, set data.ignore=media."
        )

    def has_fp32_stream(self, dtype: torch.dtype) -> bool:
        outputs: list[Any] = []
        hook = find_layers(self._model)[1][0].register_forward_hook(
            lambda _, __, output: outputs.append(output)
        )
        with hook, torch.no_grad(), contextlib.suppress(RuntimeError):
            self._model.to(dtype)
            self._run(self._samples[0])
        return bool(outputs) and (outputs[0][0] if self.layer_outputs else outputs[0]).dtype == torch.float32

    def _stage(
        self, route: Route, cut: list[range], group: list[int], budget: int = 0
    ) -> TransformersRankModel:
        stage = TransformersRankModel(
            Skeleton(self._config, torch.float32, route), cut, group, _CPU, budget or 2 * len(self._pack)
        )
        for _ in filled_units(stage, from_tensors(self._model.state_dict()), None):
            pass
        for parameter in stage.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        return stage.eval()

    def _run(self, sample: Sample) -> Tensor:
        return self._model(input_ids=torch.as_tensor(sample.tokens)[None], use_cache=False).logits[0]

    def _loss(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, torch.as_tensor(self._pack.tokens[self._pack.labelled]))


def _close(actual: Any, expected: Tensor, floor: Tensor | float = 0, slack: float = 1) -> bool:
    same_shape = not isinstance(actual, Tensor) or actual.shape == expected.shape
    return same_shape and bool(
        (actual - expected).norm() <= slack * _TOLERANCE * max(expected.norm().item(), floor)
    )


def _reason(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0].rstrip(".")[:200]
    return text if type(error) in (ValueError, LookupError) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
