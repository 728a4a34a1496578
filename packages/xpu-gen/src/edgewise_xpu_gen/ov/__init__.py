"""The OpenVINO engines, for Intel GPUs and any processor."""
