# Gemma 4's text model with experts: 25 billion parameters, of which a token uses 4, in the terms of
# config.json. Of each six layers, five see only the last 1,024 tokens, and one has larger heads.
model_type: gemma4_text
num_hidden_layers: 30
hidden_size: 2816
intermediate_size: 2112
num_attention_heads: 16
num_key_value_heads: 8
head_dim: 256
num_global_key_value_heads: 2
global_head_dim: 512
attention_k_eq_v: true
sliding_window: 1024
enable_moe_block: true
num_experts: 128
top_k_experts: 8
moe_intermediate_size: 704
hidden_size_per_layer_input: 0
final_logit_softcapping: 30.0
vocab_size: 262144
max_position_embeddings: 262144
