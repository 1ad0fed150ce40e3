"""Finds the files that a config's `model` names, and makes the folder that describes them where there is none."""
