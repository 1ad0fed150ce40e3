"""A task for the grammar workers, in a module that they can import."""

from dataclasses import dataclass


@dataclass
class GreedyTask:
    size: int

    def load(self):
        pass

    def run(self, report):
        report("allocating")
        return len(bytes(self.size))
