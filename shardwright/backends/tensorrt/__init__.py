"""TensorRT: each distinct dense block becomes a plan that takes its weights as inputs."""
