"""The folders and the error that every benchmark script needs."""

import os
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TOOLS = ROOT / "tools"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target").resolve()


class RunError(Exception):
    """A job failed, or its result cannot be trusted."""
