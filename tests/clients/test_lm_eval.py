"""lm-eval, against a real model."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_log_likelihoods_pick_the_right_answers(small, tmp_path):
    arguments = f"model={small.model},base_url={small.url}/v1/completions"
    command = [ROOT / ".venv-clients/bin/lm-eval", "--model", "local-completions", "--model_args", arguments]
    command += ["--tasks", "lm_eval_task.yaml", "--output_path", tmp_path]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
    subprocess.run(command, cwd=ROOT / "examples", env=os.environ | offline, timeout=600, check=True)
    (file,) = tmp_path.glob("*/results_*.json")
    report = json.loads(file.read_text())
    assert (report["n-samples"]["capitals"]["effective"], report["results"]["capitals"]["acc,none"]) == (4, 1)
