# SATrans scenario encoders and attention types against plain self-attention, as published: no MLP and no field offsets.
# lit-ctr compare --config configs/experiments/attention.yaml --data.train TASK/train.csv --data.val TASK/valid.csv
models:
  AutoInt: {class_path: AutoInt, init_args: {embedding_dim: 16, hidden_units: [], field_offset: 0}}
  independent gate: {class_path: SATrans, init_args: {encoder: independent, attention: gate, embedding_dim: 16, hidden_units: [], field_offset: 0}}
  independent bilinear: {class_path: SATrans, init_args: {encoder: independent, attention: bilinear, embedding_dim: 16, hidden_units: [], field_offset: 0}}
  independent metanet: {class_path: SATrans, init_args: {encoder: independent, attention: metanet, embedding_dim: 16, hidden_units: [], field_offset: 0}}
  network gate: {class_path: SATrans, init_args: {encoder: network, attention: gate, embedding_dim: 16, hidden_units: [], field_offset: 0}}
  network bilinear: {class_path: SATrans, init_args: {encoder: network, attention: bilinear, embedding_dim: 16, hidden_units: [], field_offset: 0}}
  network metanet: {class_path: SATrans, init_args: {encoder: network, attention: metanet, embedding_dim: 16, hidden_units: [], field_offset: 0}}
  positional gate: {class_path: SATrans, init_args: {encoder: positional, attention: gate, embedding_dim: 16, hidden_units: [], field_offset: 0}}
  positional bilinear: {class_path: SATrans, init_args: {encoder: positional, attention: bilinear, embedding_dim: 16, hidden_units: [], field_offset: 0}}
  positional metanet: {class_path: SATrans, init_args: {encoder: positional, attention: metanet, embedding_dim: 16, hidden_units: [], field_offset: 0}}
  small norm start: {class_path: SATrans, init_args: {encoder: network, attention: metanet, embedding_dim: 16, hidden_units: [], field_offset: 0, small_norm_start: true}}
baseline: AutoInt
seeds: 3
validation_only: true
data: {label: click, scenario: tab}
output: runs/attention
