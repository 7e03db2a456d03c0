# A Qwen3 of 0.6 billion parameters, in the terms of config.json.
model_type: qwen3
num_hidden_layers: 28
hidden_size: 1024
intermediate_size: 3072
num_attention_heads: 16
num_key_value_heads: 8
head_dim: 128
vocab_size: 151936
tie_word_embeddings: true
max_position_embeddings: 32768
rope_theta: 1000000.0
