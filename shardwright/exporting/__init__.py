"""A Hugging Face checkpoint of the quantized model, in compressed-tensors format."""
