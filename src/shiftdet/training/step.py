"""One optimiser step, the same for every method and on any number of workers."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from shiftdet.data.batches import Batch
from shiftdet.training.model import MicroBatch, Model, place, uses_bf16
from shiftdet.training.optimization import gradients
from shiftdet.training.optimization.cagrad import GradientRule, conflict_metrics
from shiftdet.training.optimization.gradients import Gradient
from shiftdet.training.optimization.optimizer import create_optimizer
from shiftdet.training.speed import joint_passes, kernels
from shiftdet.training.speed.compiling import Compiled
from shiftdet.training.workers import Workers

Metrics = dict[str, Tensor]


class Step:
    def __init__(self, model: Model, workers: Workers) -> None:
        place(model, workers.device)
        self.model, self.recipe, self.workers = model, model.recipe, workers
        self.bf16 = uses_bf16(self.recipe.precision, workers.device)
        self.optimizer = create_optimizer(model, self.recipe.optimizer, self.bf16)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.compiled = Compiled(model, self.recipe.compiles_on(workers.device.type))

    def __call__(self, step: int, batches: Sequence[MicroBatch]) -> Metrics:
        """Take step `step`, counted from 0, on this worker's shard of its micro-batches.

        Returns metrics that are still on the device. Summed over the workers, they are the step's.
        """
        progress, parameters = step / self.recipe.total_steps, list(self.parameters.values())
        terms = self.model.train_at(progress).values()
        with torch.no_grad():
            for term in terms:
                term.before_step(self.model.detector, progress)

        self.optimizer.zero_grad()
        rule = self.recipe.cagrad.rule_of(step)
        with kernels.tuned_for(self.recipe.input):
            work = partial(self._differentiate, batches, progress, apart=rule is not None)
            tasks, metrics = self.compiled.run(work)
        # A rule is not linear, so it must see the whole step's gradients and not one worker's.
        g1, g2 = (gradients.sum_over_workers(task, parameters, self.workers) for task in tasks)
        overall = self._weigh(g1, g2, rule) if rule and g1 else {}
        overall["gradient_norm"] = self._update(gradients.add(g1, g2), step)

        for term in terms:
            with torch.no_grad():
                term.after_step(self.model.detector, (step + 1) / self.recipe.total_steps)
            for name, value in term.figures().items():
                overall[name] = torch.full((), value, device=self.workers.device)
        return metrics | overall if self.workers.is_first else metrics

    def survey(self, step: int, batches: Callable[[], Iterable[Sequence[Batch]]]) -> None:
        """Show the two domains' `batches` to the terms that start with this step."""
        now, before = (
            self.model.acting_terms(n / self.recipe.total_steps) for n in (step, step - 1)
        )
        if now.keys() != before.keys():  # a term may measure with the norms, or freeze them
            self.workers.agree_on_norms(self.model)
        batches = cache(batches)
        for name, term in now.items():
            if name not in before and term.overrides("survey"):
                with torch.no_grad(), self._autocast():
                    term.survey(self.model.result.eval(), *batches())

    def _autocast(self) -> torch.autocast:
        # A cached cast that was made under `no_grad` would cut its weight off from the gradient.
        kind = self.workers.device.type
        return torch.autocast(kind, torch.bfloat16, enabled=self.bf16, cache_enabled=False)

    def _differentiate(
        self, batches: Sequence[MicroBatch], progress: float, *, apart: bool
    ) -> tuple[list[Gradient], Metrics]:
        """The alignment and the detection gradient. Unless they are `apart`, the second is both."""
        g1: Gradient = {}
        g2: Gradient = {}
        metrics: Metrics = {}
        sources = [batch.source for batch in batches]
        is_joint = joint_passes.can_join(self.model.detector, sources, self.workers.device)
        for group in [batches] if is_joint else [[batch] for batch in batches]:
            detection, alignment = self._forward(group, progress, metrics)
            if apart:
                self._backward(detection, g2, retain_graph=bool(alignment))
                self._backward(alignment, g1)
            else:
                self._backward(detection + alignment, g2)
            del detection, alignment  # frees the part of the graph that was retained
        return [self.compiled.reached(g1), g2], metrics

    def _forward(
        self, batches: Sequence[MicroBatch], progress: float, metrics: Metrics
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The detection losses and the alignment losses, which are also added to `metrics`."""
        device, augmented, states = self.workers.device, [], []
        for batch in batches:  # each draws the same random numbers, whichever others come with it
            _seed(device, self.recipe.seed, batch.number)
            augmented.append(self.model.augment(batch.to(device), progress))
            states.append({generator: generator.get_state() for generator in _generators(device)})
        joint_passes.join([each.views for each in augmented])
        detection, alignment = [], []
        for each, state in zip(augmented, states, strict=True):
            for generator in state:
                generator.set_state(state[generator])
            with self._autocast():
                losses = self.model.losses(each, progress)
            detection += list(losses.detection.values())
            alignment += list(losses.alignment.values())
            for name, value in losses.logged().items():
                metrics[name] = metrics.get(name, 0) + value / self.recipe.micro_batches
        return detection, alignment

    def _backward(self, losses: list[Tensor], into: Gradient, retain_graph: bool = False) -> None:
        if any(loss.requires_grad for loss in losses):
            total = torch.stack([loss.float() for loss in losses]).sum() / self.recipe.micro_batches
            gradients.accumulate(into, total, list(self.parameters.values()), retain_graph)

    def _weigh(self, g1: Gradient, g2: Gradient, rule: GradientRule) -> Metrics:
        """Scale both gradients by the rule's weights. A probe only measures them."""
        settings = self.recipe.cagrad
        scope = list(g1 | g2) if settings.scope == "all" else [p for p in g1 if p in g2]
        gram = gradients.gram_matrix(g1, g2, scope)
        weights = rule(gram)
        if settings.enabled:
            gradients.scale(g1, weights[0], scope)
            gradients.scale(g2, weights[1], scope)
        return conflict_metrics(gram, weights)

    def _update(self, gradient: Gradient, step: int) -> Tensor:
        """Clip the gradient and apply it. Returns its norm before clipping."""
        for parameter, values in gradient.items():
            parameter.grad = values
        norm = torch.nn.utils.get_total_norm(gradient.values())
        if self.recipe.optimizer.clip:
            torch.nn.utils.clip_grads_with_norm_(list(gradient), self.recipe.optimizer.clip, norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate(step) * group["lr_factor"]
        self.optimizer.step()
        return norm


def _seed(device: torch.device, *keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])
    for generator in _generators(device):
        generator.manual_seed(seed)


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]
