task: edgewise_quick_choice
custom_dataset: !function edgewise_core.harness.quick.questions
output_type: multiple_choice
test_split: test
fewshot_split: train
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
