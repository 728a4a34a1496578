group: edgewise_quick
task:
  - edgewise_quick_choice
  - edgewise_quick_text
metadata:
  version: 1.0
