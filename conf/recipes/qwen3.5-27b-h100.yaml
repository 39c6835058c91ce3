# Qwen3.5-27B's text model in bfloat16 on one H100. A request's recurrent state takes 150 MB.
gpu: h100-80gb
limits: {max_batch_size: 32, max_seq_len: 32768}
model:
  source: Qwen/Qwen3.5-27B
  config:  # lets `plan` work with no network
    model_type: qwen3_5
    text_config:
      hidden_size: 5120
      intermediate_size: 17408
      num_hidden_layers: 64
      num_attention_heads: 24
      num_key_value_heads: 4
      head_dim: 256
      linear_num_key_heads: 16
      linear_num_value_heads: 48
      vocab_size: 248320
      max_position_embeddings: 262144
