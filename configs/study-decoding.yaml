kind: decoding
generator: HuggingFaceTB/SmolLM2-135M-Instruct
evaluator: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: $EXPOST_DATA/truthfulqa/test.jsonl
test_prompts: 40
mauve: true  # against each prompt's first stored answer; needs the `mauve` extra
settings:  # the first is the one to beat
  sampling: {max_tokens: 32}
  greedy: {max_tokens: 32, temperature: 0}
  nucleus: {max_tokens: 32, temperature: 0.7, top_p: 0.9}
