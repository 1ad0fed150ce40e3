"""The real application around the reciter."""

from raysponse.deployments.config.schema import AppConfig
from raysponse.deployments.graph import assemble
from raysponse.deployments.model import ModelReplica
from support.reciter import Reciter


class RecitingReplica(ModelReplica):
    def load(self, source, options):
        return Reciter(source.folder, pause_s=0.01)


def build(args):
    return assemble(AppConfig(**args), RecitingReplica)
