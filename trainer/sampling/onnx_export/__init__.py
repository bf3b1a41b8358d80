"""A model as one ONNX graph from noise to images, with a script that runs it without torch."""
