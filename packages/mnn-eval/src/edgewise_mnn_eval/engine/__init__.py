"""Running the model. This loads MNN, so it belongs in a worker."""
