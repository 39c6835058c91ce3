# CodeLlama-34B in float16 on two A6000s.
# Add model.source=<the folder with params.json and consolidated.NN.pth>.
gpu: a6000
parallel: {tp: 2}
limits: {max_batch_size: 8, max_seq_len: 16384}
model:
  dtype: float16
  rope_theta: 1000000
  vocab_size: 32000
  config:  # lets `plan` work with no files
    {model_type: meta-llama, dim: 8192, n_layers: 48, n_heads: 64, n_kv_heads: 8}
