"""TensorRT engines: building, storing and caching them, and the recipes that say how."""
