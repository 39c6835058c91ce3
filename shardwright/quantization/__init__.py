"""Quantization schemes and the arithmetic behind them."""
