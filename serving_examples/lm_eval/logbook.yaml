# A task that generates its answers, so that decode runs. Put your own documents in its data: only
# a context over the server's budget and exact_below is sparse.
task: logbook
dataset_path: json
dataset_kwargs:
  data_files:
    test: logbook.jsonl
test_split: test
output_type: generate_until
doc_to_text: "{{document}}\n\nQuestion: {{question}}\nAnswer: {{cue}}"
doc_to_target: answer
generation_kwargs:
  until: [".", ",", "\n"]
  max_gen_toks: 8
  do_sample: false
filter_list:
  - name: trimmed
    filter:
      - function: remove_whitespace
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    ignore_case: true
metadata:
  version: 1
