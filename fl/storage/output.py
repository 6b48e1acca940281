"""The files in a party's output directory."""

from pathlib import Path

from secagg.crypto.primitives import sha256
from secagg.fl.storage.files import write_result

AUDIT_LOG_FILE_NAME = "audit.jsonl"
CHECKPOINT_FILE_NAME = "checkpoint.safetensors"
MODEL_FILE_NAME = "model.safetensors"
REPORT_FILE_NAME = "report.html"


def save_model(output_directory: Path, model: bytes) -> str:
    """Write `model` and return its hexadecimal SHA-256. A different existing model is kept as a backup."""
    write_result(output_directory / MODEL_FILE_NAME, model)
    return sha256(model).hex()
