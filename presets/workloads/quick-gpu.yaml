shape: 1.5b
num_prompts: 16
input_len: 16000
output_len: 128
apart: true
sampling: {temperature: 0.6, top_p: 0.9}
