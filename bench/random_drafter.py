"""Writes random weights as a pair for smollm2-360m. Run: python -m bench.random_drafter FOLDER"""

import sys
from pathlib import Path

import mlx.core as mx

from mlx_spec import load
from mlx_spec.checkpoints.drafters import TargetShape
from mlx_spec.training.export import export_pair
from mlx_spec.training.run import TrainingJob
from mlx_spec.training.starting_point import first_pair

if __name__ == "__main__":
    model, tokenizer = load("smollm2-360m", drafter=None)
    pair = first_pair(model, tokenizer, TargetShape.of(model.target), TrainingJob(""), layers=2)
    shaken = {name: value + 0.03 * mx.random.normal(value.shape) for name, value in pair.parameters.items()}
    export_pair(Path(sys.argv[1]), pair._replace(parameters=shaken), None)
