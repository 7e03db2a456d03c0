# Extraction from very long documents.
shape: 7b
num_prompts: 14
input_len: 65000
output_len: 128
sampling: {temperature: 0.6, top_p: 0.9}
warm_up_prompts: 2
warm_up_len: 40
repeats: 1
