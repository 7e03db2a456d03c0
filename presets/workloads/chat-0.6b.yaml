shape: 0.6b
num_prompts: 256
input_len: [100, 1024]
output_len: [100, 1024]
sampling: {temperature: 0.6, top_p: 0.9}
