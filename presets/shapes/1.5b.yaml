# A Qwen2 of 1.5 billion parameters, in the terms of config.json.
model_type: qwen2
num_hidden_layers: 28
hidden_size: 1536
intermediate_size: 8960
num_attention_heads: 12
num_key_value_heads: 2
head_dim: 128
vocab_size: 151936
tie_word_embeddings: false
max_position_embeddings: 32768
rope_theta: 1000000.0
