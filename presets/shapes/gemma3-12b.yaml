# Gemma 3's text model of 12 billion parameters, in the terms of config.json. Of each six layers,
# five see only the last 1,024 tokens.
model_type: gemma3_text
num_hidden_layers: 48
hidden_size: 3840
intermediate_size: 15360
num_attention_heads: 16
num_key_value_heads: 8
head_dim: 256
sliding_window: 1024
vocab_size: 262208
max_position_embeddings: 131072
rope_scaling: {rope_type: linear, factor: 8.0}
