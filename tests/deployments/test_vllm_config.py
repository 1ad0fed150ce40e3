"""A model on vLLM, as far as its config goes."""

import sys
from unittest.mock import Mock

import pytest

from raysponse.core.errors import StartupError
from raysponse.deployments.cli.preflight import check_vllm
from raysponse.deployments.config.lora import Adapter
from raysponse.deployments.config.placement import place
from raysponse.deployments.config.schema import AppConfig, UserConfig
from raysponse.deployments.config.validation import validated
from raysponse.deployments.graph import build
from raysponse.deployments.served_models import ServedModels
from support.checkpoints import CAPABLE, write_checkpoint


def config(**keys):
    return validated(AppConfig, {"models": [{"model": "base", "engine": "vllm"} | keys]})


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"quantize": "int8"}, "`quantize`"),
        ({"cache_dtype": "int8"}, "`cache_dtype`"),
        ({"threads": 2}, "`threads`"),
        ({"defaults": {"mirostat_mode": 2}}, "mirostat_mode"),
        ({"vllm_args": {"max_model_len": 9}}, "`context_tokens`"),
        ({"defaults": {"dry_multiplier": 1}}, "dry_multiplier`; set `sampler: raysponse`"),
        ({"sampler": "raysponse", "vllm_args": {"async_scheduling": True}}, "async_scheduling"),
        ({"engine": "native", "sampler": "raysponse"}, "`sampler` needs"),
        ({"tensor_parallel": 2, "ray_actor_options": {"num_gpus": 2}}, "`num_gpus`"),
        ({"adapters": {"base": "folder"}}, "'base' needs a name"),
        ({"engine": "native", "adapters": {"tuned": "folder"}}, "`adapters` needs"),
        ({"engine": "native", "tensor_parallel": 2}, "`tensor_parallel` needs"),
    ],
)
def test_a_key_that_the_engine_cannot_honour_stops_the_start(keys, named):
    with pytest.raises(StartupError, match=named):
        config(**keys)


def test_values_that_change_nothing_are_taken():
    idle = config(quantize=None, speculate=True, defaults={"mirostat_mode": 0}, vllm_args={"async_scheduling": False})
    assert idle.models[0].engine == "vllm"


def test_each_sampler_takes_what_only_it_can_do():
    speculation = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}, "async_scheduling": True}
    assert config(vllm_args=speculation).models[0].vllm_args == speculation
    assert config(sampler="raysponse", defaults={"dry_multiplier": 1}).models[0].defaults == {"dry_multiplier": 1}


def test_without_vllm_the_start_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(StartupError, match="`vllm` extra"):
        check_vllm(config().models[0])


def test_tensor_parallelism_reserves_a_bundle_for_each_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("RAYSPONSE_DATA_DIR", str(tmp_path))
    application = build(config(device="cuda", tensor_parallel=3, ray_actor_options={"num_cpus": 4}))
    (model,) = application._bound_deployment.init_args[2]
    replica = model._bound_deployment._replica_config
    assert replica.placement_group_bundles == [{"CPU": 4, "GPU": 1}, {"GPU": 1}, {"GPU": 1}]
    assert (replica.placement_group_strategy, replica.ray_actor_options["num_gpus"]) == ("STRICT_PACK", 0)


def test_other_models_share_the_gpus_that_are_left(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"GPU": 5}}])
    app = AppConfig(models=[{"model": "a", "engine": "vllm", "tensor_parallel": 4}, {"model": "b"}, {"model": "c"}])
    assert [place(model, app).gpus for model in app.models] == [4, 0.5, 0.5]


def test_an_adapter_is_its_base_model_under_another_name(tmp_path):
    model = {"model": str(write_checkpoint(tmp_path, CAPABLE).folder), "name": "base", "engine": "vllm"}
    models = ServedModels(AppConfig(models=[model | {"adapters": {"tuned": "folder"}}]), [Mock()])
    unchanged = models.all[1].defaults
    models.set_defaults(UserConfig(defaults={"base": {"temperature": 0.25}}))
    base, tuned = models.all
    assert [(one.name, one.adapter) for one in models.all] == [("base", ""), ("tuned", "tuned")]
    assert (tuned.defaults, tuned.fingerprint) == (base.defaults, base.fingerprint)
    assert tuned.defaults is not unchanged


def test_an_adapter_without_weights_stops_the_start(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 4}')
    with pytest.raises(StartupError, match=r"no adapter_model\.safetensors"):
        Adapter.fetch(str(tmp_path))
    (tmp_path / "adapter_model.safetensors").touch()
    assert Adapter.fetch(str(tmp_path)) == Adapter(tmp_path, 4)
