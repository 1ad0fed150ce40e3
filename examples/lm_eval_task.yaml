# A task for lm-eval that picks each answer by its log-likelihood. Run it from this folder.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: lm_eval_questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: cities
doc_to_target: answer
metric_list:
  - metric: acc
