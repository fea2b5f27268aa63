"""What a model is: its options, preprocessing, head, thresholds and description, and its ONNX file."""
