shape: 0.6b
num_prompts: 256
input_len: 256
output_len: 4096
kv_cache_tokens: 262144
sampling: {temperature: 0.6, top_p: 0.9}
warm_up_len: 800
repeats: 1
