"""Telling embedders and rerankers from the models that generate."""

import pytest
from typer.testing import CliRunner

from raysponse.core.errors import StartupError
from raysponse.deployments.cli.main import app
from raysponse.deployments.cli.serve_file import for_models, our_args
from raysponse.deployments.config.schema import AppConfig
from raysponse.deployments.config.tasks import with_tasks
from support.cluster import SMALL_MODEL
from support.encoders import EMBEDDER, RERANKER


def test_each_models_task_is_found_in_its_checkpoint():
    (args,) = our_args(for_models([SMALL_MODEL, EMBEDDER, RERANKER], replicas=2, quantize="int8"))
    models = with_tasks(AppConfig(**args)).models
    assert [(model.task, model.warm_replicas) for model in models] == [("auto", 2), ("embed", 1), ("rerank", 1)]


def test_an_encoder_refuses_the_keys_of_a_model_that_generates():
    with pytest.raises(StartupError, match="`quantize` is for models that generate"):
        with_tasks(AppConfig(models=[{"model": EMBEDDER, "quantize": "int8"}]))


def test_the_doctor_describes_an_embedder():
    report = " ".join(CliRunner().invoke(app, ["doctor", EMBEDDER]).stdout.split())
    assert "Pooling mean, then Normalize Prompts none Context 256 tokens" in report
