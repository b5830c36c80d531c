"""Predicting the chunks of a long job on Ray Data.

Workers return their results to the driver, which alone writes. So a cluster needs the images at
one path on every machine, and no shared folder for the output.
"""

import copy
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
import torch

from shiftdet.errors import ShiftdetError
from shiftdet.experiments.launch import cluster
from shiftdet.experiments.terminal import say
from shiftdet.inference.chunks import Chunk, pack, unpack
from shiftdet.inference.detections import Result
from shiftdet.inference.inputs import Inputs, detect
from shiftdet.training.model import place
from shiftdet.training.predictor import Predictor


class _Worker:
    def __init__(self, predictor: Any, root: Path, names: Any, resources: dict[str, float]) -> None:
        torch.set_num_threads(max(1, int(resources["CPU"])))
        device = torch.device("cuda" if resources.get("GPU") else "cpu")
        self.predictor = replace(ray.get(predictor), device=device)
        place(self.predictor.detector, device)
        self.root, self.names = root, ray.get(names)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        if not self.root.is_dir():
            raise ShiftdetError(f"A worker cannot see {self.root}. Mount it on every machine.")
        (number,) = batch["id"]
        results = detect(self.predictor, self.root, self.names[int(number)].as_py())
        return {"id": batch["id"], "results": np.array([b"".join(map(pack, results))], object)}


def detect_on_workers(
    predictor: Predictor, inputs: Inputs, chunks: Sequence[Chunk], workers: int, *, on_cpu: bool
) -> Iterator[tuple[Chunk, Iterator[Result]]]:
    """Each chunk with its results, in the order in which they end."""
    capacity = cluster.capacity()
    if on_cpu:
        capacity = replace(capacity, nodes=tuple(n._replace(gpus=0) for n in capacity.nodes))
    resources = capacity.resources(workers)
    each = " and ".join(f"{amount:g} {kind}" for kind, amount in resources.items())
    say(f"Device: {workers} workers, each with {each}.")
    portable = replace(predictor, detector=copy.deepcopy(predictor.detector).cpu())
    names = pa.array(inputs.names[chunk.start : chunk.stop] for chunk in chunks)
    with cluster.connected():
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        # A block for each chunk. `from_items` starts no task, for which the workers leave no core.
        job: ray.data.Dataset = ray.data.from_items(
            [{"id": number} for number in range(len(chunks))], override_num_blocks=len(chunks)
        )
        job.context.enable_progress_bars = job.context.print_on_execution_start = False
        # Ray deprecates passing `max_restarts`, and has nothing in its place yet.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            job = job.map_batches(
                _Worker,
                batch_size=1,
                compute=ray.data.ActorPoolStrategy(size=min(workers, len(chunks))),
                fn_constructor_args=(ray.put(portable), inputs.root, ray.put(names), resources),
                num_cpus=resources["CPU"],
                num_gpus=resources.get("GPU", 0),
                max_restarts=0,  # Ray's own would repeat for ever a chunk that runs out of memory
            )
        try:
            for row in job.iter_rows():
                yield chunks[row["id"]], unpack(io.BytesIO(row["results"]))
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ShiftdetError(
                f"A worker failed: {cause}\nThe same command goes on from the finished images."
            ) from error
