"""Quantization that runs the model on text, one layer at a time: gptq, awq and smoothquant."""
