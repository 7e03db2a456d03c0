shape: v3-layers
num_prompts: 16
input_len: 65536
output_len: 128
apart: true
sampling: {temperature: 0.6, top_p: 0.9}
