"""The command line and the log. `utils` is a namespace package beside the script."""

import argparse
import json
import logging
import sys
from pathlib import Path

from config import Config

import popart


def setup(presets):
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", required=True)
    preset = json.loads(Path(presets).read_text())[parser.parse_args().config]
    config = Config(steps=preset["steps"])
    config.model.hidden, config.execution.data_parallel = preset["hidden"], preset["data_parallel"]
    logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")
    logging.info("SDK %s", popart.versionString())
    return config
