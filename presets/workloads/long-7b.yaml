shape: 7b
num_prompts: 14
input_len: 65000
output_len: 128
apart: true
sampling: {temperature: 0.6, top_p: 0.9}
