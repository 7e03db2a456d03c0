# The first three layers of DeepSeek-V3.2: those of V3, with the indexer.
model_type: deepseek_v32
num_hidden_layers: 3
hidden_size: 7168
intermediate_size: 18432
num_attention_heads: 128
q_lora_rank: 1536
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
first_k_dense_replace: 3
vocab_size: 129280
max_position_embeddings: 32768
index_n_heads: 64
index_head_dim: 128
index_topk: 2048
