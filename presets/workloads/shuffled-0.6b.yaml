# 6 questions on each of 160 documents, in no order. On 80 GB, the cache holds about half of them.
shape: 0.6b
num_prompts: 960
num_prefixes: 160
prefix_len: 8000
shuffled: true
input_len: 64
output_len: 64
sampling: {temperature: 0.6, top_p: 0.9}
warm_up_prompts: 24
warm_up_len: 40
repeats: 1
