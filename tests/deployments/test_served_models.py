"""An ingress and its replicas, when the model's folder is edited while they run."""

import asyncio
import json

import numpy
import pytest
from safetensors.numpy import save_file

from raysponse.core.job import Job, ModelInfo
from raysponse.core.request.settings import Settings
from raysponse.deployments import remote, served_models
from raysponse.deployments.config.schema import AppConfig, UserConfig
from raysponse.deployments.fingerprint import FolderWatch, fingerprint_of
from raysponse.deployments.served_models import ServedModels
from raysponse.service.models.served_model import ModelChanged
from raysponse.service.models.status import ModelStatus
from support.checkpoints import CAPABLE, PLAIN, write_checkpoint


class Replica:
    """One that starts on the folder as it is now. It stands in for Ray's handle too."""

    app_name = "app"
    deployment_name = "model-tide"

    def __init__(self, app, source):
        (config,) = app.models
        self.info = ModelInfo(fingerprint_of(config, source), 2048, config.model_dump())
        self.watch = FolderWatch(config, source, self.info.fingerprint)

    async def describe(self):
        return [self.info] if self.info else []

    async def generate(self, job):
        yield self.info


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "for_jobs", lambda handle: handle)
    monkeypatch.setattr(remote, "describe", Replica.describe)
    monkeypatch.setattr(remote, "generate", Replica.generate)
    write_checkpoint(tmp_path, PLAIN)
    save_file({"weight": numpy.zeros(2)}, tmp_path / "model.safetensors")
    return AppConfig(models=[{"model": str(tmp_path), "name": "tide", "defaults": {"temperature": 0.5}}])


def is_usable(app, replica):
    return asyncio.run(ServedModels(app, [replica]).all[0].probe())


def test_a_new_template_or_default_needs_no_new_replica(app, tmp_path):
    replica = Replica(app, write_checkpoint(tmp_path, PLAIN))
    write_checkpoint(tmp_path, CAPABLE)
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.1}))
    assert (is_usable(app, replica), replica.watch.is_replaced()) == (True, False)


def test_a_replica_whose_config_was_replaced_is_not_counted_and_gives_way(app, tmp_path):
    replica = Replica(app, write_checkpoint(tmp_path, PLAIN))
    assert not replica.watch.is_replaced()
    (tmp_path / "config.json").write_text('{"half')
    assert not replica.watch.is_replaced()
    write_checkpoint(tmp_path, PLAIN, context_tokens=512)
    assert (is_usable(app, replica), replica.watch.is_replaced()) == (False, True)


def test_a_job_that_is_planned_again_keeps_the_user_config(app, tmp_path):
    replica = Replica(app, write_checkpoint(tmp_path, PLAIN))
    models = ServedModels(app, [replica])
    models.set_defaults(UserConfig(defaults={"tide": {"temperature": 0.25}}))
    replica.info = Replica(app, write_checkpoint(tmp_path, PLAIN, context_tokens=512)).info
    with pytest.raises(ModelChanged) as changed:
        asyncio.run(anext(models.all[0].generate(Job([0], 1))))
    newer = changed.value.model
    assert newer.defaults.resolve(Settings()).settings.temperature == 0.25
    models.set_defaults(UserConfig())
    assert newer.defaults.resolve(Settings()).settings.temperature == 0.5


def test_a_model_that_cannot_be_fetched_holds_up_no_other_and_is_served_once_it_can(app, tmp_path, monkeypatch):
    monkeypatch.setattr(served_models, "FETCH_PAUSE_S", 0)
    folder = tmp_path / "late"
    folder.mkdir()
    both = AppConfig(models=[{"model": str(folder), "name": "late"}, *app.models], aliases={"gpt-*": "late"})
    models = ServedModels(both, [None, None])
    assert [(model.name, model.status.state, model.aliases) for model in models.all] == [
        ("late", "failed", ["gpt-*"]),
        ("tide", "ready", []),
    ]
    models.set_defaults(UserConfig(defaults={"late": {"temperature": 0.25}}))
    write_checkpoint(folder, PLAIN)
    served = []
    asyncio.run(models.fetch_pending(served.append))
    (late,) = served
    assert (late.aliases, late.defaults.resolve(Settings()).settings.temperature) == (["gpt-*"], 0.25)


def test_the_context_is_an_estimate_until_a_replica_has_said(app, tmp_path, monkeypatch):
    waking = ModelStatus("starting", "fetching its files", 0.5)
    monkeypatch.setattr(served_models, "deployment_status", lambda *names: waking)
    monkeypatch.setattr(served_models, "WAITING_PROBE_PERIOD_S", 0)
    source = write_checkpoint(tmp_path, PLAIN, context_tokens=100_000)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 1, "head_dim": 128}  # 1 KiB a token.
    (tmp_path / "config.json").write_text(json.dumps(source.read_json("config.json") | sizes))
    app.models[0].cache_gib = 1 / 1024
    replica = Replica(app, source)
    info, replica.info = replica.info, None
    (model,) = ServedModels(app, [replica]).all
    asyncio.run(model.probe())
    assert (model.status, model.listed_context_tokens, model.context_tokens) == (waking, 1024, 100_000)
    replica.info = info
    asyncio.run(model.probe())
    assert (model.status.state, model.listed_context_tokens, model.context_tokens) == ("ready", 2048, 2048)
