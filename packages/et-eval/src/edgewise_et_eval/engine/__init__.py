"""Any ExecuTorch model as an Engine."""
