"""Models that are stored as graphs: `torch.export` programs and ONNX files."""
