shape: v2-lite
num_prompts: 64
input_len: 4096
output_len: 128
apart: true
sampling: {temperature: 0.6, top_p: 0.9}
